"""`mfu-agent compare`: recorded runs side by side, and a gate for CI."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from string import ascii_uppercase

import click
from rich.text import Text

from mfu_agent.cli.params import complain
from mfu_agent.cli.record_source import RecordSource, source_options
from mfu_agent.cli.terminal.cells import columns, name, open_console, print_lines
from mfu_agent.records.comparison import (
    Change,
    Comparison,
    compare,
    differing_set_up,
    moved_losses,
    step_parts,
)
from mfu_agent.records.format import Record
from mfu_agent.wording.figures import PART_LABELS, word_rates
from mfu_agent.wording.numbers import duration, percent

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
@click.argument("others", nargs=-1)
@click.option(
    "--fail-slower",
    "limit",
    metavar="PERCENT",
    callback=_read_limit,
    help="Exit with 1 if a run takes over this much longer than A for its work, beyond noise.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the comparison as JSON.")
@source_options
def command(
    a: str, b: str, others: tuple[str, ...], limit: float | None, as_json: bool, **place: str
) -> None:
    """Compare recorded runs with the first: set-up, steady figures and losses.

    Each is a run's name or a record's file. The exit status is 2 if one can't be read, or if
    --fail-slower has no speeds to compare.

    \b
    Example:
      mfu-agent compare baseline.json nightly --fail-slower 5
    """
    source = RecordSource(place["records"], place["url"], place["ca"], status=_CANNOT_TELL)
    records = [source.record(wanted) for wanted in (a, b, *others)]
    found = [compare(records[0], record) for record in records[1:]]
    fails = [
        one.is_slower_than(limit) if limit is not None and one.slowdown else None for one in found
    ]
    if as_json:
        pairs = [_as_json(records[0], *one) for one in zip(records[1:], found, fails, strict=True)]
        whole = {"set_up": differing_set_up(records), "comparisons": pairs}
        click.echo(json.dumps(pairs[0] if len(pairs) == 1 else whole, indent=2))
    else:
        print_lines(open_console(), _lines(records, found, limit))
    if any(fails):
        raise SystemExit(_SLOWER)
    if limit is not None and None in fails:
        reason = found[fails.index(None)].basis
        raise complain(f"The speeds can't be compared: {reason}.", _CANNOT_TELL)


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
        "step_parts": step_parts([a, b]),
        "losses": found.losses,
    }


def _lines(
    records: Sequence[Record], found: Sequence[Comparison], limit: float | None
) -> list[Text]:
    """Two runs have a last column for the change. More have theirs on a row of its own."""
    letters = [ascii_uppercase[n] if n < 26 else str(n + 1) for n in range(len(records))]
    lines = [
        name(sentence, "bold")
        for letter, one in zip(letters[1:], found, strict=True)
        for sentence in _verdict(letter, one, limit)
    ]
    rows: list[list[Text | str]] = []

    def add(label: Text | str, cells: Sequence[Text | str] = (), remark: Text | str = "") -> None:
        rows.append([label, *(cells or [""] * len(records)), remark if len(found) == 1 else ""])

    def section(heading: str, remark: str = "") -> None:
        add("")
        add(Text(heading, "bold"), remark=Text(remark, "dim"))

    add("", [name(f"{x}: {r['run']}", "bold") for x, r in zip(letters, records, strict=True)])
    add("State", [name(record["state"]) for record in records])
    set_up = differing_set_up(records)
    section("Set-up that differs" if set_up else "The set-up is the same")
    for label, values in set_up.items():
        add(name(label), [name(value or "-") for value in values])
    section("Steady figures", "change (99% interval)")
    cells = [word_rates(record["steady"] or {}, record) for record in records]
    for figure, (label, *_) in cells[0].items():
        changes = [one.changes.get(figure) for one in found]
        add(
            name(label),
            [own[figure].value for own in cells],
            _word(changes[0]) if changes[0] else "",
        )
        if len(found) > 1 and any(changes):
            add(
                Text("  against A", "dim"), ["", *(f"{c.ratio:+.1%}" if c else "" for c in changes)]
            )
    add("Steps", [f"{r['steady']['steps']:,.0f}" if r["steady"] else "-" for r in records])
    if parts := step_parts(records):
        section("Parts of a step")
    for part, seconds in parts.items():
        change = seconds[1] - seconds[0]
        growth = f"{'-' if change < 0 else '+'}{duration(abs(change))}"
        add(PART_LABELS[part], list(map(duration, seconds)), growth)
    if losses := moved_losses(records):
        section("Shares of the peak that moved")
    for label, shares in losses.items():
        add(name(label), list(map(percent, shares)), f"{(shares[1] - shares[0]) * 100:+.1f} points")
    return [*lines, Text(), *columns(rows)]


def _verdict(letter: str, found: Comparison, limit: float | None) -> list[str]:
    slowdown = found.slowdown
    if slowdown is None:
        return [f"The speeds of A and {letter} can't be compared: {found.basis}."]
    word = "as fast as A, within noise" if slowdown.is_noise else "slower than A"
    word = "faster than A" if slowdown.ratio < 0 and not slowdown.is_noise else word
    sentences = [f"{letter} is {word}. Its time for each {found.basis} is {_word(slowdown)}."]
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
