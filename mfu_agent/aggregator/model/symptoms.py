"""A rank's stacks, collectives, failure and faults, as they are kept: bounded, and safe to show.

They only explain, so a part that can't be true is cut or left out, and the report is taken.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple
from weakref import WeakValueDictionary

from mfu_agent.limits import (
    MAX_FRAME_TEXT_LENGTH,
    MAX_FRAMES,
    MAX_GROUP_MEMBERS,
    MAX_GROUPS,
    MAX_HARDWARE_EVENTS,
    MAX_MESSAGE_LENGTH,
    MAX_PENDING_OPERATIONS,
)
from mfu_agent.profiles.dumps.progress import Group, Operation, Progress
from mfu_agent.text import printable
from mfu_agent.wire import pb
from mfu_agent.wording.numbers import duration

_LARGEST = 1e18
_WORD_LENGTH = 20
POOLS = {
    "gpu": ("The GPU's memory", "that it has"),
    "cgroup": ("The job's host memory", "that its cgroup allows"),
    "host": ("The host's memory", "that it has"),
    "address_space": ("The trainer's host memory", "that `ulimit -v` allows"),
}


class Frame(NamedTuple):
    file: str
    function: str
    line: int
    origin: int  # A FrameOrigin.

    def __str__(self) -> str:
        return f"{self.file}:{self.line} in {self.function}"


@dataclass(frozen=True, eq=False)
class Stack:
    """Equal stacks are one object, so that thousands of ranks cost one and are grouped fast."""

    frames: tuple[Frame, ...] = ()  # The innermost comes first.
    collective: str = ""
    problem: str = ""

    @property
    def place(self) -> Frame | None:
        """The innermost frame outside Python's own library and PyTorch."""
        outside = (frame for frame in self.frames if frame.origin != pb.FRAME_ORIGIN_RUNTIME)
        return next(outside, self.frames[0] if self.frames else None)

    def describe(self) -> str:
        """Such as "train.py:88 in next_batch (queue.get)". Empty if there are no frames."""
        if (place := self.place) is None:
            return ""
        text, depth = str(place), self.frames.index(place)
        calls = [frame for frame in self.frames[:depth] if not frame.file.startswith("mfu_agent/")]
        if calls and not self.collective:
            call = calls[-1]
            text += f" ({call.file.rpartition('/')[2].removesuffix('.py')}.{call.function})"
        own = next((f for f in self.frames if f.origin == pb.FRAME_ORIGIN_USER), place)
        return text if own is place else f"{text}, called from {own}"


NO_STACK = Stack()
_stacks: WeakValueDictionary[bytes, Stack] = WeakValueDictionary()


class Pause(NamedTuple):
    """The fields are those of the protocol's Pause."""

    stack: Stack
    worker_stack: Stack
    unmoved_seconds: float
    idle_seconds: float
    work: str
    state: str
    gpu_state: str
    blocked_workers: int
    timeout_seconds: float


class DeathReport(NamedTuple):
    """The fields are those of the protocol's Ending."""

    cause: str = ""
    message: str = ""
    stack: Stack = NO_STACK
    host_memory_bytes: float = 0.0
    host_memory_limit_bytes: float = 0.0
    gpu_memory_bytes: float = 0.0
    gpu_memory_limit_bytes: float = 0.0


NO_FAILURE = DeathReport()


class MemoryGrowth(NamedTuple):
    """The fields are those of the protocol's message of this name."""

    pool: str
    used_bytes: float
    limit_bytes: float
    grown_bytes: float
    seconds: float

    @property
    def seconds_left(self) -> float:
        return max(self.limit_bytes - self.used_bytes, 0.0) / self.grown_bytes * self.seconds

    def describe(self, verb: str) -> str:
        subject, limit = POOLS[self.pool]
        return (
            f"{subject} {verb} steadily, by {self.grown_bytes / 2**30:.2f} GiB in "
            f"{duration(round(self.seconds))}, to {self.used_bytes / 2**30:.1f} of the "
            f"{self.limit_bytes / 2**30:.1f} GiB {limit}"
        )


