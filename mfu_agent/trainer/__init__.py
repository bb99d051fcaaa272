"""All that runs in the training process.

It uses the standard library only, and leaves out `dataclasses`, `json` and `logging`, which are
slow to import. The modules that need those are loaded only in a process that has loaded torch.
"""
