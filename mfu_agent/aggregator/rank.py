"""The newest state of one rank."""

from __future__ import annotations

from dataclasses import dataclass

from mfu_agent.aggregator.checks import check_lists, check_numbers, check_profile, check_state
from mfu_agent.aggregator.sums import Sums, read_sums
from mfu_agent.wire import pb

_IMPOSSIBLE = "a total is negative, not finite, or smaller than before"


@dataclass(frozen=True)
class Departure:
    kind: int  # An EndingKind, or VANISHED.
    detail: str
    time: float


VANISHED = -1  # The agent went too, and so said nothing.


class Rank:
    """Times are on the aggregator's monotonic clock."""

    __slots__ = (
        *("activity", "closed_at", "departure", "gpu", "heard_at", "hostname", "identity"),
        *("labels", "last_added", "number", "offset", "profile", "sequence", "streams"),
        *("sums", "totals"),
    )  # fmt: skip

    def __init__(self, first: pb.ReportRequest, now: float) -> None:
        """Starts from what earlier aggregators acknowledged. Raises RefusedError."""
        self.identity, self.profile = first.identity, first.profile
        self.number, self.hostname = first.identity.rank, first.identity.hostname
        self.offset = self.totals = first.acknowledged
        self.sums = read_sums(self.offset)
        check_numbers(self.sums, _IMPOSSIBLE)
        check_lists(self.offset, pb.Totals())
        self.gpu, self.activity = first.gpu, first.activity
        self.last_added = Sums()  # By the newest report that brought steps.
        self.sequence = -1
        self.streams = 0
        self.heard_at = now
        self.closed_at: float | None = None
        self.departure: Departure | None = None
        self.labels: str | None = None  # Its label text in /metrics, kept between scrapes.

    def take(self, report: pb.ReportRequest, now: float) -> Sums | None:
        """Returns what the report adds, or None if it is an old one. Raises RefusedError."""
        if report.sequence <= self.sequence:
            self.heard_at = now
            return None
        totals = report.totals
        sums = read_sums(totals)
        added = sums.since(self.sums)
        check_numbers(added, _IMPOSSIBLE)
        check_lists(totals, self.totals)
        check_state(report)
        if report.HasField("profile"):
            check_profile(report.profile)
            self.profile, self.labels = report.profile, None
        self.sequence, self.heard_at = report.sequence, now
        self.totals, self.sums, self.gpu, self.activity = totals, sums, report.gpu, report.activity
        if added.steps:
            self.last_added = added
        if self.departure is None and report.HasField("ending"):
            ending = report.ending
            self.departure = Departure(ending.kind, ending.detail, now - ending.age_seconds)
        return added

    def is_silent(self, now: float, interval_seconds: float) -> bool:
        """Its agent can't be reached, and never said that the trainer ended."""
        if self.departure is not None:
            return False
        closed = self.closed_at is not None and now - self.closed_at > 5 + interval_seconds
        return closed or now - self.heard_at > 10 + 3 * interval_seconds

    @property
    def tensor_clock_hz(self) -> float:
        """The clock of its recent steps, as far as tensor cores gain from it. 0 if unknown."""
        clock, cap = self.gpu.step_clock_hertz, self.profile.tensor_cap_hertz
        return cap if 0 < cap < clock else clock

    @property
    def reports_whole_batch(self) -> bool:
        profile = self.profile
        return profile.global_scope or profile.model_parallel_size >= self.identity.world_size

    @property
    def boost_ratio(self) -> float | None:
        clock, boost = self.gpu.step_clock_hertz, self.profile.boost_hertz
        return clock / boost if clock and boost else None

    def describe(self) -> str:
        parts = (f"rank {self.number}", self.hostname, self.profile.gpu_uuid)
        return ", ".join(part for part in parts if part)
