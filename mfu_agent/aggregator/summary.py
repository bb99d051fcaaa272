"""Words a run as the one line that ends the job's log."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mfu_agent.aggregator.run_states import LIVE_STATES


def summarise(run: Mapping[str, Any]) -> str:
    """`run` is the API's description of a run."""
    parts = [f"{run['steps']:,} steps"]
    for key, wording in (
        ("tokens", "{:,} tokens"),
        ("tokens_per_second", "{:,.0f} tokens/s"),
        ("mfu", "MFU {:.1%}"),
        ("mfu_datasheet", "{:.1%} of the datasheet peak"),
        ("goodput", "goodput {:.0%}"),
    ):
        if run[key] is not None:
            parts.append(wording.format(run[key]))
    if run["mfu_datasheet"] is None:
        bf16 = run["mfu_bf16"]
        parts.append("no MFU" if bf16 is None else f"{bf16:.1%} of the 16-bit peak")
    if run["coverage"] < 1 and run["steps"]:
        parts.append(f"from {run['coverage']:.0%} of the ranks")
    if run["attempts"] > 1:
        parts.append(f"totals over {run['attempts']} attempts")
    state = "left by rank 0" if run["state"] in LIVE_STATES else run["state"]
    return f"run {run['run']} {state}: {', '.join(parts)}"
