"""Finds the ranks that keep the run waiting: for input, host code, collections, compiling or a CPU.

A replica with more work than the others does the same, and is measured the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from mfu_agent.aggregator.accounting.ledger.causes import CauseTotals
from mfu_agent.aggregator.evidence.detector import AttemptSnapshot, Detector, Evidence
from mfu_agent.aggregator.evidence.episodes import Episode
from mfu_agent.aggregator.model.finding import (
    LEAST_COST,
    Blame,
    Finding,
    finding_for_ranks,
    name_with_hosts,
)
from mfu_agent.aggregator.model.rank import Rank
from mfu_agent.settings.thresholds import Settings
from mfu_agent.wire import pb
from mfu_agent.wording.numbers import duration

_NAMED_RATIO = 0.4  # A rank is named if it loses this much of what the worst rank does.
_STEADY_RATIO = 0.85  # The named replicas must account for this much of what unevenness loses.
_OVERLAP_TO_MENTION = 0.02
_MOST_COST = 0.99
_PLACES = (pb.WAIT_PLACE_STEP, pb.WAIT_PLACE_GAP, pb.WAIT_PLACE_PHASE)
_PERSIST = "The wait is for the workers to start again in each epoch: set persistent_workers=True."
_AFTER_EPOCHS = (
    "The wait is for each epoch's first batch, which the loader can't read ahead: use a sampler "
    "that goes on from one epoch into the next."
)


class Delay(NamedTuple):
    """What advice is written from."""

    attempt: AttemptSnapshot
    ranks: list[Rank]
    worst: Rank
    window: CauseTotals

    @property
    def is_one_hosts(self) -> bool:
        """Whether the ranks share a host, and other hosts do without the delay."""
        hosts = {rank.hostname for rank in self.ranks}
        return len(hosts) == 1 and any(r.hostname not in hosts for r in self.attempt.ranks.stepped)


class Advice(NamedTuple):
    text: str
    blame: Blame = "code"
    reason: str = ""
    seen: str = ""  # A sentence for the finding's message, which the verdict repeats.


def _advise_on_input(delay: Delay) -> Advice:
    notes, share = delay.worst.profile.waits, min(delay.window.share, 0.9)
    flag = "--num-workers" if notes.uses_megatron else "num_workers"
    if notes.waits_at_epoch_start:  # More workers would only take longer to start.
        return Advice(
            _AFTER_EPOCHS if notes.has_persistent_workers else _PERSIST, reason="epoch_start"
        )
    if not notes.HasField("loader_workers"):
        text = "Read batches ahead in the background, or make each one cheaper to prepare."
    elif workers := notes.loader_workers:
        # The workers deliver a batch in a step's time now, and must do so without the wait.
        wanted = max(math.ceil(workers / (1 - share)), workers + 1)
        text = f"Raise the loader's {flag} from {workers} to {wanted} or more."
    else:
        wanted = max(math.ceil(share / (1 - share)) + 1, 2)
        text = f"The loader has 0 workers, so it reads in the loop: set {flag} to {wanted} or more."
    if delay.is_one_hosts:
        check = f"Other hosts keep up, so check the storage and CPUs of {delay.worst.hostname}."
        return Advice(f"{check} {text}", "node", "one_host")
    return Advice(text)


def _advise_on_host_code(delay: Delay) -> Advice:
    notes = delay.worst.profile.waits
    how = "Move that work to a loader's worker or a thread, or do it less often."
    if notes.host_line:
        return Advice(how, seen=f"The time is spent at {notes.host_line}.")
    problem = notes.host_line_problem or "the stack has not been sampled yet"
    return Advice(how, seen=f"The line is not known: {problem}.")


def _advise_on_collections(delay: Delay) -> Advice:
    if delay.worst.profile.waits.uses_megatron:
        how = "Pass --manual-gc --manual-gc-interval 100"
    else:
        how = (
            "Call gc.freeze() after set-up. If pauses remain, call gc.disable(), and gc.collect() "
            "every 100 steps"
        )
    lost = duration(100 * delay.window.lost_seconds / delay.window.steps)
    return Advice(f"{how}, so that all ranks pause together. 100 steps now lose {lost}.")


def _advise_on_compiling(delay: Delay) -> Advice:
    reason = delay.worst.profile.waits.recompile_reason
    if not reason:
        return Advice("Run with TORCH_LOGS=recompiles to see what changes, and keep that fixed.")
    remedy = "Keep that value fixed, or pass it as a tensor."
    if "size" in reason or "stride" in reason:
        remedy = "Pad to a few fixed shapes, or compile with dynamic=True."
    return Advice(f"The guard that failed last is {reason.rstrip('.')}. {remedy}")


def _advise_on_cpu(delay: Delay) -> Advice:
    cpu, share = delay.worst.cpu_delay, min(delay.window.share, 0.9)
    if cpu.quota_cpus:
        wanted = math.ceil(cpu.quota_cpus / (1 - share))
        text = (
            f"Its cgroup is throttled at a quota of {cpu.quota_cpus:.3g} CPUs: raise the CPU "
            f"request and limit to {wanted} or more."
        )
        return Advice(text, "code", "quota")
    count = cpu.allowed_cpus
    text = (
        f"Rank {delay.worst.number} shares its {count} CPU{'s' if count != 1 else ''} with other "
        "work: ask for more CPUs, check its pinning, or lower OMP_NUM_THREADS and the loader's "
        "workers."
    )
    return Advice(text, "node" if delay.is_one_hosts else "unknown", "contention")


def _advise_on_lengths(delay: Delay) -> Advice:
    ratio = 1 / (1 - min(delay.window.share, _MOST_COST))
    return Advice(
        f"Even batches would make steps {ratio:.2f} times as fast: pack sequences, or sort them "
        "by length so that the replicas of a step get equal work."
    )


class Cause(NamedTuple):
    kind: str
    part: str  # Of the loss breakdown.
    waits_for: str
    advise: Callable[[Delay], Advice]
    least_seconds: float = 5.0
    least_cost: float = LEAST_COST


CAUSES = (
    Cause("input_wait", "input", "the data loader", _advise_on_input),
    # Every loop has some code of its own, and on a CPU none of it is hidden.
    Cause("host_code", "host", "the loop's own code", _advise_on_host_code, least_cost=0.05),
    Cause("gc_pauses", "gc", "Python's garbage collector", _advise_on_collections),
    Cause("recompiling", "compile", "torch.compile to compile again", _advise_on_compiling),
    # Any busy host delays its threads now and then.
    Cause("cpu_starved", "cpu", "a free CPU", _advise_on_cpu, least_seconds=20.0, least_cost=0.1),
    Cause("length_imbalance", "imbalance", "the replica with the most FLOPs", _advise_on_lengths),
)


class WaitDetector(Detector):
    causes: tuple[Cause, ...] = CAUSES

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._episodes = {
            cause: Episode(cause.least_seconds, cause.least_cost, settings.clear_seconds)
            for cause in self.causes
        }
        self._last_windows: dict[Cause, CauseTotals] = {}  # What each was like while it lasted.

    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        for cause, episode in self._episodes.items():
            whole = attempt.causes.totals[cause.part]
            episode.follow(whole, attempt.now)
            if episode.window:
                self._last_windows[cause] = episode.window
            window = whole if attempt.outcome else episode.window or whole
            # The first steps' waits are in the period, but no advice would remove them.
            ever = attempt.steps.timeline.lost_to(cause.part, *_PLACES)
            ever -= attempt.causes.start_up_seconds[cause.part]
            lost = min(attempt.period.lost_to(cause.part, *_PLACES), ever)
            share = attempt.period.share_of(lost) if episode.window or attempt.is_long_enough else 0
            is_open = share >= cause.least_cost if attempt.outcome else episode.window is not None
            if attempt.is_mixed_up or not window.share or not (is_open or share >= LEAST_COST):
                continue
            if delay := _find_delay(attempt, cause, self._last_windows.get(cause, whole)):
                finding = _describe(cause, delay, window, episode.grew_at)
                gained = (finding.cost or 0.0) / window.share
                evidence.priced.append(replace(finding, cost=min(share * gained, _MOST_COST)))
                if is_open:
                    yield finding


def _find_delay(attempt: AttemptSnapshot, cause: Cause, window: CauseTotals) -> Delay | None:
    if cause.part == "gradient_sync":  # It takes all ranks equally long.
        return Delay(attempt, list(attempt.ranks.stepped), attempt.lead, window)
    accounts = attempt.causes
    seconds = (accounts.all_rank_seconds if attempt.outcome else accounts.rank_seconds)[cause.part]
    own = {rank: seconds.get(rank.number, 0.0) for rank in attempt.ranks.stepped}
    if not (most := max(own.values(), default=0.0)):
        return None
    named = [rank for rank in own if own[rank] >= _NAMED_RATIO * most]
    if cause.part == "imbalance" and _moves_about(own, named):
        named = list(own)
    return Delay(attempt, named, max(own, key=own.__getitem__), window)


def _moves_about(seconds: dict[Rank, float], named: list[Rank]) -> bool:
    """Only a step's heaviest replica is counted. If that changes, any may be next."""
    total = sum(seconds.values())
    return (
        max(seconds.values()) < total / 2
        or sum(map(seconds.__getitem__, named)) < _STEADY_RATIO * total
    )


