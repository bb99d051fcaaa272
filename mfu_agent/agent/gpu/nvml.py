"""Finds a rank's own GPU in NVML, and reads it."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import pynvml

from mfu_agent.agent.gpu.backend import (
    GpuActivity,
    GpuError,
    GpuFailingError,
    GpuHealth,
    GpuHint,
    GpuInfo,
    GpuLostError,
)
from mfu_agent.agent.gpu.nvml_activity import ActivityReader
from mfu_agent.agent.gpu.nvml_health import HealthReader
from mfu_agent.wire.signals import keep_possible

log = logging.getLogger(__name__)

_LOST_ERRORS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "NVML says that the GPU is lost",
    pynvml.NVML_ERROR_RESET_REQUIRED: "NVML says that the GPU needs a reset",
}
LASTING_SECONDS = 3.0  # A GPU that has worked is lost once it gives unknown errors for this long.
_FIRST_DRIVER_WITHOUT_SETTING_BIT = 580
_MOST_REASONS = 0xFFFF  # A larger mask, such as all ones, is no reading.

# How NVML gives each row of `wire.signals`, apart from clocks and activity. None means no reading.
READERS: dict[str, Callable[[NvmlGpu], float | None]] = {
    "temperature_celsius": lambda gpu: gpu.call(
        "nvmlDeviceGetTemperature", pynvml.NVML_TEMPERATURE_GPU
    ),
    "power_watts": lambda gpu: gpu.call_milli("nvmlDeviceGetPowerUsage"),
    "power_limit_watts": lambda gpu: (
        gpu.call_milli("nvmlDeviceGetEnforcedPowerLimit")
        or gpu.call_milli("nvmlDeviceGetPowerManagementLimit")
    ),
    "default_power_limit_watts": lambda gpu: gpu.read_once(
        "default_power_limit_watts",
        lambda: gpu.call_milli("nvmlDeviceGetPowerManagementDefaultLimit"),
    ),
    "memory_used_bytes": lambda gpu: gpu.read_memory("used"),
    "memory_total_bytes": lambda gpu: gpu.read_once(
        "memory_total_bytes", lambda: gpu.read_memory("total")
    ),
    "energy_joules": lambda gpu: gpu.call_milli("nvmlDeviceGetTotalEnergyConsumption"),
}


class NvmlGpu:
    """Keeps its handle, since a look-up can fail when any other GPU is lost."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._unsupported: set[str] = set()
        self._losses: dict[str, str] = {}  # By each function whose last answer was a loss.
        self._has_worked = False
        self._failing_since: float | None = None
        self._readers = dict(READERS)
        self._constants: dict[str, float] = {}
        self._has_health = True
        uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        self.info = GpuInfo(_text(uuid), _text(name))

    def read_clock(self) -> tuple[float, int]:
        try:
            mhz = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
        except pynvml.NVMLError as error:
            raise self._explain_missing_clock(error) from None
        self._has_worked, self._failing_since = True, None
        if not keep_possible({"sm_clock_hertz": mhz * 1e6}):
            raise GpuError(f"NVML gives an SM clock of {mhz} MHz")
        reasons = self.call("nvmlDeviceGetCurrentClocksEventReasons")
        if reasons is None:
            reasons = self.call("nvmlDeviceGetCurrentClocksThrottleReasons")
        if self._losses:  # A GPU that needs a reset may still give its clock.
            raise GpuLostError(next(iter(self._losses.values())))
        return mhz * 1e6, int(reasons) if reasons and reasons <= _MOST_REASONS else 0

    def _explain_missing_clock(self, error: pynvml.NVMLError) -> GpuError:
        if loss := _LOST_ERRORS.get(error.value):
            return GpuLostError(loss)
        message = f"NVML gives no SM clock ({error})"
        if error.value != pynvml.NVML_ERROR_UNKNOWN:
            self._failing_since = None
            return GpuError(message)
        self._failing_since = self._failing_since or time.monotonic()
        if self._has_worked and time.monotonic() - self._failing_since >= LASTING_SECONDS:
            return GpuLostError(f"{message}, so the GPU seems lost")
        return GpuFailingError(message)

    def read_signals(self) -> dict[str, float]:
        values = {}
        for name, read in list(self._readers.items()):
            try:
                if (value := read(self)) is not None:
                    values[name] = float(value)
            except Exception as error:  # The other signals and the clock must go on.
                log.warning("The GPU's %s is left out after an internal error: %r", name, error)
                del self._readers[name]
        return keep_possible(values)

    def read_activity(self) -> GpuActivity | None:
        return self._activity.read()

    @cached_property
    def _activity(self) -> ActivityReader:
        return ActivityReader(self._handle, self.info.sliced or self.is_sliced())

    def read_health(self) -> GpuHealth:
        if self._has_health:
            try:
                return self._health.read()
            except Exception as error:  # The signals and the clock must go on.
                log.warning("The GPU's faults are left out after an internal error: %r", error)
                self._has_health = False
        return GpuHealth()

    @cached_property
    def _health(self) -> HealthReader:
        return HealthReader(self._handle, self.call)

    def read_memory(self, part: str) -> float | None:
        """A MIG slice has none, since its handle is the whole GPU's."""
        memory = None if self.info.sliced else self.call("nvmlDeviceGetMemoryInfo")
        is_possible = memory is not None and memory.used <= memory.total
        return float(getattr(memory, part)) if is_possible else None

    def read_once(self, name: str, read: Callable[[], float | None]) -> float | None:
        """For a signal that never changes. It is read until it has a possible value."""
        if name not in self._constants:
            self._constants |= keep_possible({name: read() or 0.0})
        return self._constants.get(name)

    def read_max_clock(self) -> float | None:
        """In Hz. It can be above the clock that the datasheet peak is rated at."""
        mhz = self.call("nvmlDeviceGetMaxClockInfo", pynvml.NVML_CLOCK_SM)
        return keep_possible({"sm_clock_hertz": (mhz or 0) * 1e6}).get("sm_clock_hertz")

    def is_sliced(self) -> bool:
        mode = self.call("nvmlDeviceGetMigMode")
        return bool(mode and mode[0])

    def call_milli(self, function: str) -> float | None:
        """For functions that answer in thousandths of the unit."""
        value = self.call(function)
        return None if value is None else value / 1000

    def call(self, function: str, *arguments: object) -> Any:
        """Calls a pynvml function on this GPU. None if it fails or is unsupported."""
        if function in self._unsupported or not hasattr(pynvml, function):
            return None
        self._losses.pop(function, None)
        try:
            return getattr(pynvml, function)(self._handle, *arguments)
        except pynvml.NVMLError as error:
            lasting = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            if error.value in lasting:
                self._unsupported.add(function)
            elif error.value in _LOST_ERRORS:
                self._losses[function] = _LOST_ERRORS[error.value]
            return None


