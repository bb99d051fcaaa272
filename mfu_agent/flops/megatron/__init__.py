"""Reads Megatron's arguments, configs and model chunks into model shapes."""
