"""What the survey found: how to count this rank's steps, and what to tell the agent."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mfu_agent.channel.memory import Rates
    from mfu_agent.flops import StepCounter


class Plan:
    """Holds only plain values, but for `counter`: the rest goes to the agent through marshal."""

    def __init__(self) -> None:
        # Tokens. `scale` turns a reported count into the whole run's, were all ranks like this
        # one: 1 under global scope, the number of replicas under replica scope. It is 0 while
        # the scope can't be told, and then neither tokens nor FLOPs are counted.
        self.token_scope = "replica"
        self.scale = 1.0
        self.model_parallel_size = 1

        # FLOPs. With no `per_token` (linear, scores), only steps that bring `flops`, or
        # `seq_lens` for the `counter`, are counted. `reason` says why the others are not.
        self.counter: StepCounter | None = None
        self.per_token: tuple[float, float] | None = None
        self.recomputed = (0.0, 0.0)  # Extra hardware FLOPs, as a part of (linear, scores).
        self.reason = ""

        # Precision: shares of the linear and of the attention-score FLOPs, by precision name.
        # Both are empty when `precision_source` is "assumed" (16-bit) or "unknown" (then
        # `precision_reason` says why, and only mfu_bf16_ratio is given).
        self.linear_shares: dict[str, float] = {}
        self.score_shares: dict[str, float] = {}
        self.stage_weighted = False  # Shares add up to this stage's FLOPs over the mean stage's.
        self.precision_source = "assumed"  # Or "argument", "observed", "unknown".
        self.precision_reason = ""
        self.precision_pending = False  # Unknown for this step only, which is not worth a warning.
        self.requested_precision = ""
        self.recipe = ""
        self.quantized_weight_ratio: float | None = None

        # Labels. `layout` holds sizes by "tp", "pp", "cp", "ep" and "dp", where known.
        self.model = ""
        self.layout: dict[str, int] = {}
        self.stage = 0  # The pipeline stage.
        self.replica: int | None = None  # The data-parallel rank.
        self.note = ""  # A decision that rank 0's agent logs once, such as the token scope.

    def rates(self) -> Rates:
        linear, scores = self.per_token or (0.0, 0.0)
        counted = 1.0 if self.per_token and self.scale else 0.0
        return self.scale, counted, linear * self.scale, scores * self.scale

    def count(
        self,
        tokens: float,
        lengths: list[int] | None,
        squared_lengths: float | None,
        flops: float | None,
    ) -> tuple[float, float] | None:
        """One step's (linear, scores) FLOPs, or None if they can't be told."""
        if not self.scale:
            return None
        if flops is not None:
            linear, scores = self.per_token or (1.0, 0.0)
            return flops * linear / (linear + scores), flops * scores / (linear + scores)
        if self.counter is not None and lengths is not None:
            return self.counter.packed(lengths)[:2]
        if self.counter is not None and squared_lengths is not None:
            packed = self.counter.packed_sums(tokens, squared_lengths)
            return None if packed is None else packed[:2]
        if self.per_token is None:
            return None
        return tokens * self.per_token[0], tokens * self.per_token[1]

    def describe(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "counter"}
