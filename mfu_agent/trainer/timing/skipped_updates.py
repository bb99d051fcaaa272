"""Counts the steps whose update was thrown away for an overflow, without waiting for the GPU."""

from __future__ import annotations

from collections import deque
from typing import Any

from mfu_agent.torch_access.autograd import overflow_flags
from mfu_agent.torch_access.cuda import HostCopy, has_passed, is_capturing

_MAX_UNREAD = 256


class SkippedUpdates:
    def __init__(self) -> None:
        self.count = 0
        self.steps = 0  # Those that have ended. A step counts once, however many optimizers skip.
        self._counted_step = -1
        self._unread: deque[tuple[int, HostCopy]] = deque(maxlen=_MAX_UNREAD)

    def see_scaler(self, scaler: Any) -> None:
        """With a fused optimizer only the GPU knows of a skip, so its flag is copied."""
        unread = self._unread
        while unread and has_passed(unread[0][1].event):
            step, copy = unread.popleft()
            if copy.tensor.item():
                self.see_skip(step)
        for flag in overflow_flags(scaler):
            if flag.is_cuda and not is_capturing():
                unread.append((self.steps, HostCopy(flag)))
            elif flag.is_cpu and flag.item():
                self.see_skip()

    def see_skip(self, step: int | None = None) -> None:
        step = self.steps if step is None else step
        self.count += step != self._counted_step
        self._counted_step = step
