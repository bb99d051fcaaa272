"""Words a run and its verdict as the one line that ends the job's log."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mfu_agent.records.run_states import LIVE_STATES
from mfu_agent.wording.figures import MFUS
from mfu_agent.wording.numbers import amount, percent
from mfu_agent.wording.verdict import word_items, word_unexplained


def summarise(run: Mapping[str, Any]) -> str:
    """`run` is the API's description of a run."""
    parts = [f"{run['steps']:,} steps"]
    # The rates leave out warm-up, where there are enough steps to tell it apart.
    figures = {**run, **{k: v for k, v in (run["steady"] or {}).items() if k != "steps"}}
    if run["real_tokens"] == run["tokens"]:
        figures["real_tokens"] = None
    for key in ("mfu_bf16", "mfu_datasheet"):  # Each is given only where it says something new.
        before = figures["mfu_datasheet" if key == "mfu_bf16" else "mfu"]
        if percent(figures[key]) == percent(before):
            figures[key] = None
    for key, write, wording in (
        ("tokens", "{:,}".format, "{} " + run["unit"]),
        ("real_tokens", "{:,}".format, "{} without padding"),
        ("tokens_per_second", amount, "{} " + run["unit"] + "/s"),
        ("mfu", percent, "steady MFU {}" if run["steady"] else "MFU {}"),
        ("mfu_at_least", percent, "MFU at least {}"),
        ("mfu_datasheet", percent, "{} of the datasheet peak"),
        ("mfu_bf16", percent, "{} of the 16-bit peak"),
        ("goodput", "{:.0%}".format, "goodput {}"),
    ):
        if figures[key] is not None:
            parts.append(wording.format(write(figures[key])))
    if all(figures[key] is None for key in MFUS):
        parts.append("no MFU")
    if run["coverage"] < 1 and run["steps"]:
        parts.append(f"from {run['coverage']:.0%} of the ranks")
    if run["attempts"] > 1:
        parts.append(f"totals over {run['attempts']} attempts")
    state = "left by rank 0" if run["state"] in LIVE_STATES else run["state"]
    line = f"run {run['run']} {state}: {', '.join(parts)}"
    losses = run["verdict"] and f"Largest losses: {word_items(run['verdict'])}"
    remarks = " ".join(filter(None, (losses, word_unexplained(run))))
    return f"{line}. {remarks}" if remarks else line
