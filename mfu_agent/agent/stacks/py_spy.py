"""Reads a process's Python stacks from outside, with py-spy. The process is never paused."""

from __future__ import annotations

import json
import os
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from mfu_agent.channel.process import read_yama_scope

TIMEOUT_SECONDS = 5
# Becomes py-spy, which then dies with the agent or at its alarm, and can't fill memory or a disk.
_LAUNCHER = """
import _signal as signal, posix, resource, sys
seconds, *command = sys.argv[1:]
signal.signal(signal.SIGALRM, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_SETMASK, [])
signal.alarm(int(seconds))
try:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
    import ctypes
    ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGKILL))  # PR_SET_PDEATHSIG
except (ImportError, AttributeError, ValueError):
    pass
posix.execv(command[0], command)
"""


class StackError(Exception):
    """The message says why there is no stack."""


class StackDeniedError(StackError):
    """Trying again will not help soon."""


class RawFrame(NamedTuple):
    path: str
    function: str
    line: int


class ThreadStack(NamedTuple):
    ident: int  # As `threading.get_ident` gives it.
    is_main: bool
    holds_gil: bool
    frames: list[RawFrame]  # The innermost comes first.


class Stay(NamedTuple):
    """A time for which a thread's stack did not change, on the monotonic clock."""

    start: float
    end: float
    frames: tuple[RawFrame, ...]  # The innermost comes first.


def find_py_spy() -> str | None:
    """A job's PATH often lacks its own environment's programs, so those are looked for too."""
    folders = [os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    # From PREFIX/lib/pythonX.Y/site-packages, and from a folder that `pip --target` filled.
    for entry in filter(os.path.isabs, sys.path):
        if entry.endswith("-packages"):
            folders.append(os.path.normpath(f"{entry}/../../../bin"))
        folders.append(f"{entry}/bin")
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def read_threads(pid: int, timeout_seconds: int = TIMEOUT_SECONDS) -> list[ThreadStack]:
    """Raises StackError. A read can fail by chance, when the stack changes under it."""
    _, output, errors, status = _run(["dump", "--json"], pid, timeout_seconds)
    try:
        return [_parse_thread(thread, pid) for thread in json.loads(output)]
    except (ValueError, KeyError, TypeError):
        raise _explain_failure(errors + output, status) from None


def sample_thread(pid: int, ident: int, seconds: int, rate: int) -> list[Stay]:
    """Takes `rate` samples a second. Raises StackError."""
    options = ["--idle", "--full-filenames", "--rate", str(rate), "--duration", str(seconds)]
    command = ["record", *options, "--format", "chrometrace", "--output", "/dev/stderr"]
    written_at, _, errors, status = _run(
        command, pid, seconds + TIMEOUT_SECONDS, subprocess.DEVNULL
    )
    exited_at = time.monotonic()
    try:
        events = json.loads(errors[errors.rindex(b'[{"args"') :].partition(b"\n")[0])
        if not errors.startswith(b"[{"):  # A warning came first, so its exit is the nearer time.
            written_at = exited_at
        # The last event is dated as the trace is written. A change of stack is dated by the next
        # sample, and samples come at random times, so that is late by their mean interval.
        offset = written_at - events[-1]["ts"] / 1e6 - 1 / rate
        return list(_find_stays([event for event in events if event["tid"] == ident], offset))
    except (ValueError, LookupError, TypeError):
        raise _explain_failure(errors, status) from None


def _find_stays(events: list[dict[str, Any]], offset: float) -> Iterator[Stay]:
    stack, since = list[RawFrame](), 0.0
    for event in events:
        now = offset + event["ts"] / 1e6
        if stack and now > since:
            yield Stay(since, now, tuple(stack[::-1]))
        since, place = now, event["args"]
        if event["ph"] == "B":
            stack.append(RawFrame(str(place["filename"]), str(event["name"]), int(place["line"])))
        else:
            del stack[-1:]


def _run(
    command: list[str], pid: int, timeout_seconds: int, output: int = subprocess.PIPE
) -> tuple[float, bytes, bytes, int]:
    """When py-spy first wrote to a pipe, its output, its errors, and its status."""
    program = find_py_spy()
    if program is None:
        raise StackDeniedError("py-spy is not installed")
    launcher = [sys.executable, "-I", "-S", "-c", _LAUNCHER, str(timeout_seconds)]
    try:
        # None of the job's files is passed on, so py-spy can hold no pipe of the job open.
        process = subprocess.Popen(
            [*launcher, program, *command, "--nonblocking", "--pid", str(pid)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.PIPE,
            env={**os.environ, "RUST_BACKTRACE": "0"},
        )
    except OSError as error:
        raise StackError(f"py-spy could not be started ({error.strerror})") from None
    deadline = time.monotonic() + timeout_seconds + 1
    select.select([one for one in (process.stdout, process.stderr) if one], [], [], timeout_seconds)
    began_at = time.monotonic()
    try:
        return began_at, *process.communicate(timeout=deadline - began_at), process.returncode
    except subprocess.TimeoutExpired:
        process.kill()
        raise StackError("py-spy did not answer") from None


def _explain_failure(complaint: bytes, status: int) -> StackError:
    """Its own words may quote the process's memory, so they are not passed on."""
    complaint = complaint.lower()
    if b"permission denied" in complaint or b"not permitted" in complaint:
        scope = read_yama_scope()
        culprit = f"Yama's ptrace_scope of {scope}" if scope else "the kernel or the container"
        return StackDeniedError(f"{culprit} denies reading the process")
    if b"unsupported version of python" in complaint:
        return StackDeniedError("py-spy is too old for this Python: 3.14 needs 0.4.2 or later")
    return StackError("py-spy did not answer" if status < 0 else "py-spy found no stack")


def _parse_thread(thread: dict[str, object], pid: int) -> ThreadStack:
    frames = thread["frames"]
    if not isinstance(frames, list) or not isinstance(ident := thread["thread_id"], int):
        raise TypeError
    return ThreadStack(
        ident,
        thread["os_thread_id"] == pid or thread["thread_name"] == "MainThread",
        bool(thread["owns_gil"]),
        [RawFrame(str(f["filename"]), str(f["name"]), int(f["line"])) for f in frames],
    )
