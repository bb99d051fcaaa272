"""Explains why steps have stopped: who holds up a hang, and why a rank died."""
