"""Keeps a device busy behind its host: CUDA's current stream, or in a rehearsal a mock of it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

_TRIAL_CYCLES = 200_000_000
_WARM_UP_PASSES = 3
_HOUR_SECONDS = 3600


class CudaStream:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._one = torch.ones((), device="cuda")
        for _ in range(2):  # The first pass loads the kernel, and wakes the clock.
            self.wait()
            began = time.perf_counter()
            torch.cuda._sleep(_TRIAL_CYCLES)
            self.wait()
        self._cycles_per_second = _TRIAL_CYCLES / (time.perf_counter() - began)

    def keep_busy(self, seconds: float) -> None:
        """Queues a kernel of about that length, and returns at once."""
        self._torch.cuda._sleep(int(seconds * self._cycles_per_second))

    def is_busy_until_here(self) -> Callable[[], bool]:
        """A function that tells, without waiting, whether the work queued so far still runs."""
        event = self._torch.cuda.Event()
        event.record()
        return lambda: not event.query()

    def wait(self) -> None:
        """As a training loop does when it reads its loss."""
        self._one.item()

    @contextlib.contextmanager
    def blocked(self, seconds: float) -> Iterator[None]:
        """The block runs behind a long kernel, and torch raises at any sync that it knows of."""
        self.keep_busy(seconds)
        self._torch.cuda.set_sync_debug_mode("error")
        yield
        self._torch.cuda.set_sync_debug_mode("default")
        self.wait()

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        """Warms `step` up on a side stream, as torch asks, and returns its graph's `replay`."""
        cuda = self._torch.cuda
        side, graph = cuda.Stream(), cuda.CUDAGraph()
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            for _ in range(_WARM_UP_PASSES):
                step()
        cuda.current_stream().wait_stream(side)
        with cuda.graph(graph):
            step()
        return graph.replay  # type: ignore[no-any-return]


class MockStream:
    """It takes the place of `torch.cuda`'s events and streams for the rest of the process."""

    def __init__(self, torch: Any) -> None:
        import pytest

        from tests.support.lagging_gpu import LaggingGpu

        self._cuda, self._new_patch = torch.cuda, pytest.MonkeyPatch
        self._skipped_seconds = 0.0
        self._gpu = LaggingGpu(lambda: time.monotonic() + self._skipped_seconds)
        self._gpu.patch(self._new_patch(), torch.cuda)

    def keep_busy(self, seconds: float) -> None:
        self._gpu.launch(seconds)

    def is_busy_until_here(self) -> Callable[[], bool]:
        event = self._cuda.Event()
        event.record(self._gpu)
        return lambda: not event.query()

    def wait(self) -> None:
        self._gpu.item()

    @contextlib.contextmanager
    def blocked(self, seconds: float) -> Iterator[None]:
        """The kernel outlasts the block however slow the host is, and its rest is then skipped."""
        self.keep_busy(_HOUR_SECONDS)
        yield
        self._skipped_seconds += _HOUR_SECONDS

    def capture(self, step: Callable[[], object]) -> Callable[[], object]:
        """A poll during the capture raises, as CUDA's does. A replay runs no Python."""

        def refuse(*_: object) -> None:
            raise RuntimeError("The device was polled during a capture.")

        with self._new_patch.context() as patch:
            patch.setattr(self._cuda, "is_current_stream_capturing", lambda: True)
            patch.setattr(self._cuda.Event, "query", refuse)
            patch.setattr(self._gpu, "query", refuse)
            step()
        return lambda: None
