"""The JSON of /api/v1. Unknown is null."""

from __future__ import annotations

import json
import math
import time
from typing import Any

from mfu_agent.aggregator.accounting.figures.history import SERIES
from mfu_agent.aggregator.accounting.figures.ratios import HEADLINES
from mfu_agent.aggregator.diagnosis.kinds import KINDS, costliest_first, title, worst_first
from mfu_agent.aggregator.model.finding import Finding
from mfu_agent.aggregator.runs.attempt import Attempt
from mfu_agent.aggregator.runs.cluster import Cluster
from mfu_agent.aggregator.runs.run import Run
from mfu_agent.aggregator.views.stacks import describe_stacks
from mfu_agent.aggregator.views.steps import describe_loss, describe_rest, describe_step_parts
from mfu_agent.version import __version__
from mfu_agent.wire.signals import SIGNALS, Signal
from mfu_agent.wording.page import as_row

_MAX_LISTED, _MAX_STANDING = 1024, 8


def encode(document: object) -> str:
    return json.dumps(document, allow_nan=False, separators=(",", ":"))


def encode_cluster(cluster: Cluster) -> str:
    """Each run is encoded on its own, so that a run that fails is left out alone."""
    now, runs = cluster.clock(), []
    for name, run in sorted(cluster.runs.items()):
        with cluster.guard.around("api", name):
            runs.append(encode(as_row(describe_run(run, now))))
    head: dict[str, Any] = {"version": __version__, "cluster_mfu": cluster.ratio()}
    head["embedded"] = cluster.ends_with_job
    text = encode({**head, "window_seconds": cluster.settings.window_seconds})
    return f'{text.removesuffix("}")},"runs":[{",".join(runs)}]}}'


def describe_run(run: Run, now: float) -> dict[str, Any]:
    """The figures cover the window while the run lives, and its whole last attempt after."""
    attempt, totals, findings = run.current, run.totals(), run.findings(now)
    groups, profile = attempt.rank_groups, attempt.lead.profile
    standing = sorted(sorted([*findings, *_lasting(attempt)], key=worst_first), key=costliest_first)
    own = set(map(id, attempt.diagnosis.open.values()))
    tokens, real_tokens = round(totals.tokens), max(round(totals.tokens - totals.padding_tokens), 0)
    has_tokens = not attempt.is_mixed_up and bool(tokens or not profile.tokens_unknown)
    has_flops = not (attempt.is_mixed_up or profile.uncounted)
    recomputed = {
        "linear": profile.recomputed_linear_ratio,
        "scores": profile.recomputed_score_ratio,
    }
    oldest, step_age = groups.oldest_heard_at, now - attempt.stepped_at
    return {
        "run": run.name,
        "command": attempt.lead.identity.command or None,
        "state": attempt.state,
        "steps": round(totals.steps),
        "unit": "samples" if profile.counts_samples else "tokens",
        "tokens": tokens if has_tokens else None,
        "real_tokens": real_tokens if has_tokens and profile.sees_padding else None,
        "model_flops": (totals.model_flops or None) if has_flops else None,
        "flops_source": profile.flops_source or None,
        "notes": list(profile.notes),
        "recomputed": recomputed if profile.HasField("recomputed_linear_ratio") else None,
        **{name: getattr(attempt.figures, name) for name in HEADLINES},
        "implausible": dict(attempt.figures.withheld) or None,
        "tensor_ratio": attempt.measured.activity.tensor_ratio,
        "tensor_reason": attempt.measured.activity.reason,
        "steady": attempt.measured.steady,
        **describe_step_parts(attempt),
        "gpu_seconds": dict(totals.gpu_seconds) if attempt.is_dt_believed else None,
        "reason": _explain_absence(run, findings, now),
        "verdict": [{**v._asdict(), "ranks": list(v.ranks)} for v in attempt.diagnosis.verdict],
        **describe_rest(run),
        "findings": [
            {**describe_finding(f, now), "earlier_attempt": id(f) not in own}
            for f in sorted(findings, key=costliest_first)
        ],
        "standing": [
            {
                "kind": f.kind,
                "severity": f.severity,
                "title": title(f),
                "message": f.message,
                "earlier_attempt": not attempt.ended_at and id(f) not in own,
            }
            for f in standing[:_MAX_STANDING]
        ],
        "losses": [describe_loss(loss) for loss in attempt.measured.losses],
        "rest_losses": [describe_loss(loss) for loss in attempt.measured.rest_losses],
        "precision": dict(attempt.figures.precision),
        "quantized_weight_ratio": groups.quantized_weight_ratio(),
        "phase": "" if attempt.ended_at else attempt.lead.activity.phase,
        "phase_seconds": dict(totals.phase_seconds),
        "dropped_steps": round(totals.dropped_steps),
        "world_size": attempt.world_size,
        "ranks": groups.counts(),
        "peak_given": profile.peak_given,
        "coverage": groups.coverage,
        "attempts": run.attempts,
        "simulated": attempt.lead.identity.simulated,
        "info": {name: text for name, text in run.info().items() if name != "simulated"},
        "labels": dict(profile.labels),
        "last_step_age_seconds": step_age if step_age < math.inf else None,
        "oldest_report_age_seconds": None if oldest is None else now - oldest,
        "report_interval_seconds": attempt.interval_seconds,
    }


