"""Counts the work of the steps that really ran, from the model's inputs and its products.

`calls` reads what a model was given. `formulas` counts those calls where a formula is right. For
any other model, `execution_trace` records a few steps, `products` and `tally` count them, and
`scaling` extends those counts to the steps that were not recorded. `work_counter` joins them.
"""
