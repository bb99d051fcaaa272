"""`mfu-agent profile`: has a running job record a few steps on this node, and explains them."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click

from mfu_agent.channel.memory import CHANNEL_BYTES, Channel
from mfu_agent.channel.messages import CaptureRequest, CaptureResult
from mfu_agent.channel.process import CHANNEL_FD, is_running
from mfu_agent.cli.params import complain
from mfu_agent.limits import EXPLANATION_FILE
from mfu_agent.trainer.steps.step_queue import INSPECTION_SECONDS

_NO_JOB = (
    "No job of yours reports from this host. Run this as the job's owner, on one of its nodes and "
    "in its container, with the job's own release of mfu-agent."
)


class LocalRank(NamedTuple):
    agent_pid: int
    run: str
    number: int
    channel: Channel

    def result(self, request: int) -> CaptureResult:
        result = self.channel.capture_result.read()
        return result if result.request == request else CaptureResult()


@click.command("profile")
@click.argument("run", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print the whole account as JSON.")
def command(run: str | None, as_json: bool) -> None:
    """Record a few steps of a running job, and say where their time goes.

    Run it on one of the job's nodes, as the job's owner. It records that node's ranks with
    torch.profiler, which slows the job for those steps. RUN is needed only if you have several
    jobs there. To record all ranks, start the job with `mfu-agent run --profile STEP`.

    \b
    Example:
      srun --overlap --jobid 1234 --nodes 1 --ntasks 1 mfu-agent profile
    """
    ranks = _choose(_find_ranks(), run)
    request = _ask(ranks)
    click.echo(f"Recording {len(ranks)} of the job's ranks from step {request:,} on.", err=True)
    result = _await(ranks, request, lambda result: result.is_explained)
    found = json.loads(Path(result.folder, EXPLANATION_FILE).read_bytes())
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        from mfu_agent.cli.terminal.cells import open_console, print_lines
        from mfu_agent.cli.terminal.explanation import explanation_lines

        print_lines(open_console(), explanation_lines(found))
    click.echo(f"\nThe traces are in {result.folder}.", err=as_json)
    click.echo(_await(ranks, request, lambda result: bool(result.aftermath)).aftermath, err=as_json)


def _find_ranks() -> list[LocalRank]:
    """The request goes through the memory that a rank shares with its agent."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        try:
            is_own = process.stat().st_uid == os.geteuid()
            if not is_own or b"mfu_agent.sidecar" not in (process / "cmdline").read_bytes():
                continue
            path = process / "fd" / str(CHANNEL_FD)
            if path.stat().st_size != CHANNEL_BYTES:
                continue
            with open(path, "r+b") as file:
                channel = Channel(file.fileno())
        except OSError:
            continue
        presence, setup = channel.presence.read(), channel.setup.read()
        if presence.run and not channel.status.read().ending:
            rank = LocalRank(int(process.name), presence.run, setup.placement.rank, channel)
            found[setup.incarnation] = rank
    return sorted(found.values(), key=lambda rank: rank.number)


def _choose(ranks: list[LocalRank], run: str | None) -> list[LocalRank]:
    names = ", ".join(sorted({rank.run for rank in ranks}))
    # An aggregator shows a name that is taken as NAME#2.
    chosen = [rank for rank in ranks if run is None or rank.run in (run, run.rpartition("#")[0])]
    if not chosen:
        raise complain(f"Your runs on this host are {names}, not {run}." if ranks else _NO_JOB, 1)
    if len({rank.run for rank in chosen}) > 1:
        raise complain(f"You have several runs on this host, so name one: {names}.", 2)
    if len({rank.number for rank in chosen}) < len(chosen):
        raise complain(f"Several of your jobs on this host are named {chosen[0].run}.", 1)
    return chosen


def _ask(ranks: list[LocalRank]) -> int:
    """Returns a step that all the ranks will reach only after they have looked for a request."""
    channel = ranks[0].channel
    newest, status = channel.newest_step(0), channel.status.read()
    last, earlier = channel.read_slot(newest), channel.read_slot(max(newest - 10, 1))
    if status.finished_at or not (last and earlier and last.steps > earlier.steps):
        raise complain(f"Run {ranks[0].run} is not taking steps, so there are none to record.", 1)
    step_seconds = max((last.ended_at - earlier.ended_at) / (last.steps - earlier.steps), 1e-6)
    request = channel.capture_request.read().first_step
    if not request or ranks[0].channel.capture_result.read().request == request:
        request = newest + 2 + math.ceil(1.3 * INSPECTION_SECONDS / step_seconds)
    for rank in ranks:  # A request that is still open is joined.
        rank.channel.capture_request.write(CaptureRequest(request))
    return request


def _await(
    ranks: list[LocalRank], request: int, is_ready: Callable[[CaptureResult], bool]
) -> CaptureResult:
    while True:
        is_alive = any(is_running(rank.agent_pid) for rank in ranks)
        results = [rank.result(request) for rank in ranks]
        if ready := next(filter(is_ready, results), None):
            return ready
        if problem := next((result.problem for result in results if result.problem), ""):
            raise complain(problem, 1)
        if not is_alive:
            folder = next((result.folder for result in results if result.folder), "")
            remedy = f" `mfu-agent explain {folder}` reads what it has left." if folder else ""
            raise complain(f"The job has ended.{remedy}", 1)
        time.sleep(0.1)
