"""The per-GPU series, written as text: at 16,384 GPUs that is ten times faster than objects."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from operator import attrgetter

from mfu_agent.aggregator.state.rank import Rank
from mfu_agent.aggregator.state.run import Run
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


def write_gpus(run: Run, ranks: Sequence[Rank], lines: dict[str, list[str]]) -> None:
    """Adds to `lines`, which holds each metric's."""

    def write(name: str, series: Iterable[tuple[str, float]]) -> None:
        lines[name] += ["".join([f"{name}{{{labels}}} {value:.13g}\n" for labels, value in series])]

    for rank in ranks:
        if not rank.labels:
            rank.labels = (
                f'UUID="{_escape(rank.profile.gpu_uuid)}",hostname="{_escape(rank.hostname)}",'
                f'rank="{rank.number}",run="{_escape(run.name)}"'
            )
    gpus = [(rank.labels, rank.gpu) for rank in ranks]
    for field in _READINGS:
        read = attrgetter(field)
        write(
            f"mfu_gpu_{field}",
            ((n, v) for n, gpu in gpus if (v := read(gpu)) or gpu.HasField(field)),
        )
    write("mfu_gpu_boost_clock_hertz", ((r.labels, r.boost_hz) for r in ranks if r.boost_hz))
    write("mfu_gpu_boost_ratio", ((r.labels, r.boost_ratio) for r in ranks if r.boost_ratio))
    energies = ((r, joules) for r in ranks if (joules := r.sums.energy_joules))
    write(
        "mfu_gpu_energy_joules_total", ((r.labels, j - r.offset.energy_joules) for r, j in energies)
    )
    write("mfu_gpu_throttle_seconds_total", _throttle_seconds(ranks))
    throttled = run.current.examiner.throttled
    slow = (rank for rank in ranks if rank.number in throttled)
    write(
        "mfu_gpu_throttled",
        ((f'{r.labels},reason="{throttled[r.number].reason}"', 1) for r in slow),
    )


def _throttle_seconds(ranks: Iterable[Rank]) -> Iterator[tuple[str, float]]:
    for rank in ranks:
        now, before = rank.throttle_seconds, rank.throttle_offsets
        for bit in compress(range(len(REASONS)), now):
            seconds = now[bit] - before[bit] if bit < len(before) else now[bit]
            yield f'{rank.labels},reason="{REASONS[bit]}"', seconds


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace("\n", "\\n").replace('"', '\\"')
