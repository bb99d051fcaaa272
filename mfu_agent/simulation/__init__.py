"""Simulated GPUs and fleets, for the demo, load tests and the findings benchmark."""
