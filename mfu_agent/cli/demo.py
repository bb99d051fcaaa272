"""`mfu-agent demo`: real agents and a real aggregator, on simulated GPUs."""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import click
from rich.console import Console
from rich.text import Text

from mfu_agent.address import HTTP_PORT
from mfu_agent.aggregator.runs.cluster import Cluster
from mfu_agent.aggregator.server import ListenError, ServerThread
from mfu_agent.aggregator.serving.security import Security
from mfu_agent.aggregator.views import api
from mfu_agent.cli.params import Address
from mfu_agent.cli.terminal import view
from mfu_agent.cli.terminal.cells import is_interactive, open_console, print_lines
from mfu_agent.cli.terminal.screen import open_screen
from mfu_agent.logs import log_to_stderr
from mfu_agent.settings.thresholds import Settings
from mfu_agent.simulation.job import BOUND_RUN, RANKS, RUN, SimulatedJob
from mfu_agent.wording.summary import summarise

_FRAME_SECONDS = 0.5
_LINE_SECONDS = 2.0


@click.command("demo")
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    default=60.0,
    show_default=True,
    help="How long it runs.",
)
@click.option(
    "--http",
    type=Address(HTTP_PORT),
    help=f"For the status page.  [default: 127.0.0.1:{HTTP_PORT}, or a free port]",
)
def command(seconds: float, http: tuple[str, int] | None) -> None:
    """Watch simulated H100s train through two faults. It needs no GPU and no torch.

    \b
    Example:
      mfu-agent demo --seconds 120
    """
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    log_to_stderr("%(message)s", logging.ERROR)  # The view shows the findings itself.
    cluster = Cluster(Settings(window_seconds=10))  # Short, so that the fall shows at once.
    cluster.ends_with_job = True
    thread = ServerThread(cluster, Security(is_open=True))  # All that it shows is simulated.
    server = thread.server
    try:
        thread.listen(server.listen_grpc, "127.0.0.1", [0])
        host, port = http or ("127.0.0.1", HTTP_PORT)
        thread.listen(server.listen_http, host, [port] if http else [port, 0])
    except ListenError as error:
        raise click.ClickException(f"{error}. Choose another with --http.") from None

    def describe() -> dict[str, Any] | None:
        cluster.refresh()
        run = cluster.runs.get(RUN)
        return api.describe_run_in_detail(run, cluster.clock()) if run else None

    overheat_seconds = min(seconds * 0.3, 15)
    loader_seconds = 1.5 * overheat_seconds
    banner = [
        Text(
            f"{RANKS} simulated H100s train under real agents. One overheats after "
            f"{overheat_seconds:.0f} s, and a loader falls behind after {loader_seconds:.0f} s.",
            "bold",
        ),
        Text(f"Status page: {server.url}  Metrics: {server.url}/metrics"),
        Text(f"The page also has {BOUND_RUN}, whose MFU is only a lower bound."),
    ]
    console = open_console()
    print_lines(console, banner)
    jobs = [
        SimulatedJob(server.grpc_address, RUN, overheat_seconds, loader_seconds),
        SimulatedJob(server.grpc_address, BOUND_RUN),
    ]
    deadline = time.monotonic() + seconds

    def frames() -> Iterator[tuple[dict[str, Any] | None, float]]:
        while not stop.is_set() and (left := deadline - time.monotonic()) > 0:
            yield thread.call(describe), left

    try:
        if is_interactive(console):
            _show_live(console, frames(), banner)
        else:
            _print_progress(console, frames(), stop)
        if run := thread.call(describe):
            print_lines(console, [Text(), *view.run_lines(run, console.width), Text()])
    finally:
        for job in jobs:
            job.finish()
        run = thread.call(describe)
        thread.call(server.final_figures.publish)
        thread.wait_for(server.stop())
    if run:
        print_lines(console, [Text(summarise(run))])


def _show_live(
    console: Console, frames: Iterator[tuple[dict[str, Any] | None, float]], banner: list[Text]
) -> None:
    with open_screen(console) as screen:
        for run, left in frames:
            lines = view.run_lines(run, console.width) if run else [Text("Starting the agents.")]
            screen.show([*banner, Text(), *lines], Text(f"{left:.0f} s left · q quits", "dim"))
            if screen.wait_for_key(min(left, _FRAME_SECONDS)) == "quit":
                return


def _print_progress(
    console: Console, frames: Iterator[tuple[dict[str, Any] | None, float]], stop: threading.Event
) -> None:
    """A line of figures every few seconds, and each finding once."""
    printed = set()
    for run, left in frames:
        if run and run["steps"]:
            print_lines(console, [Text("  ").join(view.figures(run))])
            for finding in run["findings"]:
                if (
                    key := (finding["kind"], finding["severity"], finding["hostname"])
                ) not in printed:
                    printed.add(key)
                    print_lines(console, [view.finding_line(finding)])
        stop.wait(min(left, _LINE_SECONDS if run and run["steps"] else _FRAME_SECONDS))
