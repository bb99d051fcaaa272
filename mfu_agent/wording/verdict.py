"""A verdict's items, what it leaves unexplained, and what a capture of torch.profiler has added."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from mfu_agent.wording.numbers import count, duration

Item = Mapping[str, Any]


def word_cost(item: Item) -> tuple[str, str]:
    """Its label, and its cost. A label that ends in ", at most" marks a bound."""
    label, bound, _ = item["label"].partition(", at most")
    return label, f"{'at most ' if bound else ''}{item['cost']:.0%}"


def word_items(items: Iterable[Item]) -> str:
    return " ".join(
        f"({place}) {', '.join(word_cost(item))}: {item['advice']}"
        for place, item in enumerate(items, 1)
    )


def advise_profiling(run: str, is_live: bool) -> str:
    if is_live:
        return f"To explain it, run `mfu-agent profile {shlex.quote(run)}` on one of its nodes."
    return "To explain it, start the job with `mfu-agent run --profile 20`."


def word_unexplained(run: Mapping[str, Any]) -> str:
    """Empty if a capture has explained it, or if the record is older than this field."""
    if not (rest := run.get("unexplained")):
        return ""
    has_mfu = run["mfu_datasheet"] is not None
    what = (
        "of the peak is unexplained"
        if has_mfu
        else "of the time, with the model's own work, is unexplained"
    )
    return f"{rest['cost']:.0%} {what}. {rest['advice']}"


def word_capture(profile: Mapping[str, Any]) -> str:
    """Which steps it covers, where its traces are, and what it cost."""
    steps = f"{count(profile['steps'], 'step')} from step {profile['first_step']:,}"
    traces = f"The traces are in {profile['folder']} on {profile['hostname']}."
    aftermath = word_aftermath(profile["cost_seconds"], profile["slowdown"])
    return f"{steps}, on {count(profile['ranks'], 'rank')}. {traces} {aftermath}"


def word_aftermath(cost_seconds: float, slowdown: float | None) -> str:
    cost = f"The capture cost the job {duration(cost_seconds)}."
    if slowdown is None:
        return f"{cost} Too few steps were timed to tell whether they are slower since."
    if not slowdown:
        return f"{cost} Steps are no slower since."
    return f"{cost} Steps are {slowdown:.0%} slower since: if that lasts, a restart ends it."
