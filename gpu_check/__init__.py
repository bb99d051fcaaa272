"""Measures, on one real GPU, what the project's tests can only assume."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
