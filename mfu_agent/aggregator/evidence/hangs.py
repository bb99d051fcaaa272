"""Tells the ranks that wait from those they wait for, by their flight recorders and stacks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from mfu_agent.aggregator.model.rank import Rank
from mfu_agent.aggregator.model.symptoms import Pause, Stack
from mfu_agent.profiles.dumps.blame import Blame, Fault, find_blame
from mfu_agent.profiles.dumps.progress import Progress

_SUREST_WORK = ("compile", "io", "gpu", "cpu")
# The blamed ranks are outside any collective, in a wrong one, or on each side of a disagreement.
Verdict = Literal["stuck", "mismatch", "tie"]
_UNSEEN_RATIO = 0.25  # Of the time-out: a rank may have waited so long before the first look.
_UNSURE_FAULTS = ("no_dump", "together", "circle")


class StackGroup(NamedTuple):
    """The ranks of one pipeline stage that are in the same place, and in the same state."""

    stage: int
    stack: Stack
    state: str
    gpu_state: str
    is_blocked: bool  # Their flight recorders show that they wait for other ranks.
    ranks: list[Rank]
    pauses: list[Pause]

    @property
    def is_waiting(self) -> bool:
        """Under NCCL a host waits at any later line, so there its stack does not show the wait."""
        is_held = self.state in ("stopped", "disk", "spinning")
        waits = self.is_blocked or bool(self.stack.collective) or self.gpu_state == "waiting"
        return waits and not is_held

    @property
    def is_known(self) -> bool:
        """Whether anything shows where its ranks are."""
        return bool(self.stack.frames or self.gpu_state or self.state)


@dataclass(frozen=True)
class Hang:
    blamed: Sequence[StackGroup]  # Empty if nothing sets any rank apart.
    others: Sequence[StackGroup]  # The largest comes first.
    verdict: Verdict = "stuck"
    faults: Sequence[Fault] = ()  # What the flight recorders say of the blamed ranks.

    @property
    def culprits(self) -> list[Rank]:
        return [rank for group in self.blamed for rank in group.ranks]

    def find_work(self, within_seconds: float) -> str | None:
        """The surest recent sign of work by any rank that the run may be waiting for.

        Empty if there is none, and None if some rank has not been watched for long enough.
        """
        groups = (*self.blamed, *self.others)
        suspects = self.blamed or [group for group in groups if not group.is_waiting] or groups
        pauses = [pause for group in suspects for pause in group.pauses]
        seen = {pause.work for pause in pauses if pause.idle_seconds < within_seconds}
        # Ranks that wait in one collective after another show that the others are coming too.
        waiting = (pause for group in groups if group.is_waiting for pause in group.pauses)
        if any(pause.work and pause.unmoved_seconds < within_seconds for pause in waiting):
            seen.add("cpu")
        return next((work for work in _SUREST_WORK if work in seen), None if seen else "")

    def has_waited(self, timeout_ratio: float, is_idle: bool) -> bool:
        """Whether a rank has waited for that share of the time after which torch ends the job.

        While some rank works, only a recorder tells one long wait from many at the same line.
        """
        return any(
            0 < timeout_ratio * pause.timeout_seconds < rank.activity.quiet_seconds
            and (timeout_ratio - _UNSEEN_RATIO) * pause.timeout_seconds < pause.unmoved_seconds
            for group in (*self.blamed, *self.others)
            if group.is_blocked or (is_idle and group.is_waiting)
            for rank, pause in zip(group.ranks, group.pauses, strict=True)
        )


class HangFinder:
    """Keeps the recorders' blame while no dump changes: following it is slow in a large run."""

    def __init__(self) -> None:
        self._dumps: dict[int, Progress] = {}
        self._blame = Blame([], set(), set())

    def find(self, ranks: Sequence[Rank], world_size: int) -> Hang | None:
        """None unless some rank's agent has looked at its trainer."""
        dumps = {rank.number: rank.collectives for rank in ranks if rank.collectives}
        dumps = dumps if 2 * len(dumps) >= world_size else {}  # The others may be on their way.
        if dumps != self._dumps:
            self._dumps, self._blame = dumps, find_blame(dumps, range(world_size))
        if not (groups := _group(ranks, self._blame.waiting)):
            return None
        blamed, verdict = _choose(groups, is_alone=len(ranks) == 1)
        by_stacks = {rank.number for group in blamed for rank in group.ranks}
        faults = _narrow(self._blame.faults, by_stacks, world_size)
        if named := {rank for fault in faults for rank in fault.ranks}:
            is_mismatch = all(fault.kind in ("mismatch", "circle") for fault in faults)
            blamed = _group([rank for rank in ranks if rank.number in named], ())
            verdict, by_stacks = "mismatch" if is_mismatch else "stuck", named
        others = [rank for rank in ranks if rank.number not in by_stacks]
        return Hang(blamed, _group(others, self._blame.waiting), verdict, faults)


