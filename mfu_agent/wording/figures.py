"""A run's figures, each with its label, and the period that they cover."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from mfu_agent.records.run_states import LIVE_STATES
from mfu_agent.records.usage import headline_figures
from mfu_agent.wording.numbers import abbreviate, amount, count, duration, percent, word_mfu

Run = Mapping[str, Any]
# Each MFU's label, and the peak that it is a share of.
MFUS = {
    "mfu": ("MFU", "at the measured clock"),
    "mfu_datasheet": ("Datasheet MFU", "of the datasheet peak"),
    "mfu_bf16": ("16-bit MFU", "of the 16-bit peak"),
    "mfu_at_least": ("At least", "a lower bound"),
}
PART_LABELS = {
    "forward": "Forward",
    "backward": "Backward",
    "gradient_sync": "Waiting for gradients",
    "optimizer": "Optimizer",
    "outside": "Outside the model",
}
PART_NAMES = {  # For a sentence.
    "forward": "the forward pass",
    "backward": "the backward pass",
    "gradient_sync": "the wait for gradients",
    "optimizer": "the optimizer",
    "outside": "the code outside the model",
}


class Figure(NamedTuple):
    label: str
    value: str
    meaning: str = ""  # For where there is room, and no remark.
    remarks: tuple[str, ...] = ()


def unit_of(run: Run) -> str:
    return run.get("unit") or "tokens"


def rate_label(run: Run) -> str:
    return f"{unit_of(run).capitalize()}/s"


def mfu_meaning(run: Run, name: str) -> str:
    is_given = run.get("peak_given") and name != "mfu_at_least"
    return "of the peak given" if is_given else MFUS[name][1]


def word_rates(rates: Mapping[str, Any], run: Run) -> dict[str, Figure]:
    """`rates` are the run's over some period."""
    mfu = "mfu" if rates.get("mfu_at_least") is None else "mfu_at_least"
    return {
        "mfu": Figure("MFU", word_mfu(rates), mfu_meaning(run, mfu)),
        **{
            name: Figure(MFUS[name][0], percent(rates.get(name)), mfu_meaning(run, name))
            for name in ("mfu_datasheet", "mfu_bf16")
        },
        "tokens_per_second": Figure(rate_label(run), amount(rates.get("tokens_per_second"))),
        "step_seconds": Figure("Step time", duration(rates.get("step_seconds"))),
    }


def word_figures(run: Run) -> dict[str, Figure]:
    """The headline figures, with what else there is to say of each."""
    headline = headline_figures(run)
    figures = word_rates(headline, run)
    figures["goodput"] = Figure("Goodput", percent(run["goodput"]), "wall time inside steps")
    if (active := run.get("tensor_ratio")) is not None:
        figures["tensor_ratio"] = Figure("Tensor cores", percent(active), "active, says the GPU")

    def remark(name: str, text: str) -> None:
        figures[name] = figures[name]._replace(remarks=(*figures[name].remarks, text))

    if run["mfu"] and (run.get("hfu") or 0) > run["mfu"] * 1.001:
        remark("mfu", f"HFU {percent(run['hfu'] / run['mfu'] * (headline['mfu'] or run['mfu']))}")
    if word_mfu(headline) != word_mfu(run):
        remark("mfu", f"{word_mfu(run)} with warm-up")
    if run["tokens"] is not None:
        remark("tokens_per_second", f"{abbreviate(run['tokens'])} so far")
    if run["tokens"] and run.get("real_tokens") not in (None, run["tokens"]):
        remark("tokens_per_second", f"{percent(1 - run['real_tokens'] / run['tokens'])} padding")
    remark("step_seconds", count(run["steps"], "step"))
    if _is_step_late(run):
        remark("step_seconds", f"last {duration(round(run['last_step_age_seconds']))} ago")
    return figures


def word_step_parts(run: Run) -> list[dict[str, Any]]:
    """A job with one rank has no wait for gradients to show."""
    parts = run.get("step_parts") or {}
    return [
        {
            "part": name,
            "label": label,
            "ratio": parts[name] / sum(parts.values()),
            "value": duration(parts[name]),
        }
        for name, label in PART_LABELS.items()
        if parts.get(name)
    ]


def _is_step_late(run: Run) -> bool:
    if "format_version" in run or run["last_step_age_seconds"] is None:
        return False
    usual_seconds = (run["step_seconds"] or 0.0) + run["report_interval_seconds"]
    return bool(run["last_step_age_seconds"] > max(10, 2 * usual_seconds))


def word_period(run: Run, window_seconds: float | None) -> str:
    """A record has no `window_seconds`."""
    rates = "the last attempt" if run["attempts"] > 1 else "the whole run"
    if run["state"] not in LIVE_STATES and run["steady"]:
        rates += ", without warm-up"
    elif window_seconds is None and not run["ended_at"]:
        rates = "the last window that was recorded"
    elif run["state"] in LIVE_STATES:
        rates = f"the last {duration(window_seconds)}"
    if run["attempts"] == 1:
        return f"Figures cover {rates}"
    return f"Rates cover {rates}, and totals all {run['attempts']} attempts"
