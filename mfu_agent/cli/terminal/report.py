"""A run's record as lines, with the verdict first."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.text import Text

from mfu_agent.cli.terminal.cells import columns, name, section
from mfu_agent.cli.terminal.stacks import stack_lines
from mfu_agent.cli.terminal.view import finding_line, profile_lines
from mfu_agent.records.adding import count_attempts, is_sum
from mfu_agent.records.comparison import word_checkpointing
from mfu_agent.records.format import UNKNOWN_STATE, Record
from mfu_agent.records.usage import steady_figures
from mfu_agent.wording.figures import unit_of, word_rates, word_step_parts
from mfu_agent.wording.numbers import (
    UNKNOWN,
    count,
    duration,
    percent,
    word_hours,
    word_mfu,
)
from mfu_agent.wording.run import (
    without_verdict,
    word_gpu_hours,
    word_losses,
    word_reason,
    word_standing,
)
from mfu_agent.wording.verdict import word_cost, word_unexplained

_MAX_ATTEMPTS = 20
_MAX_FINDINGS = 30
_STATES = {
    "running": "is running",
    "stalled": "is stalled",
    "terminated": "was terminated",
    UNKNOWN_STATE: "has no known ending, since its aggregator stopped first",
}


def report_lines(record: Record) -> list[Text]:
    steady = record["steady"]
    figures: list[list[Text | str]] = [
        [figure.label, Text(figure.value, "bold")]
        for figure in word_rates(steady_figures(record), record).values()
        if figure.value != UNKNOWN
    ]
    if steady and steady.get("spread") is not None:
        figures.append(["Spread of steps", percent(steady["spread"])])
    figures.append(["Goodput", Text(percent(record["goodput"]), "bold")])
    last = " in the last attempt" if record["attempts"] > 1 else ""
    period = last if record["ended_at"] else " in the last window"
    heading = f"Figures{period}, with warm-up"
    if steady:
        heading = f"Steady figures{last}, over {count(int(steady['steps']), 'step')}"
    return [
        *_verdict(record),
        *section("Stacks", stack_lines(record) if record.get("stacks") else []),
        *section(heading, columns(figures, right=(1,))),
        *section("Parts of a step", _step_parts(record)),
        *section(f"As the GPUs measured it{period}", _activity(record)),
        *section("GPU-hours", _hours(record["gpu_seconds"])),
        *section(f"Where the peak went{period}", _losses(word_losses(record))),
        *section("Profile", profile_lines(record)),
        *section("Findings", _findings(record) or [Text("None.")]),
        *section("Attempts", _attempts(record) if record["attempts"] > 1 else []),
        *section("Set-up", _set_up(record)),
    ]


def _verdict(record: Record) -> list[Text]:
    state, figures = _STATES.get(record["state"], record["state"]), steady_figures(record)
    facts = [count(record["steps"], "step")]
    if record["tokens"] is not None:
        facts.append(f"{record['tokens']:,.0f} {unit_of(record)}")
    if record.get("real_tokens") not in (None, record["tokens"]):
        facts.append(f"{record['real_tokens']:,.0f} without padding")
    if word_mfu(figures) != UNKNOWN:
        facts.append(f"{'steady ' if record['steady'] else ''}MFU {word_mfu(figures)}")
    if hours := word_gpu_hours(record):
        facts.append(hours)
    simulated = " (simulated)" * record["simulated"]
    lines = [name(f"Run {record['run']}{simulated} {state}: {', '.join(facts)}.", "bold")]
    standing = [finding for finding in word_standing(record) if _is_headline(finding)]
    lines += [finding_line(without_verdict(finding, record)) for finding in standing[:3]]
    for item in record.get("verdict") or ():
        lines.append(name(f"{' cost '.join(word_cost(item))}. {item['advice']}"))
    if rest := word_unexplained(record):
        lines.append(name(rest))
    said = [finding["message"] for finding in standing]
    if record.get("reason") and record["reason"] not in said:
        lines.append(name(word_reason(record)))
    return lines


def _is_headline(finding: Mapping[str, Any]) -> bool:
    """A pause pages nobody, but a run that was cancelled in one was most likely stuck."""
    return bool(finding["severity"] != "info" or finding["kind"] == "paused")


def _step_parts(record: Record) -> list[Text]:
    rows = [[p["label"], p["value"], percent(p["ratio"])] for p in word_step_parts(record)]
    reason = record.get("step_parts_reason")
    return [name(f"Not known. {reason}")] if reason else columns(rows, right=(1, 2))


def _activity(record: Record) -> list[Text]:
    if record.get("tensor_ratio") is None:
        return []
    active = percent(record["tensor_ratio"])
    return [Text.assemble("Tensor cores active for ", (active, "bold"), " of the step time")]


def _hours(parts: Mapping[str, float] | None) -> list[Text]:
    held = sum(parts.values()) if parts else 0.0
    rows: list[list[Text | str]] = [
        [name(part.replace("_", " ")), word_hours(seconds / 3600), percent(seconds / held)]
        for part, seconds in (parts.items() if parts and held else ())
        if seconds
    ]
    return columns([*rows, ["all", word_hours(held / 3600), ""]], right=(1, 2)) if rows else []


def _losses(losses: Sequence[Mapping[str, Any]]) -> list[Text]:
    return columns([[name(loss["label"]), loss["value"]] for loss in losses], right=(1,))


def _findings(record: Record) -> list[Text]:
    lines = []
    for number, attempt in _numbered_attempts(record):
        for finding in attempt["findings"]:
            facts = [_date(finding["opened_at"])]
            if record["attempts"] > 1:
                facts.append(f"attempt {number}")
            if finding.get("open_at_end"):
                facts.append("open at the end")
            elif finding.get("closed_at"):
                facts.append(f"for {duration(finding['closed_at'] - finding['opened_at'])}")
            else:
                facts.append("open when last seen")
            lines.append(Text.assemble((f"{', '.join(facts)}: ", "dim"), finding_line(finding)))
    return _newest(lines, _MAX_FINDINGS)


def _attempts(record: Record) -> list[Text]:
    rows: list[list[Text | str]] = []
    for number, attempt in _numbered_attempts(record):
        is_cut_off = attempt["state"] in ("running", "stalled") and number < record["attempts"]
        rows.append(
            [
                str(number),
                _date(attempt["began_at"]),
                duration(attempt["seen_at"] - attempt["began_at"]),
                name(UNKNOWN_STATE if is_cut_off else attempt["state"]),
                count(int(attempt["totals"].get("steps", 0)), "step"),
                f"MFU {word_mfu(attempt.get('steady') or {})}",
            ]
        )
    lines = _newest(columns(rows, right=(0, 2, 4)), _MAX_ATTEMPTS)
    summed = count_attempts(filter(is_sum, record["attempt_log"]))
    if summed:
        return [Text(f"The first {summed:,} are kept as totals only.", "dim"), *lines]
    return lines


def _numbered_attempts(record: Record) -> Iterator[tuple[int, Record]]:
    listed = [entry for entry in record["attempt_log"] if not is_sum(entry)]
    return enumerate(listed, record["attempts"] - len(listed) + 1)


def _set_up(record: Record) -> list[Text]:
    notes = record.get("notes")
    facts = {
        "started": _date(record["started_at"]),
        "ended" if record["ended_at"] else "last seen": _date(
            record["ended_at"] or record["updated_at"]
        ),
        "command": record["command"],
        "GPUs": f"{record['world_size']:,}",
        **record["info"],
        "precision": " ".join(f"{n} {percent(share)}" for n, share in record["precision"].items()),
        "activation checkpointing": word_checkpointing(record),
        "labels": " ".join(f"{label}={text}" for label, text in record["labels"].items()),
        "flops_source": record.get("flops_source"),
        "notes": " ".join(map(str, notes)) if isinstance(notes, list) else notes,
    }
    return columns([[name(k.replace("_", " ")), name(str(v))] for k, v in facts.items() if v])


def _newest(lines: list[Text], most: int) -> list[Text]:
    hidden = len(lines) - most
    if hidden > 0:
        return [Text(f"{hidden:,} earlier ones are in --json.", "dim"), *lines[-most:]]
    return lines


def _date(unix_seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_seconds))
