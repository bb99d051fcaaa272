"""Records the operators that torch runs, with their shapes, through its execution trace observer.

Unlike a dispatch mode, that observer leaves torch.compile on. Unlike torch.profiler, it starts no
thread, does not touch CUDA, and runs beside the user's own profiler.
"""

from __future__ import annotations

import fcntl
import os
import sys
from _thread import get_ident
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import Any

FIRST_CALL_MARK = "mfu_agent.first_call"
BACKWARD_PREFIX = "autograd::engine::evaluate_function: "
_MAX_BYTES = 256 << 20  # An operator takes about a kilobyte.
_MAX_OPEN_RANGES = 32
_LONGEST_OPERATOR_SECONDS = 5.0
_active: ExecutionTrace | None = None  # torch has one observer for the process.
_users_observers = 0
_removed_at = float("-inf")


class ExecutionTrace:
    """One recording, which goes to a file in memory. It runs from `start` until `stop`."""

    def __init__(self, file: int) -> None:
        self.was_cancelled = False
        self._file, self._pauses, self._searched_bytes = file, 0, 0

    @classmethod
    def start(cls) -> ExecutionTrace | None:
        """None if the observer is in use."""
        global _active
        _give_way_to_the_user()
        if _active is not None or _users_observers or _may_have_stale_ranges():
            return None
        file = os.memfd_create("mfu-agent-trace", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        if not _call("add", f"/proc/self/fd/{file}"):
            os.close(file)
            return None
        _active = trace = cls(file)
        # The file is sparse, and can't outgrow this even if the step never ends.
        os.ftruncate(file, _MAX_BYTES)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
        _pad_the_stack_of_ranges()
        _call("enable")
        return trace

    @property
    def size_bytes(self) -> int:
        return os.fstat(self._file).st_blocks * 512 if _active is self else 0

    def saw_backward(self) -> bool:
        """Whether a backward pass has run since this was last asked."""
        start, self._searched_bytes = self._searched_bytes, self.size_bytes
        end = self._searched_bytes  # The first nodes of a pass may be in the buffer, but not all.
        start = max(start + (1 << 16) * bool(start), end - (4 << 20))
        return start < end and BACKWARD_PREFIX.encode() in os.pread(self._file, end - start, start)

    def mark_first_call(self) -> None:
        with sys.modules["torch"].autograd.profiler.record_function(FIRST_CALL_MARK):
            pass

    def pause(self) -> None:
        self._pauses += 1
        if _active is self and self._pauses == 1:
            _call("disable")

    def resume(self) -> None:
        if _active is self and self._pauses == 1:
            _call("enable")
        self._pauses = max(self._pauses - 1, 0)

    def stop(self) -> bytes | None:
        """The recording, or None if it was cancelled or did not fit."""
        if _active is not self:
            return None
        try:
            self._remove()
            size = os.fstat(self._file).st_blocks * 512
            return os.pread(self._file, size, 0) if size < _MAX_BYTES else None
        finally:
            os.close(self._file)

    def cancel(self) -> None:
        if _active is self:
            self.was_cancelled = True
            self._remove()
            os.close(self._file)

    def _remove(self) -> None:
        global _active, _removed_at
        _active, _removed_at = None, monotonic()
        _call("disable")
        _call("remove")


def is_available() -> bool:
    return hasattr(sys.modules.get("torch._C._profiler"), "_add_execution_trace_observer")


def _pad_the_stack_of_ranges() -> None:
    """Keeps a profiler range that began under the last recording from crashing the process.

    As such a range ends, torch pops the new observer's stack of open ranges, even if that stack is
    empty. Ranges that end while the observer is disabled stay on the stack, to be popped instead.
    """
    record_function = sys.modules["torch"].autograd.profiler.record_function
    ranges = [record_function("mfu_agent.padding") for _ in range(_MAX_OPEN_RANGES)]
    _call("enable")
    for one in ranges:
        one.__enter__()
    _call("disable")
    for one in reversed(ranges):
        one.__exit__(None, None, None)


def _may_have_stale_ranges() -> bool:
    """Another thread's stack can't be padded, so its operators, such as pinning, must end first."""
    if monotonic() - _removed_at > _LONGEST_OPERATOR_SECONDS:
        return False
    frames = sys._current_frames()
    del frames[get_ident()]
    return any(map(_may_be_in_a_range, frames.values()))


def _may_be_in_a_range(frame: FrameType | None) -> bool:
    """A thread that waits in the standard library is not, unless it waits for a DataLoader."""
    module = str(frame.f_globals.get("__name__")) if frame else "sys"
    if module.partition(".")[0] not in sys.stdlib_module_names:
        return True
    while frame is not None and frame.f_globals.get("__name__") != "torch.utils.data.dataloader":
        frame = frame.f_back
    return frame is not None


def _call(action: str, *arguments: str) -> Any:
    """torch logs a warning at each of these calls, which is kept out of the job's log."""
    function = getattr(sys.modules["torch._C._profiler"], f"_{action}_execution_trace_observer")
    try:
        stderr = os.dup(2)
    except OSError:
        return function(*arguments)
    with open(os.memfd_create("mfu-agent-log"), "r+b") as log, open(stderr, "wb") as real:
        try:
            os.dup2(log.fileno(), 2)
            return function(*arguments)
        finally:
            os.dup2(stderr, 2)
            log.seek(0)  # Another thread may have written meanwhile.
            real.writelines(line for line in log if b"execution_trace_observer" not in line)


def _give_way_to_the_user() -> None:
    """Has torch.profiler's ExecutionTraceObserver end our recording before it starts its own."""
    global _users_observers
    profiler: Any = sys.modules.get("torch.profiler.profiler")
    add: Callable[..., Any] | None = getattr(profiler, "_add_execution_trace_observer", None)
    if add is None or getattr(add, "__module__", "") == __name__:
        return
    remove = profiler._remove_execution_trace_observer

    def add_the_users(*arguments: Any) -> Any:
        global _users_observers
        if _active is not None:
            _active.cancel()
        _users_observers = 1
        return add(*arguments)

    def remove_the_users() -> Any:
        global _users_observers
        _users_observers = 0
        return remove()

    profiler._add_execution_trace_observer = add_the_users
    profiler._remove_execution_trace_observer = remove_the_users
    # One that was registered before now still has its file open.
    _users_observers = int(_is_registered_already())


def _is_registered_already() -> bool:
    """torch accepts a second observer without opening its file, which is how one can tell."""
    file = os.memfd_create("mfu-agent-probe")
    try:
        os.write(file, b"?")
        _call("add", f"/proc/self/fd/{file}")
        is_ours = os.pread(file, 1, 0) != b"?"
        if is_ours:
            _call("remove")
        return not is_ours
    finally:
        os.close(file)


def _stop_in_child() -> None:
    """A loader's worker that is forked during a recording must not go on with it."""
    global _active, _users_observers
    if _active is not None:
        _call("disable")
        os.close(_active._file)
        _active, _users_observers = None, 1  # The parent's observer stays registered here.


os.register_at_fork(after_in_child=_stop_in_child)
