"""`mfu-agent top`: the status page, in a terminal."""

from __future__ import annotations

import contextlib
import json
import signal
import time
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from mfu_agent.address import HTTP_PORT
from mfu_agent.cli.terminal import view
from mfu_agent.cli.terminal.cells import is_interactive, name, open_console, print_lines
from mfu_agent.cli.terminal.client import ApiError, Client
from mfu_agent.cli.terminal.screen import Screen, open_screen
from mfu_agent.text import printable
from mfu_agent.wire.credentials import read_pem
from mfu_agent.wording.numbers import count
from mfu_agent.wording.run import urgency

_MAX_DETAILED_RUNS = 20
_SNAPSHOT_WIDTH = 100


@click.command("top")
@click.argument("run", required=False)
@click.option(
    "--url",
    default=f"http://127.0.0.1:{HTTP_PORT}",
    envvar="MFU_AGENT_URL",
    show_default=True,
    show_envvar=True,
    help="The aggregator's HTTP address.",
)
@click.option(
    "--ca",
    default="",
    metavar="FILE",
    envvar="MFU_AGENT_HTTP_TLS_CA",
    show_envvar=True,
    help="The CA of the aggregator's certificate, if the system does not trust that CA.",
)
@click.option("--once", is_flag=True, help="Print one snapshot, as when piped.")
@click.option("--json", "as_json", is_flag=True, help="Print all runs as JSON, or RUN in detail.")
def command(run: str | None, url: str, ca: str, once: bool, as_json: bool) -> None:
    """Watch runs, their MFU and what holds it back.

    It starts on RUN, or on the run with the worst finding. The arrows, j and k choose another,
    and q quits. If the aggregator needs a token, set MFU_AGENT_HTTP_TOKEN or
    MFU_AGENT_TOKEN, or the same name with _FILE.

    \b
    Example:
      mfu-agent top --url http://mfu.example.org:9471 llama-70b
    """
    try:
        client = Client(url, read_pem(ca, "--ca"))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    console = open_console()
    try:
        cluster = client.cluster()
        if as_json:
            click.echo(json.dumps(_fetch_run(client, cluster, run) if run else cluster, indent=2))
        elif once or not is_interactive(console):
            _print_snapshot(console, client, cluster, run)
        else:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with contextlib.suppress(KeyboardInterrupt), open_screen(console) as screen:
                _LiveView(screen, client, cluster, run).run()
    except ApiError as error:
        raise click.ClickException(printable(str(error))) from None


def _fetch_run(client: Client, cluster: dict[str, Any], wanted: str) -> dict[str, Any]:
    run = client.run(wanted)
    if run is None:
        names = [repr(run["run"]) for run in cluster["runs"]]
        listed = ", ".join(names[:10]) + (" and more" if len(names) > 10 else "") or "none"
        raise ApiError(f"No run is called {wanted!r}. The aggregator holds {listed}.")
    return run


def _print_snapshot(
    console: Console, client: Client, cluster: dict[str, Any], wanted: str | None
) -> None:
    width = console.width if is_interactive(console) else _SNAPSHOT_WIDTH
    runs = sorted(cluster["runs"], key=urgency)
    if wanted:
        lines = view.run_lines(_fetch_run(client, cluster, wanted), width)
    elif not runs:
        lines = [Text(view.NO_RUNS)]
    else:
        lines = view.table_lines(runs, None, None)
        for run in filter(None, (client.run(run["run"]) for run in runs[:_MAX_DETAILED_RUNS])):
            lines += [Text(), *view.run_lines(run, width)]
        if len(runs) > _MAX_DETAILED_RUNS:
            lines += [Text(), Text("`mfu-agent top RUN` shows any of the others in full.")]
    print_lines(console, lines)


class _LiveView:
    """Redraws the screen. If the aggregator is lost, it keeps the last figures and warns."""

    def __init__(
        self, screen: Screen, client: Client, cluster: dict[str, Any], wanted: str | None
    ) -> None:
        self._screen, self._client = screen, client
        self._runs = sorted(cluster["runs"], key=urgency)
        self._wanted = wanted  # The run that the user chose. It may not exist yet.
        self._run: dict[str, Any] | None = None
        self._updated_at, self._problem = time.localtime(), ""

    def run(self) -> None:
        while True:
            self._refresh()
            self._draw()
            # Large runs report seldom, and cost the aggregator more to describe.
            interval = self._run["report_interval_seconds"] if self._run else 1.0
            key = self._screen.wait_for_key(min(max(interval / 2, 1.0), 5.0))
            if key == "quit":
                return
            if key and self._runs:
                index = self._selection() + (1 if key == "down" else -1)
                self._wanted = self._runs[index % len(self._runs)]["run"]

    def _selection(self) -> int:
        shown = self._wanted or (self._run and self._run["run"])
        return next((i for i, run in enumerate(self._runs) if run["run"] == shown), 0)

    def _refresh(self) -> None:
        try:
            self._runs = sorted(self._client.cluster()["runs"], key=urgency)
            chosen = self._wanted or (self._runs[self._selection()]["run"] if self._runs else None)
            self._run = self._client.run(chosen) if chosen else None
            self._updated_at, self._problem = time.localtime(), ""
        except ApiError as error:
            self._problem = str(error)

    def _draw(self) -> None:
        width, height = self._screen.console.size
        when, lines = time.strftime("%H:%M:%S", self._updated_at), []
        if self._problem:
            lost = f"Lost the aggregator. What you see is from {when}. Trying again."
            lines += [Text(lost, "bold reverse red"), name(self._problem, "red"), Text()]
        if len(self._runs) > (self._run is not None):
            rows = max(height // 3 - 4, 3)
            first = max(min(self._selection() - rows // 2, len(self._runs) - rows), 0)
            chosen = self._run["run"] if self._run else None
            table = view.table_lines(self._runs[first : first + rows], chosen, width // 3)
            for line in table:
                line.truncate(width, overflow="ellipsis")
            lines += [*table, Text()]
        if self._run:
            lines += view.run_lines(self._run, width, most_findings=max(height // 14, 1))
        elif self._wanted:
            lines.append(name(f"No run is called {self._wanted!r}. Waiting for it."))
        else:
            lines.append(Text(view.NO_RUNS))
        keys = "q quits" + (" · up and down choose" if len(self._runs) > 1 else "")
        footer = f"{when} · {count(len(self._runs), 'run')} · {keys} · {self._client.url}"
        self._screen.show(lines, name(footer, "dim"))
