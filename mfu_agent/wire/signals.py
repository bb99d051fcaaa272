"""The table of GPU signals. NVML's reading, /metrics, the API and the page all follow it."""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from typing import NamedTuple

from mfu_agent.wire import pb


class Signal(NamedTuple):
    name: str  # Ends in its unit, or in _total for a counter. Its metric is mfu_gpu_NAME.
    unit: str  # As the status page writes it after a value.
    least: float
    most: float
    help: str
    title: str = ""  # With a title, the signal is a column of the API and of the status page.
    decimals: int = 0  # In that column.
    exported: bool = True  # It has a metric.


TENSOR_ACTIVITY, SM_ACTIVITY = "tensor_active_ratio", "sm_active_ratio"

# fmt: off
_ROWS = (
    Signal("sm_clock_hertz", "Hz", 1e6, 9999e6, "The newest SM clock sample."),
    Signal("step_clock_hertz", "Hz", 1e6, 9999e6, "The SM clock in recent steps.", exported=False),
    Signal("temperature_celsius", "°C", 1, 200, "The GPU's temperature.", "Temperature"),
    Signal("power_watts", "W", 1, 10_000, "Power drawn.", "Power"),
    Signal("power_limit_watts", "W", 1, 10_000, "The power limit in force."),
    Signal("default_power_limit_watts", "W", 1, 10_000, "The default power limit.", exported=False),
    Signal("memory_used_bytes", "B", 1, 1e13, "GPU memory in use, by all processes."),
    Signal("memory_total_bytes", "B", 1, 1e13, "The GPU's memory."),
    Signal(TENSOR_ACTIVITY, "", 0, 1, "The tensor cores' active share of the last second."),
    Signal(SM_ACTIVITY, "", 0, 1, "The share of SMs that had work in the last second."),
    Signal("dram_active_ratio", "", 0, 1, "The share of memory bandwidth used in the last second."),
    Signal("nvlink_receive_bytes_per_second", "B/s", 0, 1e13, "Received over all NVLinks."),
    Signal("nvlink_transmit_bytes_per_second", "B/s", 0, 1e13, "Sent over all NVLinks."),
    # The agent adds this counter's growth to its totals, which are exported in its place.
    Signal("energy_joules", "J", 1e-3, 1e13, "Energy since the driver loaded.", exported=False),
)
# fmt: on
SIGNALS = {signal.name: signal for signal in _ROWS}
_OWN_FIELDS = [name for name in SIGNALS if name in pb.GpuReading.DESCRIPTOR.fields_by_name]
_read_own_fields = attrgetter(*_OWN_FIELDS)


def keep_possible(values: Mapping[str, float]) -> dict[str, float]:
    """Leaves out unknown signals, and values outside their range."""
    return {
        name: value
        for name, value in values.items()
        if (signal := SIGNALS.get(name)) and signal.least <= value <= signal.most
    }


def pack(values: Mapping[str, float]) -> pb.GpuReading:
    reading = pb.GpuReading(signals={n: v for n, v in values.items() if n not in _OWN_FIELDS})
    for name in values.keys() & _OWN_FIELDS:
        setattr(reading, name, values[name])
    return reading


def read(reading: pb.GpuReading, name: str) -> float:
    """One signal, or 0 if it is absent or outside its range."""
    signal = SIGNALS[name]
    value: float = getattr(reading, name) if name in _OWN_FIELDS else reading.signals.get(name, 0.0)
    return value if signal.least <= value <= signal.most else 0.0


def unpack(reading: pb.GpuReading) -> dict[str, float]:
    # An absent field reads as 0, which is outside the range of each signal that has a field.
    values = dict(zip(_OWN_FIELDS, _read_own_fields(reading), strict=True))
    return keep_possible({**reading.signals, **values} if reading.signals else values)
