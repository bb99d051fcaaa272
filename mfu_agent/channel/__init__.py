"""Shared memory and its typed messages: all that a trainer and its agent share."""
