"""Adds to a run's JSON the words that the status page shows, in the field `wording`."""

from __future__ import annotations

from typing import Any

from mfu_agent.records.usage import headline_figures
from mfu_agent.wording.figures import (
    MFUS,
    Run,
    mfu_meaning,
    unit_of,
    word_figures,
    word_period,
    word_step_parts,
)
from mfu_agent.wording.numbers import amount, word_mfu
from mfu_agent.wording.run import (
    BLAMES,
    explain_precision,
    urgency,
    without_verdict,
    word_account,
    word_facts,
    word_losses,
    word_precision,
    word_standing,
)
from mfu_agent.wording.verdict import word_capture, word_unexplained


def as_row(run: Run) -> dict[str, Any]:
    """For the table of runs."""
    headline = headline_figures(run)
    rate = amount(headline["tokens_per_second"]) + (" samples" if unit_of(run) == "samples" else "")
    return {**run, "wording": {"mfu": word_mfu(headline), "rate": rate, "urgency": urgency(run)}}


def in_detail(run: Run, window_seconds: float | None = None) -> dict[str, Any]:
    wording = {
        **as_row(run)["wording"],
        "facts": word_facts(run),
        "period": word_period(run, window_seconds),
        "figures": {name: figure._asdict() for name, figure in word_figures(run).items()},
        "lines": {name: mfu_meaning(run, name) for name in MFUS},
        "findings": [without_verdict(finding, run) for finding in word_standing(run)],
        "account": word_account(run),
        "losses": word_losses(run),
        "step_parts": word_step_parts(run),
        "unexplained": word_unexplained(run),
        "profile": word_capture(run["profile"]) if run.get("profile") else "",
        "precision": word_precision(run),
        "precision_remarks": explain_precision(run),
        "blames": BLAMES,
    }
    return {**run, "wording": wording}
