"""Records the operators that torch runs, with their shapes, through its execution trace observer.

Unlike a dispatch mode, that observer leaves torch.compile on. Unlike torch.profiler, it starts no
thread, does not touch CUDA, and runs beside the user's own profiler.

It is registered once, and only disabled between recordings. An operator or a range, on any thread,
that began under one registration and ended under the next would crash the process: torch pops a
stack that is empty. So each recording's file is swapped in under the observer's descriptor.

torch also pops a thread's stack once too often for each operator whose arguments it fails to
describe. `odd_tensors` ends recording before such a tensor exists. For any that it misses, the
training thread's stack is padded, and a recording ends before the backward pass that follows.
"""

from __future__ import annotations

import ctypes
import fcntl
import functools
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mfu_agent.trainer.counting.recording import odd_tensors

FIRST_CALL_MARK, END_MARK = "mfu_agent.first_call", "mfu_agent.end"
BACKWARD_PREFIX = "autograd::engine::evaluate_function: "
_MAX_BYTES = 256 << 20  # An operator takes about a kilobyte.
_FLUSH_MARK = "mfu_agent.flush".ljust(1 << 14)  # It is longer than the observer's buffer.
_FAILED_OPERATOR = b'"id": 0, "name"'
_SPARE_RANGES = 8192
_LOG_ERRORS_ONLY = 2
_ODD_TENSORS = "torch's observer can't describe its compressed sparse or nested tensors"


class _Registration:
    """torch has one observer for the process, which is ours, the user's or nobody's."""

    def __init__(self) -> None:
        self.recording: ExecutionTrace | None = None
        self.is_taken = False  # By the user.
        self.problem = ""  # Why nothing more can be recorded in this process.
        self._descriptor: int | None = None  # The one that torch writes to, while it is ours.
        self._inode = 0

    def write_to(self, file: int) -> bool:
        """False if the observer can't be used."""
        self._give_way_to_the_user()
        if self._descriptor is None and not self.is_taken:
            self._register()
        if self._descriptor is None or self.is_taken:
            return False
        if _inode(self._descriptor) != self._inode:  # The user's code has closed all files.
            self.problem = "the observer's file has been closed"
            return False
        os.dup2(file, self._descriptor, inheritable=False)
        self._inode = _inode(file)
        return True

    def release_file(self) -> None:
        with open(os.memfd_create("mfu-agent-idle"), "wb") as idle:
            self.write_to(idle.fileno())

    def refuse_odd_tensors(self) -> None:
        """Any thread may call this, so the recording is left for its own thread to end."""
        self.problem = self.problem or _ODD_TENSORS
        if self.recording is not None:
            _call("disable")

    def _register(self) -> None:
        """torch accepts a second observer without opening its file, which is how one can tell."""
        if odd_tensors.are_held():
            self.problem = _ODD_TENSORS
            return
        with open(os.memfd_create("mfu-agent-trace"), "wb") as file:
            _call("add", f"/proc/self/fd/{file.fileno()}")
            self._inode = _inode(file.fileno())
            others = (int(name) for name in os.listdir("/proc/self/fd"))
            self._descriptor = next(
                (one for one in others if one != file.fileno() and _inode(one) == self._inode), None
            )
        self.is_taken = self._descriptor is None
        if not self.is_taken:
            _pad_stack()

    def _give_way_to_the_user(self) -> None:
        """Has torch.profiler's ExecutionTraceObserver remove our observer before adding its own."""
        profiler: Any = sys.modules.get("torch.profiler.profiler")
        add: Callable[..., Any] | None = getattr(profiler, "_add_execution_trace_observer", None)
        if add is None or getattr(add, "__module__", "") == __name__:
            return
        remove = profiler._remove_execution_trace_observer

        def add_the_users(*arguments: Any) -> Any:
            if self.recording is not None:
                self.recording.cancel()
            if self._descriptor is not None:
                _call("remove")
            self._descriptor, self.is_taken = None, True
            return add(*arguments)

        def remove_the_users() -> Any:
            self.is_taken = False
            return remove()

        profiler._add_execution_trace_observer = add_the_users
        profiler._remove_execution_trace_observer = remove_the_users


_registration = _Registration()


