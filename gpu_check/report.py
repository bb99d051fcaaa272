"""Writes the outcomes as JSON and as a table."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

from gpu_check.figure import Figure
from gpu_check.runner import Outcome

FILE_NAME = "report.json"
_REHEARSAL = "REHEARSAL on the CPU, with stand-ins for NVML and CUDA. It says nothing of any GPU.\n"
_ROW = "  {:7}{:66}{:22}{}"


def save(folder: Path, outcomes: list[Outcome], is_rehearsal: bool, seconds: float) -> None:
    document = {
        "rehearsal": is_rehearsal,
        "written_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "seconds": seconds,
        "parts": [asdict(outcome) for outcome in outcomes],
    }
    (folder / FILE_NAME).write_text(json.dumps(document, indent=1, allow_nan=False) + "\n")


def heading(is_rehearsal: bool) -> str:
    return _REHEARSAL * is_rehearsal + _ROW.format("", "Figure", "Measured", "Expected")


def table(outcome: Outcome) -> str:
    title = f"{outcome.part}: {outcome.status} in {outcome.seconds:.0f} s"
    lines = [f"{title}: {outcome.reason}" if outcome.reason else title]
    for figure in outcome.figures:
        mark = {True: "met", False: "MISSED", None: ""}[figure.ok]
        cells = (f"{figure.name} ", f"{_show(figure)} ", figure.expected)
        lines.append(_ROW.format(mark, *cells).rstrip())
    return "\n".join(lines)


def summary(outcomes: list[Outcome], folder: Path) -> str:
    counts = Counter(outcome.status for outcome in outcomes)
    listed = ", ".join(f"{count} {status}" for status, count in counts.items())
    return f"\nParts: {listed}. Their figures and logs are in {folder / FILE_NAME}."


def _show(figure: Figure) -> str:
    value = figure.value
    if value is None:
        return f"none: {figure.reason}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        value = f"{value:.4g}" if abs(value) < 1000 else f"{value:.0f}"
    return f"{value} {figure.unit}".rstrip()
