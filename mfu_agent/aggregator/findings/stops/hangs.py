"""Groups the stacks of paused ranks, and tells the ranks that wait from those they wait for."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mfu_agent.aggregator.state.rank import Rank
from mfu_agent.aggregator.state.symptoms import Pause, Stack

_SUREST_WORK = ("compile", "io", "gpu", "cpu")


class StackGroup(NamedTuple):
    """The ranks of one pipeline stage that are in the same place, and in the same state."""

    stage: int
    stack: Stack
    state: str
    gpu_state: str
    ranks: list[Rank]
    pauses: list[Pause]

    @property
    def is_waiting(self) -> bool:
        """Under NCCL a host waits at any later line, so there only its GPU shows the wait."""
        is_held = self.state in ("stopped", "disk", "spinning")
        return not is_held and (bool(self.stack.collective) or self.gpu_state == "waiting")

    @property
    def is_known(self) -> bool:
        """Whether anything shows where its ranks are."""
        return bool(self.stack.frames or self.gpu_state or self.state)


@dataclass(frozen=True)
class Hang:
    blamed: Sequence[StackGroup]  # Empty if nothing sets any rank apart.
    others: Sequence[StackGroup]  # The largest comes first.
    is_mismatch: bool = False  # The blamed ranks wait too, but not where their peers do.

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
        if any(p.work and p.unmoved_seconds < within_seconds for g in groups for p in g.pauses):
            seen.add("cpu")
        return next((work for work in _SUREST_WORK if work in seen), None if seen else "")


def find_hang(ranks: Sequence[Rank]) -> Hang | None:
    """None unless some rank's agent has looked at its trainer."""
    by_place: dict[tuple[int, Stack, str, str], StackGroup] = {}
    for rank in ranks:
        if pause := rank.pause:
            key = (rank.peer_key.pipeline_stage, pause.stack, pause.state, pause.gpu_state)
            group = by_place.get(key) or by_place.setdefault(key, StackGroup(*key, [], []))
            group.ranks.append(rank)
            group.pauses.append(pause)
    if not by_place:
        return None
    groups = sorted(by_place.values(), key=lambda group: (-len(group.ranks), group.ranks[0].number))
    blamed, is_mismatch = _choose(groups, is_alone=len(ranks) == 1)
    chosen = set(map(id, blamed))
    return Hang(blamed, [group for group in groups if id(group) not in chosen], is_mismatch)


def _choose(groups: list[StackGroup], is_alone: bool) -> tuple[list[StackGroup], bool]:
    """The groups to blame, by the surest evidence, and whether they are in a wrong collective."""
    if stopped := [group for group in groups if group.state == "stopped"]:
        return stopped, False
    known = [group for group in groups if group.is_known]
    outside = [group for group in known if not group.is_waiting]
    if is_alone:
        return outside, False
    if outside and len(outside) < len(known):
        # Several ranks that stand at one line may wait there in a way that no frame shows.
        return _find_minorities(outside) or outside, False
    if outside:
        held = [group for group in outside if group.state]
        return _find_minorities(outside) or (held if len(held) < len(groups) else []), False
    # A rank whose stack can't be read may be the one that all the others wait for.
    if len(known) < len(groups):
        return [], False
    idle = [group for group in known if group.gpu_state == "idle"]
    if idle and len(idle) < len(known):
        return idle, len({group.stack for group in known}) > 1
    if minorities := _find_minorities(known):
        return minorities, True
    # With no majority, as between two ranks, either side may be the one in the wrong collective.
    stacks = Counter(stage for stage, _ in {(g.stage, g.stack) for g in known if g.stack.frames})
    tied = [group for group in known if stacks[group.stage] > 1]
    # A rank that has ended a step in which its peers still wait has left a collective out.
    oldest = min((group.ranks[0].sums.steps for group in tied), default=0)
    return [group for group in tied if group.ranks[0].sums.steps > oldest] or tied, bool(tied)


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
