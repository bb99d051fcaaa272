"""`mfu-agent simulate`: loads an aggregator with a simulated fleet."""

from __future__ import annotations

import dataclasses
import json
import os

import click

from mfu_agent.address import GRPC_PORT, split_addresses
from mfu_agent.runtime import SPARE_FILES, raise_file_limit, run_loop
from mfu_agent.simulation.load import Load
from mfu_agent.text import printable
from mfu_agent.wire.credentials import read_client_credentials


@click.command("simulate", context_settings={"show_default": True})
@click.option(
    "--address",
    metavar="HOST:PORT",
    default=f"127.0.0.1:{GRPC_PORT}",
    help="The aggregator, or its shards with commas between.",
)
@click.option("--ranks", type=click.IntRange(1), default=64, help="Ranks to simulate.")
@click.option("--seconds", type=click.FloatRange(0, 86_400, min_open=True), default=30.0)
@click.option("--runs", type=click.IntRange(1), default=1, help="Runs to split the ranks into.")
@click.option("--run", "name", default="simulated", help="The run's name.")
@click.option("--json", "as_json", is_flag=True, help="Print the outcome as JSON.")
def command(address: str, ranks: int, seconds: float, runs: int, name: str, as_json: bool) -> None:
    """Load an aggregator with simulated GPUs. Fails unless all totals are acknowledged.

    Each rank has its own connection, with the credentials in MFU_AGENT_TOKEN and MFU_AGENT_TLS_*.

    \b
    Example:
      mfu-agent simulate --address 127.0.0.1:9470 --ranks 1024 --seconds 60
    """
    try:
        addresses = split_addresses(address)
    except ValueError as error:
        raise click.BadParameter(f"{address!r} {error}", param_hint="--address") from None
    try:
        credentials = read_client_credentials(os.environ)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if runs > ranks:
        raise click.BadParameter(f"{ranks} ranks can't make {runs} runs", param_hint="--runs")
    if ranks > (room := raise_file_limit() - SPARE_FILES):
        raise click.UsageError(
            f"The limit on open files leaves room for {room} ranks: raise it (ulimit -Hn), or "
            "start several simulations with a --run each."
        )
    outcome = run_loop(Load(addresses, credentials, ranks, seconds).run(name, runs))
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(outcome)))
    else:
        click.echo(
            f"{ranks:,} simulated ranks sent {outcome.sent:,} reports; {outcome.acknowledged:,} "
            f"were acknowledged. The slowest answer took {outcome.slowest_answer_seconds:.2f} s."
        )
    if missing := ranks - outcome.delivered_ranks:
        raise click.ClickException(
            f"The last totals of {missing:,} ranks were not acknowledged: "
            f"{printable(outcome.problem) or 'the aggregator did not answer in time'}"
        )
