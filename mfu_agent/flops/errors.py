"""The error for a model that is described correctly but can't be counted."""

from __future__ import annotations


class UnsupportedModelError(ValueError):
    """No reader knows this model, or it has a feature whose FLOPs are not modelled.

    `reason` is the cause alone. The message adds what to do about it.
    """

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(f"{reason}. {advice}" if advice else reason)
        self.reason = reason
