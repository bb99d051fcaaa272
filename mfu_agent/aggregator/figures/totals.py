"""Adds up an attempt's ranks into the run's totals and counters."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TypeAlias

from mfu_agent.aggregator.figures.sums import Sums
from mfu_agent.aggregator.state.rank import Rank
from mfu_agent.wire import pb

# Amounts by name and label, which add up over attempts: ("phase", "eval"), ("tokens", "").
Tally: TypeAlias = dict[tuple[str, str], float]
_MAX_PHASES = 64


def count_work(totals: Sequence[Sums] | Sequence[pb.Totals], world: int, whole: bool) -> Tally:
    """Steps, tokens and model FLOPs. With `whole`, each rank reports the whole run's."""
    tally: Tally = {}
    for name in ("steps", "dropped_steps", "tokens", "model_flops"):
        values = map(attrgetter(name), totals)
        if whole or name.endswith("steps"):
            tally[name, ""] = max(values, default=0)
        else:
            tally[name, ""] = math.fsum(values) / world
    return tally


def count_time(lead: Rank, since: pb.Totals) -> Tally:
    """Step lengths and phases, which one rank gives for all."""
    now = lead.totals
    tally: Tally = {
        ("step_seconds", ""): now.step_seconds - since.step_seconds,
        ("wall_seconds", ""): now.wall_seconds - since.wall_seconds,
    }
    before = dict(enumerate(since.step_counts))
    for index, count in enumerate(now.step_counts):
        tally["step_count", str(index)] = count - before.get(index, 0)
    for name, seconds in now.phase_seconds.items():
        tally["phase", name] = seconds - since.phase_seconds.get(name, 0.0)
    return tally


def add_up(tallies: Iterable[Tally]) -> Tally:
    total: Tally = {}
    phases = 0
    for tally in tallies:
        for key, value in tally.items():
            if key[0] == "phase" and key not in total:
                phases += 1
                key = key if phases <= _MAX_PHASES else ("phase", "other")
            total[key] = total.get(key, 0) + value
    return total


def raise_to(counters: Tally, values: Tally) -> None:
    """A counter that fell would be taken for one that was reset."""
    for key, value in values.items():
        if key in counters or key[0] != "phase" or len(counters) < 2 * _MAX_PHASES:
            counters[key] = max(counters.get(key, 0), value)
