"""Follows one figure through a run, to tell a fall from noise and from the run's own settling."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from statistics import NormalDist, median
from typing import Any, NamedTuple

from mfu_agent.settings.thresholds import Settings

EPOCHS_PER_DROP = 6
_FEWEST_BASELINE_EPOCHS = 3
_MOST_NOISY_EPOCHS = 30
_BASELINE_EPOCHS = 180
_CHANCE_OF_NOISE = 1e-7  # That noise alone fills a drop's epochs. A day has 8,640 tries.
_WINDOW_BLOCKS = 6
_HISTORY_BLOCKS = 72
_CLEAR_OF_NOISE = 2  # In standard deviations of one block.
_DECAY_MEMORY_RATIO = 4  # A decay is remembered for a day by default.


class Epoch(NamedTuple):
    value: float
    seconds: float
    ended_at: float


class Fall:
    """A figure that is under its baseline. One that comes back soon is the same fall."""

    def __init__(self, was: float, low: float, began_after: float, now: float) -> None:
        self.was = was
        self.low = self.level = low  # The last level before it recovered, and the level now.
        self.began_after = began_after  # The earliest time at which its cause can have begun.
        self.opened_at = now  # When its first occurrence was noticed.
        self.noticed_at = self.seen_at = now
        self.times = 1
        self.deepest = self.share  # The largest share that its first occurrence lost.
        self.gradual = self.recovered = False

    @property
    def share(self) -> float:
        return max(1 - self.level / self.was, 0.0)

    @property
    def cost(self) -> float:
        """The share that is lost, or that was lost last if it has recovered for now."""
        return max(1 - self.low / self.was, 0.0)

    def see(self, level: float, recovered: bool, now: float) -> None:
        self.level, self.recovered, self.seen_at = level, recovered, now
        if not recovered:
            self.low = level
        if self.times == 1:
            self.deepest = max(self.deepest, self.share)

    def following(self, earlier: Fall | None, within_seconds: float) -> Fall:
        if earlier and self.opened_at - earlier.seen_at < within_seconds:
            self.opened_at, self.times = earlier.opened_at, earlier.times + 1
            self.deepest = earlier.deepest
        return self


class SuddenFalls:
    """Compares the last minute with a rolling baseline, which stands still during a fall."""

    def __init__(self, settings: Settings) -> None:
        self.baseline: float | None = None
        self.last: Fall | None = None
        self._settings = settings
        self._recent: deque[Epoch] = deque()
        self._settled: deque[float] = deque(maxlen=_BASELINE_EPOCHS)
        self._age_seconds = 0.0

    @property
    def is_low(self) -> bool:
        return self.last is not None and not self.last.recovered

    def open_fall(self, now: float) -> Fall | None:
        """A fall that has come back must stay away for longer before it closes."""
        fall = self.last
        if fall is None or len(self._recent) < EPOCHS_PER_DROP:
            return None
        lingers = fall.times > 1 and now - fall.seen_at < self._settings.drop_slow_seconds
        return fall if self.is_low or lingers else None

    def restart(self) -> None:
        """A new attempt is judged by its own epochs, against the earlier baseline."""
        self._recent.clear()

    def save(self) -> dict[str, Any]:
        """A fall is not saved: the baseline stood still during it, so it is found again."""
        return {"settled": _rounded(self._settled), "age_seconds": self._age_seconds}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._settled.extend(map(float, saved["settled"]))
        self._age_seconds = float(saved["age_seconds"])

    def add(self, epoch: Epoch) -> None:
        settings, recent, now = self._settings, self._recent, epoch.ended_at
        self._age_seconds += epoch.seconds
        recent.append(epoch)
        count = max(EPOCHS_PER_DROP, self._epochs_to_outlast_noise(epoch.value))
        while len(recent) > count:
            old = recent.popleft()
            if not self.is_low:
                self._settled.append(old.value)
        if len(self._settled) < _FEWEST_BASELINE_EPOCHS:
            return
        known, baseline = self.baseline is not None, median(self._settled)
        self.baseline = baseline
        if len(recent) < (EPOCHS_PER_DROP if self.is_low else count) or not known:
            return
        values = [each.value for each in recent]
        if self.last and self.is_low:
            level = median(values)
            self.last.see(level, level >= baseline * (1 - settings.drop_sudden / 2), now)
            if self.is_low and now - self.last.noticed_at > settings.drop_accept_seconds:
                self.last = self.baseline = None
                self._settled.clear()
        elif self._has_fallen(values, baseline):
            # The fall may have begun in the epoch before the first low one.
            began_after = recent[0].ended_at - 2 * recent[0].seconds
            fall = Fall(baseline, median(values), began_after, now)
            self.last = fall.following(self.last, 2 * settings.drop_slow_seconds)

    def _has_fallen(self, values: list[float], baseline: float) -> bool:
        share = self._settings.drop_sudden
        if max(values) >= baseline * (1 - share):
            return False
        # The routing of experts can slow a run by 11-19% in its first hour, and that heals.
        settled = self._age_seconds > 2 * self._settings.drop_slow_seconds
        if settled or max(values) < baseline * (1 - 2 * share):
            return True
        return _steepest_fall([*list(self._settled)[-12:], *values]) >= share

    def _epochs_to_outlast_noise(self, newest: float) -> int:
        """How many low epochs in a row this run's own noise would hardly ever give."""
        settled, share = self._settled, self._settings.drop_sudden
        if not self.baseline or (newest >= self.baseline * (1 - share) and not self.is_low):
            return 0
        deviation = _deviation((*settled, *(each.value for each in self._recent))) / self.baseline
        deviation *= 1 + 8 / len(settled)  # A short baseline is itself uncertain.
        chance = NormalDist().cdf(-share / deviation) if deviation else 0.0
        # Slow steps that come now and then are more common than a bell curve has them.
        low = sum(value < self.baseline * (1 - share) for value in settled)
        chance = min(max(chance, low / len(settled)), 0.9)
        if chance < _CHANCE_OF_NOISE:
            return 0
        return min(math.ceil(math.log(_CHANCE_OF_NOISE, chance)), _MOST_NOISY_EPOCHS)


