"""The process beside each rank: it samples the GPU, keeps totals, and streams them."""