def list_gpus() -> list[NvmlGpu | GpuError]:
    """Each GPU by NVML index, or why it can't be opened. Raises GpuError without a driver."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise GpuError(f"No NVIDIA driver answers ({error})") from None
    return [_open_index(index) for index in range(count)]


def read_driver_version() -> str:
    """To be called after `list_gpus`. Empty if the driver does not say."""
    try:
        return _text(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError:
        return ""


def hides_set_clock(driver_version: str) -> bool:
    major = driver_version.partition(".")[0]
    return major.isdecimal() and int(major) >= _FIRST_DRIVER_WITHOUT_SETTING_BIT


def open_gpu(hint: GpuHint, environ: Mapping[str, str]) -> NvmlGpu:
    """The GPU that CUDA names, or else the one that the launcher's variables point to."""
    gpus = list_gpus()
    name = hint.uuid or _visible_entry(hint, environ, len(gpus))
    if name.isdigit():
        # In a cgroup that holds one GPU, the variable may still give its index on the host.
        index = int(name) if len(gpus) > 1 else 0
        if index >= len(gpus):
            raise GpuError(f"NVML sees {len(gpus)} GPUs, and none at index {name}")
        found = gpus[index]
        if isinstance(found, GpuError):
            raise found
        in_order = len(gpus) == 1 or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        found.info = replace(found.info, provisional=not in_order)
    else:
        found = _by_uuid(name, gpus)
    found.info = replace(
        found.info,
        sliced=found.info.sliced or found.is_sliced(),
        hides_set_clock=hides_set_clock(read_driver_version()),
    )
    return found


def _open_index(index: int) -> NvmlGpu | GpuError:
    try:
        return NvmlGpu(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        lost = error.value in _LOST_ERRORS
        return (GpuLostError if lost else GpuError)(f"NVML can't open GPU {index} ({error})")


def _visible_entry(hint: GpuHint, environ: Mapping[str, str], count: int) -> str:
    listed = environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count))))
    entries = [entry.strip() for entry in listed.split(",") if entry.strip()]
    if not entries or entries[0].startswith("-"):
        raise GpuError("No GPU is visible to this rank")
    index = hint.local_rank if hint.cuda_index is None else hint.cuda_index
    if len(entries) == 1:
        return entries[0]
    if index is None:
        raise GpuError(
            f"{len(entries)} GPUs are visible, and neither CUDA nor LOCAL_RANK names one"
        )
    if index >= len(entries):
        raise GpuError(f"Local rank {index} has no GPU among the {len(entries)} visible")
    return entries[index]


def _by_uuid(prefix: str, gpus: list[NvmlGpu | GpuError]) -> NvmlGpu:
    found = [
        gpu
        for gpu in gpus
        if isinstance(gpu, NvmlGpu) and gpu.info.uuid.lower().startswith(prefix.lower())
    ]
    if len(found) == 1:
        return found[0]
    # torch gives a MIG slice's UUID as it does a GPU's. The clocks are its parent's.
    uuid = "MIG-" + prefix.removeprefix("MIG-").removeprefix("GPU-")
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid.encode())
        gpu = NvmlGpu(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle))
    except pynvml.NVMLError:
        raise GpuError(f"{len(found)} of NVML's GPUs match {prefix!r}") from None
    gpu.info = replace(gpu.info, uuid=uuid, sliced=True, board_uuid=gpu.info.uuid)
    return gpu


def _text(value: bytes | str) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
