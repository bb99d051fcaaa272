"""Compares GPM's tensor activity with matrix products whose FLOPs are known."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping

from gpu_check.figure import Figure, MissingError, near
from gpu_check.rig import Rig
from mfu_agent.agent.gpu.backend import GpuActivity, GpuError
from mfu_agent.agent.gpu.nvml import NvmlGpu, open_gpu
from mfu_agent.agent.gpu.nvml_activity import LEAST_SECONDS
from mfu_agent.cli.doctor.matmuls import Load, Matmuls
from mfu_agent.wire.signals import TENSOR_ACTIVITY

_SETTLING_SECONDS, _SECONDS = 1.0, 3.0
_MARGIN_POINTS = 5.0


def run(rig: Rig) -> Iterator[Figure]:
    device = rig.catalogued
    counters = open_gpu(rig.hint, os.environ)  # The sampler's readings would cut its intervals.
    try:
        counters.read_activity()
    except GpuError as error:
        raise MissingError(str(error)) from None
    yield from compare("idle", _end_interval(counters).signals, 0.0)

    matmuls = Matmuls(rig.torch, rig.device)
    for precision in ("bf16", "fp8"):
        load = matmuls.prepare(precision)
        # A rest as long as the work would keep time with the sampler.
        for pace, rest_ratio in (("full load", 0.0), ("half load", 0.9)):
            name = f"{precision}, {pace}"
            activity, flops, clock_hz = _measure(rig, counters, matmuls, load, rest_ratio)
            achieved = flops / (activity.end - activity.start)
            yield Figure(f"{name}: throughput", achieved / 1e12, "TFLOP/s")
            yield Figure(f"{name}: NVML's mean clock", clock_hz / 1e6, "MHz")
            if (peak := device.peak_flops_per_second(precision, clock_hz)) is None:
                raise MissingError(f"the catalogue has no {precision} peak for this GPU")
            yield from compare(name, activity.signals, achieved / peak)


def compare(load: str, signals: Mapping[str, float], peak_ratio: float) -> Iterator[Figure]:
    """`peak_ratio` is the load's FLOPs over the peak at its clock, as in `mfu_ratio`."""
    yield Figure(f"{load}: FLOPs over the peak", peak_ratio)
    for name, value in signals.items():
        if name.endswith("_ratio"):
            yield Figure(f"{load}: {name}", value)
    name = f"{load}: tensor activity less FLOPs over the peak"
    if TENSOR_ACTIVITY in signals:
        yield near(name, 100 * (signals[TENSOR_ACTIVITY] - peak_ratio), 0, _MARGIN_POINTS, "points")
    else:
        yield Figure(name, None, ok=False, reason="GPM gave no tensor activity")


def _measure(
    rig: Rig, counters: NvmlGpu, matmuls: Matmuls, load: Load, rest_ratio: float
) -> tuple[GpuActivity, int, float]:
    """One interval of GPM, with the FLOPs done in it and its mean clock."""
    for _ in rig.lasting(_SETTLING_SECONDS):
        matmuls.run(load)
    with rig.sampling() as sampler:
        _end_interval(counters)
        flops = 0
        for _ in rig.lasting(_SECONDS):
            time.sleep(matmuls.run(load) * rest_ratio)
            flops += load.flops
        return _end_interval(counters), flops, rig.mean_clock_hz(sampler.take_samples())


def _end_interval(counters: NvmlGpu) -> GpuActivity:
    while (activity := counters.read_activity()) is None:
        time.sleep(LEAST_SECONDS)
    return activity
