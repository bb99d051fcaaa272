"""What is kept of one rank's trace: the GPU's events, their launches, and the host's spans."""

from __future__ import annotations

import re
import sys
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import Struct

from mfu_agent.limits import NO_GPU_MARK
from mfu_agent.profiles.reading.cpu_work import find_work
from mfu_agent.profiles.reading.trace_file import Arguments, GpuProperties, TraceError, read_pieces

# Files from 2021 have the second name of each kind, in capitals.
GPU_CATEGORIES = {"kernel", "gpu_memcpy", "memcpy", "gpu_memset", "memset"}
CPU = "CPU"  # In place of a GPU's name.
_CALLS = {"cuda_runtime", "runtime", "cuda_driver"}
_OPERATORS = {"cpu_op", "operator", "user_annotation"}
_SHORTEST_FRAME = 50.0  # Microseconds. Shorter calls of Python explain no idle time.
_HAS_WANTED_INPUTS = re.compile(r"mm|_attention|convolution|^(nccl|gloo):|^record_param_comms")


class Span(Struct, gc=False):
    """Its times are in microseconds, as all here are."""

    start: float
    end: float
    name: str
    arguments: Arguments | None = None


class GpuEvent(Struct, gc=False):
    start: float
    end: float
    name: str
    is_kernel: bool
    correlation: Any
    arguments: Arguments | None  # Only a collective's are kept.


class Nesting:
    """Spans of one thread, each of which lies inside or beside each other."""

    def __init__(self) -> None:
        self.spans: list[Span] = []

    def around(self, time: float) -> Iterator[Span]:
        """The innermost first."""
        starts, parents = self._index
        place = bisect_right(starts, time) - 1
        while place >= 0:
            if self.spans[place].end >= time:
                yield self.spans[place]
            place = parents[place]

    @cached_property
    def _index(self) -> tuple[list[float], list[int]]:
        spans, parents = self.spans, list[int]()
        spans.sort(key=lambda span: (span.start, -span.end))
        place = -1
        for number, span in enumerate(spans):
            while place >= 0 and spans[place].end <= span.start:
                place = parents[place]
            parents.append(place)
            place = number
        return [span.start for span in spans], parents


class Thread:
    def __init__(self) -> None:
        self.operators, self.frames = Nesting(), Nesting()
        self.calls: list[Span] = []  # Of CUDA or HIP.


class Launch(Struct, gc=False):
    call: Span
    thread: Thread


class Trace:
    def __init__(self, path: Path, on_progress: Callable[[int], object] = int) -> None:
        """Raises TraceError."""
        self.threads: defaultdict[object, Thread] = defaultdict(Thread)
        self.launches: dict[Any, Launch] = {}  # By correlation.
        self.overheads: list[Span] = []  # The profiler's own.
        self._by_device: defaultdict[object, list[GpuEvent]] = defaultdict(list)
        self._wants_inputs: dict[str, bool] = {}
        for piece in read_pieces(path, on_progress=on_progress):
            self._add(piece.events)
        # In any other trace, an operator may only have launched a kernel that was not recorded.
        is_on_cpu = NO_GPU_MARK in self._wants_inputs
        if is_on_cpu:
            self._take_operators_for_kernels()
        busy = Counter(
            {key: sum(e.end - e.start for e in own) for key, own in self._by_device.items()}
        )
        if not busy or max(busy.values()) <= 0:
            raise TraceError(
                f"{path} has no GPU events, so it is a CPU-only trace: record it on a GPU, with "
                "ProfilerActivity.CUDA among torch.profiler's activities."
            )
        ((device, _),) = busy.most_common(1)
        self.device_count = len(busy)
        self.events = sorted(self._by_device[device], key=lambda event: event.start)
        known = (gpu for gpu in piece.gpus if str(gpu.id) == str(device))
        self.gpu = next(known, piece.gpus[0] if piece.gpus else GpuProperties())
        self.gpu = GpuProperties(name=CPU) if is_on_cpu else self.gpu
        self.distribution, self.base = piece.distribution, piece.base_nanoseconds / 1000

    def _take_operators_for_kernels(self) -> None:
        for thread in self.threads.values():
            spans = [(span.start, span.end, span.name) for span in thread.operators.spans]
            for start, end, name in find_work(spans):
                number = len(self.launches)
                self.launches[number] = Launch(Span(start, start, ""), thread)
                self._by_device[CPU].append(GpuEvent(start, end, name, True, number, None))

    def _add(self, events: list[Any]) -> None:
        intern, threads = sys.intern, self.threads
        for event in events:
            if event.ph != "X":
                continue
            category, name, arguments = event.cat.lower(), intern(event.name), event.args
            start, end = event.ts, event.ts + max(event.dur, 0.0)
            correlation = arguments and arguments.correlation
            correlation = correlation if type(correlation) is int else None
            if category in _OPERATORS:
                span = Span(start, end, name, self._keep(arguments, name))
                threads[event.pid, str(event.tid)].operators.spans.append(span)
            elif category in _CALLS:
                thread = threads[event.pid, str(event.tid)]
                thread.calls.append(call := Span(start, end, name))
                if correlation is not None:
                    self.launches[correlation] = Launch(call, thread)
            elif category in GPU_CATEGORIES:
                kept = _detach(arguments) if arguments and arguments.collective else None
                on_gpu = GpuEvent(start, end, name, category == "kernel", correlation, kept)
                self._by_device[event.pid].append(on_gpu)
            elif category == "python_function" and event.dur >= _SHORTEST_FRAME:
                threads[event.pid, str(event.tid)].frames.spans.append(Span(start, end, name))
            elif category == "overhead":
                self.overheads.append(Span(start, end, name))

    def _keep(self, arguments: Arguments | None, name: str) -> Arguments | None:
        if (is_wanted := self._wants_inputs.get(name)) is None:
            is_wanted = self._wants_inputs[name] = bool(_HAS_WANTED_INPUTS.search(name))
        return _detach(arguments) if is_wanted and arguments else None


def _detach(arguments: Arguments) -> Arguments:
    """Undecoded values point into their piece of the file, and would keep all of it in memory."""
    arguments.dims, arguments.types = arguments.dims.copy(), arguments.types.copy()
    arguments.values = arguments.values.copy()
    return arguments