class SlowFalls:
    """Compares the last half hour with the best level that the run has held for hours.

    Epochs are gathered into blocks, whose medians have little noise, so a small fall shows.
    """

    def __init__(self, settings: Settings) -> None:
        self.last: Fall | None = None
        self._settings = settings
        self._block: list[Epoch] = []
        self._window: deque[Epoch] = deque()
        self._history: deque[float] = deque(maxlen=_HISTORY_BLOCKS)
        self._best = 0.0
        self._judged = True  # The window has a block of the current attempt.

    @property
    def is_low(self) -> bool:
        return self.last is not None and not self.last.recovered

    def open_fall(self, now: float) -> Fall | None:
        """A decay that has come back stays open, since it is likely to come again."""
        fall = self.last
        if fall and fall.times > 1 and now - fall.seen_at < self._settings.drop_accept_seconds:
            return fall
        return fall if self.is_low and self._judged else None

    def restart(self) -> None:
        self._block, self._judged = [], False

    def save(self) -> dict[str, Any]:
        return {"history": _rounded(self._history), "best": self._best}

    def restore(self, saved: Mapping[str, Any]) -> None:
        self._history.extend(map(float, saved["history"]))
        self._best = float(saved["best"])

    def add(self, epoch: Epoch) -> None:
        self._block.append(epoch)
        seconds = sum(each.seconds for each in self._block)
        if seconds >= self._settings.drop_slow_seconds / _WINDOW_BLOCKS:
            value, self._block = median(each.value for each in self._block), []
            self._add_block(Epoch(value, seconds, epoch.ended_at))

    def _add_block(self, block: Epoch) -> None:
        settings, window, history, now = self._settings, self._window, self._history, block.ended_at
        restarted, self._judged = not self._judged, True
        window.append(block)
        if len(window) > _WINDOW_BLOCKS:
            old = window.popleft()
            if not self.is_low:
                history.append(old.value)
        if len(history) < _WINDOW_BLOCKS:
            return
        level, values = median(history), [each.value for each in window]
        # A rolling level would follow a decay over days, so the best one counts too. It is the
        # luckiest of many, and is discounted for that.
        if len(history) == _HISTORY_BLOCKS:
            self._best = max(self._best, level)
        level = max(level, self._best * (1 - settings.drop_slow / 2))
        if self.last and self.is_low:
            # One good block may be noise, but not when it is the first of a new attempt.
            newest = max(median(values), median(values[-3:]), block.value * restarted)
            self.last.see(newest, newest >= level * (1 - settings.drop_slow / 2), now)
            if self.is_low and now - self.last.noticed_at > settings.drop_accept_seconds:
                # It closes as the new baseline, and a decay is still remembered.
                self.last.recovered, self._best = True, 0.0
                self.last.seen_at -= settings.drop_accept_seconds
                history.clear()
        elif self._has_fallen(values, level):
            began_after = window[0].ended_at - settings.drop_slow_seconds
            fall = Fall(level, median(values), began_after, now)
            decay = self.last if self.last and self.last.gradual else None
            self.last = fall.following(decay, _DECAY_MEMORY_RATIO * settings.drop_accept_seconds)
            fall.gradual = fall.times > 1 or self._was_sinking(fall.low)

    def _has_fallen(self, values: list[float], level: float) -> bool:
        share = self._settings.drop_slow
        if median(values) >= level * (1 - share) or max(values) >= level * (1 - share / 2):
            return False
        healing = min(values[-2:]) - sorted(values)[1] > level * share / 2
        return not healing and level - median(values) > _CLEAR_OF_NOISE * _deviation(self._history)

    def _was_sinking(self, low: float) -> bool:
        """Whether the figure sank to `low` bit by bit, and not at once from a steady level."""
        before, share = list(self._history)[-4 * _WINDOW_BLOCKS :], self._settings.drop_slow
        just_before = median(before[-_WINDOW_BLOCKS:])
        top = max(_levels(before))
        return low > just_before * (1 - 0.75 * share) or just_before < top * (1 - share / 3)


def _rounded(values: Iterable[float]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def _deviation(values: Iterable[float]) -> float:
    """The standard deviation of the noise. A change of level or a few outliers leave it alone."""
    return 1.05 * median(abs(a - b) for a, b in pairwise(values))


def _levels(values: Sequence[float]) -> list[float]:
    return [median(values[start : start + 3]) for start in range(len(values) - 2)]


def _steepest_fall(values: Sequence[float]) -> float:
    """The largest share that is lost from three values to the next three."""
    levels = _levels(values)
    pairs = zip(levels, levels[3:], strict=False)
    return max((1 - after / before for before, after in pairs if before), default=0.0)
