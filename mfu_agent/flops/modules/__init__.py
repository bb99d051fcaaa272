"""Reads live torch modules: their head, their frozen weights and their adapters."""
