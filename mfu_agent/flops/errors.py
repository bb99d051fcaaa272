"""The error for a model that is described correctly but can't be counted."""

from __future__ import annotations


class UnsupportedModelError(ValueError):
    """No reader knows this model, or it has a feature whose FLOPs are not modelled.

    `reason` is the cause and `advice` what to do. `traceable` says that a trace may yet count it.
    """

    def __init__(self, reason: str, advice: str = "", *, traceable: bool = False) -> None:
        super().__init__(f"{reason}. {advice}" if advice else reason)
        self.reason = reason
        self.advice = advice
        self.traceable = traceable
