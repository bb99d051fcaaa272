"""One file for each part. Its `run(rig)` yields figures, and `plan.py` lists it."""
