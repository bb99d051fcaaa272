"""Finds falls of MFU and of goodput, against the attempt's own baseline."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from operator import add
from statistics import median

from mfu_agent.aggregator.figures.sums import quotient
from mfu_agent.aggregator.findings.finding import Finding
from mfu_agent.aggregator.findings.step_speed import Stretch
from mfu_agent.aggregator.settings import Settings

# Time is cut into epochs, and a drop must fill several in a row. A checkpoint or an evaluation
# falls into one, however long it takes.
_EPOCHS_PER_DROP = 6
_FEWEST_EPOCHS = 4
_EPOCH_STEPS = 2
_WARM_UP_EPOCHS = 2
_BASELINE_EPOCHS = 180
_LEVEL_EPOCHS = 30
_CAUSES = ("gpu_lost", "throttled", "straggler", "precision_fallback")


class Level:
    """One figure by epoch, with a baseline that stands still during a drop."""

    def __init__(self, settings: Settings) -> None:
        self.baseline: float | None = None
        self.dropped_at: float | None = None
        self.recent: deque[float] = deque()
        self.settled: deque[float] = deque(maxlen=_BASELINE_EPOCHS)
        self._settings = settings

    def add(self, value: float, epochs: int, now: float) -> None:
        self.recent.append(value)
        while len(self.recent) > epochs:
            old = self.recent.popleft()
            if self.dropped_at is None:
                self.settled.append(old)
        if len(self.settled) < _FEWEST_EPOCHS - 1:
            return
        self.baseline, fall = median(self.settled), self._settings.drop_sudden
        if self.dropped_at is None:
            if max(self.recent) < self.baseline * (1 - fall):
                self.dropped_at = now
        elif median(self.recent) >= self.baseline * (1 - fall / 2):
            self.dropped_at = None
        elif now - self.dropped_at > self._settings.drop_accept_seconds:
            self.dropped_at = self.baseline = None
            self.settled.clear()


class DropDetector:
    def __init__(self, settings: Settings) -> None:
        self.mfu = Level(settings)
        self._goodput = Level(settings)
        self._settings = settings
        self._epoch = Stretch()
        self._epoch_count = 0
        self._epoch_seconds: deque[float] = deque(maxlen=_LEVEL_EPOCHS)
        self._best = self._level = 0.0
        self._decayed_at: float | None = None

    def follow(self, stretch: Stretch, now: float) -> None:
        settings = self._settings
        self._epoch = epoch = Stretch._make(map(add, self._epoch, stretch))
        shortest = settings.drop_seconds / _EPOCHS_PER_DROP
        if not stretch.steps or epoch.steps < _EPOCH_STEPS or epoch.wall_seconds < shortest:
            return
        self._epoch = Stretch()
        self._epoch_count += 1
        if self._epoch_count <= _WARM_UP_EPOCHS:
            return
        self._epoch_seconds.append(epoch.wall_seconds)
        epochs = max(math.ceil(settings.drop_seconds / median(self._epoch_seconds)), _FEWEST_EPOCHS)
        self._goodput.add(min(epoch.step_seconds / epoch.wall_seconds, 1.0), epochs, now)
        mfu = quotient(epoch.used_flops, epoch.available_flops)
        if mfu is not None:
            self.mfu.add(mfu, epochs, now)
            self._follow_decay(now)

    def _follow_decay(self, now: float) -> None:
        """A rolling baseline follows a slow decay down, so this holds on to the best level."""
        if len(self.mfu.settled) < _LEVEL_EPOCHS:
            self._best, self._decayed_at = 0.0, None
            return
        self._level = median(list(self.mfu.settled)[-_LEVEL_EPOCHS:])
        self._best = max(self._best, self._level)
        fall = self._settings.drop_slow / (1 if self._decayed_at is None else 2)
        if self._level >= self._best * (1 - fall):
            self._decayed_at = None
        elif self._decayed_at is None:
            self._decayed_at = now
        elif now - self._decayed_at > self._settings.drop_accept_seconds:
            self._best, self._decayed_at = self._level, None

    def find(self, others: Sequence[Finding]) -> list[Finding]:
        findings = []
        mfu, goodput = self.mfu, self._goodput
        if mfu.dropped_at is not None and mfu.baseline:
            findings.append(_mfu_drop("sudden", "fell", mfu.baseline, median(mfu.recent), others))
        elif self._decayed_at is not None:
            findings.append(_mfu_drop("slow", "decayed", self._best, self._level, others))
        if goodput.dropped_at is not None and goodput.baseline:
            now = median(goodput.recent)
            message = (
                f"Goodput fell from {goodput.baseline:.0%} to {now:.0%}: the time between steps "
                "grew. Look at data loading, logging and the phases in the loss breakdown."
            )
            cost = max(1 - now / goodput.baseline, 0.0)
            findings.append(Finding("goodput_drop", "warning", message, cost=cost))
        return findings


def _mfu_drop(reason: str, verb: str, was: float, now: float, others: Sequence[Finding]) -> Finding:
    cost = max(1 - now / was, 0.0)
    message = f"MFU (16-bit basis) {verb} by {cost:.0%}, from {was:.1%} to {now:.1%}. "
    cause = min((f for f in others if f.kind in _CAUSES), key=Finding.order, default=None)
    if cause is None:
        message += "No cause was found: look at the network, the data and recent changes."
    else:
        message += f"Likely cause: {cause.kind}: {cause.message}"
    return Finding(
        "mfu_drop", "warning", message, cause.ranks if cause else (), reason=reason, cost=cost
    )
