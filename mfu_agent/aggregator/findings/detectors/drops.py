"""Finds falls of MFU and of goodput, against the attempt's own baseline."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from operator import add
from statistics import median

from mfu_agent.aggregator.figures.sums import quotient
from mfu_agent.aggregator.findings.detector import AttemptSnapshot, Detector, Evidence
from mfu_agent.aggregator.findings.finding import (
    Finding,
)
from mfu_agent.aggregator.findings.step_speed import Progress
from mfu_agent.aggregator.settings import Settings

# Time is cut into epochs, and a drop must fill several in a row. A checkpoint or an evaluation
# falls into one, however long it takes.
_EPOCHS_PER_DROP = 6
_FEWEST_EPOCHS = 4
_EPOCH_STEPS = 2
_WARM_UP_EPOCHS = 2
_BASELINE_EPOCHS = 180
_LEVEL_EPOCHS = 30


class _Series:
    """One figure by epoch, with a baseline that stands still during a drop."""

    def __init__(self, settings: Settings) -> None:
        self.baseline: float | None = None
        self.dropped_at: float | None = None
        self.recent: deque[float] = deque()
        self.settled: deque[float] = deque(maxlen=_BASELINE_EPOCHS)
        self.settings = settings

    def add(self, value: float, epochs: int, now: float) -> None:
        self.recent.append(value)
        while len(self.recent) > epochs:
            old = self.recent.popleft()
            if self.dropped_at is None:
                self.settled.append(old)
        if len(self.settled) < _FEWEST_EPOCHS - 1:
            return
        self.baseline, fall = median(self.settled), self.settings.drop_sudden
        if self.dropped_at is None:
            if max(self.recent) < self.baseline * (1 - fall):
                self.dropped_at = now
        elif median(self.recent) >= self.baseline * (1 - fall / 2):
            self.dropped_at = None
        elif now - self.dropped_at > self.settings.drop_accept_seconds:
            self.dropped_at = self.baseline = None
            self.settled.clear()


class DropDetector(Detector):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._mfu, self._goodput = _Series(settings), _Series(settings)
        self._epoch = Progress()
        self._epoch_count = 0
        self._epoch_seconds: deque[float] = deque(maxlen=_LEVEL_EPOCHS)
        self._best = self._level = 0.0
        self._decayed_at: float | None = None

    def _follow(self, progress: Progress, now: float) -> None:
        settings = self.settings
        self._epoch = epoch = Progress._make(map(add, self._epoch, progress))
        shortest = settings.drop_seconds / _EPOCHS_PER_DROP
        if not progress.steps or epoch.steps < _EPOCH_STEPS or epoch.wall_seconds < shortest:
            return
        self._epoch = Progress()
        self._epoch_count += 1
        if self._epoch_count <= _WARM_UP_EPOCHS:
            return
        self._epoch_seconds.append(epoch.wall_seconds)
        epochs = max(math.ceil(settings.drop_seconds / median(self._epoch_seconds)), _FEWEST_EPOCHS)
        self._goodput.add(min(epoch.step_seconds / epoch.wall_seconds, 1.0), epochs, now)
        mfu = quotient(epoch.used_flops, epoch.available_flops)
        if mfu is not None:
            self._mfu.add(mfu, epochs, now)
            self._follow_decay(now)

    def _follow_decay(self, now: float) -> None:
        """A rolling baseline would follow a slow decay, so this compares with the best level."""
        if len(self._mfu.settled) < _LEVEL_EPOCHS:
            self._best, self._decayed_at = 0.0, None
            return
        self._level = median(list(self._mfu.settled)[-_LEVEL_EPOCHS:])
        self._best = max(self._best, self._level)
        fall = self.settings.drop_slow / (1 if self._decayed_at is None else 2)
        if self._level >= self._best * (1 - fall):
            self._decayed_at = None
        elif self._decayed_at is None:
            self._decayed_at = now
        elif now - self._decayed_at > self.settings.drop_accept_seconds:
            self._best, self._decayed_at = self._level, None

    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        self._follow(evidence.speed.progress, attempt.now)
        mfu, goodput, causes = self._mfu, self._goodput, evidence.drop_causes
        evidence.mfu_baseline = mfu.baseline
        if attempt.outcome or evidence.stalled or not attempt.ranks.running:
            return
        if mfu.dropped_at is not None and mfu.baseline:
            yield _mfu_drop("sudden", "fell", mfu.baseline, median(mfu.recent), causes)
        elif self._decayed_at is not None:
            yield _mfu_drop("slow", "decayed", self._best, self._level, causes)
        if goodput.dropped_at is not None and goodput.baseline:
            now = median(goodput.recent)
            message = (
                f"Goodput fell from {goodput.baseline:.0%} to {now:.0%}: the time between steps "
                "grew. Look at data loading, logging and the phases in the loss breakdown."
            )
            cost = max(1 - now / goodput.baseline, 0.0)
            yield Finding("goodput_drop", "warning", message, cost=cost)


def _mfu_drop(reason: str, verb: str, was: float, now: float, causes: Sequence[Finding]) -> Finding:
    cost = max(1 - now / was, 0.0)
    message = f"MFU (16-bit basis) {verb} by {cost:.0%}, from {was:.1%} to {now:.1%}. "
    if causes:
        message += f"Likely cause: {causes[0].kind}: {causes[0].message}"
    else:
        message += "No cause was found: look at the network, the data and recent changes."
    ranks = causes[0].ranks if causes else ()
    return Finding("mfu_drop", "warning", message, ranks, reason=reason, cost=cost)