class HardwareEvent(NamedTuple):
    kind: str
    value: int
    subject: str
    time: float


def read_pause(pause: pb.Pause, before: Pause | None) -> Pause:
    if pause.HasField("stack"):
        stacks = _read_stack(pause.stack), _read_stack(pause.worker_stack)
    else:
        stacks = (before.stack, before.worker_stack) if before else (NO_STACK, NO_STACK)
    return Pause(
        *stacks,
        _number(pause.unmoved_seconds),
        _number(pause.idle_seconds),
        pause.work[:_WORD_LENGTH],
        pause.state[:_WORD_LENGTH],
        pause.gpu_state[:_WORD_LENGTH],
        pause.blocked_workers,
        _number(pause.timeout_seconds),
    )


def read_collectives(dump: pb.Collectives) -> Progress | None:
    groups = {
        (key := _text(group.key)): Group(
            key,
            _text(group.title),
            group.size,
            group.members[:MAX_GROUP_MEMBERS],
            group.finished,
            group.counted,
            group.has_transfers,
        )
        for group in dump.groups[:MAX_GROUPS]
    }
    pending = [
        Operation(one.group, _text(one.name), one.number, one.elements, one.peer, one.has_started)
        for one in dump.pending[:MAX_PENDING_OPERATIONS]
        if one.group in groups
    ]
    return Progress(groups, pending) if groups else None


def read_growth(pools: Sequence[pb.MemoryGrowth]) -> MemoryGrowth | None:
    """That of the pool which will be full first."""
    found = (
        MemoryGrowth(p.pool, *map(_number, (p.used_bytes, p.limit_bytes, p.grown_bytes, p.seconds)))
        for p in pools[: len(POOLS)]
    )
    possible = (one for one in found if one.pool in POOLS and all(one))
    return min(possible, key=lambda one: one.seconds_left, default=None)


def read_failure(ending: pb.Ending) -> DeathReport:
    return DeathReport(
        ending.cause[:_WORD_LENGTH],
        _text(ending.message, MAX_MESSAGE_LENGTH),
        _read_stack(ending.stack),
        _number(ending.host_memory_bytes),
        _number(ending.host_memory_limit_bytes),
        _number(ending.gpu_memory_bytes),
        _number(ending.gpu_memory_limit_bytes),
    )


def read_events(events: Sequence[pb.HardwareEvent], now: float) -> tuple[HardwareEvent, ...]:
    return tuple(
        HardwareEvent(
            e.kind[:_WORD_LENGTH], e.value, _text(e.subject), now - _number(e.age_seconds)
        )
        for e in events[:MAX_HARDWARE_EVENTS]
    )


def _read_stack(stack: pb.Stack) -> Stack:
    if not stack.ByteSize():
        return NO_STACK
    key = blake2b(stack.SerializeToString(), digest_size=16).digest()
    if (known := _stacks.get(key)) is None:
        most = MAX_FRAME_TEXT_LENGTH
        frames = tuple(
            _read_frame(frame.file[:most], frame.function[:most], frame.line, frame.origin)
            for frame in stack.frames[:MAX_FRAMES]
        )
        known = _stacks[key] = Stack(frames, _text(stack.collective), _text(stack.problem))
    return known


@lru_cache(maxsize=4096)
def _read_frame(file: str, function: str, line: int, origin: int) -> Frame:
    """Stacks that differ still have most frames in common, and so share them."""
    return Frame(_text(file), _text(function), line, origin)


def _text(text: str, length: int = MAX_FRAME_TEXT_LENGTH) -> str:
    return printable(text[:length])[:length]


def _number(value: float) -> float:
    return value if 0 <= value < _LARGEST else 0.0
