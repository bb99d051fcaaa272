"""Reads a trainer's stack from outside, as the agent does, while it waits for a long kernel."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from gpu_check.figure import Figure, MissingError, check
from gpu_check.rig import Rig
from mfu_agent.agent.stacks.py_spy import RawFrame, find_py_spy, read_threads
from mfu_agent.trainer.link.yama import allow_reader

_KERNEL_SECONDS = 8.0  # Longer than the reader's time limit.


def run(rig: Rig) -> Iterator[Figure]:
    if find_py_spy() is None:
        raise MissingError("py-spy is not installed")
    stream = rig.stream
    allow_reader(os.getpid())  # py-spy is a descendant of this process.
    stream.keep_busy(_KERNEL_SECONDS)
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(_read_main_thread, stream.is_busy_until_here())
        began, cpu_began = time.monotonic(), time.thread_time()
        stream.wait()
        cpu_percent = 100 * (time.thread_time() - cpu_began) / (time.monotonic() - began)
    frames, seconds, was_busy = reading.result()
    yield check("the read ended while the device was still busy", was_busy)
    functions = [frame.function.rpartition(".")[2] for frame in frames]
    yield check("the stack names the wait", "wait" in functions)
    yield Figure("the read took", seconds * 1000, "ms", needs_gpu=False)
    yield Figure("the waiting thread's CPU", cpu_percent, "% of a core")


def _read_main_thread(is_busy: Callable[[], bool]) -> tuple[list[RawFrame], float, bool]:
    time.sleep(0.5)  # The main thread enters its wait meanwhile.
    began = time.monotonic()
    (frames,) = (thread.frames for thread in read_threads(os.getpid()) if thread.is_main)
    print(*frames, sep="\n")
    return frames, time.monotonic() - began, is_busy()
