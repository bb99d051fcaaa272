"""Counts a model that has no reader, by running its transformers class on fake tensors.

It needs torch and transformers, takes seconds, and is never used by a live run.
"""
