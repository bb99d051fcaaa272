"""The shared memory between a trainer and its agent: a ring of steps, and four mailboxes.

Each part has one writer, which never waits. Every record carries a checksum, so a reader
detects a half-written one whatever order the CPU makes stores visible in (Arm reorders them),
and reads it again later. Steps carry totals, so a ring that wraps unread loses nothing.
"""

from __future__ import annotations

import marshal
import mmap
import os
import struct
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    # steps, tokens, seconds, counted seconds, linear FLOPs, score FLOPs, end time
    StepTotals = tuple[int, float, float, float, float, float, float]
    # What a plain step adds: tokens for each token, counted seconds for each second, and linear
    # and score FLOPs for each token.
    Rates = tuple[float, float, float, float]

# Steps; the tokens and seconds of the plain steps since the basis; the end time; the basis; and
# a hash, which Python computes alike in every process for a tuple of numbers. The basis holds
# earlier totals and the Rates, so that the trainer has only two sums to keep on a plain step.
_BASIS = struct.Struct("=9d")
RECORD = struct.Struct(f"=Q3d{_BASIS.size}sq")
RING_SLOTS = 2048
_RING_BYTES = RING_SLOTS * RECORD.size
_HEADER = struct.Struct("=QII")  # version, length, CRC-32
_SLOT_BYTES = 32 * 1024
_BYTES = _RING_BYTES + 4 * 2 * _SLOT_BYTES


class Mailbox:
    """The newest value of one dict. Two slots, so a writer killed midway spoils nothing."""

    def __init__(self, memory: mmap.mmap, index: int) -> None:
        self._memory = memory
        self._start = _RING_BYTES + index * 2 * _SLOT_BYTES
        self._version = 0
        self._value: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        """The newest whole value, or {}. The same object until there is a newer one."""
        for offset in (self._start, self._start + _SLOT_BYTES):
            version, length, crc = _HEADER.unpack_from(self._memory, offset)
            if version > self._version and length <= _SLOT_BYTES:
                body = self._memory[offset + _HEADER.size : offset + _HEADER.size + length]
                if length and zlib.crc32(body, version & 0xFFFFFFFF) == crc:
                    self._version, self._value = version, marshal.loads(body)
        return self._value

    def write(self, value: dict[str, Any]) -> None:
        """A writer that takes over from another must `read` first."""
        body = marshal.dumps(value)
        if _HEADER.size + len(body) > _SLOT_BYTES:
            raise ValueError(f"{len(body)} bytes don't fit a mailbox")
        self._version = version = self._version + 1
        self._value = value
        data = _HEADER.pack(version, len(body), zlib.crc32(body, version & 0xFFFFFFFF)) + body
        offset = self._start + version % 2 * _SLOT_BYTES
        self._memory[offset : offset + len(data)] = data


class Channel:
    """A nameless file that both processes map. It goes when they do."""

    def __init__(self, fd: int | None = None) -> None:
        self.fd = _create_file() if fd is None else fd
        self.memory = mmap.mmap(self.fd, _BYTES)
        self.plan = Mailbox(self.memory, 0)  # trainer: who it is, and how to price its steps
        self.status = Mailbox(self.memory, 1)  # trainer: phases, timings, its ending
        self.saved = Mailbox(self.memory, 2)  # agent: its totals, for a restarted agent
        self.figures = Mailbox(self.memory, 3)  # agent: the run's figures

    def write_step(self, totals: StepTotals, rates: Rates = (0, 0, 0, 0)) -> tuple[bytes, int]:
        """Returns the basis for the plain steps that follow, and its CRC."""
        steps, end, basis = totals[0], totals[6], _BASIS.pack(*totals[1:6], *rates)
        crc = zlib.crc32(basis)
        offset, check = steps % RING_SLOTS * RECORD.size, hash((steps, 0, 0, end, crc))
        RECORD.pack_into(self.memory, offset, steps, 0, 0, end, basis, check)
        return basis, crc

    def read_slot(self, step: int) -> StepTotals | None:
        """What the slot of step number `step` holds now: that step, or one a lap away."""
        offset = step % RING_SLOTS * RECORD.size
        steps, tokens, seconds, end, basis, check = RECORD.unpack_from(self.memory, offset)
        if hash((steps, tokens, seconds, end, zlib.crc32(basis))) != check:
            return None
        return (steps, *add_plain_steps(basis, tokens, seconds), end)

    def newest_step(self, after: int) -> int:
        """The number of the newest step, given that `after` was reached."""
        newest, stride = after, 1
        while stride:
            totals = self.read_slot(newest + stride)
            if totals is not None and totals[0] > newest:
                newest, stride = totals[0], min(stride * 2, RING_SLOTS // 2)
            else:
                stride //= 2
        return newest

    def close(self) -> None:
        self.memory.close()
        os.close(self.fd)


def add_plain_steps(
    basis: bytes, tokens: float, seconds: float
) -> tuple[float, float, float, float, float]:
    """The middle five of StepTotals."""
    a, b, c, d, e, scale, counted, linear, scores = _BASIS.unpack(basis or bytes(_BASIS.size))
    return (
        a + tokens * scale,
        b + seconds,
        c + seconds * counted,
        d + tokens * linear,
        e + tokens * scores,
    )


def _create_file() -> int:
    try:
        fd = os.memfd_create("mfu_agent")
    except (AttributeError, OSError):
        import tempfile

        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    # Writing claims the pages now, when a shortage is an error. Later it would be a SIGBUS.
    try:
        if os.write(fd, bytes(_BYTES)) != _BYTES:
            raise OSError("no room for shared memory")
    except OSError:
        os.close(fd)
        raise
    return fd
