"""What the GPUs' own activity counters say of a run's steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mfu_agent.aggregator.accounting.figures.ratios import Loss
from mfu_agent.aggregator.accounting.ledger.causes import MEASURED_PARTS
from mfu_agent.aggregator.model.rank import Rank
from mfu_agent.aggregator.model.sums import Sums, quotient

_LEAST_COVERAGE = 0.5
_MOST_TENSOR_RATIO = 1.05
# In these parts of the breakdown the SMs have next to no work, or no work that is known.
_IDLE_PARTS = (*MEASURED_PARTS, "waiting", "bubble", "phase")
_SHARED = "Several ranks share a GPU, and its activity counters (GPM) can't tell them apart."
_TOO_MUCH = "The GPUs work for longer than dt says: end dt after the GPU's work has ended."
_TOO_FEW = (
    "The activity counters (GPM) cover under half of the step time. They are read once a second, "
    "and a reading that overlaps a phase or a long pause is left out."
)


class Activity(NamedTuple):
    """Shares of the peak at the measured clock, over the time inside steps."""

    tensor_ratio: float | None = None
    idle_ratio: float = 0.0  # SMs with no work.
    coverage: float = 0.0  # The share of all ranks' step time that was measured.
    reason: str | None = None  # Why there is no `tensor_ratio`.

    def stalled(self) -> Activity:
        return self if self.tensor_ratio is None else self._replace(tensor_ratio=0.0)


def read_activity(sums: Sums, ranks: Sequence[Rank]) -> Activity:
    """`ranks` are those that have stepped."""
    if not ranks or not sums.step_seconds > 0:
        return Activity()
    coverage = sums.activity_seconds / sums.step_seconds
    tensor_ratio = quotient(sums.tensor_active_flops, sums.activity_peak_flops)
    if tensor_ratio is None or coverage < _LEAST_COVERAGE:
        return Activity(reason=_explain_absence(ranks))
    if len({rank.board for rank in ranks}) < len(ranks):
        return Activity(reason=_SHARED)
    if tensor_ratio > _MOST_TENSOR_RATIO:
        return Activity(reason=_TOO_MUCH)
    tensor_ratio = min(max(tensor_ratio, 0.0), 1.0)
    idle_ratio = max(sums.sm_idle_flops / sums.activity_peak_flops, 0.0)
    return Activity(tensor_ratio, min(idle_ratio, 1 - tensor_ratio), coverage)


def _explain_absence(ranks: Sequence[Rank]) -> str:
    return next((rank.activity_problem for rank in ranks if rank.activity_problem), _TOO_FEW)


def split_rest(
    in_steps: Sequence[Loss], goodput: float, activity: Activity, needed_ratio: float
) -> list[Loss]:
    """Splits the breakdown's part `rest`. `in_steps` is the breakdown of step time alone.

    The counters see all that the other parts have claimed too, so that is taken off first.
    `needed_ratio` is the share of the work that is neither padding nor recomputation.
    """

    def claimed(*parts: str) -> float:
        return sum(loss.ratio for loss in in_steps if loss.part in parts)

    left, at_clock = claimed("rest"), 1 - claimed("clocks")
    idle = (activity.idle_ratio * at_clock - claimed(*_IDLE_PARTS)) * needed_ratio
    idle = min(max(idle, 0.0), left)
    tensor = (activity.tensor_ratio or 0.0) * at_clock * needed_ratio
    uncounted = min(max(tensor - claimed("useful"), 0.0), left - idle)
    parts = {"gpu_idle": idle, "non_tensor": left - idle - uncounted, "uncounted_tensor": uncounted}
    return [Loss(part, share * goodput) for part, share in parts.items()]
