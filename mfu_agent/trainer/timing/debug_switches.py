"""Finds the debugging switches that are on, and that slow every step."""

from __future__ import annotations

import os
from time import monotonic

from mfu_agent.torch_access.autograd import is_profiling
from mfu_agent.torch_access.distributed import process_group

# A profiler that has been on for longer than this, in both, is taken to have been left on.
_PROFILED_SECONDS, _PROFILED_STEPS = 10.0, 20


class DebugSwitches:
    def __init__(self) -> None:
        self._profiled_since: tuple[float, int] | None = None

    def read(self, is_in_anomaly_mode: bool, steps: int) -> list[str]:
        """By the names of the protocol's `WaitNotes.debug_switches`."""
        now = monotonic()
        self._profiled_since = (self._profiled_since or (now, steps)) if is_profiling() else None
        since, since_step = self._profiled_since or (now, steps)
        is_detailed = os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL"
        switches = {
            "anomaly_detection": is_in_anomaly_mode,
            "launch_blocking": os.environ.get("CUDA_LAUNCH_BLOCKING") == "1",
            "distributed_debug": is_detailed and process_group() is not None,
            "profiler": now - since > _PROFILED_SECONDS and steps - since_step > _PROFILED_STEPS,
        }
        return [name for name, is_on in switches.items() if is_on]
