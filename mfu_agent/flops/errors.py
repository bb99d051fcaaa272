"""The errors for a model that is described correctly but can't be counted."""

from __future__ import annotations

PASS_FLOPS_ADVICE = "Pass flops_per_token to mfu_agent.init."


class UnsupportedModelError(ValueError):
    """The model's family is unknown, or the model has a feature whose FLOPs are not modelled.

    `reason` is the cause, `advice` is what to do, and `traceable` is whether a trace may succeed.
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
            f"{PASS_FLOPS_ADVICE} If the model ships its code, `mfu-agent flops MODEL --seq-len N "
            "--trust-remote-code` traces it and prints that figure."
        )
        super().__init__(reason, advice, traceable=True)
