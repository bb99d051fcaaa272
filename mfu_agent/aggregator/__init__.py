"""The daemon: it takes every rank's reports, and gives figures, findings and metrics."""
