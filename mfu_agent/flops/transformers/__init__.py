"""Reads transformers configs into model shapes, without importing transformers."""
