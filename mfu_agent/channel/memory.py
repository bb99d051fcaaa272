"""The shared memory between a trainer and its agent: a ring of steps, and some mailboxes.

Each part has one writer, which never waits. Every record carries a checksum, so a reader
detects a half-written one whatever order the CPU makes stores visible in (Arm reorders them),
and reads it again later. Steps carry totals, so a ring that wraps unread loses nothing.
"""

from __future__ import annotations

import fcntl
import marshal
import mmap
import os
import struct
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from zlib import adler32, crc32

from mfu_agent.channel import messages
from mfu_agent.channel.messages import (
    AgentPresence,
    AgentState,
    CaptureRequest,
    CaptureResult,
    RankSetup,
    RunFigures,
    StepFields,
    StepTotals,
    TimedParts,
    TrainerStatus,
)
from mfu_agent.channel.process import CHANNEL_FD
from mfu_agent.limits import (
    MAX_IDLE_WINDOWS,
    MAX_PHASES,
    TIMED_PARTS_FORMAT,
    WAIT_CAUSES,
    WAIT_PLACES,
)

Message = TypeVar("Message")

_FILE_NAME = "mfu_agent"
_WAIT_BYTES = 8 * len(WAIT_CAUSES) * len(WAIT_PLACES)
_PARTS_BYTES, _WINDOWS_BYTES = struct.calcsize(TIMED_PARTS_FORMAT), 16 * MAX_IDLE_WINDOWS
# The fields of StepTotals.
_STEP = struct.Struct(f"=Q6d{8 * MAX_PHASES}sd{_WAIT_BYTES}s?dQ{_PARTS_BYTES}s{_WINDOWS_BYTES}s")
RING_RECORD = struct.Struct(f"={_STEP.size}sI")  # A step, and its Adler-32, which needs no table.
_RECORD_BYTES = RING_RECORD.size
RING_SLOTS = 2048
_RING_BYTES = RING_SLOTS * _RECORD_BYTES
_HEADER = struct.Struct("=QII")  # A message's version, length and CRC-32.
_SLOT_BYTES = 32 * 1024
CHANNEL_BYTES = _RING_BYTES + 7 * 2 * _SLOT_BYTES


class Mailbox(Generic[Message]):
    """The newest message of one type. It has two slots, so a killed writer spoils nothing."""

    def __init__(self, memory: mmap.mmap, index: int, empty: Message) -> None:
        self._memory = memory
        self._start = _RING_BYTES + index * 2 * _SLOT_BYTES
        self._version, self._message = 0, empty
        self.read()  # A writer that replaces another goes on from its version.

    def read(self) -> Message:
        """The newest whole message. It is the same object until there is a newer one."""
        for offset in (self._start, self._start + _SLOT_BYTES):
            version, length, crc = _HEADER.unpack_from(self._memory, offset)
            if version > self._version and length <= _SLOT_BYTES:
                body = self._memory[offset + _HEADER.size : offset + _HEADER.size + length]
                if length and crc32(body, version & 0xFFFFFFFF) == crc:
                    self._message, self._version = _decode(marshal.loads(body)), version
        return self._message

    def write(self, message: Message) -> None:
        body = marshal.dumps(_encode(message))
        if _HEADER.size + len(body) > _SLOT_BYTES:
            raise ValueError(f"{len(body)} bytes are too many to pass to the agent")
        self._version = version = self._version + 1
        self._message = message
        data = _HEADER.pack(version, len(body), crc32(body, version & 0xFFFFFFFF)) + body
        offset = self._start + version % 2 * _SLOT_BYTES
        self._memory[offset : offset + len(data)] = data