class ExecutionTrace:
    """One recording, which goes to a file in memory. It runs from `start` until `stop`."""

    def __init__(self, file: int) -> None:
        self.was_cancelled = False
        self._file = file
        self._pauses = self._searched_bytes = self._checked_bytes = 0

    @classmethod
    def start(cls) -> ExecutionTrace | None:
        """None if the observer is in use."""
        if _registration.recording is not None or _registration.problem:
            return None
        file = os.memfd_create("mfu-agent-trace", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        # The file is sparse, and can't outgrow this even if the step never ends.
        os.ftruncate(file, _MAX_BYTES)
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
        if not _registration.write_to(file):
            os.close(file)
            return None
        _registration.recording = cls(file)
        _call("enable")
        return _registration.recording

    @property
    def size_bytes(self) -> int:
        return os.lseek(self._file, 0, os.SEEK_CUR) if self._is_running else 0

    def saw_backward(self) -> bool:
        """Whether a backward pass has run since this was last asked."""
        start, self._searched_bytes = self._searched_bytes, self.size_bytes
        end = self._searched_bytes
        # The last nodes of an earlier pass may have been in the observer's buffer.
        start = max(start + len(_FLUSH_MARK) * bool(start), end - (4 << 20))
        return start < end and BACKWARD_PREFIX.encode() in os.pread(self._file, end - start, start)

    def check(self) -> None:
        """Ends the recording if it is full, or if torch can't describe the process's tensors."""
        start, self._checked_bytes = max(self._checked_bytes - 64, 0), self.size_bytes
        size = self._checked_bytes - start
        if size > 0 and _FAILED_OPERATOR in os.pread(self._file, size, start):
            _registration.problem = _ODD_TENSORS
        if self._checked_bytes >= _MAX_BYTES - len(_FLUSH_MARK):
            # The observer writes nothing after a write has failed.
            _registration.problem = "a step has too many operators to record"
        if _registration.problem:
            self.cancel()

    def mark(self, name: str) -> None:
        with sys.modules["torch"].autograd.profiler.record_function(name):
            pass

    def pause(self) -> None:
        self._pauses += 1
        if self._is_running and self._pauses == 1:
            _call("disable")

    def resume(self) -> None:
        if self._is_running and self._pauses == 1:
            _call("enable")
        self._pauses = max(self._pauses - 1, 0)

    def stop(self) -> bytes | None:
        """The recording, or None if it was cancelled or did not fit."""
        if not self._is_running:
            return None
        if self._pauses:
            _call("enable")
        self.mark(END_MARK)
        self.mark(_FLUSH_MARK)
        self.check()
        if self.was_cancelled:
            return None
        data = os.pread(self._file, self.size_bytes, 0)
        self._end()
        return data

    def cancel(self) -> None:
        if self._is_running:
            self.was_cancelled = True
            self._end()

    @property
    def _is_running(self) -> bool:
        return _registration.recording is self

    def _end(self) -> None:
        _registration.recording = None
        _call("disable")
        _registration.release_file()
        os.close(self._file)


@functools.cache
def prepare() -> None:
    """Is called well before the first recording."""
    odd_tensors.call_before_making(_registration.refuse_odd_tensors)


def find_obstacle() -> str:
    """Why no step can be recorded. The user's own observer only makes recordings wait."""
    if not hasattr(sys.modules.get("torch._C._profiler"), "_add_execution_trace_observer"):
        return "this release of torch has no execution trace observer"
    return _registration.problem


def _pad_stack() -> None:
    """Ranges that end while the observer is disabled stay on this thread's stack."""
    autograd = sys.modules["torch"]._C._autograd
    _call("enable")
    ranges = [autograd._record_function_with_args_enter("spare") for _ in range(_SPARE_RANGES)]
    _call("disable")
    for one in reversed(ranges):
        autograd._record_function_with_args_exit(one)


def _inode(descriptor: int) -> int:
    with suppress(OSError):
        return os.fstat(descriptor).st_ino
    return 0


def _call(action: str, *arguments: str) -> Any:
    """torch logs a warning at each of these calls, which is kept out of the job's log."""
    function = getattr(sys.modules["torch._C._profiler"], f"_{action}_execution_trace_observer")
    level = _log_level()
    before, level.value = level.value, max(level.value, _LOG_ERRORS_ONLY)
    try:
        # No thread can run between this test and the call, which keeps the interpreter's lock.
        return None if action == "enable" and _registration.problem else function(*arguments)
    finally:
        level.value = before


@functools.cache
def _log_level() -> ctypes.c_int:
    """The variable that TORCH_CPP_LOG_LEVEL sets. A build that lacks it logs the warnings."""
    try:
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        return ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
    except (OSError, ValueError):
        return ctypes.c_int()


def _stop_in_child() -> None:
    """A loader's worker that is forked during a recording must not go on with it."""
    if _registration.recording is not None:
        _registration.recording.cancel()


os.register_at_fork(after_in_child=_stop_in_child)
