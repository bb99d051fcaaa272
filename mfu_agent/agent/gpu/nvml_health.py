"""Reads a GPU's Xid events, error counters, PCIe width and load from NVML."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pynvml

from mfu_agent.agent.gpu.backend import GpuHealth

_XID_EVENT = 0x8
_MOST_XIDS = 32  # In one reading.
_LINKS = 36  # NVML_NVLINK_MAX_LINKS. The links that a GPU lacks are asked for once.
_MOST_LANES = 32
_NO_VALUES = (2**32 - 1, 2**64 - 1)  # All ones is how a dead register reads.
# NVML's field ids, which older releases of pynvml have no names for, with a link where they need
# one. Blackwell counts its NVLink recoveries in another field.
_FIELDS = {
    (4, 0): "ecc",
    (145, 0): "row_remap",
    (230, 0): "recovery_action",
    **{(field, link): "nvlink_retries" for field in (161, 163) for link in range(_LINKS)},
    **{(field, link): "nvlink_recoveries" for field in (162, 215) for link in range(_LINKS)},
}
_LASTING_ERRORS = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_INVALID_ARGUMENT)
_VALUE_NAMES = {0: "dVal", 1: "uiVal", 2: "ulVal", 3: "ullVal", 4: "sllVal", 5: "uiVal"}


class HealthReader:
    def __init__(self, handle: Any, call: Callable[..., Any]) -> None:
        """`call` calls a pynvml function on the GPU, and gives None if it fails."""
        self._call = call
        self._fields = list(_FIELDS)
        self._values: dict[tuple[int, int], int] = {}
        self._first_values: dict[tuple[int, int], int] = {}
        try:
            self._events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(handle, _XID_EVENT, self._events)
        except pynvml.NVMLError:
            self._events = None

    def read(self) -> GpuHealth:
        load = self._call("nvmlDeviceGetUtilizationRates")
        if load is not None and max(load.gpu, load.memory) > 100:
            load = None
        return GpuHealth(
            xids=self._take_xids(),
            counters=self._read_counters(),
            pcie_lanes=self._read_lanes("nvmlDeviceGetCurrPcieLinkWidth"),
            max_pcie_lanes=self._read_lanes("nvmlDeviceGetMaxPcieLinkWidth"),
            busy_ratio=None if load is None else load.gpu / 100,
            memory_busy_ratio=None if load is None else load.memory / 100,
        )

    def _read_lanes(self, function: str) -> int:
        lanes: int = self._call(function) or 0
        return lanes if lanes <= _MOST_LANES else 0

    def _take_xids(self) -> tuple[int, ...]:
        xids: list[int] = []
        try:
            while self._events is not None and len(xids) < _MOST_XIDS:
                xids.append(pynvml.nvmlEventSetWait(self._events, 0).eventData)
        except pynvml.NVMLError:  # A time-out, when no event is left.
            pass
        return tuple(xids)

    def _read_counters(self) -> dict[str, int]:
        """A field counts from its own first value, so one that answers late is no rise."""
        answers = self._call("nvmlDeviceGetFieldValues", self._fields) if self._fields else None
        for field, answer in zip(list(self._fields), answers or (), strict=False):
            if answer.nvmlReturn == pynvml.NVML_SUCCESS and answer.valueType in _VALUE_NAMES:
                self._take_value(field, int(getattr(answer.value, _VALUE_NAMES[answer.valueType])))
            elif answer.nvmlReturn in _LASTING_ERRORS:
                self._fields.remove(field)
        counters: dict[str, int] = {}
        for field, value in self._values.items():
            name = _FIELDS[field]
            first = 0 if name == "recovery_action" else self._first_values[field]
            counters[name] = counters.get(name, 0) + value - first
        return counters

    def _take_value(self, field: tuple[int, int], value: int) -> None:
        """A counter keeps its highest value, so that its return from a misreading is no rise."""
        if value < 0 or value in _NO_VALUES:
            return
        is_counter = _FIELDS[field] != "recovery_action"
        self._values[field] = max(value, self._values.get(field, 0) if is_counter else 0)
        self._first_values.setdefault(field, value)
