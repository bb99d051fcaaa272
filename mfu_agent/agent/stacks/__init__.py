"""Reads the trainer's stack from outside: in a pause, and while its GPU waits for the host."""
