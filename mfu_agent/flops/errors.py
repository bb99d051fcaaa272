"""The errors for a model that is described correctly but can't be counted."""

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


class OwnCodeError(UnsupportedModelError):
    """The config borrows a known `model_type` for a model that only its own code can build."""

    def __init__(self, reason: str) -> None:
        advice = (
            "Pass flops_per_token to mfu_agent.init. If the model ships its code, "
            "`mfu-agent flops MODEL --seq-len N --trust-remote-code` traces it and prints one."
        )
        super().__init__(reason, advice, traceable=True)
