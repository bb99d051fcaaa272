"""Lines the ranks' collectives up, to tell moving data from waiting for a later rank.

No rank can finish a collective before the last has joined it. So the shortest time that any rank
spent in it was spent moving data, and the others' extra time was a wait for that rank.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from mfu_agent.profiles.account.collectives import Route, Series
from mfu_agent.profiles.account.intervals import length
from mfu_agent.profiles.account.rank import RankAccount

_MAX_SHIFT, _COMPARED = 100, 48  # Collectives.
# In microseconds: how steadily two ranks' collectives must end together, and how close those
# ends must be where there are too few collectives to show a difference of clocks.
_STEADY, _CLOSE = 300.0, 5000.0
_LEAST_LATE_SHARE = 0.02
_PIPELINE = re.compile(r"pipeline|(^|_)pp($|_)", re.IGNORECASE)
_POINT_TO_POINT = "send and receive"


@dataclass
class Traffic:
    """Of one kind in groups of one description, over all ranks. Times are in microseconds."""

    calls: int = 0
    moving: float = 0.0
    waiting: float = 0.0
    unsplit: float = 0.0  # No peer's file has these collectives.
    bus_bytes: float = 0.0
    bus_time: float = 0.0
    sized_calls: int = 0
    sized_bytes: float = 0.0
    shortest_time: float = 0.0
    is_bubble: bool = False

    @property
    def exposed(self) -> float:
        return self.moving + self.waiting + self.unsplit


class _Member(NamedTuple):
    account: RankAccount
    series: Series
    shift: int = 0  # Added to a collective's place here, it gives the place in the first member's.


class Communication:
    def __init__(self) -> None:
        self.traffic = defaultdict[tuple[str, str], Traffic](Traffic)
        # By rank: its exposed time in each part of the account, and the waits that it has caused.
        self.parts = defaultdict[int | None, dict[str, float]](lambda: defaultdict(float))
        self.caused = defaultdict[int | None, float](float)
        self.has_unmatched_peers = False

    def late_ranks(self, accounts: Sequence[RankAccount]) -> list[int]:
        """A rank that is late only because it has waited itself, or by chance, is none."""
        net = {r: caused - self.parts[r]["waiting"] for r, caused in self.caused.items()}
        periods = sum(one.period.end - one.period.start for one in accounts)
        least = max(_LEAST_LATE_SHARE * periods, max(net.values(), default=0.0) / 3)
        return [rank or 0 for rank in sorted(net, key=lambda r: -net[r]) if net[rank] >= least]


def compare_ranks(accounts: Sequence[RankAccount]) -> Communication:
    result, members = Communication(), defaultdict(list)
    for account in accounts:
        for route, series in account.collectives.items():
            members[route].append(_Member(account, series))
    for route, own in members.items():
        while own:
            first, lined_up, others = own[0], own[:1], []
            for member in own[1:]:
                shift = None if route.kind == _POINT_TO_POINT else _find_shift(first, member, route)
                if shift is None:
                    others.append(member)
                else:
                    lined_up.append(member._replace(shift=shift))
            _book(result, route, lined_up)
            result.has_unmatched_peers |= bool(others) and route.kind != _POINT_TO_POINT
            # Files that name no groups may hold several. A few tries find those.
            for member in others if len(lined_up) == 1 and len(others) > 8 else ():
                _book(result, route, [member])
            own = [] if len(lined_up) == 1 and len(others) > 8 else others
    return result


def _find_shift(first: _Member, other: _Member, route: Route) -> int | None:
    """Ranks begin and end their traces at different points. Hosts' clocks may differ too."""
    ours, theirs = first.series, other.series
    if min(ours.sequences[-1], theirs.sequences[-1]) >= 0:
        places = {number: place for place, number in enumerate(ours.sequences)}
        common = ((places[n], place) for place, n in enumerate(theirs.sequences) if n in places)
        return next((here - there for here, there in common), None)
    clocks, best = other.account.clock_base - first.account.clock_base, None
    from_the_end = len(ours.ends) - len(theirs.ends)
    for shift in sorted(
        range(from_the_end - _MAX_SHIFT, from_the_end + _MAX_SHIFT),
        key=lambda s: abs(s - from_the_end),
    ):
        places_there = range(max(-shift, 0), min(len(theirs.ends), len(ours.ends) - shift))
        pairs = [(place + shift, place) for place in places_there[-_COMPARED:]]
        if 2 * len(places_there) <= min(len(ours.ends), len(theirs.ends)):
            continue
        sizes = ((ours.sizes[here], theirs.sizes[there]) for here, there in pairs)
        if "all-to-all" not in route.kind and any(a and b and a != b for a, b in sizes):
            continue
        offsets = [theirs.ends[there] + clocks - ours.ends[here] for here, there in pairs]
        usual = median(offsets)
        spread = median(abs(offset - usual) for offset in offsets)
        if spread <= _STEADY and abs(usual) <= _STEADY:
            return shift
        if spread <= _STEADY and (len(pairs) > 3 or abs(usual) <= _CLOSE):
            best = min(best or (spread, shift), (spread, shift))
    return best and best[1]