def _describe(cause: Cause, delay: Delay, window: CauseTotals, grew_at: float | None) -> Finding:
    """The cost is over `window`, and the advice is for the wait as it was while it lasted."""
    share, gain = min(window.share, _MOST_COST), window.gain_seconds / window.wall_seconds
    # Where waits on different ranks hide each other entirely, only removing both gains anything.
    cost = min(gain, share) if gain >= LEAST_COST else share
    message = (
        f"The run waits {duration(window.lost_seconds / window.steps)} a step for "
        f"{cause.waits_for}, on {name_with_hosts(delay.ranks)}, costing it {cost:.0%}."
    )
    if share - gain >= _OVERLAP_TO_MENTION:
        message += (
            f" Removing this alone gains {gain:.0%}, and {share:.0%} with the other ranks' waits "
            "that overlap it."
        )
    # An attempt that has ended keeps its advice, and pages nobody.
    is_new = grew_at is not None and delay.attempt.outcome is None
    advice = cause.advise(delay)
    message = f"{message} {advice.seen}".strip()
    severity = "warning" if is_new else "info"
    return replace(
        finding_for_ranks(cause.kind, severity, message, delay.ranks, advice.reason),
        cost=cost,
        advice=advice.text,
        seen=advice.seen,
        blame=advice.blame,
        grew_at=grew_at or 0.0,
        outside_ratio=window.outside_seconds / window.lost_seconds,
        phase=delay.worst.profile.waits.input_phase if cause.part == "input" else "",
    )
