"""`mfu-agent runs`: the recorded runs, and the GPU-hours that they held and lost."""

from __future__ import annotations

import gc
import json
import re
import sys
import time
from collections.abc import Collection, Sequence

import click

from mfu_agent.cli.record_source import RecordSource, source_options
from mfu_agent.records import usage
from mfu_agent.records.arguments import differing_arguments
from mfu_agent.records.format import Record
from mfu_agent.text import printable
from mfu_agent.wording.numbers import word_hours, word_mfu

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_ARGUMENTS_WIDTH = 100  # `report` and --json have the whole command.


def _read_age(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhdw])", text.strip().lower())):
        raise click.BadParameter(f"{text!r} is not an age, such as 90m, 12h, 7d or 2w")
    return float(match[1]) * _SECONDS[match[2]]


@click.command("runs")
@click.option(
    "--since", metavar="AGE", callback=_read_age, help="Only runs seen within this, such as 7d."
)
@click.option("--owner", help="Only this owner's runs.")
@click.option("--label", "labels", metavar="NAME=VALUE", multiple=True, help="Only runs with it.")
@click.option("--json", "as_json", is_flag=True, help="Print the runs and the totals as JSON.")
@click.option("--csv", "as_csv", is_flag=True, help="Print the runs as CSV.")
@source_options
def command(
    since: float | None,
    owner: str | None,
    labels: tuple[str, ...],
    as_json: bool,
    as_csv: bool,
    **place: str,
) -> None:
    """List recorded runs, and total the GPU-hours held and lost by owner.

    Lost hours are those outside steps: start-up, phases, pauses, stalls and restarts.

    \b
    Example:
      mfu-agent runs --since 7d --label team=speech
    """
    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    if wrong := [label for label in labels if "=" not in label]:
        raise click.BadParameter(f"{wrong[0]!r} is not NAME=VALUE", param_hint="--label")
    wanted = {label.partition("=")[::2] for label in labels}
    source = RecordSource(place["records"], place["url"], place["ca"])
    gc.disable()  # Thousands of records hold no cycle, and collections would walk them all.
    click.get_current_context().call_on_close(gc.enable)
    found = source.heads()
    oldest = -1e18 if since is None else time.time() - since
    heads = [
        head
        for head in found
        if head["updated_at"] >= oldest
        and (owner is None or owner in usage.by_owner(head))
        and wanted <= head["labels"].items()
    ]
    owners = [row for row in usage.total_by_owner(heads) if owner in (None, row["owner"])]
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    if as_json:
        runs = [{**head, **usage.gpu_hours(head["gpu_seconds"])} for head in heads]
        click.echo(json.dumps({"runs": runs, "owners": owners}))
    elif as_csv:
        click.echo(usage.to_csv(heads), nl=False)
    elif heads:
        click.echo(f"{_runs_table(heads)}\n\n{_owners_table(owners)}")
    elif found:
        click.echo(f"None of the {len(found):,} recorded runs matches.")
    else:
        click.echo(printable(f"No run has been recorded in {source.place}."))


def _runs_table(heads: Sequence[Record]) -> str:
    arguments = differing_arguments([head.get("command") or "" for head in heads])
    rows = [
        (
            *("RUN", "STATE", "STARTED", "OWNER", "GPUS", "STEPS", "MFU", "TOKENS/S"),
            *("GPU-HOURS", "LOST", "ARGUMENTS" if any(arguments) else ""),
        )
    ]
    for head, own_arguments in zip(heads, arguments, strict=True):
        hours, figures = usage.gpu_hours(head["gpu_seconds"]), usage.headline_figures(head)
        rows.append(
            (
                printable(head["run"]),
                printable(head["state"]) + " (simulated)" * head["simulated"],
                time.strftime("%Y-%m-%d %H:%M", time.localtime(head["started_at"])),
                printable(", ".join(usage.by_owner(head))),
                f"{head['world_size']:,}",
                f"{head['steps']:,}",
                word_mfu(figures),
                _word_rate(figures["tokens_per_second"], head.get("unit")),
                word_hours(hours["gpu_hours"]),
                word_hours(hours["lost_gpu_hours"]),
                _shorten(printable(own_arguments)),
            )
        )
    return _table(rows, range(4, 10))


def _word_rate(rate: float | None, unit: str | None) -> str:
    if rate is None:
        return "-"
    return f"{rate:,.{0 if rate >= 100 else 1}f}" + (" samples/s" if unit == "samples" else "")


def _shorten(text: str) -> str:
    return text if len(text) <= _ARGUMENTS_WIDTH else f"{text[: _ARGUMENTS_WIDTH - 3]}..."


def _owners_table(owners: Sequence[Record]) -> str:
    rows = [("OWNER", "RUNS", "GPU-HOURS", "LOST", "SHARE LOST")]
    for row in owners:
        held, lost = row["gpu_hours"], row["lost_gpu_hours"]
        name = printable(row["owner"] or "-") + " (simulated)" * row["simulated"]
        share = f"{lost / held:.0%}" if held else "-"
        rows.append((name, f"{row['runs']:,}", word_hours(held), word_hours(lost), share))
    return _table(rows, range(1, 5))


def _table(rows: Sequence[Sequence[str]], right: Collection[int]) -> str:
    """Plain text, since rich takes seconds over 10,000 rows."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'>' if i in right else '<'}{width}}}" for i, width in enumerate(widths))
    return "\n".join(line.format(*row).rstrip() for row in rows)
