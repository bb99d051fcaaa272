"""Tests of FLOP counting."""
