"""The table of runs, and one run in full, as lines."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from mfu_agent.cli.terminal.cells import LEVELS, columns, flow, name, verdict_line
from mfu_agent.cli.terminal.gpus import gpu_lines
from mfu_agent.cli.terminal.stacks import stack_lines
from mfu_agent.records.run_states import FINISHED, RUNNING, TERMINATED
from mfu_agent.records.usage import headline_figures
from mfu_agent.wording.figures import MFUS, Run, rate_label, unit_of, word_figures, word_step_parts
from mfu_agent.wording.numbers import amount, duration, percent, word_mfu
from mfu_agent.wording.run import (
    BLAMES,
    explain_precision,
    without_verdict,
    word_account,
    word_facts,
    word_losses,
    word_precision,
    word_reason,
)
from mfu_agent.wording.verdict import word_capture, word_unexplained

NO_RUNS = (
    "No run has reported yet. Call mfu_agent.report_step(tokens, dt) in the training loop, with "
    "MFU_AGENT_ADDRESS set to this aggregator's gRPC address. If a job should be here, run "
    "`mfu-agent doctor` where it runs."
)
_LABEL_WIDTH = 10
_SEVERITY_STYLES = {"critical": "bold red", "warning": "yellow", "info": "blue"}
_STATE_STYLES = {RUNNING: "green", FINISHED: "blue", TERMINATED: "yellow"}
_LOSS_STYLES = {
    "useful": "blue",
    "recomputation": "cyan",
    "clocks": "yellow",
    "waiting": "red",
    "phase": "magenta",
    "gpu_idle": "bright_yellow",
    "uncounted_tensor": "bright_blue",
    **dict.fromkeys(("input", "host", "gradient_sync", "gc", "compile", "cpu"), "bright_red"),
    **dict.fromkeys(("imbalance", "bubble", "padding"), "green"),
}


def table_lines(runs: Sequence[Run], chosen: str | None, name_width: int | None) -> list[Text]:
    unit = "samples" if runs and all(unit_of(run) == "samples" for run in runs) else "tokens"
    headings = ("RUN", "STATE", "MFU", f"{unit.upper()}/S", "RANKS", "FINDINGS")
    rows: list[list[Text | str]] = [[Text(heading, "dim") for heading in headings]]
    for run in runs:
        kinds = {f["kind"]: f["severity"] for f in run["findings"]}
        found = [name(kind, _SEVERITY_STYLES.get(severity, "")) for kind, severity in kinds.items()]
        rows.append(
            [
                name(run["run"], "reverse" if run["run"] == chosen else "", name_width),
                _state(run),
                word_mfu(shown := headline_figures(run)),
                amount(shown["tokens_per_second"]) + (" samples/s" if unit_of(run) != unit else ""),
                f"{run['world_size']:,}",
                Text(" ").join(found),
            ]
        )
    return columns(rows, right=(2, 3, 4))


def run_lines(run: Run, width: int, most_findings: int | None = None) -> list[Text]:
    """The most important lines come first, because a short terminal cuts off the rest."""
    room = max(width - _LABEL_WIDTH, 20)
    verdict = run["verdict"]
    findings = [finding_line(without_verdict(one, run)) for one in run["findings"][:most_findings]]
    if hidden := len(run["findings"]) - len(findings):
        findings.append(Text(f"and {hidden:,} more: `mfu-agent top --once` lists all", "dim"))
    if run["reason"] and all(run["reason"] != f["message"] for f in run["findings"]):
        findings.append(name(word_reason(run)))
    facts = name((f"in {run['phase']} · " if run["phase"] else "") + word_facts(run), "dim")
    heading = Text.assemble(name(run["run"], "bold"), "  ", _state(run), "  ", facts)
    if most_findings is not None:  # The screen has only so many lines.
        heading.truncate(2 * width, overflow="ellipsis")
    return [
        heading,
        *flow(figures(run), width),
        *(verdict_line(place, item) for place, item in enumerate(verdict, 1)),
        *([name(rest)] if (rest := word_unexplained(run)) else []),
        *(findings or ([] if verdict else [Text("No findings.", "green")])),
        Text(),
        *_section("Stacks", stack_lines(run)),
        *_history(run["history"], rate_label(run), room),
        *_section("Peak use", _losses(word_losses(run), room)),
        *_section("Step", _step_parts(run, room)),
        *_section("Profile", profile_lines(run)),
        *_section("Precision", _precision(run)),
        *_section("Notes", [name(note) for note in run["notes"]]),
        *_section("GPUs", gpu_lines(run, room)),
    ]


def finding_line(finding: Mapping[str, Any]) -> Text:
    heading = f"{finding['severity'].upper()} {finding['title']} ({finding['kind']})"
    style = _SEVERITY_STYLES.get(finding["severity"], "")
    remarks = filter(None, (BLAMES.get(finding.get("blame", "")), finding.get("advice")))
    advice = name("".join(f" {remark}" for remark in remarks), "italic")
    return Text.assemble(name(heading, style), ": ", name(finding["message"]), advice)


def _state(run: Run) -> Text:
    state = name(run["state"], _STATE_STYLES.get(run["state"], "bold red"))
    return Text.assemble(state, (" (simulated)" * run["simulated"], "dim"))


def figures(run: Run) -> list[Text]:
    return [
        Text.assemble(
            f"{label} ", (value, "bold"), (f" ({', '.join(remarks)})" if remarks else "", "dim")
        )
        for label, value, _, remarks in word_figures(run).values()
    ]


def _section(label: str, lines: Sequence[Text]) -> list[Text]:
    return [
        Text.assemble(("" if index else label).ljust(_LABEL_WIDTH), line)
        for index, line in enumerate(lines)
    ]


def _history(history: Mapping[str, Sequence[Any]], rate: str, width: int) -> list[Text]:
    """Charts of MFU, of datasheet MFU if that differs, and of tokens/s. Each axis starts at 0."""
    times, lines = history["time"], []
    labels = {key: label.removesuffix(" MFU") for key, (label, _) in MFUS.items()}
    labels["tokens_per_second"] = rate
    drawn: list[list[Any]] = []
    for key, label in labels.items():
        values = history.get(key, ())
        known = [round(value, 6) for value in values if value is not None]
        if not known or known in drawn:
            continue
        drawn.append(known)
        write, top = percent if key.startswith("mfu") else amount, max(known)
        stride = math.ceil(len(values) / max(width - 30, 10))
        marks = "".join(
            " " if value is None else LEVELS[round(value / (top or 1) * (len(LEVELS) - 1))]
            for value in values[::-stride][::-1]
        ).lstrip()
        span = duration(max(round(times[-1] - times[0]), 1))
        lines += _section(
            label, [Text.assemble((marks, "blue"), (f" {span}, at most {write(top)}", "dim"))]
        )
    return lines


def _losses(losses: Sequence[Mapping[str, Any]], width: int) -> list[Text]:
    bar, items, total = Text(), [], 0.0
    for loss in losses:
        total += loss["ratio"]
        style = _LOSS_STYLES.get(loss["part"], "dim")
        mark = "█" if loss["part"] == "useful" else "░" if style == "dim" else "▄"
        bar.append(mark * (round(total * width) - len(bar)), style)
        items.append(Text.assemble(name(loss["label"], style), " ", (loss["value"], "bold")))
    return [bar, *flow(items, width)] if items else []


def _step_parts(run: Run, width: int) -> list[Text]:
    parts = [Text.assemble(p["label"], " ", (p["value"], "bold")) for p in word_step_parts(run)]
    reason = run.get("step_parts_reason")
    return [name(f"No parts: {reason}", "dim")] if reason else flow(parts, width)


def profile_lines(run: Run) -> list[Text]:
    if not (profile := run.get("profile")):
        return []
    items = (verdict_line(place, item) for place, item in enumerate(profile["verdict"], 1))
    account = " · ".join(f"{part['label']} {part['value']}" for part in word_account(run))
    return [*items, *([name(account)] if account else []), name(word_capture(profile), "dim")]


def _precision(run: Run) -> list[Text]:
    shares = "  ".join(f"{part['label']} {part['value']}" for part in word_precision(run))
    return (
        [Text.assemble(name(shares), "  ", name(explain_precision(run), "dim"))] if shares else []
    )
