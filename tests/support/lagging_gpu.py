"""A mock CUDA device that runs behind its host, as a real one does.

On a CPU, work is done when its call returns, which hides every fault of asynchronous timing.
"""

import sys
import time
import types


class LaggingGpu:
    """One stream. `launch` returns at once, and only `item` waits."""

    def __init__(self, clock=time.monotonic, sleep=time.sleep):
        self._clock, self._sleep, self._free_at = clock, sleep, 0.0

    def launch(self, seconds):
        self._free_at = self.reached_at() + seconds

    def item(self):
        self._sleep(max(self._free_at - self._clock(), 0.0))

    def reached_at(self):
        """When the device will have done all that is queued now."""
        return max(self._free_at, self._clock())

    def query(self):
        return self._free_at <= self._clock()

    def install(self):
        """Stands in for `torch.cuda`, in a process that has not imported torch."""
        cuda = self._cuda()
        sys.modules["torch.cuda"], sys.modules["torch"] = cuda, types.SimpleNamespace(cuda=cuda)
        return self

    def patch(self, monkeypatch, cuda, *names):
        """Stands in for parts of the real `torch.cuda`, by default all that it can."""
        for name in names or vars(self._cuda()):
            monkeypatch.setattr(cuda, name, getattr(self._cuda(), name))

    def _cuda(self):
        gpu = self

        class Event:
            def __init__(self, enable_timing=False):
                self._is_timed = enable_timing

            def record(self, stream):
                self._at = gpu.reached_at()

            def query(self):
                return self._at <= gpu._clock()

            def elapsed_time(self, end):
                assert self._is_timed and end._is_timed and end.query()
                return (end._at - self._at) * 1000

        return types.SimpleNamespace(
            Event=Event,
            is_initialized=lambda: True,
            is_current_stream_capturing=lambda: False,
            current_stream=lambda device=None: gpu,
        )
