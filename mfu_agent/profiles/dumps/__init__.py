"""Dumps of PyTorch's flight recorder, and the ranks that they blame for a hang."""