def describe_run_in_detail(run: Run, now: float) -> dict[str, Any]:
    """Adds the history and the GPUs, as columns, and the findings that have closed."""
    attempt, unix_offset = run.current, time.time() - now
    ranks, throttled = list(attempt.ranks.values()), attempt.diagnosis.evidence.throttled
    silent = set(attempt.rank_groups.silent)
    history: dict[str, list[float | None]] = {
        name: [values[index] for _, values in run.history.points]
        for index, name in enumerate(SERIES)
    }
    history["time"] = [round(when + unix_offset, 1) for when, _ in run.history.points]
    states = [
        "lost" if r.gpu_lost else "ended" if r.departure else "silent" if r in silent else "ok"
        for r in ranks
    ]
    found = [f for f in attempt.diagnosis.open.values() if KINDS[f.kind].flags_gpus]
    found += [f for f in _lasting(attempt) if KINDS[f.kind].flags_gpus or KINDS[f.kind].per_host]
    flagged = {n: f.kind for f in sorted(found, key=worst_first)[::-1] for n in f.ranks}
    signals = [signal for signal in SIGNALS.values() if signal.title]
    return {
        **describe_run(run, now),
        "history": history,
        "stacks": describe_stacks(attempt.diagnosis.evidence.hang),
        "closed_findings": [
            {
                **describe_finding(finding, now),
                "closed_seconds_ago": now - closed_at,
                "open_at_end": was_open_at_end(attempt, closed_at),
            }
            for finding, closed_at in reversed(attempt.diagnosis.closed)
        ],
        "gpus": {
            "rank": [rank.number for rank in ranks],
            "hostname": [rank.hostname for rank in ranks],
            "uuid": [rank.profile.gpu_uuid for rank in ranks],
            "provisional": [rank.profile.gpu_provisional for rank in ranks],
            "state": states,
            "clock_mhz": [round(rank.step_clock_hz / 1e6) or None for rank in ranks],
            "boost_mhz": [round(rank.profile.boost_hertz / 1e6) or None for rank in ranks],
            **{s.name: [_rounded(rank.signals.get(s.name), s) for rank in ranks] for s in signals},
            "throttled": [throttled.get(rank.number, "") for rank in ranks],
            "flagged": [flagged.get(rank.number, "") for rank in ranks],
        },
        "signals": [{"name": s.name, "title": s.title, "unit": s.unit} for s in signals],
    }


def _lasting(attempt: Attempt) -> list[Finding]:
    return [
        one for one, closed_at in attempt.diagnosis.closed if was_open_at_end(attempt, closed_at)
    ]


def was_open_at_end(attempt: Attempt, closed_at: float | None) -> bool:
    """Most findings close when the steps stop, which does not mean that the fault has gone."""
    if attempt.ended_at is None:
        return False
    # The last rank may have left before the ending was judged, or after.
    return closed_at is None or closed_at >= min(attempt.ended_at, attempt.time.reached_at)


def _rounded(value: float | None, signal: Signal) -> float | None:
    return None if value is None else round(value, signal.decimals or None)


def describe_finding(finding: Finding, now: float) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "title": title(finding),
        "message": finding.message,
        "ranks": list(finding.ranks[:_MAX_LISTED]),
        "hostname": finding.hostname,
        "uuids": list(finding.uuids[:_MAX_LISTED]),
        "reason": finding.reason,
        "advice": finding.advice,
        "blame": finding.blame,
        "cost": finding.cost,
        "age_seconds": now - finding.opened_at,
    }


def _explain_absence(run: Run, findings: list[Finding], now: float) -> str | None:
    if run.current.figures.mfu is not None:
        return None
    if run.current.failing_since is not None:
        return "The aggregator met an internal error in this run. Its log has the details."
    for finding in findings:
        if KINDS[finding.kind].explains_missing_mfu:
            return finding.message
    if not run.current.rank_groups.stepped:
        return "No step has been reported yet."
    if run.current.time.is_paused or (
        run.current.time.is_overdue and not run.current.recent.sums.steps
    ):
        return f"No step has ended for {now - run.current.stepped_at:.0f} s."
    if not run.current.raw_sums.steps:
        return "No step has ended since the aggregator started."
    return "The steps so far have no clock sample, or not all ranks have reported."
