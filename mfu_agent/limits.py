"""Limits that the training process, the agent and the aggregator all keep to."""

MAX_PHASES = 32
MAX_LABELS = 8
