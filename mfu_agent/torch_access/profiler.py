"""Records with torch.profiler, past the ways in which that crashes or hangs a job."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from mfu_agent.limits import NO_GPU_MARK
from mfu_agent.safety.patches import Patches
from mfu_agent.torch_access import targets
from mfu_agent.torch_access.autograd import is_profiling
from mfu_agent.torch_access.compiler import listening

# Before this release, CUPTI hangs or crashes with CUDA graphs, and can't be detached safely.
_SAFE_CUDA = (12, 6)
_OTHER_PROFILERS = {  # CUPTI takes one subscriber.
    "CUDA_INJECTION64_PATH": "Nsight",
    "NSYS_PROFILING_SESSION_ID": "Nsight Systems",
    "KINETO_USE_DAEMON": "dynolog",
}


def find_obstacle(uses_gpu: bool) -> str:
    """Why no recording may begin, as a sentence. Empty if one may."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.autograd.kineto_available():
        return "The job has no torch.profiler."
    # A profiler that waits for its schedule shows only here, and a second one would crash it.
    if is_profiling() or torch.autograd.profiler.KinetoStepTracker._step_dict:
        return "The job has a profiler of its own: give its traces to `mfu-agent explain`."
    for variable, tool in _OTHER_PROFILERS.items():
        if os.environ.get(variable):
            return f"The job runs under {tool}, and only one profiler can trace a GPU."
    if uses_gpu and not _has_safe_cuda() and _has_graphs():
        return "The job uses CUDA graphs, which can hang a profiler on ROCm or before CUDA 12.6."
    return ""


def _has_safe_cuda() -> bool:
    version = sys.modules["torch"].version.cuda or "0"
    return tuple(map(int, version.split(".")[:2])) >= _SAFE_CUDA


def _has_graphs() -> bool:
    """Whoever has captured a graph, its memory is in a pool of its own."""
    segments = sys.modules["torch"].cuda.memory_snapshot()
    return any(any(segment.get("segment_pool_id", ())) for segment in segments)


class Recording:
    """It begins at once, and must be stopped on the same thread."""

    def __init__(self, uses_gpu: bool, on_other_profiler: Callable[..., None]) -> None:
        """`on_other_profiler` must stop it, or the other would record nothing."""
        torch = sys.modules["torch"]
        self._patches, self._ranges = Patches(), WeakSet[Any]()
        # CUPTI would stay attached, and has been seen to slow the rest of a run by 10 to 20%.
        detaching = {"TEARDOWN_CUPTI": "1"} if uses_gpu and _has_safe_cuda() else {}
        wanted = {"KINETO_LOG_LEVEL": "6", **detaching}
        self._variables = {name: text for name, text in wanted.items() if name not in os.environ}
        os.environ.update(self._variables)
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if uses_gpu else [kinds.CPU]
        # Unlike its public subclass, this one leaves no trace of itself for `find_obstacle`.
        profile = torch.profiler.profiler._KinetoProfile
        self._profile = profile(activities=activities, record_shapes=True)
        try:
            self._profile.start()
        except BaseException:
            self._restore()
            raise
        self._patches.wrap(dict.fromkeys(targets.PROFILER_STARTS, listening(on_other_profiler)))
        self._patches.wrap({targets.RANGE_ENTRY: listening(self._see_range, after=True)})
        if not uses_gpu:
            self.mark(NO_GPU_MARK)

    def mark(self, name: str) -> None:
        with sys.modules["torch"].profiler.record_function(name):
            pass

    def stop(self, path: str | None) -> None:
        """Writes the trace to `path`, if there is one."""
        try:
            # A range that outlives its recording crashes the process if it ends in a later one.
            for one in list(self._ranges):
                sys.modules["torch"].ops.profiler._record_function_exit._RecordFunction(one.record)
        finally:
            try:
                self._profile.stop()
            finally:
                self._restore()
        profile, self._profile = self._profile, None  # It refers to the job's tensors.
        if path is not None:
            profile.export_chrome_trace(path)

    def _see_range(self, opened: Any) -> None:
        self._ranges.add(opened)

    def _restore(self) -> None:
        self._patches.undo()
        for name in self._variables:
            os.environ.pop(name, None)
