"""Measures the clock inside a tensor kernel, beside NVML's and the one that MFU assumes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import NamedTuple

from gpu_check.figure import Figure, MissingError, near
from gpu_check.rig import Rig
from mfu_agent.devices.device import Device

_SETTLING_SECONDS, _SECONDS = 2.0, 3.0
_LIGHT_PROGRAMS = 8
_MARGIN = 0.03  # A cap and a ratio differ by about 0.08 on a power-capped H100.


class Reading(NamedTuple):
    """The first three are sums over the kernel's programs, each of which has an SM to itself."""

    cycles: float
    seconds: float
    flops: float
    nvml_hz: float


def run(rig: Rig) -> Iterator[Figure]:
    launch, sm_count = _make_kernel(rig)
    loads = (
        ("no tensor work", _LIGHT_PROGRAMS, False),
        ("light load", _LIGHT_PROGRAMS, True),
        ("full load", sm_count, True),
    )
    for name, programs, uses_tensor_cores in loads:
        launch(programs, uses_tensor_cores)  # It compiles.
        for _ in rig.lasting(_SETTLING_SECONDS):
            launch(programs, uses_tensor_cores)
        with rig.sampling() as sampler:
            launches = [launch(programs, uses_tensor_cores) for _ in rig.lasting(_SECONDS)]
            samples, watts = sampler.take_samples(), rig.gpu.read_signals().get("power_watts")
        cycles, seconds, flops = map(sum, zip(*launches, strict=True))
        reading = Reading(cycles, seconds, flops, rig.mean_clock_hz(samples))
        yield from compare(name, reading, rig.catalogued)
        reasons = ", ".join(sorted({hex(reasons) for _, _, reasons in samples}))
        yield Figure(f"{name}: NVML's clock reasons", reasons or None, reason="no sample came")
        yield Figure(f"{name}: power", watts, "W", reason="" if watts else "NVML does not say")


def compare(load: str, reading: Reading, device: Device) -> Iterator[Figure]:
    inside_hz = reading.cycles / reading.seconds
    yield Figure(f"{load}: NVML's clock", reading.nvml_hz / 1e6, "MHz")
    yield Figure(f"{load}: the clock inside the kernel", inside_hz / 1e6, "MHz")
    name, ratio = f"{load}: inside over NVML's", inside_hz / reading.nvml_hz
    if not reading.flops:  # The two clocks must agree here, or else the method is at fault.
        yield near(name, ratio, 1, _MARGIN)
        return
    yield Figure(name, ratio)
    per_cycle = device.rates["fp16"].flops_per_clock_per_sm
    peak = device.peak_flops_per_second("fp16", reading.nvml_hz) or 0.0
    assumed_hz = peak / device.sm_count / per_cycle
    yield near(
        f"{load}: inside over the clock that MFU assumes", inside_hz / assumed_hz, 1, _MARGIN
    )
    share = reading.flops / reading.cycles / per_cycle
    yield Figure(
        f"{load}: FLOPs a cycle over the peak's", share, "", "0.5 to 1", 0.5 < share < 1.01
    )


def _make_kernel(rig: Rig) -> tuple[Callable[[int, bool], tuple[float, float, float]], int]:
    """A function that launches the kernel and waits for it, and the number of SMs."""
    if rig.is_rehearsal:
        return _stand_in, rig.catalogued.sm_count
    torch = rig.torch
    if find_spec("triton") is None:
        raise MissingError("Triton is not installed")
    properties = torch.cuda.get_device_properties(0)
    if (properties.major, properties.minor) not in ((8, 0), (9, 0), (10, 0), (10, 3)):
        raise MissingError("the kernel needs the shared memory of an A100, Hopper or B200")
    from gpu_check.clock_kernel import TimedProduct

    return TimedProduct(torch, rig.device), properties.multi_processor_count


def _stand_in(programs: int, uses_tensor_cores: bool) -> tuple[float, float, float]:
    time.sleep(0.01)
    return 1.0, 1.0, float(uses_tensor_cores)
