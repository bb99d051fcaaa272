"""What a finding is, what detectors see, and the hysteresis that they share."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from mfu_agent.aggregator.figures.ratios import Figures
from mfu_agent.aggregator.figures.sums import Sums
from mfu_agent.aggregator.state.endings import Verdict
from mfu_agent.aggregator.state.rank import Rank
from mfu_agent.aggregator.state.rank_groups import Census

SEVERITIES = ("critical", "warning", "info")
KINDS = (  # Causes come before their effects.
    *("gpu_lost", "rank_lost", "stalled", "throttled", "straggler", "precision_fallback"),
    *("mfu_drop", "goodput_drop", "implausible_mfu", "token_mismatch", "mfu_unavailable"),
    *("duplicate_run", "agent_unreachable", "ranks_missing", "steps_dropped"),
)


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str
    message: str
    ranks: tuple[int, ...] = ()
    hostname: str = ""  # With the kind, it tells a run's findings apart.
    uuids: tuple[str, ...] = ()
    reason: str = ""  # A word from a short list, fit for a label.
    cost: float | None = None  # The share of throughput that it takes.
    opened_at: float = 0.0
    recovered: tuple[tuple[int, str], ...] = ()  # Ranks that it named earlier, with their UUIDs.

    def order(self) -> tuple[int, int, str]:
        return SEVERITIES.index(self.severity), KINDS.index(self.kind), self.hostname

    def ever_named(self) -> list[tuple[int, str]]:
        uuids = self.uuids or ("",) * len(self.ranks)
        return sorted((*zip(self.ranks, uuids, strict=True), *self.recovered))

    def continuing(self, old: Finding) -> Finding:
        """As severe as `old`, and with its ranks in mind: a change of labels is a new page."""
        ranks = set(self.ranks)
        return replace(
            self,
            severity=min(self.severity, old.severity, key=SEVERITIES.index),
            recovered=tuple(gpu for gpu in old.ever_named() if gpu[0] not in ranks),
        )


@dataclass(frozen=True)
class Scene:
    """An attempt at one moment."""

    run: str
    now: float
    interval_seconds: float
    census: Census
    lead: Rank
    sums: Sums  # All ranks together, since this aggregator has known them.
    figures: Figures
    verdict: Verdict | None
    twins: Sequence[str]


K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Latch(Generic[K, V]):
    """Holds a key from when it has been seen for a while until it has been gone for a while."""

    def __init__(self, open_seconds: float, clear_seconds: float) -> None:
        self.held: dict[K, V] = {}  # With the newest value seen.
        self.first_seen: dict[K, float] = {}
        self._last_seen: dict[K, float] = {}
        self._open_seconds, self._clear_seconds = open_seconds, clear_seconds

    def update(self, seen: Mapping[K, V], now: float) -> dict[K, V]:
        for key, value in seen.items():
            self._last_seen[key] = now
            if now - self.first_seen.setdefault(key, now) >= self._open_seconds:
                self.held[key] = value
        for key in self.first_seen.keys() - seen.keys():
            if key not in self.held or now - self._last_seen[key] >= self._clear_seconds:
                del self.first_seen[key], self._last_seen[key]
                self.held.pop(key, None)
        return self.held


def about(
    kind: str, severity: str, message: str, ranks: Sequence[Rank], reason: str = ""
) -> Finding:
    """A finding about some ranks, with their host if they share one."""
    hosts = {rank.hostname for rank in ranks}
    return Finding(
        *(kind, severity, message, tuple(rank.number for rank in ranks)),
        hostname=hosts.pop() if len(hosts) == 1 else "",
        uuids=tuple(rank.profile.gpu_uuid for rank in ranks),
        reason=reason,
    )


def name_ranks(numbers: Iterable[int], most: int = 6) -> str:
    """Such as "rank 3" or "ranks 0-3, 8"."""
    ordered = sorted(numbers)
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:most])
    more = sum(b - a + 1 for a, b in runs[most:])
    return f"rank{'s' * (len(ordered) > 1)} {text}{f' and {more} more' if more else ''}"


def name_with_hosts(ranks: Sequence[Rank]) -> str:
    hosts = sorted({rank.hostname for rank in ranks})
    where = ", ".join(hosts[:3]) + (f" and {len(hosts) - 3} more" if len(hosts) > 3 else "")
    return f"{name_ranks(rank.number for rank in ranks)} ({where})"


def duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{seconds:.3g} s"
