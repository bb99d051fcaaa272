"""Finds and samples the rank's GPU."""
