"""A run's set-up, its losses, its precision and its place among other runs."""

from __future__ import annotations

import math
import re
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from mfu_agent.records.run_states import FAILED, FINISHED, LIVE_STATES
from mfu_agent.records.usage import gpu_hours
from mfu_agent.wording.figures import Run
from mfu_agent.wording.numbers import count, percent, word_hours

BLAMES = {"code": "Change the job, not the node.", "node": "Check the node, not the job."}
_SMALLEST_LOSS = 0.0005
_NEWS_SECONDS = 3600.0  # An older record comes last, however its run ended.
_FLOPS_SOURCES = {"formula": "by formula", "observed": "as observed", "given": "as given"}
_PRECISION_SOURCES = {
    "observed": "Observed in the model.",
    "argument": "As the job states it.",
    "assumed": "Assumed: pass the model to mfu_agent.init to have it observed.",
}
_LOSS_HINTS = {
    "useful": "the useful work",
    "recomputation": "an estimate, from the FLOPs run twice",
    "clocks": "power and heat limits",
    "waiting": "an estimate",
    "input": "the data loader",
    "host": "the GPU has nothing to do",
    "gradient_sync": "not hidden behind the backward pass",
    "gc": "Python's collector",
    "compile": "torch.compile",
    "cpu": "ready to run, with no CPU free",
    "imbalance": "an estimate, from the FLOPs",
    "bubble": "an estimate, from the schedule",
    "padding": "an estimate, from the tokens",
    "rest": "communication, memory-bound kernels",
    "gpu_idle": "launch gaps, exposed communication",
    "non_tensor": "memory-bound kernels",
    "uncounted_tensor": "tile padding, masked attention",
    "communication": "from the profile",
    "memory_bound": "from the profile",
    "optimizer": "from the profile",
    "other_kernels": "from the profile",
    "below_peak": "from the profile",
    "phase": "a named phase",
    "overdue": "no step is ending",
    "between_steps": "unnamed pauses: data, logging",
}


def urgency(run: Run) -> int:
    """The key to sort by: trouble first, then the other live runs, then those that ended well."""
    if time.time() - run.get("updated_at", math.inf) > _NEWS_SECONDS:
        return 6
    standing = run.get("standing") or run.get("findings", ())
    found = {finding["severity"] for finding in standing}
    was_killed = any(finding["kind"] == "ending_unknown" for finding in standing)
    has_ended = run["state"] not in LIVE_STATES
    if run["state"] == FAILED or was_killed or ("critical" in found and run["state"] != FINISHED):
        return 1 if has_ended else 0
    return (4 if has_ended else 2) + (not found & {"critical", "warning"})


def without_verdict(finding: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """A finding, less the sentences that the verdict above it has said."""
    said = " ".join(item["advice"] for item in run.get("verdict") or ())

    def shorten(text: str | None) -> str:
        return " ".join(one for one in re.split(r"(?<=\.) ", text or "") if one not in said)

    message = shorten(finding["message"]) or "See the largest losses."
    return {**finding, "message": message, "advice": shorten(finding.get("advice"))}


def word_facts(run: Run) -> str:
    info, size, ranks = defaultdict(str, run["info"]), run["world_size"], run.get("ranks") or {}
    source = run.get("flops_source")
    facts = [
        info["model"],
        f"{size:,} x {info['gpu']}" if info["gpu"] else count(size, "rank"),
        *(f"{ranks[s]:,} {s}" for s in ("starting", "silent", "missing") if ranks.get(s)),
        info["layout"],
        source and f"FLOPs {_FLOPS_SOURCES.get(source, f'from {source}')}",
        info["owner"],
        info["job_id"] and f"job {info['job_id']}",
        run["attempts"] > 1 and f"attempt {run['attempts']}",
        run["state"] not in LIVE_STATES and word_gpu_hours(run),
        *(f"{name}={text}" for name, text in run["labels"].items()),
    ]
    return " · ".join(fact for fact in facts if fact)


def word_gpu_hours(run: Run) -> str:
    hours = gpu_hours(run["gpu_seconds"])
    if not (held := hours["gpu_hours"]):
        return ""
    share = max(hours["lost_gpu_hours"] or 0.0, 0.0) / held
    return f"{word_hours(held)} GPU-hours, of which {share:.0%} were outside steps"


def word_reason(run: Run) -> str:
    return str(run["reason"]) if run.get("mfu_at_least") is not None else f"No MFU: {run['reason']}"


def word_losses(run: Run) -> list[dict[str, Any]]:
    """The parts that are worth showing, with `rest` split by a profile or the GPUs' activity."""
    split = (run.get("profile") or {}).get("rest_losses") or run.get("rest_losses")
    return [
        {**part, "value": percent(part["ratio"]), "hint": _LOSS_HINTS.get(part["part"], "")}
        for loss in run["losses"]
        for part in (split if split and loss["part"] == "rest" else [loss])
        if part["part"] == "useful" or part["ratio"] >= _SMALLEST_LOSS
    ]


def word_account(run: Run) -> list[dict[str, Any]]:
    """That of the run's profile."""
    parts = (run.get("profile") or {}).get("account") or ()
    return [{**part, "value": percent(part["ratio"])} for part in parts]


def word_standing(run: Run) -> list[Mapping[str, Any]]:
    """The findings that are open, or were at the end: the worst, and then the costliest, first."""
    lasting = (one for one in run.get("closed_findings", ()) if one.get("open_at_end"))
    places = {(one["kind"], one["message"]): n for n, one in enumerate(run.get("standing") or ())}
    return sorted(
        (*run["findings"], *lasting),
        key=lambda one: places.get((one["kind"], one["message"]), len(places)),
    )


def word_precision(run: Run) -> list[dict[str, Any]]:
    return [
        {"part": name, "label": name.upper(), "ratio": share, "value": percent(share)}
        for name, share in run["precision"].items()
    ]


def explain_precision(run: Run) -> str:
    info = defaultdict(str, run["info"])
    source, requested = info["precision_source"], info["requested_precision"]
    quantized = run.get("quantized_weight_ratio")
    remarks = [
        run["precision"] and _PRECISION_SOURCES.get(source),
        requested and source != "argument" and f"{requested.upper()} was asked for.",
        info["recipe"] and f"Recipe: {info['recipe']}.",
        quantized and f"{quantized:.0%} of the weights are in quantized layers.",
    ]
    return " ".join(filter(None, remarks))