class Channel:
    """A nameless file that both processes map. It disappears when both have ended."""

    _owned_fd: int | None = None
    written_steps = 0  # Only the writer knows this. A reader asks `newest_step`.

    def __init__(self, fd: int | None = None) -> None:
        self.fd = _create_file() if fd is None else fd
        self._owned_fd = self.fd if fd is None else None
        # Mapping every page now spares the first steps their page faults.
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        self.memory = mmap.mmap(self.fd, CHANNEL_BYTES, flags)
        # The trainer writes the first two, and the agent the others.
        self.setup = Mailbox(self.memory, 0, RankSetup())
        self.status = Mailbox(self.memory, 1, TrainerStatus())
        self.agent_state = Mailbox(self.memory, 2, AgentState())
        self.figures = Mailbox(self.memory, 3, RunFigures())
        self.presence = Mailbox(self.memory, 4, AgentPresence())
        self.capture_result = Mailbox(self.memory, 5, CaptureResult())
        # Only a process of the job's owner on this host can open the file to write this.
        self.capture_request = Mailbox(self.memory, 6, CaptureRequest())

    def write_step(self, totals: StepFields) -> None:
        body, steps = _STEP.pack(*totals), totals[0]
        RING_RECORD.pack_into(self.memory, steps % RING_SLOTS * _RECORD_BYTES, body, adler32(body))
        self.written_steps = steps

    def read_slot(self, step: int) -> StepTotals | None:
        """What the slot of step number `step` holds now: that step, or one a lap away."""
        body, checksum = RING_RECORD.unpack_from(self.memory, step % RING_SLOTS * _RECORD_BYTES)
        return StepTotals._make(_STEP.unpack(body)) if adler32(body) == checksum else None

    def newest_step(self, after: int) -> int:
        """The number of the newest step, given that step `after` was reached."""
        newest, stride = after, 1
        while stride:
            totals = self.read_slot(newest + stride)
            if totals is not None and totals.steps > newest:
                newest, stride = totals.steps, min(stride * 2, RING_SLOTS // 2)
            else:
                stride //= 2
        return newest

    def is_abandoned(self) -> bool:
        """Whether the trainer's lock is gone. No fork inherits it, and exec or death frees it."""
        try:
            os.lockf(self.fd, os.F_TEST, 0)
        except OSError:
            return False
        return True

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self._owned_fd is not None:
            try:
                close(self._owned_fd)
            except OSError:
                pass  # The user's code has closed all files.


def read_timed_parts(record: StepTotals) -> TimedParts:
    packed = record.timed_parts
    return TimedParts._make(struct.unpack(TIMED_PARTS_FORMAT, packed)) if packed else TimedParts()


def holds_channel(pid: int) -> bool:
    """Whether that process is a trainer or an agent, as far as /proc shows."""
    try:
        names = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    for name in names:
        try:
            if os.readlink(f"/proc/{pid}/fd/{name}").startswith(f"/memfd:{_FILE_NAME} "):
                return True
        except OSError:
            pass  # It has been closed meanwhile.
    return False


def _encode(message: Any) -> tuple[Any, ...]:
    """`marshal` takes only plain tuples, so each message's begins with the name of its type."""
    fields = [_encode(field) if isinstance(field, tuple) else field for field in message]
    return type(message).__name__, *fields


def _decode(encoded: tuple[Any, ...]) -> Any:
    name, *fields = encoded
    return getattr(messages, name)._make(_decode(f) if isinstance(f, tuple) else f for f in fields)


def _create_file() -> int:
    try:
        fd = os.memfd_create(_FILE_NAME)
    except (AttributeError, OSError):
        import tempfile

        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    try:
        # Writing claims the pages now, when a shortage is an error. Later it would be a SIGBUS.
        if os.write(fd, bytes(CHANNEL_BYTES)) != CHANNEL_BYTES:
            raise OSError("no room for shared memory")
        # A low number may stand for a standard stream that the user has closed.
        moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, CHANNEL_FD + 1)
    finally:
        os.close(fd)
    try:
        os.lockf(moved, os.F_TLOCK, 0)
    except OSError:
        pass  # Without locks, the agent does not notice an exec.
    return moved
