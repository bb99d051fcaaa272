"""Joins what one aggregator knows of a run to the run's record.

A record's totals are always added up afresh from its attempts, and an attempt replaces its own
earlier entry. So writing twice, a relaunch and a restarted aggregator count nothing twice.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mfu_agent.records.format import Record

Entry = dict[str, Any]  # One attempt in a record's `attempt_log`.

_DETAILED_ATTEMPTS = 50  # Older ones keep their totals, but not their findings.
_MAX_FINDINGS = 200  # Of one attempt.
_MAX_EARLIER_POINTS = 360
_REOPEN_SECONDS = 300.0  # For a restarted aggregator to find a fault again.
_RESTART_SECONDS = 900.0  # After a longer gap between attempts, the GPUs were not being held.


def merge(old: Record | None, new: Record) -> Record:
    """`new` has all the attempts that one writer, an aggregator's view of the run, has seen."""
    writer = new["attempt_log"][-1]["writer"]
    others = list(old["attempt_log"]) if old else []
    own: list[Entry] = []
    for entry in reversed(new["attempt_log"]):
        if twin := find_twin(entry, others):
            others.remove(twin)
            entry = _continue(twin, entry)
        own.insert(0, entry)
    # Aggregators that took a live run over from one another share a first writer.
    own = [{**entry, "first_writer": own[0].get("first_writer") or writer} for entry in own]
    # An attempt that its writer has stopped listing has turned out to be another run's.
    others = [entry for entry in others if entry["writer"] != writer]
    if others:
        own[0] = _with_restart(max(others, key=lambda entry: entry["seen_at"]), own[0])
    log = sorted((*others, *own), key=lambda entry: entry["began_at"])
    log[:-_DETAILED_ATTEMPTS] = [{**entry, "findings": []} for entry in log[:-_DETAILED_ATTEMPTS]]
    merged = {**new, **_add_up(log, new), "attempt_log": log}
    if old:
        merged["history"] = _join_histories(old["history"], new["history"])
        merged["baselines"] = new["baselines"] or old.get("baselines") or {}
    return merged


def find_twin(entry: Entry, recorded: Iterable[Entry]) -> Entry | None:
    """The recorded entry of the same launch. A relaunch can repeat a key, but not a process."""

    def likeness(old: Entry) -> int:
        if old["id"] == entry["id"]:
            return 3
        if old["writer"] == entry["writer"] or old["key"] != entry["key"]:
            return 0
        if old["process"] == entry["process"]:
            return 2
        goes_on = entry.get("resumed") or not old["totals"].get("steps")
        return 1 if goes_on and entry["began_at"] < old["seen_at"] else 0

    best = max(recorded, key=lambda old: (likeness(old), old["seen_at"]), default=None)
    return best if best and likeness(best) else None


def add_amounts(parts: Iterable[Mapping[str, float] | None]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for part in parts:
        total.update(part or {})
    return dict(total)


def _continue(old: Entry, new: Entry) -> Entry:
    findings = _join_findings(old, new["findings"])
    merged = {**new, "first_writer": old.get("first_writer"), "findings": findings}
    if new.get("resumed"):
        # Not all ranks need have come back to the restarted aggregator.
        merged["totals"] = {
            name: max(amount, old["totals"].get(name, 0)) for name, amount in new["totals"].items()
        }
        merged["began_at"] = min(old["began_at"], new["began_at"])
        if old.get("gpu_seconds") and new["gpu_seconds"]:
            merged["gpu_seconds"] = _keep_named_time(old["gpu_seconds"], new["gpu_seconds"])
    return merged


def _keep_named_time(old: Mapping[str, float], new: Mapping[str, float]) -> dict[str, float]:
    """The agents' totals tell a restarted aggregator of neither a restart nor a past stall."""
    parts = {**new, "restart": max(old.get("restart", 0.0), new["restart"])}
    for source in ("between_steps", "steps"):
        moved = min(max(old.get("stalled", 0.0) - parts["stalled"], 0.0), parts[source])
        parts[source] -= moved
        parts["stalled"] += moved
    return parts


def _with_restart(previous: Entry, entry: Entry) -> Entry:
    """Counts the gap after an attempt that another aggregator saw, unless that one finished."""
    gap, parts = entry["began_at"] - previous["seen_at"], entry["gpu_seconds"]
    if not parts or parts["restart"] or previous["state"] == "finished":
        return entry
    restart = gap * entry["world_size"] if 0 < gap <= _RESTART_SECONDS else 0.0
    return {**entry, "gpu_seconds": {**parts, "restart": restart}}


def _join_findings(old: Entry, findings: Sequence[Entry]) -> list[Entry]:
    """A writer lists only its newest findings, and none from before its own start."""

    def is_same(earlier: Entry, later: Entry) -> bool:
        until = earlier.get("closed_at") or math.inf
        until += _REOPEN_SECONDS if earlier.get("cut_off") else 0
        return bool(
            (earlier["kind"], earlier["hostname"]) == (later["kind"], later["hostname"])
            and earlier["opened_at"] <= (later["closed_at"] or math.inf)
            and later["opened_at"] < until
        )

    left, joined = list(old["findings"]), []
    for finding in findings:
        if twin := next((each for each in left if is_same(each, finding)), None):
            left.remove(twin)
            finding = {**finding, "opened_at": min(twin["opened_at"], finding["opened_at"])}
        joined.append(finding)
    cut = {"closed_at": old["seen_at"], "cut_off": True}
    joined += [each if each.get("closed_at") else {**each, **cut} for each in left]
    kept = sorted(joined, key=lambda each: each["closed_at"] or math.inf)[-_MAX_FINDINGS:]
    return sorted(kept, key=lambda each: each["opened_at"])


def _join_histories(old: Mapping[str, list[Any]], new: Mapping[str, list[Any]]) -> Record:
    first, times = new["time"][0] if new["time"] else math.inf, old["time"]
    earlier = [index for index, when in enumerate(times) if when < first - 0.5]
    while len(earlier) > _MAX_EARLIER_POINTS:
        earlier = earlier[::2]
    return {
        name: [old[name][index] if name in old else None for index in earlier] + values
        for name, values in new.items()
    }


def _add_up(log: Sequence[Entry], new: Record) -> Record:
    newest = new["attempt_log"][-1]
    totals: Record = add_amounts(entry["totals"] for entry in log)
    alike = add_amounts(e["totals"] for e in log if e.get("unit") == newest.get("unit"))
    totals["tokens"] = alike["tokens"]  # Samples can't be added to tokens.
    if new.get("real_tokens") is not None:
        totals["real_tokens"] = max(alike["tokens"] - alike.get("padding_tokens", 0), 0)
    # An amount that the run has never known, or that the API withholds, stays unknown.
    totals = {
        name: None if new[name] is None and (newest["totals"].get(name) or not amount) else amount
        for name, amount in totals.items()
        if name in new
    }
    owners = {
        owner: add_amounts(entry.get("gpu_seconds") for entry in log if entry["owner"] == owner)
        for owner in dict.fromkeys(entry["owner"] for entry in log)
    }
    return {
        **totals,
        "attempts": len(log),
        "started_at": log[0]["began_at"],
        "phase_seconds": add_amounts(entry["phase_seconds"] for entry in log),
        "gpu_seconds": add_amounts(owners.values()) or None,
        "gpu_seconds_by_owner": owners if len(owners) > 1 else None,
    }
