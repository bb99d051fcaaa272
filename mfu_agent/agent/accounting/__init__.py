"""Turns steps and clock samples into the rank's totals."""
