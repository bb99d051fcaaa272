"""Sends timed matrix products through `report_step`, an agent and an aggregator of their own."""

from __future__ import annotations

import contextlib
import math
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mfu_agent
from mfu_agent.aggregator.runs.cluster import Cluster
from mfu_agent.aggregator.server import ServerThread
from mfu_agent.aggregator.serving.security import Security
from mfu_agent.aggregator.views import api
from mfu_agent.cli.doctor.matmuls import Matmuls
from mfu_agent.settings.thresholds import Settings

_KEPT = ("MFU_AGENT_DEVICES", "MFU_AGENT_DEBUG", "MFU_AGENT_GRPC_VERBOSITY")
# A job's settings and rank would skew the count, and these overrides would run FP32 as TF32.
_DROPPED = ("MFU_AGENT_", "SLURM_", "OMPI_", "RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_")
_DROPPED_FOR_TORCH = ("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")
_WARM_SECONDS = 1.0
_PATIENCE_SECONDS = 30.0


class MeasureError(Exception):
    """The steps did not reach the aggregator."""


@dataclass(frozen=True)
class MeasuredRate:
    """The aggregator's figures, and the fastest step as timed here. None means unknown."""

    precision: str
    size: int | None = None
    tflops: float | None = None
    fastest_step_tflops: float | None = None
    clock_mhz: int | None = None
    boost_mhz: int | None = None
    power_watts: int | None = None
    mfu: float | None = None
    mfu_datasheet: float | None = None
    reason: str | None = None  # Why there is no MFU, or no measurement at all.


def isolate_environment() -> None:
    """Call this after reading the user's variables, and before importing torch."""
    for name in list(os.environ):
        if name.startswith((*_DROPPED, *_DROPPED_FOR_TORCH)) and name not in _KEPT:
            del os.environ[name]


def measure(
    matmuls: Matmuls,
    seconds: float,
    peak_tflops: float | None,
    on_progress: Callable[[str, float], None],
) -> list[MeasuredRate]:
    """`on_progress` gets the precision at hand, and the share of all the work that is done."""
    if not matmuls.on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The agent must not use a GPU's peak here.
    token = os.environ["MFU_AGENT_TOKEN"] = secrets.token_hex(16)
    thread = ServerThread(Cluster(Settings()), Security(token))
    thread.listen(thread.server.listen_grpc, "127.0.0.1", [0])
    results: list[MeasuredRate] = []

    def tell(precision: str, done: float) -> None:
        on_progress(precision, (len(results) + min(done, 1.0)) / len(matmuls.precisions))

    try:
        for precision in matmuls.precisions:
            results.append(_measure(matmuls, precision, seconds, peak_tflops, thread, tell))
    finally:
        mfu_agent.shutdown()
        thread.wait_for(thread.server.stop())
    return results


def _measure(
    matmuls: Matmuls,
    precision: str,
    seconds: float,
    peak_tflops: float | None,
    thread: ServerThread,
    tell: Callable[[str, float], None],
) -> MeasuredRate:
    name, cluster = f"doctor-{precision}", thread.server.cluster

    def describe() -> dict[str, Any]:
        cluster.refresh()
        run = cluster.runs.get(name)
        return api.describe_run_in_detail(run, cluster.clock()) if run else {}

    def wait_for(what: str, is_there: Callable[[], bool], meanwhile: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not is_there():
            if time.monotonic() > deadline:
                raise MeasureError(f"{what} within {_PATIENCE_SECONDS:.0f} s")
            meanwhile()

    tell(precision, 0.0)
    try:
        load = matmuls.prepare(precision)
    except (RuntimeError, AttributeError, TypeError, ValueError) as error:
        return MeasuredRate(precision, reason=(str(error) or repr(error)).splitlines()[0])
    with _children_silenced():  # What the agent would log is in the run's `reason`.
        address = thread.server.grpc_address
        mfu_agent.init(precision=precision, peak_tflops=peak_tflops, run=name, address=address)
    warm_at = time.monotonic() + min(seconds, _WARM_SECONDS)
    wait_for(
        "The agent process did not report",
        lambda: time.monotonic() > warm_at and bool(thread.call(describe)),
        lambda: matmuls.run(load),
    )

    steps, spent, fastest = 0, 0.0, math.inf
    while spent < seconds:
        dt = matmuls.run(load)
        mfu_agent.report_step(load.size * load.repeats, dt, flops=load.flops)
        steps, spent, fastest = steps + 1, spent + dt, min(fastest, dt)
        tell(precision, spent / seconds)
    watts = thread.call(describe)["gpus"]["power_watts"][0]  # Read while the GPU is busy.
    mfu_agent.shutdown()
    wait_for(
        "The steps did not all arrive",
        lambda: thread.call(describe)["steps"] == steps,
        lambda: time.sleep(0.05),
    )
    run = thread.call(describe)
    if not (run["model_flops"] and run["step_seconds"]):
        raise MeasureError(f"The steps were not counted ({run['reason']})")
    ratios = run["implausible"] or run
    return MeasuredRate(
        precision,
        size=load.size,
        tflops=run["model_flops"] / (run["steps"] * run["step_seconds"]) / 1e12,
        fastest_step_tflops=load.flops / fastest / 1e12,
        clock_mhz=run["gpus"]["clock_mhz"][0],
        boost_mhz=run["gpus"]["boost_mhz"][0],
        power_watts=watts,
        mfu=ratios["mfu"],
        mfu_datasheet=ratios["mfu_datasheet"],
        reason=run["reason"],
    )


@contextlib.contextmanager
def _children_silenced() -> Iterator[None]:
    """Processes that start meanwhile get no standard error."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
