"""Compares records: their set-up, their steady figures and their losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mfu_agent.limits import STEP_PARTS
from mfu_agent.records.arguments import read_arguments
from mfu_agent.records.format import Record

FIGURES = ("tokens_per_second", "step_seconds", "mfu", "mfu_datasheet", "mfu_bf16")
_NOT_SET_UP = ("user", "job_id", "job_namespace")
_SAME_SIZE_RATIO = 1.005  # Batches of uneven lengths have means that differ a little.
_SMALLEST_MOVE = 0.001  # Of the peak.
# The 99.5th percentile of the normal curve, and of Student's t with 1 to 5 degrees of freedom.
_Z, _T = 2.576, (63.657, 9.925, 5.841, 4.604, 4.032)


class Change(NamedTuple):
    """B over A, less 1, with its 99% interval where the steps' spread is known."""

    ratio: float
    low: float | None
    high: float | None

    @property
    def is_noise(self) -> bool:
        return (self.low or 0.0) < 0 < (self.high or 0.0) or not self.ratio


@dataclass(frozen=True)
class Comparison:
    set_up: dict[str, tuple[str, ...]]  # Only what differs.
    changes: dict[str, Change]  # By steady figure, where both runs have it.
    losses: dict[str, tuple[float, ...]]  # By label, the largest move first.
    slowdown: Change | None  # How much longer B takes for the same work.
    basis: str  # What that work is: a token, a sample or a step. Or why there is no slowdown.

    def is_slower_than(self, limit: float) -> bool:
        """Whether noise can't account for the slowdown's being over the limit."""
        assert self.slowdown is not None
        ratio, low, _ = self.slowdown
        return (ratio if low is None else low) > limit + 1e-9


def compare(a: Record, b: Record) -> Comparison:
    set_up, losses = differing_set_up([a, b]), moved_losses([a, b])
    for record in (a, b):
        if not record["steady"]:
            reason = f"{record['run']} has no steady figures: too few steps followed its warm-up"
            return Comparison(set_up, {}, losses, None, reason)
    first, second = a["steady"], b["steady"]
    margin = _margin(first, second)
    changes = {
        name: _change(first[name], second[name], margin)
        for name in FIGURES
        if (first.get(name) or 0) > 0 and (second.get(name) or 0) > 0
    }
    if "unit" in set_up:
        changes.pop("tokens_per_second", None)
        return Comparison(set_up, changes, losses, None, "one counts tokens and the other samples")
    if "tokens_per_second" in changes:
        slowdown = _change(second["tokens_per_second"], first["tokens_per_second"], margin)
        return Comparison(set_up, changes, losses, slowdown, _set_up(a)["unit"].removesuffix("s"))
    basis = "step" if "step_seconds" in changes else "the steps were not timed"
    return Comparison(set_up, changes, losses, changes.get("step_seconds"), basis)


def differing_set_up(records: Sequence[Record]) -> dict[str, tuple[str, ...]]:
    """What a record does not know, as an older one its command, is not shown as a difference."""
    set_ups = list(map(_set_up, records))
    sizes = list(map(_step_size, records))
    if max(sizes) > min(sizes) * _SAME_SIZE_RATIO:
        for set_up, size in zip(set_ups, sizes, strict=True):
            set_up["work in a step"] = f"{size:,.0f}" if size else ""
    if all(record["command"] for record in records):
        for set_up, record in zip(set_ups, records, strict=True):
            set_up.update(read_arguments(record["command"]))
    if all(map(word_checkpointing, records)):
        for set_up, record in zip(set_ups, records, strict=True):
            set_up["activation checkpointing"] = word_checkpointing(record)
    names = dict.fromkeys(name for set_up in set_ups for name in set_up)
    rows = {name: tuple(set_up.get(name, "") for set_up in set_ups) for name in names}
    return {name: values for name, values in rows.items() if len(set(values)) > 1}


def word_checkpointing(record: Record) -> str:
    """Empty where the FLOPs were not counted from the model, so that it was not seen."""
    if not (more := record.get("recomputed")):
        return ""
    parts = {"linear": more["linear"], "attention": more["scores"]}
    added = [f"{name} FLOPs +{ratio:.0%}" for name, ratio in parts.items() if ratio >= 0.005]
    return f"on: {', '.join(added)}" if added else "off"


def _set_up(record: Record) -> dict[str, str]:
    mix = sorted(record["precision"].items())
    return {
        "GPUs": str(record["world_size"]),
        **{name: text for name, text in record["info"].items() if name not in _NOT_SET_UP},
        "precision": " ".join(f"{name} {share:.0%}" for name, share in mix),
        "unit": record.get("unit") or "tokens",
        "flops_source": str(record.get("flops_source") or ""),
        "simulated": "yes" if record["simulated"] else "no",
        **{f"label {name}": text for name, text in record["labels"].items()},
    }


def _step_size(record: Record) -> float:
    steady = record["steady"] or record
    return float((steady.get("tokens_per_second") or 0) * (steady.get("step_seconds") or 0))


def moved_losses(records: Sequence[Record]) -> dict[str, tuple[float, ...]]:
    if not all(record["losses"] for record in records):
        return {}
    shares = [
        {
            loss["label"] + (" (phase)" if loss["phase"] else ""): loss["ratio"]
            for loss in r["losses"]
        }
        for r in records
    ]
    rows = {name: tuple(one.get(name, 0.0) for one in shares) for own in shares for name in own}
    moves = {name: max(values) - min(values) for name, values in rows.items()}
    ranked = sorted(rows, key=lambda name: -moves[name])
    return {name: rows[name] for name in ranked if moves[name] >= _SMALLEST_MOVE}


def step_parts(records: Sequence[Record]) -> dict[str, tuple[float, ...]]:
    """Each part's seconds in each run. It is empty unless all runs have parts."""
    timed = [record.get("step_parts") or {} for record in records]
    rows = {part: tuple(own.get(part, 0.0) for own in timed) for part in STEP_PARTS}
    return {part: row for part, row in rows.items() if any(row)} if all(timed) else {}


def _change(before: float, after: float, margin: float | None) -> Change:
    ratio = after / before
    if margin is None:
        return Change(ratio - 1, None, None)
    return Change(ratio - 1, ratio * math.exp(-margin) - 1, ratio * math.exp(margin) - 1)


def _margin(a: Record, b: Record) -> float | None:
    """Half of Welch's 99% interval for the logarithm of the ratio of two mean step times."""
    if any(steady.get("spread") is None or steady["steps"] < 2 for steady in (a, b)):
        return None
    variances = [steady["spread"] ** 2 / steady["steps"] for steady in (a, b)]
    if (total := sum(variances)) < 1e-24:
        return 0.0
    shares = [(v / total) ** 2 / (s["steps"] - 1) for v, s in zip(variances, (a, b), strict=True)]
    return min(_t_quantile(1 / sum(shares)) * math.sqrt(total), 100.0)


def _t_quantile(freedom: float) -> float:
    if freedom < len(_T) + 1:
        return _T[max(int(freedom), 1) - 1]
    # The first terms of Fisher's expansion.
    second = (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    return _Z + (_Z**3 + _Z) / (4 * freedom) + second
