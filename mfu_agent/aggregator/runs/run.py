"""A run: a stable name, over all its attempts."""

from __future__ import annotations

import logging
from collections.abc import Callable

from mfu_agent.aggregator.accounting.figures.history import SERIES, History
from mfu_agent.aggregator.accounting.figures.totals import RunTotals, add_up
from mfu_agent.aggregator.diagnosis.kinds import KINDS, worst_first
from mfu_agent.aggregator.model.finding import Finding
from mfu_agent.aggregator.runs.attempt import Attempt
from mfu_agent.records.run_states import RUNNING

log = logging.getLogger(__name__)

MAX_RETIRED = 4
_CARRY_SECONDS = 300.0  # A failure stays on view this long after a restart, so that it alerts.


class Run:
    def __init__(self, name: str, attempt: Attempt) -> None:
        self.name = name
        self.current = attempt
        self.attempts = 1
        self.retired: list[Attempt] = []  # Older attempts, whose last reports may still come.
        self.history = History()
        self._warm_up_steps = 0  # As the history knows them.
        self.on_forget: Callable[[Attempt], None] | None = None  # For the run's record.
        self._logged_state = RUNNING
        self._old_totals = RunTotals()
        self._old_counters = RunTotals()
        self._old_internal_errors = 0

    def begin(self, attempt: Attempt, now: float) -> None:
        self.current.review(self.name, now, final=True)
        self.log_state()
        self.current.retired_at = now
        attempt.time.previous_ended_at = self.current.time.reached_at
        self.retired.append(self.current)
        attempt.diagnosis.inherit(self.current.diagnosis)
        self.current = attempt
        self.attempts += 1
        log.info(
            "run %s: attempt %d began, with %d ranks", self.name, self.attempts, attempt.world_size
        )

    def withdraw(self, attempt: Attempt) -> bool:
        """Undoes an attempt that has no rank left. False if nothing remains of the run."""
        if attempt in self.retired:
            self.retired.remove(attempt)
            self.attempts -= 1
        elif self.retired:
            self.current = self.retired.pop()
            self.current.retired_at, self.current.changed = None, True
            self.attempts -= 1
        else:
            return False
        return True

    def forget(self, attempt: Attempt, *, will_return: bool = False) -> None:
        """Forgets a retired attempt. One whose ranks will return brings its own totals back."""
        self.retired.remove(attempt)
        if not will_return:
            self._old_totals = add_up([self._old_totals, attempt.accounts.totals])
            if self.on_forget:
                self.on_forget(attempt)
        self._old_internal_errors += attempt.internal_errors
        self._old_counters = add_up([self._old_counters, attempt.accounts.counters])

    def add_earlier_attempts(self, count: int, totals: RunTotals) -> None:
        """Takes back attempts from before a restart. Prometheus has counted them already."""
        self.attempts += count
        self._old_totals = add_up([self._old_totals, totals])

    def log_state(self) -> None:
        if self.current.state != self._logged_state:
            self._logged_state = self.current.state
            log.info("run %s: %s", self.name, self.current.state)

    def totals(self) -> RunTotals:
        held = (attempt.accounts.totals for attempt in (*self.retired, self.current))
        return add_up([self._old_totals, *held])

    def counters(self) -> RunTotals:
        held = (attempt.accounts.counters for attempt in (*self.retired, self.current))
        return add_up([self._old_counters, *held])

    def internal_errors(self) -> int:
        held = (attempt.internal_errors for attempt in (*self.retired, self.current))
        return self._old_internal_errors + sum(held)

    def extend_history(self, now: float) -> None:
        """A mean over a window with a slow first step in it would rise for all that window."""
        attempt, lead = self.current, self.current.lead
        if lead.warm_up.steps > self._warm_up_steps:
            self.history.forget_since(attempt.first_step_at)
        self._warm_up_steps = lead.warm_up.steps
        figures = {name: getattr(attempt.figures, name) for name in SERIES}
        if lead.sums.steps - attempt.measured.period.steps < lead.warm_up.steps:
            figures = {
                name: value and (attempt.measured.steady or {}).get(name)
                for name, value in figures.items()
            }
        self.history.add(now, tuple(figures.values()), is_idle=attempt.time.is_overdue)

    def findings(self, now: float) -> list[Finding]:
        """The open findings, worst first."""
        found = list(self.current.diagnosis.open.values())
        last = self.retired[-1] if self.retired else None
        if last and not self.current.ended_at and now - (last.retired_at or 0) < _CARRY_SECONDS:
            kinds = {k.name for k in KINDS.values() if k.outlives_attempt} - {f.kind for f in found}
            found += [finding for finding in last.diagnosis.open.values() if finding.kind in kinds]
        return sorted(found, key=worst_first)

    def info(self) -> dict[str, str]:
        identity, profile = self.current.lead.identity, self.current.lead.profile
        layout = dict(profile.layout)
        if not layout:
            size = max(profile.model_parallel_size, 1)
            layout = {"mp": size} if size > 1 else {}
            layout["dp"] = max(identity.world_size // size, 1)
        order = ("tp", "pp", "cp", "ep", "mp", "dp")
        return {
            "model": profile.model,
            "layout": " ".join(f"{name}={layout[name]}" for name in order if name in layout),
            "gpu": profile.gpu_name,
            "attention": profile.attention,
            "token_scope": "global" if profile.global_scope else "replica",
            "precision_source": profile.precision_source,
            "requested_precision": profile.requested_precision,
            "recipe": self.current.rank_groups.recipe(),
            "user": identity.user,
            "owner": profile.owner or identity.user,
            "job_id": identity.job_id,
            "job_namespace": identity.namespace,
            "simulated": "true" if identity.simulated else "false",
        }
