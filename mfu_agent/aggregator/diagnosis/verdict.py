"""Picks the largest losses of the period on view that can be acted on, and says what to do."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from mfu_agent.aggregator.accounting.figures.ratios import Loss
from mfu_agent.aggregator.diagnosis.kinds import KINDS, title
from mfu_agent.aggregator.model.finding import LEAST_COST, Finding
from mfu_agent.limits import PROFILE_PHASE
from mfu_agent.wording.numbers import name_ranks

_MOST_ITEMS = 3
_MOST_RANKS = 1024
_SEE_WHERE = "See the findings for where the ranks were waiting."
_PHASE_ADVICE = {
    "checkpoint": "Save less often, or in the background.",
    "eval": "Evaluate less often, or on less data.",
    "suspended": "The job was suspended, as by Ctrl-Z or its scheduler.",
    "between_cells": "The notebook held its GPUs while no cell was training.",
    "debugger": "The job sat at a debugger's prompt.",
}
_LOSS_ADVICE = {
    "phase": "Shorten this phase, enter it less often, or overlap it with the steps.",
    "between_steps": "Name the work between steps with mfu_agent.phase, to see what it is.",
    "overdue": f"No step is ending. {_SEE_WHERE}",
    "stalled": _SEE_WHERE,
    "compile": "The first steps compile: keep TORCHINDUCTOR_CACHE_DIR from launch to launch.",
    "recomputation": "Recompute fewer layers, if the GPUs have the memory.",
}
_PARTS_OF_KINDS = {"recompiling": "compile"}


class VerdictItem(NamedTuple):
    name: str  # A finding's kind, or a part of the loss breakdown.
    label: str
    cost: float  # The share of the period's time that removing it would save.
    advice: str
    ranks: tuple[int, ...] = ()  # Where the cause is. Empty for a loss of the whole job.

    @property
    def general_advice(self) -> str:
        """It does not change as the run's figures do."""
        kind = KINDS.get(self.name)
        return (kind and kind.advice) or self.advice


def reach_verdict(
    causes: Iterable[Finding], losses: Iterable[Loss], world_size: int
) -> list[VerdictItem]:
    """The costliest first. `causes` are priced over the same period as `losses`."""
    causes = [cause for cause in causes if cause.price >= LEAST_COST]
    explained = {(_PARTS_OF_KINDS.get(cause.kind), "") for cause in causes}
    explained |= {("phase", cause.phase) for cause in causes}
    explained.add(("phase", PROFILE_PHASE))  # The user has asked for it, and it does not recur.
    items = [_describe_cause(cause, world_size) for cause in causes]
    for loss in losses:
        advice = _PHASE_ADVICE.get(loss.phase) or _LOSS_ADVICE.get(loss.part)
        if advice and loss.ratio >= LEAST_COST and (loss.part, loss.phase) not in explained:
            items.append(VerdictItem(loss.part, loss.label, loss.ratio, advice))
    return sorted(items, key=lambda item: -item.cost)[:_MOST_ITEMS]


def _describe_cause(cause: Finding, world_size: int) -> VerdictItem:
    advice = f"{cause.seen} {cause.advice or KINDS[cause.kind].advice}".strip()
    if 0 < len(cause.ranks) < world_size or KINDS[cause.kind].per_host:
        host = f" ({cause.hostname})" if cause.hostname else ""
        advice = f"It is on {name_ranks(cause.ranks)}{host}. {advice}"
    label = f"{title(cause)}, at most" if cause.cost is None else title(cause)
    return VerdictItem(cause.kind, label, cause.price, advice, cause.ranks[:_MOST_RANKS])
