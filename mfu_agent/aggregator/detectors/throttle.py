"""Finds the GPUs whose clocks are held down, and tells them from a healthy power-capped fleet."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, median_high

from mfu_agent.aggregator.evidence.detector import AttemptSnapshot, Evidence
from mfu_agent.aggregator.evidence.slow_hosts import SlowRank, SlowRankDetector
from mfu_agent.aggregator.model.finding import Finding
from mfu_agent.aggregator.model.rank import PeerKey, Rank
from mfu_agent.settings.thresholds import Settings
from mfu_agent.wire.vocabulary import (
    AT_BOOST_RATIO,
    CLOCKS_SETTING,
    GPU_IDLE,
    HARDWARE_REASONS,
    POWER_CAP,
    SW_THERMAL,
    reason_names,
)

_SETTING_GAP = 0.03  # A setting that costs less is lost in the spread between healthy GPUs.
_BUSY_POWER = 0.92
_MEMORY_SECONDS = 60.0
_HYSTERESIS = 0.02
_HELD_GAP_RATIO = 0.6
_FULL_POWER = 0.95
_DIP_SECONDS = 18.0  # Under a power limit, a sound GPU's clock dips by 17% for up to 10 s.
_SMALL_BOARD_WATTS = 100.0  # A T4 or an L4 sustains about half its boost clock.
# The hardware's slowdown bit comes with the thermal and brake bits, which say more.
_MOST_SPECIFIC_FIRST = ("hw_thermal", "hw_power_brake", "sw_thermal", "hw_slowdown")
_LIMITS = ("clocks_setting", "power_cap", "board_limit", "reliability")
TITLES = {
    "hw_thermal": "GPU overheating",
    "sw_thermal": "GPU overheating",
    "hw_power_brake": "GPU braked by its power supply",
    "power_cap": "GPU held back by its power limit",
    "clocks_setting": "GPU held to a set clock",
}


@dataclass(frozen=True)
class _PeerGroup:
    """The awake GPUs of one model in one pipeline stage. Clocks and limits are medians."""

    size: int
    clock_hz: float
    shown_hz: float  # The clock as NVML gives it, without the tensor cores' cap.
    busy_clock_hz: float | None  # The clock when the GPUs were last under an even load.
    earlier_hz: float  # The clock of the last minute or so, or 0.
    swings: bool
    power_limit_watts: float
    mostly_set: bool
    mostly_limited: bool


class ThrottleDetector(SlowRankDetector):
    kind = "throttled"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, settings.throttle_seconds)
        self._busy_clocks: dict[PeerKey, tuple[float, float]] = {}  # clock, when
        self._last_clocks: dict[PeerKey, tuple[float, float]] = {}  # clock, when it last moved

    def find(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        seen, step_seconds = {}, evidence.speed.usual_step_seconds()
        wait = 0.0  # The share of a step that the slowest clock would make the others wait.
        for peers in attempt.ranks.peers:
            awake = [rank for rank in peers if rank.tensor_clock_hz and not rank.reasons & GPU_IDLE]
            if not awake:
                continue
            group = self._summarise(awake, attempt.now)
            clocks = [rank.tensor_clock_hz for rank in awake]
            wait = max(wait, 1 - min(clocks) / fmean(clocks))
            clear_above = max(
                group.clock_hz * (1 - min(_SETTING_GAP, self.settings.throttle_peer_gap / 2)),
                awake[0].boost_hz * (self.settings.throttle_floor + _HYSTERESIS),
            )
            for rank in awake:
                suspect = rank.tensor_clock_hz < clear_above or rank.reasons & HARDWARE_REASONS
                if suspect and (slow := self._judge(rank, group, step_seconds)):
                    seen[rank.number] = slow
        if len(self._last_clocks) > len(attempt.ranks.stepped):  # Ranks have changed groups.
            keys = {rank.peer_key for rank in attempt.ranks.stepped}
            self._busy_clocks = {k: v for k, v in self._busy_clocks.items() if k in keys}
            self._last_clocks = {k: v for k, v in self._last_clocks.items() if k in keys}
        found = self.report(seen, evidence, attempt.now)
        yield from found
        advised = {rank for f in found if f.severity == "info" for rank in f.ranks}
        evidence.throttled = {n: s.reason for n, s in self.latch.held.items() if n not in advised}
        evidence.low_clock_ranks = self.latch.first_seen
        # When all GPUs slow down together none of them waits, however high the cost is.
        evidence.slow_shares["waiting"] = wait if self.cost is None else min(self.cost, 1.5 * wait)

    def _summarise(self, awake: Sequence[Rank], now: float) -> _PeerGroup:
        size = len(awake)
        clock = median_high([rank.tensor_clock_hz for rank in awake])
        sample = awake[:: size // 128 * 2 + 1]  # An odd stride meets each of a host's GPUs.
        limited = [
            rank
            for rank in sample
            if 0 < rank.signal("power_limit_watts") < rank.signal("default_power_limit_watts")
        ]

        # GPUs that wait for a slow rank draw less power and clock higher. A busy GPU can't be
        # compared with that clock, so the reference is updated only while the load is even.
        capped = [rank for rank in awake if rank.reasons & POWER_CAP]
        full_power = _BUSY_POWER * max([rank.power_watts for rank in capped], default=0.0)
        busy = [rank.tensor_clock_hz for rank in capped if rank.power_watts >= full_power]
        key = awake[0].peer_key
        remembered, then = self._busy_clocks.get(key, (None, now))
        if not capped or len(busy) > size / 2:
            even = median_high(busy) if busy else clock
            if remembered is not None:
                # Readings lag, so the reference follows them only slowly.
                even = remembered + (even - remembered) * min((now - then) / _MEMORY_SECONDS, 1)
            remembered = even
        if remembered is not None:
            self._busy_clocks[key] = (remembered, now)
        shown_hz = median_high([rank.step_clock_hz for rank in sample])
        return _PeerGroup(
            size=size,
            clock_hz=clock,
            shown_hz=shown_hz,
            earlier_hz=remembered or 0.0,
            swings=self._swings(key, shown_hz, now),
            busy_clock_hz=remembered and min(remembered, clock),
            power_limit_watts=median_high([rank.signal("power_limit_watts") for rank in sample]),
            mostly_set=sum(1 for rank in sample if _is_set(rank)) > len(sample) / 2,
            mostly_limited=len(limited) > len(sample) / 2,
        )

    def _swings(self, key: PeerKey, shown_hz: float, now: float) -> bool:
        """Whether the group's median clock has moved lately, as it does under a power limit."""
        last_hz, moved_at = self._last_clocks.get(key, (shown_hz, -math.inf))
        if not math.isclose(shown_hz, last_hz, rel_tol=1e-3):
            last_hz, moved_at = shown_hz, now
        self._last_clocks[key] = (last_hz, moved_at)
        return now - moved_at < _MEMORY_SECONDS

    def _judge(self, rank: Rank, group: _PeerGroup, step_seconds: float) -> SlowRank | None:
        settings, limit_watts = self.settings, rank.signal("power_limit_watts")
        clock, boost, reasons = rank.tensor_clock_hz, rank.boost_hz, rank.reasons
        # With no rated clock, the peers are the only measure.
        if clock >= (boost or group.clock_hz) * AT_BOOST_RATIO:
            return None
        # A healthy GPU touches its thermal limit now and then, and a reading can outlast that.
        if rank.warm_seconds < settings.throttle_seconds:
            reasons &= ~SW_THERMAL
        held, peer_gap = rank.number in self.latch.held, settings.throttle_peer_gap
        gap = 1 - clock / group.clock_hz
        behind = gap > _SETTING_GAP
        reference = group.busy_clock_hz if reasons & POWER_CAP else group.clock_hz
        names = reason_names(reasons)
        setting = next((name for name in _LIMITS if name in names), "")
        hardware, mild, delay_seconds = False, False, 0.0

        if reasons & HARDWARE_REASONS:
            reason = why = next(name for name in _MOST_SPECIFIC_FIRST if name in names)
            # The driver's own thermal regulation is ordinary, as long as the GPU keeps up.
            hardware = bool(reasons & HARDWARE_REASONS & ~SW_THERMAL) or gap > peer_gap
            mild = not hardware and not behind and clock > boost * (1 - 2 * peer_gap)
        elif behind and _is_set(rank) and not group.mostly_set:
            reason, why = "clocks_setting", "clocks_setting, which its peers don't have"
            if not reasons:
                why = "steady and with no reason from NVML, as a clock that was set is"
        elif behind and 0 < limit_watts < group.power_limit_watts * (1 - _SETTING_GAP):
            reason, peers_watts = "power_cap", group.power_limit_watts
            why = f"a power limit of {limit_watts:.0f} W against its peers' {peers_watts:.0f}"
        elif reference and clock < reference * (1 - peer_gap * (_HELD_GAP_RATIO if held else 1)):
            reason, why = setting or "below_peers", setting or "with no reason from NVML"
            if clock > reference * (1 - 2 * peer_gap):  # A weak chip's clock dips this far.
                full_power = 0 < limit_watts * _FULL_POWER <= rank.power_watts
                mild = bool(reasons & POWER_CAP) and full_power
                if group.swings and step_seconds < _DIP_SECONDS:
                    delay_seconds = min(_DIP_SECONDS, 6 * settings.throttle_seconds)
        elif clock < boost * (self._floor(rank, group, gap) + _HYSTERESIS * held):
            reason, why = setting or "low_clock", setting or "with no reason from NVML"
        else:
            return None
        against = (
            f"its peers' {group.shown_hz / 1e6:.0f}" if behind else f"a boost of {boost / 1e6:.0f}"
        )
        text = f"{rank.step_clock_hz / 1e6:.0f} MHz against {against}, {why}"
        most_cost = max(1 - clock / max(group.clock_hz, group.earlier_hz), 0.0)
        return SlowRank(rank, reason, text, most_cost, hardware, mild, delay_seconds)

    def _floor(self, rank: Rank, group: _PeerGroup, gap: float) -> float:
        """The share of boost under which this GPU is throttled, whatever its peers do."""
        if group.size > 1 and (group.mostly_set or group.mostly_limited) and gap <= _SETTING_GAP:
            return 0.0  # Its site has set the whole group alike.
        default_watts = rank.signal("default_power_limit_watts")
        as_designed = rank.reasons & POWER_CAP and rank.signal("power_limit_watts") >= default_watts
        keeps_up = gap <= self.settings.throttle_peer_gap
        if as_designed and (keeps_up or 0 < default_watts < _SMALL_BOARD_WATTS):
            return self.settings.throttle_floor / 2
        return self.settings.throttle_floor


def _is_set(rank: Rank) -> bool:
    """Where the driver does not say so, a set clock shows as a low, steady one with no reason."""
    if rank.reasons:
        return bool(rank.reasons & CLOCKS_SETTING)
    clock_hz = rank.step_clock_hz
    return (
        clock_hz < rank.boost_hz * AT_BOOST_RATIO
        and math.isclose(clock_hz, rank.signal("sm_clock_hertz"), rel_tol=1e-3)
        and rank.profile.hides_set_clock
    )
