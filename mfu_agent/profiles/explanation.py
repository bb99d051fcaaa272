"""A capture's explanation as JSON. Each `ratio` is a share of the period that is judged."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mfu_agent.devices import load_catalogue
from mfu_agent.profiles.account.kernel_names import PRODUCTS
from mfu_agent.profiles.account.parts import ACCOUNT
from mfu_agent.profiles.account.rank import Amount, RankAccount
from mfu_agent.profiles.blind_spots import find_blind_spots
from mfu_agent.profiles.job import JobAccount
from mfu_agent.profiles.ranks import read_ranks
from mfu_agent.profiles.reading.captures import find_capture
from mfu_agent.profiles.verdict import price_losses, reach_verdict, word_sizes

Document = dict[str, Any]
_MOST_ROWS = 8


def explain(paths: Sequence[Path], on_progress: Callable[[float], None]) -> Document:
    """Raises ValueError, whose message says what is wrong with the files."""
    capture, catalogue = find_capture(paths), load_catalogue()
    job = JobAccount(read_ranks(capture.files, on_progress), catalogue)
    losses = price_losses(job)
    named = [name for name in job.frameworks if name != "pipeline"]
    return {
        "gpu": job.gpu.name or None,
        "framework": named[0] if named else None,
        "steps": min(one.period.steps or 0 for one in job.ranks) or None,
        "step_seconds": job.step_seconds,
        "period_seconds": job.time / len(job.ranks) / 1e6,
        "verdict": [loss._asdict() for loss in reach_verdict(job, losses)],
        "losses": [{"name": one.name, "label": one.label, "cost": one.cost} for one in losses],
        "late_ranks": job.late_ranks,
        "account": [
            {"name": name, "group": group, "label": label, "ratio": job.parts[name] / job.time}
            for name, group, label in ACCOUNT
        ],
        "products": _describe_products(job),
        "shapes": _describe_shapes(job),
        "kernels": _describe_kernels(job),
        "communication": _describe_communication(job),
        "idle": [
            {"cause": cause, "where": where, "ratio": time / job.time}
            for (cause, where), time in job.idle.items()
            if where
        ][:_MOST_ROWS],
        "notes": [*capture.notes, *find_blind_spots(job)],
        "ranks": [_describe_rank(job, one) for one in job.ranks],
    }


def compare(before: Document, after: Document) -> Document:
    """Each `gain` is a share of the step before. Without steps, only shares can be compared."""
    has_steps = before["step_seconds"] and after["step_seconds"]
    scale = after["step_seconds"] / before["step_seconds"] if has_steps else 1.0
    costs = {loss["name"]: loss["cost"] for loss in after["losses"]}
    return {
        "step_seconds": before["step_seconds"],
        "gain": 1 - scale if has_steps else None,
        "parts": [
            {**old, "ratio_after": new["ratio"], "gain": old["ratio"] - new["ratio"] * scale}
            for old, new in zip(before["account"], after["account"], strict=True)
        ],
        "promises": [
            {
                **{key: loss[key] for key in ("name", "label", "cost")},
                "gain": loss["cost"] - costs.get(loss["name"], 0.0) * scale,
            }
            for loss in before["verdict"]
        ],
        "notes": [
            f"The captures differ in their {what}, so they may not be of one job."
            for what, key in (("GPUs", "gpu"), ("frameworks", "framework"))
            if before[key] != after[key]
        ],
    }


def _describe_rank(job: JobAccount, account: RankAccount) -> Document:
    period = account.period.end - account.period.start
    return {
        "rank": account.file.rank,
        "file": str(account.file.path),
        "window_seconds": sum(account.window.values()) / 1e6,
        "seconds": {part: max(time, 0.0) / 1e6 for part, time in account.window.items()},
        "matmul_flops": account.matmul_flops,
        "period_seconds": period / 1e6,
        "ratios": {name: time / period for name, time in job.by_rank[account.file.rank].items()},
    }


def _describe_rate(job: JobAccount, amount: Amount, precision: str) -> Document:
    rate = amount.flops / amount.time if amount.flops and amount.time else None
    peak = job.rates.peak(precision)
    return {"tflops": rate and rate / 1e6, "peak_ratio": rate / peak if rate and peak else None}


def _describe_products(job: JobAccount) -> list[Document]:
    times = defaultdict[tuple[str, str], float](float)
    shaped = defaultdict[tuple[str, str], Amount](Amount)
    for key, amount in job.rates.products.items():
        times[key.part, key.precision] += amount.time
        shaped[key.part, key.precision].add(Amount() if key.blind else amount)
    return [
        {
            "kind": kind,
            "precision": precision or None,
            "ratio": time / job.time,
            "rated_ratio": shaped[kind, precision].time / job.time,
            **_describe_rate(job, shaped[kind, precision], precision),
        }
        for (kind, precision), time in sorted(times.items(), key=lambda pair: -pair[1])
    ]


def _describe_shapes(job: JobAccount) -> list[Document]:
    return [
        {
            "shape": word_sizes(shape.work.sizes),
            "precision": shape.work.precision or None,
            "ratio": shape.amount.time / job.time,
            **_describe_rate(job, shape.amount, shape.work.precision),
            "lost_ratio": shape.lost / job.time,
            "reason": shape.reason or None,
        }
        for shape in job.rates.slow_shapes()
        if shape.work.sizes
    ][:_MOST_ROWS]


def _describe_kernels(job: JobAccount) -> list[Document]:
    """The largest few of each part, so that unknown ones are never crowded out."""
    named = [pair for pair in job.work.items() if pair[0].name and pair[0].part not in PRODUCTS]
    rows = defaultdict[str, list[Document]](list)
    for key, amount in sorted(named, key=lambda pair: -pair[1].time):
        rows[key.part].append({"part": key.part, "name": key.name, "ratio": amount.time / job.time})
    return [row for own in rows.values() for row in own[: _MOST_ROWS // 2]]


def _describe_communication(job: JobAccount) -> list[Document]:
    rows = sorted(job.communication.traffic.items(), key=lambda pair: -pair[1].exposed)
    return [
        {
            "group": group or None,
            "kind": kind,
            "is_bubble": one.is_bubble,
            "calls_per_step": job.per_step(one.calls),
            "mean_bytes": one.sized_bytes / one.sized_calls if one.sized_calls else None,
            "ratio": one.exposed / job.time,
            "moving_ratio": None if one.unsplit > one.exposed / 2 else one.moving / job.time,
            "waiting_ratio": None if one.unsplit > one.exposed / 2 else one.waiting / job.time,
            "bus_bytes_per_second": one.bus_bytes / one.bus_time * 1e6 if one.bus_time else None,
        }
        for (group, kind), one in rows
        if one.calls
    ]