def _book(result: Communication, route: Route, members: list[_Member]) -> None:
    traffic = result.traffic[route.description, route.kind]
    frameworks = members[0].account.frameworks
    is_unnamed_stage = route.description in ("", "default_pg") and {"pipeline", "Megatron"} & {
        *frameworks
    }
    is_pipeline = _PIPELINE.search(route.description) or is_unnamed_stage
    traffic.is_bubble = bool(is_pipeline) and route.kind.startswith("send")
    for joined in _join(members):
        times = [member.series.ends[at] - member.series.starts[at] for member, at in joined]
        shortest = min(times)
        latest = joined[times.index(shortest)][0].account.file.rank
        # Ranks start their profilers at different times, and the first collectives wait for all.
        is_first = any(_is_first(member, at) for member, at in joined)
        for member, at in joined:
            series, period = member.series, member.account.period
            own = result.parts[member.account.file.rank]
            exposed, joined_at = list(series.exposed(at)), series.ends[at] - shortest
            waited = length(
                (start, min(end, joined_at)) for start, end in exposed if start < joined_at
            )
            rest = length(exposed) - waited
            if traffic.is_bubble or len(joined) == 1:
                part = "pipeline_bubble" if traffic.is_bubble else "communication"
                own[part] += waited + rest
                traffic.unsplit += waited + rest
            else:
                own["moving"] += rest
                own["profiler" if is_first else "waiting"] += waited
                traffic.moving += rest
                caused = 0.0 if is_first else waited
                traffic.waiting += caused
                result.caused[latest] += caused
            if period.start <= series.starts[at] < period.end:
                _count(traffic, route, member, series.sizes[at], shortest)


def _is_first(member: _Member, place: int) -> bool:
    if not member.account.period.has_first_step:
        return False
    all_met_at = min(series.ends[0] for series in member.account.collectives.values())
    return member.series.starts[place] < all_met_at


def _join(members: list[_Member]) -> Iterator[list[tuple[_Member, int]]]:
    """Each collective, with its place in each rank that has it."""
    first = min(member.shift for member in members)
    for place in range(first, max(member.shift + len(member.series.ends) for member in members)):
        found = [(m, place - m.shift) for m in members if 0 <= place - m.shift < len(m.series.ends)]
        if found:
            yield found


def _count(traffic: Traffic, route: Route, member: _Member, size: float, shortest: float) -> None:
    """Bus bandwidth is as NCCL's tests define it."""
    traffic.calls += 1
    traffic.shortest_time += shortest
    ranks = route.size or member.account.file.world_size or 0
    if size and ranks > 1:
        factors = {"all-reduce": 2 * (ranks - 1) / ranks, "broadcast": 1, _POINT_TO_POINT: 1}
        traffic.bus_bytes += size * factors.get(route.kind, (ranks - 1) / ranks)
        traffic.bus_time += shortest
        traffic.sized_calls += 1
        traffic.sized_bytes += size
