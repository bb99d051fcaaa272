"""The entry point of the agent process. On rank 0 it can add the job's own aggregator."""

from __future__ import annotations

import logging
import math
import os
import time

from mfu_agent.address import join_address, split_addresses
from mfu_agent.agent.host.trainer_process import TrainerProcess
from mfu_agent.channel.memory import Channel
from mfu_agent.channel.messages import AgentPresence
from mfu_agent.channel.process import CANNOT_RUN, CHANNEL_FD, is_running
from mfu_agent.logs import log_to_stderr
from mfu_agent.settings.table import DEBUG, GRPC_VERBOSITY
from mfu_agent.sidecar.watchdog import follow_exit, hand_over, log_deadline, start_watchdog

log = logging.getLogger("mfu_agent")

_LOGGING_SECONDS = 0.2  # A last line is due this long before the job's log closes.
_EARLIER_AGENT_SECONDS = 2.0


def main(trainer_pid: int) -> None:
    _close_inherited_files()
    channel = Channel(CHANNEL_FD)
    trainer = TrainerProcess(trainer_pid, channel, on_dismissal=lambda: hand_over(channel))
    start_watchdog(trainer, channel)
    channel.presence.write(AgentPresence(os.getpid()))
    is_rank_zero = channel.setup.read().placement.rank == 0
    handler = log_to_stderr("mfu_agent: %(message)s", logging.INFO)
    logging.getLogger().addHandler(logging.NullHandler())  # Libraries keep out of the job's log.
    os.environ["GRPC_VERBOSITY"] = GRPC_VERBOSITY.read()
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    status = 0
    try:
        _run(channel, trainer, trainer_pid, handler)
        follow_exit(trainer, channel)
    except (ImportError, ValueError) as error:
        status = CANNOT_RUN
        if is_rank_zero:
            log.warning("The agent can't run, so nothing is reported: %s", error)
    except BaseException as error:
        status = 1
        if DEBUG.read():
            log.exception("The agent failed")
        elif is_rank_zero:
            log.warning("The agent failed (%r). Training is not affected.", error)
    # A thread may be stuck in the driver, and would hold up an orderly exit.
    os._exit(status)


def _close_inherited_files() -> None:
    """Sockets that the trainer's libraries opened must close when it dies."""
    try:
        # The limit on open files can be a billion, and closing up to it may try each one.
        highest = max(map(int, os.listdir("/dev/fd")))
    except OSError:
        highest = 65_535
    os.closerange(CHANNEL_FD + 1, highest + 1)


def _let_go_first(pid: int) -> None:
    """Runs are numbered as they arrive, and two short ones' agents start almost together."""
    deadline = time.monotonic() + _EARLIER_AGENT_SECONDS
    while pid and is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.01)


def _run(channel: Channel, trainer: TrainerProcess, pid: int, handler: logging.Handler) -> None:
    from mfu_agent.agent.gpu.nvml import open_gpu
    from mfu_agent.agent.host.job import find_job
    from mfu_agent.agent.loop import Agent
    from mfu_agent.devices import Catalogue, load_catalogue
    from mfu_agent.wire.connection import pick_shard
    from mfu_agent.wire.credentials import ClientCredentials, read_client_credentials

    setup = channel.setup.read()
    rank, world_size = setup.placement.rank, setup.placement.world_size
    # The embedded aggregator of this process's last run may linger. A shared one sorts runs itself.
    earlier_runs = 0 if setup.address else setup.earlier_runs
    init_method = setup.placement.rendezvous
    job = find_job(os.environ, world_size, setup.script, setup.run, pid, init_method, earlier_runs)
    channel.presence.write(AgentPresence(os.getpid(), run=job.run))
    credentials = read_client_credentials(os.environ)
    try:
        catalogue = load_catalogue()
    except ValueError as error:
        # The packaged row may be the very one that the user meant to correct.
        catalogue = Catalogue(())
        if rank == 0:
            log.warning("%s", error)
    agent = Agent(
        channel, trainer, job, lambda hint: open_gpu(hint, os.environ), catalogue, trainer_pid=pid
    )

    def log_by() -> float:
        return (log_deadline(trainer, channel) or math.inf) - _LOGGING_SECONDS

    if setup.address:
        _let_go_first(setup.earlier_agent_pid)
        shard = pick_shard(job.run, split_addresses(setup.address))
        agent.run([shard], credentials, log_by if rank == 0 else None)
        return
    if not job.master_host:
        raise ValueError("set MFU_AGENT_ADDRESS, or MASTER_ADDR for ranks to find rank 0.")
    credentials = ClientCredentials(token=credentials.token)
    if rank > 0:
        agent.run([join_address(job.master_host, port) for port in job.ports], credentials)
        return

    from mfu_agent.sidecar.embedded import EmbeddedAggregator

    embedded = EmbeddedAggregator(job, channel, credentials.token, os.environ, handler)
    agent.run(embedded.addresses, credentials)
    if not agent.has_withdrawn:
        embedded.finish(log_by())
