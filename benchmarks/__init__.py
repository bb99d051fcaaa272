"""Measurements of cost, scale and the findings' accuracy. `python -m benchmarks` runs them."""
