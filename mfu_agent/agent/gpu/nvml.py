"""Finds a rank's own GPU in NVML, and reads it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import pynvml

from mfu_agent.agent.gpu.backend import (
    GpuActivity,
    GpuError,
    GpuHealth,
    GpuHint,
    GpuInfo,
    GpuLostError,
)
from mfu_agent.agent.gpu.nvml_activity import ActivityReader
from mfu_agent.agent.gpu.nvml_health import HealthReader
from mfu_agent.wire.signals import keep_possible

log = logging.getLogger(__name__)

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
    "default_power_limit_watts": lambda gpu: gpu.default_power_limit_watts,
    "memory_used_bytes": lambda gpu: gpu.read_memory("used"),
    "memory_total_bytes": lambda gpu: gpu.memory_total_bytes,
    "energy_joules": lambda gpu: gpu.call_milli("nvmlDeviceGetTotalEnergyConsumption"),
}


class NvmlGpu:
    """Keeps its handle, since a look-up can fail when any other GPU is lost."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._unsupported: set[str] = set()
        self._readers = dict(READERS)
        self._has_health = True
        uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        self.info = GpuInfo(_text(uuid), _text(name))

    def read_clock(self) -> tuple[float, int]:
        try:
            mhz = pynvml.nvmlDeviceGetClockInfo(self._handle, pynvml.NVML_CLOCK_SM)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise GpuLostError("NVML says that the GPU is lost") from None
            raise GpuError(f"NVML gives no SM clock ({error})") from None
        if not keep_possible({"sm_clock_hertz": mhz * 1e6}):
            raise GpuError(f"NVML gives an SM clock of {mhz} MHz")
        reasons = self.call("nvmlDeviceGetCurrentClocksEventReasons")
        if reasons is None:
            reasons = self.call("nvmlDeviceGetCurrentClocksThrottleReasons")
        return mhz * 1e6, int(reasons or 0)

    def read_signals(self) -> dict[str, float]:
        values = {}
        for name, read in list(self._readers.items()):
            try:
                if (value := read(self)) is not None:
                    values[name] = float(value)
            except Exception as error:  # The other signals and the clock must go on.
                log.warning("The GPU's %s is left out after an internal error: %r", name, error)
                del self._readers[name]
        return values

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
        return None if memory is None else float(getattr(memory, part))

    @cached_property
    def memory_total_bytes(self) -> float | None:
        return self.read_memory("total")

    def read_max_clock(self) -> float | None:
        """In Hz. It can be above the clock that the datasheet peak is rated at."""
        mhz = self.call("nvmlDeviceGetMaxClockInfo", pynvml.NVML_CLOCK_SM)
        return mhz * 1e6 if mhz else None

    @cached_property
    def default_power_limit_watts(self) -> float | None:
        return self.call_milli("nvmlDeviceGetPowerManagementDefaultLimit")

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
        try:
            return getattr(pynvml, function)(self._handle, *arguments)
        except pynvml.NVMLError as error:
            lasting = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
            if error.value in lasting:
                self._unsupported.add(function)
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
    found.info = replace(found.info, sliced=found.info.sliced or found.is_sliced())
    return found


def _open_index(index: int) -> NvmlGpu | GpuError:
    try:
        return NvmlGpu(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        lost = error.value == pynvml.NVML_ERROR_GPU_IS_LOST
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
    gpu.info = replace(gpu.info, uuid=uuid, sliced=True)
    return gpu


def _text(value: bytes | str) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
