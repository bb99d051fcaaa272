"""The JSON of a step's parts, and of the rest of a step: unexplained, or split by a profile."""

from __future__ import annotations

import dataclasses
from typing import Any

from mfu_agent.aggregator.accounting.figures.captures import split_by_capture
from mfu_agent.aggregator.accounting.figures.ratios import Loss
from mfu_agent.aggregator.runs.attempt import Attempt
from mfu_agent.aggregator.runs.run import Run
from mfu_agent.profiles.account.parts import ACCOUNT
from mfu_agent.wording.explanation import GROUPS, LEAST_RATIO
from mfu_agent.wording.verdict import advise_profiling

_UNTIMED = "No steady step has shown a call of a torch module, and then a backward pass."


def describe_loss(loss: Loss) -> dict[str, Any]:
    return {**dataclasses.asdict(loss), "label": loss.label}


def describe_step_parts(attempt: Attempt) -> dict[str, Any]:
    parts = attempt.measured.step_parts(has_ended=attempt.ended_at is not None)
    reason = attempt.lead.profile.waits.parts_problem or _UNTIMED
    has_steps = attempt.measured.period.steps > 0
    return {"step_parts": parts, "step_parts_reason": reason if has_steps and not parts else None}


def describe_rest(run: Run) -> dict[str, Any]:
    attempt = run.current
    costs, rank = attempt.measured.costs, attempt.profiled
    if rank is None or (capture := rank.capture) is None:
        rest = sum(loss.ratio for loss in costs if loss.part == "rest")
        if attempt.time.is_overdue and not attempt.ended_at:
            rest = 0.0  # A profile needs steps, and the findings explain why there are none.
        advice = advise_profiling(run.name, is_live=attempt.ended_at is None)
        return {"unexplained": {"cost": rest, "advice": advice} if rest else None, "profile": None}
    profile = {
        "first_step": capture.first_step,
        "steps": capture.steps,
        "ranks": capture.ranks,
        "hostname": rank.hostname,
        "folder": capture.folder,
        "cost_seconds": capture.cost_seconds,
        "slowdown": capture.slowdown_ratio if capture.HasField("slowdown_ratio") else None,
        "verdict": [
            {"name": item.name, "label": item.label, "cost": item.cost, "advice": item.advice}
            for item in capture.verdict
        ],
        "account": [
            {"part": name, "label": f"{GROUPS[group]}: {label}", "ratio": capture.account[name]}
            for name, group, label in reversed(ACCOUNT)
            if capture.account.get(name, 0.0) >= LEAST_RATIO
        ],
        "rest_losses": list(map(describe_loss, split_by_capture(costs, capture.account))),
    }
    return {"unexplained": None, "profile": profile}
