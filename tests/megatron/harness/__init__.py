"""Runs the real Megatron and Transformer Engine on CPUs, with stand-ins for the GPU alone."""
