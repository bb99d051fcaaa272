"""Reads how busy a GPU's units are, from NVML's GPU performance monitoring (GPM)."""

from __future__ import annotations

import time
from typing import Any

import pynvml

from mfu_agent.agent.gpu.backend import GpuActivity, GpuError, GpuFailingError
from mfu_agent.wire.signals import SM_ACTIVITY, TENSOR_ACTIVITY, keep_possible

# GPM's id for each row of `wire.signals`, and the factor from its unit: percent, or MiB/s.
METRICS = {
    TENSOR_ACTIVITY: (5, 0.01),
    SM_ACTIVITY: (2, 0.01),
    "dram_active_ratio": (10, 0.01),
    "nvlink_receive_bytes_per_second": (60, 2**20),
    "nvlink_transmit_bytes_per_second": (61, 2**20),
}
LEAST_SECONDS = 0.11  # NVML wants its two samples over 100 ms apart.
_UNSUPPORTED = "This GPU has no activity counters (GPM), which need Hopper or later"
_MOST_PERCENT = 101.0  # Rounding may carry a full unit just past 100.


def explain_hidden_pynvml() -> str:
    """Empty if pynvml is nvidia-ml-py's one file, and not the old package that hides that file."""
    if not hasattr(pynvml, "__path__"):
        return ""
    return "The deprecated package pynvml hides nvidia-ml-py: run `pip uninstall pynvml`"


class ActivityReader:
    """Keeps two of NVML's samples for the life of the process, and fills them in turn."""

    def __init__(self, handle: Any, is_sliced: bool) -> None:
        self._handle = handle
        self._lasting_problem = ""
        if is_sliced:
            self._lasting_problem = "Activity counters (GPM) are not read in MIG mode"
        self._request: Any = None
        self._samples: list[Any] = []  # The older comes first.
        self._sampled_at: float | None = None

    def read(self) -> GpuActivity | None:
        if self._lasting_problem:
            raise GpuError(self._lasting_problem)
        if self._sampled_at is not None and time.monotonic() - self._sampled_at < LEAST_SECONDS:
            return None
        try:
            if self._request is None:
                self._prepare()
            return self._read_interval()
        except pynvml.NVMLError as error:
            self._sampled_at = None
            raise GpuFailingError(f"NVML's activity counters (GPM) fail ({error})") from None

    def _prepare(self) -> None:
        self._lasting_problem = self._find_lasting_problem()
        if self._lasting_problem:
            raise GpuError(self._lasting_problem)
        while len(self._samples) < 2:
            self._samples.append(pynvml.nvmlGpmSampleAlloc())
        self._request = pynvml.c_nvmlGpmMetricsGet_t()
        self._request.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        self._request.numMetrics = len(METRICS)
        self._answers = self._request.metrics[: len(METRICS)]  # Views into the request.
        for answer, (metric_id, _) in zip(self._answers, METRICS.values(), strict=True):
            answer.metricId = metric_id

    def _find_lasting_problem(self) -> str:
        if not hasattr(pynvml, "nvmlGpmQueryDeviceSupport"):
            old = "The installed nvidia-ml-py is too old to read activity counters (GPM)"
            return explain_hidden_pynvml() or old
        try:
            support = pynvml.nvmlGpmQueryDeviceSupport(self._handle)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
                return "The NVIDIA driver is too old to give activity counters (GPM)"
            if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED:
                return _UNSUPPORTED
            raise
        return "" if support.isSupportedDevice else _UNSUPPORTED

    def _read_interval(self) -> GpuActivity | None:
        pynvml.nvmlGpmSampleGet(self._handle, self._samples[0])
        self._samples.reverse()
        start, self._sampled_at = self._sampled_at, time.monotonic()
        if start is None:
            return None
        self._request.sample1, self._request.sample2 = self._samples
        pynvml.nvmlGpmMetricsGet(self._request)
        values = {}
        for answer, (name, (_, factor)) in zip(self._answers, METRICS.items(), strict=True):
            if answer.nvmlReturn == pynvml.NVML_SUCCESS:
                is_full = factor < 1 and 100 < answer.value <= _MOST_PERCENT
                values[name] = 1.0 if is_full else answer.value * factor
        return GpuActivity(start, self._sampled_at, keep_possible(values))
