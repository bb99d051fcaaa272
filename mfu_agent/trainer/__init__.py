"""All that runs in the training process.

Standard library only, and little of it: `typing`, `dataclasses`, `json` and `logging` would each
cost more to import than this whole package. Modules that need them load only beside torch.
"""