def _narrow(faults: list[Fault], by_stacks: set[int], world_size: int) -> list[Fault]:
    """Where the recorders can't tell ranks apart, their stacks and GPUs may."""
    narrowed = [
        fault._replace(ranks=tuple(rank for rank in fault.ranks if rank in by_stacks))
        if fault.kind in _UNSURE_FAULTS and (by_stacks or len(fault.ranks) == world_size)
        else fault
        for fault in faults
    ]
    left = [fault for fault in narrowed if fault.ranks]
    return left or [fault for fault in faults if len(fault.ranks) < world_size]


def _group(ranks: Sequence[Rank], blocked: Container[int]) -> list[StackGroup]:
    """The largest comes first."""
    by_place: dict[object, StackGroup] = {}
    for rank in ranks:
        if pause := rank.pause:
            stage, is_blocked = rank.peer_key.pipeline_stage, rank.number in blocked
            key = stage, pause.stack, pause.state, pause.gpu_state, is_blocked
            group = by_place.get(key) or by_place.setdefault(key, StackGroup(*key, [], []))
            group.ranks.append(rank)
            group.pauses.append(pause)
    return sorted(by_place.values(), key=lambda group: (-len(group.ranks), group.ranks[0].number))


def _choose(groups: list[StackGroup], is_alone: bool) -> tuple[list[StackGroup], Verdict]:
    """The groups to blame, by the surest evidence."""
    if stopped := [group for group in groups if group.state == "stopped"]:
        return stopped, "stuck"
    known = [group for group in groups if group.is_known]
    outside = [group for group in known if not group.is_waiting]
    if is_alone:
        return outside, "stuck"
    if outside and len(outside) < len(known):
        # Several ranks that stand at one line may wait there in a way that no frame shows.
        return _find_minorities(outside) or outside, "stuck"
    if outside:
        held = [group for group in outside if group.state]
        return _find_minorities(outside) or (held if len(held) < len(groups) else []), "stuck"
    # A rank whose stack can't be read may be the one that all the others wait for.
    if len(known) < len(groups):
        return [], "stuck"
    return _choose_among_waiting(groups)


def _choose_among_waiting(groups: list[StackGroup]) -> tuple[list[StackGroup], Verdict]:
    idle = [group for group in groups if group.gpu_state == "idle"]
    if idle and len(idle) < len(groups):
        return idle, "mismatch" if len({group.stack for group in groups}) > 1 else "stuck"
    if minorities := _find_minorities(groups):
        return minorities, "mismatch"
    stacks = Counter(stage for stage, _ in {(g.stage, g.stack) for g in groups if g.stack.frames})
    tied = [group for group in groups if stacks[group.stage] > 1]
    return tied, "tie" if tied else "stuck"


def _find_minorities(groups: list[StackGroup]) -> list[StackGroup]:
    """The groups that are not where most ranks of their own pipeline stage are."""
    stages: defaultdict[int, Counter[Stack]] = defaultdict(Counter)
    for group in groups:
        if group.stack.frames:
            stages[group.stage][group.stack] += len(group.ranks)
    usual = {
        stage: stack
        for stage, counts in stages.items()
        for stack, count in counts.most_common(1)
        if count > max(counts.total() / 2, 1)
    }
    return [g for g in groups if g.stack.frames and usual.get(g.stage, g.stack) is not g.stack]
