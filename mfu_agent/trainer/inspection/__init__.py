"""Finds out what the job trains, how it is split, and in which precision."""
