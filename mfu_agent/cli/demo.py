"""`mfu-agent demo`: real agents and a real aggregator, on simulated GPUs."""

from __future__ import annotations

import signal
import threading
import time

import click

from mfu_agent.address import HTTP_PORT
from mfu_agent.aggregator import views
from mfu_agent.aggregator.cluster import Cluster
from mfu_agent.aggregator.security import Security
from mfu_agent.aggregator.server import ListenError, ServerThread
from mfu_agent.aggregator.settings import Settings
from mfu_agent.cli.params import Address
from mfu_agent.embedded import summarise
from mfu_agent.simulation.job import RANKS, SimulatedJob


@click.command("demo")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), default=60.0, show_default=True)
@click.option("--http", type=Address(HTTP_PORT), help="[default: 127.0.0.1:9471, or a free port]")
def command(seconds: float, http: tuple[str, int] | None) -> None:
    """Watch simulated H100s train while one overheats. It needs no GPU and no torch.

    \b
    Example:
      mfu-agent demo --seconds 120
    """
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    cluster = Cluster(Settings(window_seconds=10))  # Short, so that the fall shows at once.
    thread = ServerThread(cluster, Security())
    server = thread.server
    try:
        thread.listen(server.listen_grpc, "127.0.0.1", [0])
        host, port = http or ("127.0.0.1", HTTP_PORT)
        thread.listen(server.listen_http, host, [port] if http else [port, 0])
    except ListenError as error:
        raise click.ClickException(f"{error}. Choose another with --http.") from None
    overheat_seconds = min(seconds * 0.3, 15)
    click.echo(
        f"{RANKS} simulated H100s train under real agents. One overheats after "
        f"{overheat_seconds:.0f} s. Ctrl-C stops.\n"
        f"Status page: {server.url}  Metrics: {server.url}/metrics"
    )
    job = SimulatedJob(server.grpc_address, overheat_seconds)
    deadline = time.monotonic() + seconds
    while not stop.wait(min(2.0, max(deadline - time.monotonic(), 0))):
        for run in thread.call(lambda: views.describe_cluster(cluster))["runs"]:
            click.echo(summarise(run))
            for finding in run["findings"]:
                click.echo(f"  {finding['kind']}: {finding['message']}")
        if time.monotonic() >= deadline:
            break
    job.finish()
    for run in thread.call(lambda: views.describe_cluster(cluster))["runs"]:
        click.echo(summarise(run))
    thread.wait_for(server.stop())
