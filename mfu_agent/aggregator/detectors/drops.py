"""Finds falls of MFU and of goodput, against the baseline of the run's work."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import add
from statistics import median
from typing import Any

from mfu_agent.aggregator.evidence.baselines import (
    EPOCHS_PER_DROP,
    Epoch,
    Fall,
    SlowFalls,
    SuddenFalls,
)
from mfu_agent.aggregator.evidence.detector import AttemptSnapshot, Detector, Evidence
from mfu_agent.aggregator.evidence.step_speed import Progress
from mfu_agent.aggregator.model.finding import Finding
from mfu_agent.aggregator.model.listed_steps import PartSums
from mfu_agent.aggregator.model.sums import quotient
from mfu_agent.settings.thresholds import Settings
from mfu_agent.wording.figures import PART_NAMES
from mfu_agent.wording.numbers import duration

# Time is cut into epochs, and a drop must fill several in a row. A checkpoint or an evaluation
# falls into one, however long it takes.
_EPOCH_STEPS = 2
_WARM_UP_EPOCHS = 2
_SERIES = ("sudden", "slow", "goodput")
_SAME_WORK_RATIO = 0.2  # Batches of varying length change a step's FLOPs by less than this.
_LATE_CAUSE_SECONDS = 30.0  # A cause may be noticed this long after the drop that it made.
_LEVELS = 50  # Parts are kept for levels of MFU that are one such share of it apart.


@dataclass
class _Baselines:
    """What is known of one kind of work. It passes from an attempt to the next."""

    setup: tuple[object, ...]
    sudden: SuddenFalls
    slow: SlowFalls
    goodput: SuddenFalls
    step_flops: deque[float] = field(default_factory=lambda: deque(maxlen=30))
    parts: dict[int, dict[str, float]] = field(default_factory=dict)  # The latest, by MFU's level.

    def fit(self, setup: tuple[object, ...], step_flops: float) -> bool:
        usual = median(self.step_flops)
        return setup == self.setup and math.isclose(step_flops, usual, rel_tol=_SAME_WORK_RATIO)

    def word_growth(self, fall: Fall) -> str:
        """Names the part of a step that has grown most. Empty if steps have no parts."""
        if len(self.parts) < 2 or fall.low <= 0:
            return ""
        before, after = (
            self.parts[min(self.parts, key=lambda level: abs(level - _level(mfu)))]
            for mfu in (fall.was, fall.low)
        )
        part = max(after, key=lambda name: after[name] - before[name])
        if after[part] - before[part] < fall.share / 3 * sum(after.values()):
            return ""
        growth = f"from {duration(before[part])} to {duration(after[part])} a step"
        return f"The most time went to {PART_NAMES[part]}, which grew {growth}. "


class DropDetector(Detector):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._baselines: _Baselines | None = None  # None during warm-up.
        self._inherited: _Baselines | None = None
        self._epoch = self._warm_up = Progress()
        self._epoch_count, self._parts_then = 0, PartSums()
        self._began_at = self._warmed_up_at = math.inf

    def inherit(self, earlier: Detector) -> None:
        assert isinstance(earlier, DropDetector)
        self._inherited = earlier._baselines or earlier._inherited

    def save(self) -> Any:
        baselines = self._baselines or self._inherited
        return baselines and {
            "setup": baselines.setup,
            "step_flops": median(baselines.step_flops),
            **{name: getattr(baselines, name).save() for name in _SERIES},
        }

    def restore(self, saved: Any) -> None:
        baselines = self._new_baselines(tuple(saved["setup"]))
        baselines.step_flops.append(float(saved["step_flops"]))
        for name in _SERIES:
            getattr(baselines, name).restore(saved[name])
        self._inherited = self._inherited or baselines

    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        self._began_at = min(self._began_at, attempt.now)
        self._follow(evidence.speed.progress, attempt)
        baselines, now = self._baselines, attempt.now
        if baselines is None:
            return
        evidence.mfu_baseline = baselines.sudden.baseline
        if attempt.outcome or evidence.stalled or not attempt.ranks.running:
            return
        sudden, slow = baselines.sudden.open_fall(now), baselines.slow.open_fall(now)
        figure = "MFU's lower bound" if attempt.lead.profile.uncounted else "16-bit MFU"
        if sudden and not (sudden.recovered and baselines.slow.is_low):
            yield self._mfu_drop(figure, "sudden", sudden, evidence.drop_causes)
        elif slow:
            yield self._mfu_drop(figure, "slow", slow, evidence.drop_causes)
        if fall := baselines.goodput.open_fall(now):
            yield self._goodput_drop(fall, evidence.drop_causes)

    def _follow(self, progress: Progress, attempt: AttemptSnapshot) -> None:
        self._epoch = epoch = Progress._make(map(add, self._epoch, progress))
        shortest = self.settings.drop_seconds / EPOCHS_PER_DROP
        if not progress.steps or epoch.steps < _EPOCH_STEPS or epoch.wall_seconds < shortest:
            return
        self._epoch = Progress()
        self._epoch_count += 1
        parts = attempt.steps.timeline.parts.since(self._parts_then)
        self._parts_then = attempt.steps.timeline.parts
        if self._baselines is None:
            if self._epoch_count > 1:  # Not all ranks need have reported in the first epoch.
                self._warm_up = Progress._make(map(add, self._warm_up, epoch))
            if self._epoch_count <= _WARM_UP_EPOCHS:
                return
            self._baselines, self._warmed_up_at = self._choose_baselines(attempt), attempt.now
        baselines, seconds, now = self._baselines, epoch.wall_seconds, attempt.now
        baselines.step_flops.append(epoch.used_flops / epoch.steps)
        baselines.goodput.add(Epoch(min(epoch.step_seconds / seconds, 1.0), seconds, now))
        if mfu := quotient(epoch.used_flops, epoch.available_flops):
            if parts.steps >= 1:
                baselines.parts[_level(mfu)] = parts.by_part(epoch.step_seconds / epoch.steps)
            was_low = baselines.sudden.is_low
            baselines.sudden.add(Epoch(mfu, seconds, now))
            if was_low and baselines.sudden.baseline is None:  # The drop is the new baseline.
                baselines.slow = SlowFalls(self.settings)
            elif not baselines.sudden.is_low:
                baselines.slow.add(Epoch(mfu, seconds, now))

    def _choose_baselines(self, attempt: AttemptSnapshot) -> _Baselines:
        """Keeps the last attempt's baselines if this attempt does the same work on like GPUs."""
        profile = attempt.lead.profile
        setup = (
            attempt.ranks.world_size,
            profile.model,
            profile.gpu_name,
            profile.requested_precision,
            profile.model_parallel_size,
            dict(profile.layout),
        )
        earlier, self._inherited = self._inherited, None
        if earlier and earlier.fit(setup, self._warm_up.used_flops / self._warm_up.steps):
            for series in (earlier.sudden, earlier.slow, earlier.goodput):
                series.restart()
            return earlier
        return self._new_baselines(setup)

    def _new_baselines(self, setup: tuple[object, ...]) -> _Baselines:
        settings = self.settings
        return _Baselines(setup, SuddenFalls(settings), SlowFalls(settings), SuddenFalls(settings))

    def _mfu_drop(self, figure: str, reason: str, fall: Fall, causes: Sequence[Finding]) -> Finding:
        verb = "decayed" if fall.gradual else "fell"
        message = (
            f"{figure} {verb} by {fall.cost:.0%}, from {fall.was:.1%} to "
            f"{fall.low:.1%}{_recurrence(fall)}. "
        )
        message += self._baselines.word_growth(fall) if self._baselines else ""
        cause = self._find_cause(fall, causes, outside_steps=False)
        if cause:
            message += f"Likely cause: {cause.kind}: {cause.message}"
        else:
            message += "No cause was found: look at the network, the data and recent changes."
        # A decay that recurs has paged once, and pages again only if it goes twice as deep.
        known = fall.gradual and fall.times > 1 and fall.share < 2 * fall.deepest
        return Finding(
            "mfu_drop",
            "info" if known else "warning",
            message,
            cause.ranks if cause else (),
            reason=reason,
            cost=fall.cost,
            opened_at=fall.opened_at,
        )

    def _goodput_drop(self, fall: Fall, causes: Sequence[Finding]) -> Finding:
        message = (
            f"Goodput fell from {fall.was:.0%} to {fall.low:.0%}{_recurrence(fall)}: the time "
            "between steps grew. "
        )
        if cause := self._find_cause(fall, causes, outside_steps=True):
            message += f"Likely cause: {cause.kind}: {cause.message}"
        else:
            message += "Look at data loading, logging and the phases in the loss breakdown."
        ranks = cause.ranks if cause else ()
        return Finding(
            "goodput_drop", "warning", message, ranks, cost=fall.cost, opened_at=fall.opened_at
        )

    def _find_cause(
        self, fall: Fall, causes: Sequence[Finding], *, outside_steps: bool
    ) -> Finding | None:
        # An attempt that is slow from its first epoch may have been slow through its warm-up.
        with_attempt = fall.began_after < self._warmed_up_at
        began_after = self._began_at if with_attempt else fall.began_after
        return next((c for c in causes if _explains(c, fall, began_after, outside_steps)), None)


def _explains(cause: Finding, fall: Fall, began_after: float, outside_steps: bool) -> bool:
    """Whether a finding began with a fall, and accounts for at least half of it."""
    began_at = cause.grew_at or cause.opened_at
    if began_at < began_after or fall.recovered:
        return False
    part = cause.outside_ratio if outside_steps else 1 - cause.outside_ratio
    if cause.cost is not None:
        return cause.cost * part >= fall.share / 2
    is_in_time = began_at <= fall.noticed_at + _LATE_CAUSE_SECONDS
    return is_in_time and cause.most_cost * part >= fall.share / 2


def _level(mfu: float) -> int:
    return round(_LEVELS * math.log(mfu))


def _recurrence(fall: Fall) -> str:
    if fall.times == 1:
        return ""
    return f", {fall.times} times so far" + (", and has recovered for now" * fall.recovered)
