"""Checks the driver, and each GPU's catalogue row, clocks, power limit and activity."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Iterator, Mapping
from importlib import metadata

from mfu_agent.agent.gpu.backend import NO_ACTIVITY, GpuError, GpuFailingError, GpuLostError
from mfu_agent.agent.gpu.nvml import (
    LASTING_SECONDS,
    NvmlGpu,
    hides_set_clock,
    list_gpus,
    read_driver_version,
)
from mfu_agent.agent.gpu.nvml_activity import LEAST_SECONDS
from mfu_agent.cli.doctor.check import Check, fail, ok, warn
from mfu_agent.devices import Catalogue, Device
from mfu_agent.wire.signals import SM_ACTIVITY, TENSOR_ACTIVITY
from mfu_agent.wire.vocabulary import (
    AT_BOOST_RATIO,
    CLOCKS_SETTING,
    GPU_IDLE,
    HARDWARE_REASONS,
    reason_names,
)
from mfu_agent.wording.numbers import count

_LOST_REMEDY = "Look for Xid errors in `dmesg`, drain this host, and reboot it."
# Without persistence mode, the driver has taken over 25 s to open eight GPUs.
_OPENING_TIMEOUTS = 6
_BUSY_RATIO = 0.5


def check_gpus(
    environ: Mapping[str, str], catalogue: Catalogue, peak_given: bool, timeout_seconds: float
) -> Iterator[Check]:
    """Any NVML call can block for ever, so they are all made on a thread that can be abandoned."""
    found: queue.Queue[Check | Exception | None] = queue.Queue()

    def work() -> None:
        try:
            for check in _check_all(environ, catalogue, peak_given):
                found.put(check)
            found.put(None)
        except Exception as error:
            found.put(error)

    threading.Thread(target=work, name="nvml", daemon=True).start()
    wait_seconds = _OPENING_TIMEOUTS * timeout_seconds  # The first check follows the opening.
    try:
        while check := found.get(timeout=wait_seconds):
            if isinstance(check, Exception):
                raise check
            yield check
            wait_seconds = timeout_seconds
    except queue.Empty:
        yield fail(
            f"NVML gave no answer within {wait_seconds:g} s.",
            f"See whether `nvidia-smi` hangs too. If so: {_LOST_REMEDY} If it is only slow, raise "
            "--timeout, or turn on persistence mode with `nvidia-smi -pm 1`.",
        )


def _check_all(
    environ: Mapping[str, str], catalogue: Catalogue, peak_given: bool
) -> Iterator[Check]:
    try:
        gpus = list_gpus()
        if not gpus:
            raise GpuError("The NVIDIA driver sees no GPU")
    except GpuError as error:
        remedy = (
            "See that `nvidia-smi` works here. A container needs GPUs and "
            "NVIDIA_DRIVER_CAPABILITIES=compute,utility."
        )
        if _has_rocm():
            yield warn(
                f"{error}, and PyTorch is built for AMD's GPUs, whose clocks are not read.",
                "Use mfu_datasheet_ratio. `mfu-agent devices` lists the parts that have one.",
            )
        elif peak_given:
            yield warn(f"{error}, so there are no clocks.", remedy)
        else:
            yield fail(
                f"{error}, so there is no MFU.",
                f"{remedy} With no GPU, set MFU_AGENT_PEAK_TFLOPS: `mfu-agent doctor --measure` "
                "suggests a value.",
            )
        return
    version = read_driver_version() or "of an unknown version"
    yield ok(f"NVIDIA driver {version}, with {count(len(gpus), 'GPU')}")
    if environ.get("CUDA_VISIBLE_DEVICES", "0").strip()[:1] in ("", "-"):
        yield warn("CUDA_VISIBLE_DEVICES hides every GPU.", "Unset it, or list the GPUs to use.")
    for index, gpu in enumerate(gpus):
        if isinstance(gpu, GpuLostError):
            yield fail(f"{gpu}.", _LOST_REMEDY)
        elif isinstance(gpu, GpuError):
            yield fail(f"{gpu}.", "See that `nvidia-smi` lists it for this user.")
        else:
            device = catalogue.find(gpu.info.name)
            yield from _check_identity(f"GPU {index}", gpu, device, peak_given)
            yield from _check_readings(index, gpu, device, hides_set_clock(version))


def _has_rocm() -> bool:
    return any("rocm" in found.version for found in metadata.distributions(name="torch"))


def _check_identity(
    label: str, gpu: NvmlGpu, device: Device | None, peak_given: bool
) -> Iterator[Check]:
    seen = f"{label}: {gpu.info.name} ({gpu.info.uuid})"
    if device is not None:
        peak = (device.peak_flops_per_second(device.sixteen_bit) or 0) / 1e12
        yield ok(
            f"{seen} is the catalogue's {device.id}: {peak:.1f} TFLOP/s in "
            f"{device.sixteen_bit.upper()} at {device.boost_hz / 1e6:.0f} MHz"
        )
    elif peak_given:
        yield ok(f"{seen} is not in the catalogue, and takes MFU_AGENT_PEAK_TFLOPS")
    else:
        yield fail(
            f"{seen} is not in the catalogue, so there is no MFU.",
            "Describe it in a file for MFU_AGENT_DEVICES, or set MFU_AGENT_PEAK_TFLOPS: "
            "`mfu-agent doctor --measure` suggests a value.",
        )
    if gpu.is_sliced():
        yield ok(f"{label} is in MIG mode: a slice's peak follows the SM count that torch gives")


def _check_readings(
    index: int, gpu: NvmlGpu, device: Device | None, hides_setting: bool
) -> Iterator[Check]:
    label = f"GPU {index}"
    clock_hz, reasons = None, 0
    # Any of these calls may be the one that tells of a loss, which reading the clock then raises.
    signals, max_hz, health = gpu.read_signals(), gpu.read_max_clock(), gpu.read_health()
    try:
        clock_hz, reasons = _read_clock_patiently(gpu)
    except (GpuLostError, GpuFailingError) as error:
        yield fail(f"{label}: {error}.", _LOST_REMEDY)
        return
    except GpuError as error:
        yield warn(
            f"{label}: {error}, so mfu_ratio is absent.",
            "Use mfu_datasheet_ratio. Virtual GPUs and WSL often hide the clock.",
        )
    if health.counters.get("recovery_action"):
        yield fail(f"{label}: the driver asks for a reset, a reboot or a drain.", _LOST_REMEDY)
    limit, usual = signals.get("power_limit_watts"), signals.get("default_power_limit_watts")
    watts, celsius = signals.get("power_watts"), signals.get("temperature_celsius")
    readings = [
        clock_hz and f"clock {clock_hz / 1e6:.0f} MHz{' (idle)' * (reasons & GPU_IDLE)}",
        max_hz and f"at most {max_hz / 1e6:.0f} MHz",
        watts and f"drawing {watts:.0f} W",
        f"power limit {limit:.0f} W" if limit else "power limit unknown",
        celsius and f"{celsius:.0f} C",
    ]
    yield ok(f"{label}: {', '.join(part for part in readings if isinstance(part, str))}")
    yield _check_activity(label, gpu)

    rated_hz = device.boost_hz if device else max_hz
    at_boost = bool(clock_hz and rated_hz and clock_hz >= rated_hz * AT_BOOST_RATIO)
    if slowdowns := ", ".join(reason_names(reasons & HARDWARE_REASONS)):
        remedy = f"Check its cooling and power supply: `nvidia-smi -i {index} -q -d PERFORMANCE`."
        if at_boost:
            yield warn(f"{label} signals {slowdowns}, though its clock is full.", remedy)
        else:
            yield fail(f"{label} is slowed by {slowdowns}.", remedy)
    unset = f"Unless that is meant, reset it: `nvidia-smi -i {index} -rgc`, and `-rac`."
    # An idle GPU may rest at a low clock with no reason given, but a busy one does not.
    is_unexplained = hides_setting and not reasons and (health.busy_ratio or 0.0) > _BUSY_RATIO
    if reasons & CLOCKS_SETTING and not at_boost:
        yield warn(f"{label} is held to a set clock.", unset)
    elif is_unexplained and clock_hz and rated_hz and not at_boost:
        yield warn(f"{label} is busy at a low clock with no reason, as when it is set.", unset)
    if limit and usual and limit < usual:
        yield warn(
            f"{label} is limited to {limit:.0f} W, under its default of {usual:.0f} W.",
            f"Unless that is meant, raise it: `nvidia-smi -i {index} -pl {usual:.0f}`.",
        )
    if device and max_hz and max_hz < device.boost_hz * AT_BOOST_RATIO:
        yield warn(
            f"{label} can't reach the {device.boost_hz / 1e6:.0f} MHz that its peak is rated at.",
            "If it is a slower variant, give its boost_mhz in a file for MFU_AGENT_DEVICES.",
        )


def _read_clock_patiently(gpu: NvmlGpu) -> tuple[float, int]:
    """An unknown error may pass, so the clock is asked for a few times."""
    for _ in range(3):
        try:
            return gpu.read_clock()
        except GpuFailingError:
            time.sleep(LASTING_SECONDS / 9)
    return gpu.read_clock()


def _check_activity(label: str, gpu: NvmlGpu) -> Check:
    try:
        gpu.read_activity()
        time.sleep(LEAST_SECONDS)
        activity = gpu.read_activity()
    except GpuFailingError as error:
        problem = str(error)
    except GpuError as error:
        return ok(f"{label}: {error}, so tensor_ratio is absent")
    else:
        signals = activity.signals if activity else {}
        if signals.keys() >= {TENSOR_ACTIVITY, SM_ACTIVITY}:
            return ok(
                f"{label}: activity counters (GPM) work: tensor cores "
                f"{signals[TENSOR_ACTIVITY]:.0%}, SMs {signals[SM_ACTIVITY]:.0%}"
            )
        problem = NO_ACTIVITY
    return warn(
        f"{label}: {problem}, so tensor_ratio is absent.",
        "MFU does not need them. See whether `nvidia-smi dmon --gpm-metrics 2,5` works here.",
    )
