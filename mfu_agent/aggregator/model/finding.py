"""A finding, and the phrases that messages share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from mfu_agent.aggregator.model.rank import Rank
from mfu_agent.wording.numbers import name_ranks

SEVERITIES = ("critical", "warning", "info")
LEAST_COST = 0.03  # A smaller share of throughput is worth no advice.
Blame = Literal["code", "node", "unknown"]  # Whether to fix the job or to drain the node.


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str
    message: str
    ranks: tuple[int, ...] = ()
    hostname: str = ""  # Empty unless all its ranks are on one host.
    uuids: tuple[str, ...] = ()
    reason: str = ""  # A word from a short list, fit for a label.
    cost: float | None = None  # The share of throughput that it takes.
    most_cost: float = 1.0  # The most that it could take, for when the cost can't be measured.
    opened_at: float = 0.0  # A detector sets this only for a finding that it carries on.
    grew_at: float = 0.0  # When the fault was first seen, or last grew. 0 stands for `opened_at`.
    recovered: tuple[tuple[int, str], ...] = ()  # Ranks that it named earlier, with their UUIDs.
    advice: str = ""  # What to do about it, in whole sentences.
    seen: str = ""  # The sentence of its message that a verdict needs too.
    blame: Blame = "unknown"
    outside_ratio: float = 0.0  # The share of its cost that lowers goodput, and not MFU.
    phase: str = ""  # The phase of the loss breakdown that its cost lies in, if any.

    @property
    def price(self) -> float:
        return self.most_cost if self.cost is None else self.cost

    def is_worse_than(self, other: Finding) -> bool:
        return SEVERITIES.index(self.severity) < SEVERITIES.index(other.severity)

    def ever_named(self) -> list[tuple[int, str]]:
        uuids = self.uuids or ("",) * len(self.ranks)
        return sorted((*zip(self.ranks, uuids, strict=True), *self.recovered))

    def continuing(self, old: Finding) -> Finding:
        """Keeps the severity and the ranks of `old`, because a change of labels pages again."""
        ranks = set(self.ranks)
        return replace(
            self,
            severity=min(self.severity, old.severity, key=SEVERITIES.index),
            recovered=tuple((rank, uuid) for rank, uuid in old.ever_named() if rank not in ranks),
        )


def finding_for_ranks(
    kind: str, severity: str, message: str, ranks: Sequence[Rank], reason: str = ""
) -> Finding:
    """A finding about some ranks, with their host if they share one."""
    hosts = {rank.hostname for rank in ranks}
    hostname = hosts.pop() if len(hosts) == 1 else ""
    uuids = tuple(rank.profile.gpu_uuid for rank in ranks)
    return Finding(kind, severity, message, tuple(r.number for r in ranks), hostname, uuids, reason)


def name_with_hosts(ranks: Sequence[Rank]) -> str:
    hosts = sorted({rank.hostname for rank in ranks})
    where = ", ".join(hosts[:3]) + (f" and {len(hosts) - 3} more" if len(hosts) > 3 else "")
    return f"{name_ranks(rank.number for rank in ranks)} ({where})"
