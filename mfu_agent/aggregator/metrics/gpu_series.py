"""The per-GPU series, written as text: at 16,384 GPUs that is ten times faster than objects."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping

from mfu_agent.aggregator.rank import Rank
from mfu_agent.aggregator.run import Run
from mfu_agent.wire.vocabulary import REASONS

WORST_GPUS = 32
_READINGS = ("sm_clock_hertz", "power_watts", "power_limit_watts", "temperature_celsius")


def shown_ranks(run: Run, per_gpu_ranks: int) -> list[Rank]:
    attempt = run.current
    ranks = [] if attempt.ended_at else [*attempt.census.running, *attempt.census.starting]
    if attempt.world_size <= per_gpu_ranks:
        return ranks
    throttled = attempt.examiner.throttled
    return heapq.nsmallest(
        WORST_GPUS, ranks, key=lambda rank: (rank.number not in throttled, rank.boost_ratio or 9)
    )


def write_gpus(run: Run, ranks: Iterable[Rank], lines: Mapping[str, list[str]]) -> None:
    """Adds to `lines`, which holds each metric's."""
    throttled = run.current.examiner.throttled
    readings = [(name, f"mfu_gpu_{name}", lines[f"mfu_gpu_{name}"]) for name in _READINGS]

    def write(name: str, labels: str, value: float) -> None:
        lines[name].append(f"{name}{{{labels}}} {value!r}\n")

    for rank in ranks:
        gpu, profile, offset = rank.gpu, rank.profile, rank.offset
        if rank.labels is None:
            rank.labels = (
                f'UUID="{_escape(profile.gpu_uuid)}",hostname="{_escape(rank.hostname)}",'
                f'rank="{rank.number}",run="{_escape(run.name)}"'
            )
        labels = rank.labels
        for field, name, out in readings:
            value = getattr(gpu, field)
            if value or gpu.HasField(field):
                out.append(f"{name}{{{labels}}} {value!r}\n")
        if profile.boost_hertz:
            write("mfu_gpu_boost_clock_hertz", labels, profile.boost_hertz)
        if (ratio := rank.boost_ratio) is not None:
            write("mfu_gpu_boost_ratio", labels, ratio)
        if joules := rank.sums.energy_joules:
            write("mfu_gpu_energy_joules_total", labels, joules - offset.energy_joules)
        before = offset.throttle_seconds
        for bit, seconds in enumerate(rank.totals.throttle_seconds[: len(REASONS)]):
            if seconds:
                seconds -= before[bit] if bit < len(before) else 0.0
                write(
                    "mfu_gpu_throttle_seconds_total", f'{labels},reason="{REASONS[bit]}"', seconds
                )
        if rank.number in throttled:
            write("mfu_gpu_throttled", f'{labels},reason="{throttled[rank.number].reason}"', 1.0)


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n").replace('"', '\\"')
