"""The JSON of /api/v1. Unknown is null."""

from __future__ import annotations

import dataclasses
import math
import time
from typing import Any

from mfu_agent import __version__
from mfu_agent.aggregator.figures.history import SERIES
from mfu_agent.aggregator.figures.ratios import HEADLINES
from mfu_agent.aggregator.findings import Finding
from mfu_agent.aggregator.http.wording import finding_title, loss_label
from mfu_agent.aggregator.state.cluster import Cluster
from mfu_agent.aggregator.state.run import Run

_MAX_LISTED = 1024


def describe_cluster(cluster: Cluster) -> dict[str, Any]:
    now = cluster.clock()
    return {
        "version": __version__,
        "cluster_mfu": cluster.ratio(),
        "window_seconds": cluster.settings.window_seconds,
        "runs": [describe_run(run, now) for _, run in sorted(cluster.runs.items())],
    }


def describe_run(run: Run, now: float) -> dict[str, Any]:
    """The figures cover the window while the run lives, and its whole last attempt after."""
    attempt, totals, findings = run.current, run.totals(), run.findings(now)
    census, profile = attempt.census, attempt.lead.profile
    tokens = round(totals.get(("tokens", ""), 0))
    oldest = census.oldest_heard_at
    return {
        "run": run.name,
        "state": attempt.state,
        "steps": round(totals.get(("steps", ""), 0)),
        "tokens": None if profile.tokens_unknown and not tokens else tokens,
        "model_flops": totals.get(("model_flops", "")) or None,
        **{name: getattr(attempt.figures, name) for name in HEADLINES},
        "reason": _explain_absence(run, findings),
        "findings": [_describe_finding(finding, now) for finding in findings],
        "losses": [
            {**dataclasses.asdict(loss), "label": loss_label(loss)} for loss in attempt.losses
        ],
        "precision": dict(attempt.figures.precision),
        "quantized_weight_ratio": census.quantized_weight_ratio(),
        "phase": "" if attempt.ended_at else attempt.lead.activity.phase,
        "phase_seconds": {label: s for (name, label), s in totals.items() if name == "phase"},
        "dropped_steps": round(totals.get(("dropped_steps", ""), 0)),
        "world_size": attempt.world_size,
        "ranks": census.counts(),
        "peak_given": profile.peak_given,
        "coverage": census.coverage,
        "attempts": run.attempts,
        "simulated": attempt.lead.identity.simulated,
        "info": {name: text for name, text in run.info().items() if name != "simulated"},
        "labels": dict(profile.labels),
        "last_step_age_seconds": now - attempt.stepped_at
        if attempt.stepped_at > -math.inf
        else None,
        "oldest_report_age_seconds": None if oldest is None else now - oldest,
        "report_interval_seconds": attempt.interval_seconds,
    }


def describe_run_in_detail(run: Run, now: float) -> dict[str, Any]:
    """Adds the history and the GPUs, as columns, and the findings that have closed."""
    attempt, unix_offset = run.current, time.time() - now
    ranks, throttled = list(attempt.ranks.values()), attempt.examiner.throttled
    silent = set(attempt.census.silent)
    history: dict[str, list[float | None]] = {
        name: [values[index] for _, values in run.history.points]
        for index, name in enumerate(SERIES)
    }
    history["time"] = [round(when + unix_offset, 1) for when, _ in run.history.points]
    states = [
        "lost" if r.gpu.lost else "ended" if r.departure else "silent" if r in silent else "ok"
        for r in ranks
    ]
    return {
        **describe_run(run, now),
        "history": history,
        "closed_findings": [
            {**_describe_finding(finding, now), "closed_seconds_ago": now - closed_at}
            for finding, closed_at in reversed(attempt.examiner.closed)
        ],
        "gpus": {
            "rank": [rank.number for rank in ranks],
            "hostname": [rank.hostname for rank in ranks],
            "uuid": [rank.profile.gpu_uuid for rank in ranks],
            "provisional": [rank.profile.gpu_provisional for rank in ranks],
            "state": states,
            "clock_mhz": [round(rank.gpu.step_clock_hertz / 1e6) or None for rank in ranks],
            "boost_mhz": [round(rank.profile.boost_hertz / 1e6) or None for rank in ranks],
            "power_watts": [round(rank.gpu.power_watts) or None for rank in ranks],
            "temperature_celsius": [round(rank.gpu.temperature_celsius) or None for rank in ranks],
            "throttled": [
                throttled[r.number].reason if r.number in throttled else "" for r in ranks
            ],
        },
    }


def _describe_finding(finding: Finding, now: float) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "title": finding_title(finding),
        "message": finding.message,
        "ranks": list(finding.ranks[:_MAX_LISTED]),
        "hostname": finding.hostname,
        "uuids": list(finding.uuids[:_MAX_LISTED]),
        "reason": finding.reason,
        "cost": finding.cost,
        "age_seconds": now - finding.opened_at,
    }


def _explain_absence(run: Run, findings: list[Finding]) -> str | None:
    if run.current.figures.mfu is not None:
        return None
    for kind in ("mfu_unavailable", "agent_unreachable"):
        for finding in findings:
            if finding.kind == kind:
                return finding.message
    if not run.current.census.stepped:
        return "No step has been reported yet."
    if not run.current.recent.steps:
        return "No step has ended since the aggregator started."
    return "The steps so far have no clock sample, or not all ranks have reported."
