"""Observes the precision that a model's matrix products really run in.

All of it reads flags, classes and dtypes. None of it reads a tensor's values, which would sync.
"""
