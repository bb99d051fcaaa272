"""`mfu-agent explain`: from the peak to the MFU on traces, and a hang's cause on dumps."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import click

from mfu_agent.cli.params import complain, html_option, write_html
from mfu_agent.profiles import explanation
from mfu_agent.profiles.dumps.files import DumpError, explain_dumps, find_dumps
from mfu_agent.text import printable

_QUIET_SECONDS = 1.5
_LINE_SECONDS = 5.0  # Between two lines of progress, where there is no terminal.


@click.command("explain")
@click.argument(
    "paths", nargs=-1, required=True, type=click.Path(path_type=Path), metavar="PATH..."
)
@click.option(
    "--against",
    metavar="PATH",
    multiple=True,
    type=click.Path(path_type=Path),
    help="An earlier capture, to compare with part by part.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the whole account as JSON.")
@html_option("Write one page with the waterfall and the ranks, which needs no other file.")
def command(paths: list[Path], against: list[Path], as_json: bool, html: Path | None) -> None:
    """Say where a job's GPU time goes, or which ranks made it hang.

    Each PATH is a trace that torch.profiler wrote, a dump of NCCL's flight recorder, or a folder
    of either. Give all the ranks that you have. It needs no torch and no GPU.

    \b
    Example:
      mfu-agent explain traces/after --against traces/before --html account.html
    """
    if dumps := find_dumps(paths):
        if against:
            raise complain("--against compares traces, and these are dumps of a hang.", 1)
        return _explain_hang(dumps, as_json, html)
    found = _explain(paths)
    if against:
        found["against"] = explanation.compare(_explain(against), found)
    if html:
        from mfu_agent.profiles.page import render_page

        write_html(html, render_page(found))
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        from mfu_agent.cli.terminal.cells import open_console, print_lines
        from mfu_agent.cli.terminal.explanation import explanation_lines

        print_lines(open_console(), explanation_lines(found))


def _explain_hang(dumps: Sequence[Path], as_json: bool, html: Path | None) -> None:
    try:
        found = explain_dumps(dumps)
    except DumpError as error:
        raise complain(str(error), 1) from None
    hang = found["hang"]
    headline = f"A hang, from the dumps of {found['dumps']:,} of {found['world_size']:,} ranks."
    paragraphs = [headline, hang["message"], hang["advice"], *found["notes"]]
    if html:
        from mfu_agent.profiles.page import render_hang

        write_html(html, render_hang(paragraphs))
    text = "\n".join(printable(paragraph) for paragraph in paragraphs if paragraph)
    click.echo(json.dumps(found, indent=2) if as_json else text)


def _explain(paths: Sequence[Path]) -> explanation.Document:
    due, is_terminal = time.monotonic() + _QUIET_SECONDS, sys.stderr.isatty()

    def show_progress(share: float) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = 0.0 if is_terminal else time.monotonic() + _LINE_SECONDS
            end = "\r" if is_terminal else "\n"
            print(f"Reading the traces: {share:.0%}", end=end, file=sys.stderr, flush=True)

    try:
        return explanation.explain(paths, show_progress)
    except ValueError as error:
        raise complain(str(error), 1) from None
    finally:
        if not due:
            print("\x1b[K", end="", file=sys.stderr, flush=True)
