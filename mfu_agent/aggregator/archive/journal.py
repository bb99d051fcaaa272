"""Describes one run for its record, and restores the run from that record."""

from __future__ import annotations

import dataclasses
import math
from typing import Any
from weakref import WeakKeyDictionary

from mfu_agent.aggregator.accounting.figures.history import SERIES
from mfu_agent.aggregator.accounting.figures.totals import RunTotals, add_up
from mfu_agent.aggregator.model.finding import Finding
from mfu_agent.aggregator.runs.attempt import Attempt
from mfu_agent.aggregator.runs.run import Run
from mfu_agent.aggregator.views import api
from mfu_agent.records.adding import Entry, count_attempts, new_id
from mfu_agent.records.format import VERSION, Record
from mfu_agent.records.run_states import FINISHED
from mfu_agent.version import __version__

_MAX_GPUS = 512
_MAX_RANKS_OF_FINDING = 32
_STEPLESS_SECONDS = 60.0  # A process that has not stepped may yet turn out to be no rank.


class Journal:
    def __init__(self, run: Run, now: float, unix_now: float) -> None:
        self.run, self._id = run, new_id()
        self._unix_offset = unix_now - now  # Fixed, so that an event keeps its time.
        self._forgotten: list[Entry] = []  # Until they have been written.
        self._attempt_ids: WeakKeyDictionary[Attempt, str] = WeakKeyDictionary()
        self._described_at = now
        self._described: tuple[object, ...] = ()
        run.on_forget = self._settle

    def is_due(self, now: float, every_seconds: float) -> bool:
        """A first step, a change of state and an ending are recorded at once."""
        attempt = self.run.current
        if not attempt.ranks or attempt.reviewed_at == -math.inf:
            return False
        if not attempt.has_stepped and self.run.attempts == 1:
            is_young = not attempt.ended_at and now - attempt.began_at < _STEPLESS_SECONDS
            if is_young or attempt.state == FINISHED:
                return False
        is_old = not attempt.ended_at and now - self._described_at >= every_seconds
        return is_old or self._milestones(attempt) != self._described

    def describe(self, now: float, written_ids: frozenset[str]) -> Record:
        """The run as this aggregator knows it. It shares nothing that changes with the run."""
        run, attempt = self.run, self.run.current
        self._described_at, self._described = now, self._milestones(attempt)
        described = api.describe_run_in_detail(run, now)
        self._forgotten = [entry for entry in self._forgotten if entry["id"] not in written_ids]
        log = [*self._forgotten, *map(self._entry, (*run.retired, attempt))]
        history = {
            name: [None if value is None else float(f"{value:.5g}") for value in values]
            for name, values in described["history"].items()
        }
        history["time"] = [round(when + self._unix_offset, 1) for when, _ in run.history.points]
        return {
            **described,
            "format_version": VERSION,
            "written_by": __version__,
            "writer": self._id,
            "experiment": attempt.lead.identity.experiment,
            "resumes_experiment": attempt.lead.identity.resumes_experiment,
            "updated_at": self._unix(now),
            "ended_at": log[-1]["seen_at"] if attempt.ended_at else None,
            "history": history,
            "gpus": _worst_gpus(described["gpus"]),
            "attempt_log": log,
            "baselines": attempt.diagnosis.save(),
        }

    def restore(self, record: Record, now: float, retention_seconds: float) -> None:
        """`record` is the first description, merged with what the folder had."""
        run, history = self.run, record["history"]
        own = next(entry for entry in record["attempt_log"] if entry["writer"] == self._id)
        # The API shows what the stopped aggregator showed. A new launch starts its totals afresh.
        earlier = [
            entry
            for entry in record["attempt_log"]
            if entry["writer"] != self._id and entry.get("first_writer") == own["first_writer"]
        ]
        if earlier:
            restart = {"restart": (own["gpu_seconds"] or {}).get("restart", 0.0)}
            totals = add_up([RunTotals(gpu_seconds=restart), *map(_read_totals, earlier)])
            run.add_earlier_attempts(count_attempts(earlier), totals)
        unknown = [None] * len(history["time"])  # An older record lacks the newer series.
        points = [
            (when - self._unix_offset, tuple(history.get(name, unknown)[index] for name in SERIES))
            for index, when in enumerate(history["time"])
        ]
        run.history.restore(points, now, retention_seconds)
        run.current.diagnosis.restore(record["baselines"], run.name)

    def _settle(self, attempt: Attempt) -> None:
        self._forgotten.append({**self._entry(attempt), "settled": True})

    def _milestones(self, attempt: Attempt) -> tuple[object, ...]:
        totals = attempt.accounts.totals
        # The last reports of an ended attempt can come late, and correct it.
        ending = (totals.steps, totals.tokens, len(attempt.departed), [*attempt.diagnosis.open])
        return (
            attempt.began_at,
            attempt.state,
            bool(totals.steps),
            attempt.is_rejoining,
            attempt.profiled and attempt.profiled.capture,
            attempt.ended_at and ending,
        )

    def _entry(self, attempt: Attempt) -> Entry:
        totals, lead, diagnosis = attempt.accounts.totals, attempt.lead, attempt.diagnosis
        ranks = attempt.ranks.values()
        began_at = min(rank.started_at for rank in ranks)
        found = [*diagnosis.closed, *((finding, None) for finding in diagnosis.open.values())]
        found.sort(key=lambda pair: pair[0].opened_at)
        return {
            "id": self._attempt_ids.setdefault(attempt, new_id()),
            "writer": self._id,
            "key": f"{attempt.key}/{attempt.world_size}",
            "process": lead.identity.incarnation,
            "resumed": any(rank.offset.steps for rank in ranks),
            "state": attempt.state,
            "began_at": self._unix(began_at),
            "seen_at": self._unix(max(attempt.time.reached_at, began_at)),
            "owner": lead.profile.owner or lead.identity.user,
            "job_id": lead.identity.job_id,
            "world_size": attempt.world_size,
            "unit": "samples" if lead.profile.counts_samples else "tokens",
            "totals": {
                **{n: round(v) for n, v in vars(totals).items() if n.endswith(("steps", "tokens"))},
                "model_flops": totals.model_flops,
            },
            "gpu_seconds": dict(totals.gpu_seconds) if attempt.is_dt_believed else None,
            "phase_seconds": dict(totals.phase_seconds),
            "steady": attempt.measured.steady,
            "findings": [self._finding(attempt, *pair) for pair in found],
        }

    def _finding(self, attempt: Attempt, finding: Finding, closed_at: float | None) -> Entry:
        described = api.describe_finding(finding, finding.opened_at)
        del described["age_seconds"]
        return {
            **described,
            **{name: described[name][:_MAX_RANKS_OF_FINDING] for name in ("ranks", "uuids")},
            "opened_at": self._unix(finding.opened_at),
            "closed_at": None if closed_at is None else self._unix(closed_at),
            "open_at_end": api.was_open_at_end(attempt, closed_at),
        }

    def _unix(self, when: float) -> float:
        return round(when + self._unix_offset, 3)


def _read_totals(entry: Entry) -> RunTotals:
    known = {field.name for field in dataclasses.fields(RunTotals)}
    return RunTotals(
        **{name: amount for name, amount in entry["totals"].items() if name in known},
        phase_seconds=entry["phase_seconds"],
        gpu_seconds=entry.get("gpu_seconds") or {},
    )


def _worst_gpus(columns: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """A large run keeps its flagged and its slowest GPUs."""
    if len(columns["rank"]) <= _MAX_GPUS:
        return columns

    def health(index: int) -> tuple[bool, float]:
        is_flagged = columns["throttled"][index] or columns["flagged"][index]
        is_sound = columns["state"][index] in ("ok", "ended") and not is_flagged
        return is_sound, columns["clock_mhz"][index] or 0

    kept = sorted(sorted(range(len(columns["rank"])), key=health)[:_MAX_GPUS])
    return {name: [values[index] for index in kept] for name, values in columns.items()}
