"""Counts the work of the steps that really ran, from the model's inputs and its products.

`watcher` collects each step's calls of the model. `formulas` counts those calls where a formula is
right. For any other model, `recording` sums the products of a few steps, and `scaling` extends
those sums to the steps that were not recorded. `work_counter` chooses between the two.
"""
