"""Times each NVML call that the agent's sampler makes, while the GPU is under load."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import pynvml

from gpu_check.figure import Figure, check
from gpu_check.rig import Rig

_SECONDS = 6.0  # The rarest calls come every 5 s.
_SLOW_MILLISECONDS = 250  # A call that takes longer delays the next clock sample.


class CallTimes:
    """Wraps pynvml's functions for the rest of the process."""

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.cpu_seconds, self._is_in_call = 0.0, False
        for name, function in list(vars(pynvml).items()):
            if name.startswith("nvml") and callable(function) and not isinstance(function, type):
                setattr(pynvml, name, self._timed(name, function))

    def _timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._is_in_call or name == "nvmlExceptionClass":
                return function(*args, **kwargs)
            self._is_in_call, began, cpu_began = True, time.perf_counter(), time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                self.cpu_seconds += time.thread_time() - cpu_began
                self.seconds[name].append(time.perf_counter() - began)
                self._is_in_call = False

        return call


def run(rig: Rig) -> Iterator[Figure]:
    size = 64 if rig.is_rehearsal else 8192
    operand = rig.torch.randn(size, size, device=rig.device).bfloat16()
    times = CallTimes()
    with rig.sampling():
        began, cpu_began = time.monotonic(), times.cpu_seconds
        for _ in rig.lasting(_SECONDS):
            for _ in range(20):
                product = operand @ operand
            product[0, 0].item()  # The wait leaves the interpreter to the sampler.
        core_percent = 100 * (times.cpu_seconds - cpu_began) / (time.monotonic() - began)
    calls = dict(times.seconds)
    yield check("the sampler read the clock", "nvmlDeviceGetClockInfo" in calls)
    for name, seconds in sorted(calls.items()):
        yield Figure(f"{name}, median of {len(seconds)}", median(seconds) * 1e6, "us")
    slowest = 1000 * max(max(seconds[1:], default=0.0) for seconds in calls.values())
    limit = _SLOW_MILLISECONDS
    yield Figure("the slowest call but a first", slowest, "ms", f"under {limit}", slowest < limit)
    yield Figure("CPU in NVML", core_percent, "% of a core", "under 0.5", core_percent < 0.5)
