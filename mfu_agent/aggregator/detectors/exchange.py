"""Finds steps that wait for the exchange of gradients, and tells a slow one from a late rank."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import median, median_high

from mfu_agent.aggregator.detectors.waits import Advice, Cause, Delay, WaitDetector
from mfu_agent.aggregator.evidence.detector import AttemptSnapshot, Evidence, Latch
from mfu_agent.aggregator.model.finding import (
    LEAST_COST,
    Finding,
    finding_for_ranks,
    name_with_hosts,
)
from mfu_agent.aggregator.model.listed_steps import PartSums
from mfu_agent.aggregator.model.rank import PeerKey, Rank
from mfu_agent.settings.thresholds import Settings
from mfu_agent.wording.figures import PART_NAMES
from mfu_agent.wording.numbers import duration

_KIND = "gradient_sync"
_LEAST_LATE_COST, _LATE_SECONDS = 0.1, 10.0  # Sound ranks drift apart by less, or not for long.
_LATE_RATIO = 0.3  # A rank is late if it waits less than this share of what most ranks do.
_LATE_ADVICE = "Look at the host, the GPU and the batches of the late rank, and not at the network."


def _advise(delay: Delay) -> Advice:
    attempt = delay.attempt
    how = (
        "Use a larger batch, or no_sync() while accumulating, or exchange gradients in 16 bits. "
        "If it used to be quicker, check the network."
    )
    if delay.worst.profile.waits.uses_megatron:
        how = "Pass --overlap-grad-reduce, or raise --global-batch-size, or check the network."
    seen = "Even the rank that comes last waits this long, so the exchange itself is slow."
    if len(attempt.steps.parts.recent) < attempt.ranks.world_size:
        seen = "Not all ranks are timed, so one of the others may be late."
    return Advice(f"{seen} {how}", "unknown", "slow_exchange")


class ExchangeDetector(WaitDetector):
    """It runs after the detectors that can tell why a rank is late."""

    causes = (Cause(_KIND, _KIND, "the exchange of gradients", _advise, least_cost=0.05),)

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._latch: Latch[str, Finding] = Latch(_LATE_SECONDS, settings.clear_seconds)

    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        late = _find_late_ranks(attempt, evidence)
        found = list(super().detect(attempt, evidence))
        held = self._latch.update({_KIND: late} if late else {}, attempt.now)
        if late and (held or attempt.outcome):
            evidence.priced.append(late)
            evidence.slow_shares.setdefault("waiting", late.cost or 0.0)
            found.append(late)
        if found:  # The verdict has both.
            yield max(found, key=lambda finding: finding.cost or 0.0)


def _find_late_ranks(attempt: AttemptSnapshot, evidence: Evidence) -> Finding | None:
    accounts, period = attempt.steps.parts, attempt.period
    if attempt.is_mixed_up or not (attempt.is_long_enough and period.steps) or evidence.stalled:
        return None
    timed = accounts.whole if attempt.outcome else accounts.recent
    stages = defaultdict[PeerKey, dict[Rank, PartSums]](dict)
    for rank in attempt.ranks.stepped:
        if rank.number in timed:
            stages[rank.peer_key][rank] = timed[rank.number]
    found = [_compare(stage, attempt) for stage in stages.values() if len(stage) > 1]
    late = max(found, key=lambda finding: finding.cost or 0.0, default=None)
    if late is None or (late.cost or 0.0) < _LEAST_LATE_COST:
        return None
    is_explained = any(_makes_late(cause, late, attempt) for cause in evidence.priced)
    return None if is_explained else late


def _makes_late(cause: Finding, late: Finding, attempt: AttemptSnapshot) -> bool:
    is_of_some = len(cause.ranks) < attempt.ranks.world_size or cause.kind == "length_imbalance"
    return is_of_some and cause.price >= LEAST_COST and not set(cause.ranks).isdisjoint(late.ranks)


def _compare(stage: Mapping[Rank, PartSums], attempt: AttemptSnapshot) -> Finding:
    waits = {rank: parts.mean(_KIND) for rank, parts in stage.items()}
    least, usual, period = min(waits.values()), median_high(waits.values()), attempt.period
    late = [rank for rank in waits if waits[rank] - least <= _LATE_RATIO * (usual - least)]
    own = stage[min(waits, key=waits.__getitem__)].by_part()
    peers = [parts.by_part() for rank, parts in stage.items() if rank not in late] or [own]
    excess = {name: own[name] - median(one[name] for one in peers) for name in own}
    # The others also wait there for a rank's phases, which are no part of its steps.
    seconds = min(usual - least, sum(excess.values()) - excess[_KIND])
    cost = period.share_of(max(seconds, 0.0) * period.steps)
    part = max(excess, key=excess.__getitem__)
    message = (
        f"The exchange of gradients takes {duration(least)}, but waits {duration(seconds)} a step "
        f"for {name_with_hosts(late)}, where {PART_NAMES[part]} takes {duration(excess[part])} "
        f"longer, costing the run {cost:.0%}."
    )
    finding = finding_for_ranks(_KIND, "info", message, late, "late_rank")
    return replace(finding, cost=min(cost, 0.99), advice=_LATE_ADVICE)
