"""Finds the GPUs whose clocks are held down, and tells them from a healthy power-capped fleet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median_high

from mfu_agent.aggregator.findings.finding import Latch, Scene
from mfu_agent.aggregator.settings import Settings
from mfu_agent.aggregator.state.rank import Rank
from mfu_agent.wire.vocabulary import (
    CLOCKS_SETTING,
    GPU_IDLE,
    HARDWARE_REASONS,
    POWER_CAP,
    SW_THERMAL,
    reason_names,
)

_AT_BOOST = 0.98
_SETTING_GAP = 0.03  # A setting that costs less is lost in the spread between healthy GPUs.
_BUSY_POWER = 0.92
_MEMORY_SECONDS = 60.0
_HYSTERESIS = 0.02
# The hardware's slowdown bit comes with the thermal and brake bits, which say more.
_TELLING_FIRST = ("hw_thermal", "hw_power_brake", "sw_thermal", "hw_slowdown")


@dataclass(frozen=True)
class Slow:
    """Why one rank is slow."""

    rank: Rank
    reason: str
    text: str
    hardware: bool = False


@dataclass(frozen=True)
class _Group:
    """Like GPUs of one pipeline stage."""

    size: int
    clock_hz: float
    shown_hz: float  # The same as NVML gives it, with no cap.
    busy_clock_hz: float | None  # What they ran at when they last worked as hard as each other.
    power_limit_watts: float
    mostly_set: bool
    mostly_limited: bool


class ThrottleDetector:
    def __init__(self, settings: Settings) -> None:
        self.latch: Latch[int, Slow] = Latch(settings.throttle_seconds, settings.clear_seconds)
        self.clock_wait = 0.0  # The share of a step that the slowest clock would make others wait.
        self._settings = settings
        self._busy_clocks: dict[tuple[int, str], tuple[float, float]] = {}  # clock, when

    def find(self, scene: Scene) -> dict[int, Slow]:
        seen, wait = {}, 0.0
        for peers in scene.census.peers:
            members = [
                (rank, clock, reasons)
                for rank in peers
                if (clock := rank.tensor_clock_hz) and not (reasons := rank.reasons) & GPU_IDLE
            ]
            if not members:
                continue
            group = self._describe(members, scene.now)
            clocks = [clock for _, clock, _ in members]
            wait = max(wait, 1 - min(clocks) / fmean(clocks))
            boost = members[0][0].boost_hz
            clear_above = max(
                group.clock_hz * (1 - min(_SETTING_GAP, self._settings.throttle_peer_gap / 2)),
                boost * (self._settings.throttle_floor + _HYSTERESIS),
            )
            for rank, clock, reasons in members:
                if clock < clear_above or reasons & HARDWARE_REASONS:
                    slow = self._judge(rank, clock, reasons, group)
                    if slow is not None:
                        seen[rank.number] = slow
        self.clock_wait = wait
        return self.latch.update(seen, scene.now)

    def _describe(self, members: Sequence[tuple[Rank, float, int]], now: float) -> _Group:
        size = len(members)
        clock = median_high([clock for _, clock, _ in members])
        sample = [rank.gpu for rank, _, _ in members[:: size // 255 + 1]]
        limited = [g for g in sample if 0 < g.power_limit_watts < g.default_power_limit_watts]

        # GPUs that wait for a slow rank draw less power and clock higher. Theirs is no clock
        # to hold a busy GPU to, so it is remembered only from times of even load.
        capped = [(r.power_watts, c) for r, c, reasons in members if reasons & POWER_CAP]
        full_power = _BUSY_POWER * max((watts for watts, _ in capped), default=0.0)
        busy = [c for watts, c in capped if watts >= full_power]
        key = members[0][0].peer_key
        remembered, then = self._busy_clocks.get(key, (None, now))
        if not capped or len(busy) > size / 2:
            even = median_high(busy) if busy else clock
            if remembered is not None:
                # Readings lag, so a rise is believed only slowly.
                even = remembered + (even - remembered) * min((now - then) / _MEMORY_SECONDS, 1)
            remembered = even
        if remembered is not None:
            self._busy_clocks[key] = (remembered, now)
        return _Group(
            size=size,
            clock_hz=clock,
            shown_hz=median_high([gpu.step_clock_hertz for gpu in sample]),
            busy_clock_hz=remembered and min(remembered, clock),
            power_limit_watts=median_high([gpu.power_limit_watts for gpu in sample]),
            mostly_set=sum(1 for _, _, r in members if r & CLOCKS_SETTING) > size / 2,
            mostly_limited=len(limited) > len(sample) / 2,
        )

    def _judge(self, rank: Rank, clock: float, reasons: int, group: _Group) -> Slow | None:
        settings, gpu = self._settings, rank.gpu
        boost = rank.boost_hz
        # With no rated clock, the peers are the only measure.
        if clock >= (boost or group.clock_hz) * _AT_BOOST:
            return None
        # A healthy GPU touches its thermal limit now and then, and a reading can outlast that.
        if rank.warm_seconds < settings.throttle_seconds:
            reasons &= ~SW_THERMAL
        ease = _HYSTERESIS if rank.number in self.latch.held else 0.0
        behind = clock < group.clock_hz * (1 - _SETTING_GAP)
        reference = group.busy_clock_hz if reasons & POWER_CAP else group.clock_hz
        site_wide = group.size > 1 and (group.mostly_set or group.mostly_limited) and not behind
        names = reason_names(reasons)
        usual = (
            "clocks_setting"
            if reasons & CLOCKS_SETTING
            else "power_cap" * bool(reasons & POWER_CAP)
        )

        if reasons & HARDWARE_REASONS:
            reason = why = next(name for name in _TELLING_FIRST if name in names)
        elif behind and reasons & CLOCKS_SETTING and not group.mostly_set:
            reason, why = "clocks_setting", "clocks_setting, which its peers don't have"
        elif behind and 0 < gpu.power_limit_watts < group.power_limit_watts * (1 - _SETTING_GAP):
            reason = "power_cap"
            why = (
                f"a power limit of {gpu.power_limit_watts:.0f} W against its peers' "
                f"{group.power_limit_watts:.0f}"
            )
        elif reference and clock < reference * (1 - settings.throttle_peer_gap + ease):
            reason, why = usual or "below_peers", usual or "with no reason from NVML"
        elif clock < boost * (settings.throttle_floor + ease) and not site_wide:
            reason, why = usual or "low_clock", usual or "with no reason from NVML"
        else:
            return None
        against = (
            f"its peers' {group.shown_hz / 1e6:.0f}" if behind else f"a boost of {boost / 1e6:.0f}"
        )
        text = f"{gpu.step_clock_hertz / 1e6:.0f} MHz against {against}, {why}"
        return Slow(rank, reason, text, hardware=bool(reasons & HARDWARE_REASONS))
