"""`mfu-agent compare`: two recorded runs side by side, and a gate for CI."""

from __future__ import annotations

import json
import math

import click
from rich.text import Text

from mfu_agent.cli.record_source import RecordSource, complain, source_options
from mfu_agent.cli.terminal.cells import columns, name, open_console, percent, print_lines
from mfu_agent.cli.terminal.report import figure_cells
from mfu_agent.records.comparison import Change, Comparison, compare
from mfu_agent.records.format import Record

_SLOWER, _CANNOT_TELL = 1, 2


def _read_limit(
    _context: click.Context, _option: click.Parameter, text: str | None
) -> float | None:
    try:
        limit = None if text is None else float(text.removesuffix("%")) / 100
        if limit is None or 0 <= limit < math.inf:
            return limit
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is not a percentage of 0 or more, such as 5")


@click.command("compare")
@click.argument("a")
@click.argument("b")
@click.option(
    "--fail-slower",
    "limit",
    metavar="PERCENT",
    callback=_read_limit,
    help="Exit with 1 if B takes over this much longer than A for the same work, beyond noise.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
@source_options
def command(a: str, b: str, limit: float | None, as_json: bool, **place: str) -> None:
    """Compare two recorded runs: set-up, steady figures and losses.

    A and B are runs' names or records' files. The exit status is 2 if they can't be read, or if
    --fail-slower has no speeds to compare.

    \b
    Example:
      mfu-agent compare baseline.json nightly --fail-slower 5
    """
    source = RecordSource(place["records"], place["url"], place["ca"], status=_CANNOT_TELL)
    first, second = source.record(a), source.record(b)
    found = compare(first, second)
    fails = found.is_slower_than(limit) if limit is not None and found.slowdown else None
    if as_json:
        click.echo(json.dumps(_as_json(first, second, found, fails), indent=2))
    else:
        print_lines(open_console(), _lines(first, second, found, limit))
    if limit is not None and fails is None:
        raise complain(f"The speeds can't be compared: {found.basis}.", _CANNOT_TELL)
    if fails:
        raise SystemExit(_SLOWER)


def _as_json(a: Record, b: Record, found: Comparison, fails: bool | None) -> Record:
    return {
        **{
            side: {key: record[key] for key in ("run", "state", "steady", "gpu_seconds")}
            for side, record in (("a", a), ("b", b))
        },
        "slowdown": found.slowdown and {**found.slowdown._asdict(), "for_each": found.basis},
        "reason": None if found.slowdown else found.basis,
        "fails": fails,
        "set_up": found.set_up,
        "changes": {figure: change._asdict() for figure, change in found.changes.items()},
        "losses": found.losses,
    }


def _lines(a: Record, b: Record, found: Comparison, limit: float | None) -> list[Text]:
    lines = [name(sentence, "bold") for sentence in _verdict(found, limit)]
    rows: list[list[Text | str]] = [
        ["", name(f"A: {a['run']}", "bold"), name(f"B: {b['run']}", "bold"), ""],
        ["State", name(a["state"]), name(b["state"]), ""],
    ]

    def section(heading: str, remark: str = "") -> None:
        rows.extend([["", "", "", ""], [Text(heading, "bold"), "", "", Text(remark, "dim")]])

    section("Set-up that differs" if found.set_up else "The set-up is the same")
    rows += [[name(k), name(x or "-"), name(y or "-"), ""] for k, (x, y) in found.set_up.items()]
    section("Steady figures", "change (99% interval)")
    cells = [figure_cells(record["steady"] or {}, record) for record in (a, b)]
    for figure, (label, value) in cells[0].items():
        change = found.changes.get(figure)
        rows.append([name(label), value, cells[1][figure][1], _word(change) if change else ""])
    steps = [f"{record['steady']['steps']:,.0f}" if record["steady"] else "-" for record in (a, b)]
    rows.append(["Steps", *steps, ""])
    if found.losses:
        section("Shares of the peak that moved")
    for label, (was, now) in found.losses.items():
        rows.append([name(label), percent(was), percent(now), f"{(now - was) * 100:+.1f} points"])
    return [*lines, Text(), *columns(rows)]


def _verdict(found: Comparison, limit: float | None) -> list[str]:
    slowdown = found.slowdown
    if slowdown is None:
        return [f"The speeds can't be compared: {found.basis}."]
    word = "as fast as A, within noise" if slowdown.is_noise else "slower than A"
    word = "faster than A" if slowdown.ratio < 0 and not slowdown.is_noise else word
    sentences = [f"B is {word}. Its time for each {found.basis} is {_word(slowdown)}."]
    if slowdown.low is None:
        sentences.append("The spread of the steps is not known, so noise is not allowed for.")
    if limit is not None:
        if found.is_slower_than(limit):
            outcome = "FAIL: that is over the limit of {}."
        elif slowdown.ratio > limit + 1e-9:
            outcome = "PASS: noise could have put that over the limit of {}. Run more steps."
        else:
            outcome = "PASS: that is within the limit of {}."
        sentences.append(outcome.format(f"{limit * 100:g}%"))
    return sentences


def _word(change: Change) -> str:
    interval = "" if change.low is None else f" ({change.low:+.1%} to {change.high:+.1%})"
    return f"{change.ratio:+.1%}{interval}"
