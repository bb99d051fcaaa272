"""Follows who waits for whom, across process groups, to the ranks that wait for nobody.

It goes by what each rank has finished. A host runs ahead, so what it has queued shows little.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

from mfu_agent.profiles.dumps.progress import UNKNOWN, Operation, Progress

# A rank has not finished what its peers have; has not queued what they wait in; has left no dump;
# is in another collective than they are; is in it with all of them; or waits in a circle.
Kind = Literal["stuck", "absent", "no_dump", "mismatch", "together", "circle"]
Collective = tuple[str, int]  # Its group and its number.


class Fault(NamedTuple):
    kind: Kind
    name: str  # Of the operation.
    number: int  # 0 for a send or a receive, which its two ranks number differently.
    group: str  # Its title.
    ranks: tuple[int, ...]


class Blame(NamedTuple):
    faults: list[Fault]
    waiting: set[int]  # Every other rank that has an unfinished operation.
    without_dump: set[int]

    @property
    def ranks(self) -> list[int]:
        return sorted(rank for fault in self.faults for rank in fault.ranks)


def find_blame(dumps: Mapping[int, Progress], world: Collection[int]) -> Blame:
    graph = _WaitGraph(dumps, set(world) - dumps.keys())
    ranks = defaultdict[tuple[Kind, str, int, str], list[int]](list)
    for rank, (kind, operation) in sorted((graph.find_roots() or graph.find_circles()).items()):
        name, number = operation.name, 0 if operation.is_transfer else operation.number
        if kind == "mismatch" and operation.elements > 0:
            name += f" of {operation.elements:,} elements"
        ranks[kind, name, number, graph.titles[operation.group]].append(rank)
    faults = [Fault(*key, tuple(own)) for key, own in ranks.items()]
    named = {rank for fault in faults for rank in fault.ranks}
    return Blame(faults, graph.fronts.keys() - named, graph.without_dump)


class _WaitGraph:
    """A rank waits in its front operation, for the ranks that have not come to it."""

    def __init__(self, dumps: Mapping[int, Progress], without_dump: set[int]) -> None:
        self._dumps, self.without_dump = dumps, without_dump
        self._members = defaultdict[str, list[int]](list)  # Those that have a dump.
        self.titles: dict[str, str] = {}
        self._mixed: set[str] = set()  # The groups that sends and receives use too.
        for rank, progress in dumps.items():
            for key, group in progress.groups.items():
                self._members[key].append(rank)
                self.titles[key] = group.title
                if group.has_transfers:
                    self._mixed.add(key)
        self._furthest = {
            key: max(self._finished(rank, key) for rank in members)
            for key, members in self._members.items()
        }
        self.fronts = {rank: self._find_front(own) for rank, own in dumps.items() if own.pending}
        self._inside = defaultdict[Collective, list[int]](list)
        for rank, front in self.fronts.items():
            if not front.is_transfer:
                self._inside[front.group, front.number].append(rank)
        self._late = {one: self._find_late(one) for one in self._inside}
        self._started = {(one.group, one.number) for one in self.fronts.values() if one.has_started}

    def find_roots(self) -> dict[int, tuple[Kind, Operation]]:
        roots: dict[int, tuple[Kind, Operation]] = {}
        for ranks in self._parties():
            first = self.fronts[ranks[0]]
            awaited = self._awaited(ranks[0])
            for rank in awaited - self.fronts.keys():
                if rank not in roots or roots[rank][1].is_transfer:  # A collective says more.
                    roots[rank] = "absent" if rank in self._dumps else "no_dump", first
            if stuck := [rank for rank in ranks if self._is_stuck(rank, bool(awaited))]:
                roots.update({rank: ("stuck", self.fronts[rank]) for rank in stuck})
            elif odd := self._find_odd(ranks):
                roots.update({rank: ("mismatch", self.fronts[rank]) for rank in odd})
            elif not awaited:
                roots.update(dict.fromkeys(ranks, ("together", first)))
        return {**dict(self._find_idle()), **roots}

    def _find_idle(self) -> Iterator[tuple[int, tuple[Kind, Operation]]]:
        """Ranks with nothing to finish, which others will wait for once they are past the front."""
        pending = {one for progress in self._dumps.values() for one in progress.pending}
        for one in sorted(pending, key=lambda one: (not one.is_transfer, -one.number, one)):
            ranks = {one.peer} if one.is_transfer else set(self._members[one.group])
            for rank in (ranks & self._dumps.keys()) - self.fronts.keys():
                if one.is_transfer or self._finished(rank, one.group) < one.number:
                    yield rank, ("absent", one)

    def find_circles(self) -> dict[int, tuple[Kind, Operation]]:
        """What is left once every rank that nobody waits for has been taken away, in turn."""
        left = dict(self.fronts)
        while True:
            waiters = (next(filter(left.__contains__, ranks), None) for ranks in self._parties())
            awaited = set[int]().union(*(self._awaited(r) for r in waiters if r is not None))
            if awaited >= left.keys():
                return {rank: ("circle", front) for rank, front in left.items()}
            left = {rank: front for rank, front in left.items() if rank in awaited}

    def _parties(self) -> Iterator[list[int]]:
        """The ranks that wait in one collective, or one rank in its sends and receives."""
        yield from self._inside.values()
        yield from ([rank] for rank, front in self.fronts.items() if front.is_transfer)

    def _finished(self, rank: int, key: str) -> int:
        group = self._dumps[rank].groups[key]
        return (
            group.counted
            if group.finished == UNKNOWN and key not in self._mixed
            else group.finished
        )

    def _find_front(self, progress: Progress) -> Operation:
        """A record that stopped with its GPU may begin with anything, so overtaken ones count."""
        leads = {one: self._lead(one) for one in progress.pending if one.needs_everyone}
        overtaken = (one for one, lead in leads.items() if lead >= 0)
        return max(overtaken, key=leads.__getitem__, default=progress.pending[0])

    def _lead(self, operation: Operation) -> int:
        """How many later collectives a peer has finished. Negative if none has finished it."""
        return self._furthest[operation.group] - operation.number

    def _find_late(self, collective: Collective) -> set[int]:
        (key, number), inside = collective, set(self._inside[collective])
        members = self._members[key]
        late = {r for r in members if r not in inside and self._finished(r, key) < number}
        group = self._dumps[min(inside)].groups[key]
        if late or len(members) >= group.size > 0:
            return late
        # Gloo's dumps do not list a group's members, and a report lists those of a small one.
        idle = set() if group.size else self._dumps.keys() - self.fronts.keys()
        return set(group.members or self.without_dump | idle) - set(members)

    def _awaited(self, rank: int) -> set[int]:
        front = self.fronts[rank]
        if not front.is_transfer:
            return self._late[front.group, front.number]
        return {
            own.peer
            for own in self._batch(rank)
            if not any(
                (other.group, other.peer) == (own.group, rank) and other.name != own.name
                for other in self._batch(own.peer)
            )
        } - {UNKNOWN}

    def _batch(self, rank: int) -> list[Operation]:
        """The sends and receives at a rank's front."""
        if (front := self.fronts.get(rank)) is None or not front.is_transfer:
            return []
        pending = self._dumps[rank].pending
        return [
            o
            for o in pending
            if o.is_transfer and (o.group, o.number) == (front.group, front.number)
        ]

    def _is_stuck(self, rank: int, are_some_late: bool) -> bool:
        """A rank that dies inside a collective can let some of its peers finish, and not others."""
        front = self.fronts[rank]
        if front.is_transfer:
            return False
        if not front.has_started and (front.group, front.number) in self._started:
            return True
        lead = self._lead(front)
        return (lead > 0 and front.needs_everyone) or (lead >= 0 and not are_some_late)

    def _find_odd(self, ranks: list[int]) -> list[int]:
        """Those in another collective than most, or all of them where no side is the larger."""
        sorts = {rank: (self.fronts[rank].name, self.fronts[rank].elements) for rank in ranks}
        [(usual, count)] = Counter(sorts.values()).most_common(1)
        return [rank for rank in ranks if sorts[rank] != usual or 2 * count <= len(ranks)]
