"""Judges, from the looks at a paused trainer, whether it works or only goes round in circles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mfu_agent.agent.host.usage import FamilyUsage, Usage
from mfu_agent.agent.stacks.frames import is_compiling
from mfu_agent.agent.stacks.py_spy import RawFrame

# Loggers and idle workers run beside a hang, so other threads and processes must show more.
_THREAD_CORES, _FAMILY_CORES = 0.02, 0.1
_THREAD_BYTES_PER_SECOND, _FAMILY_BYTES_PER_SECOND = 1e3, 1e6
_GROWTH_PAGES = 256
# A thread that this many looks find in so few places is not getting anywhere.
KEPT_LOOKS, _FEW_PLACES = 12, 5


class Look(NamedTuple):
    time: float
    usage: FamilyUsage
    frames: Sequence[RawFrame] = ()  # Empty if the stack could not be read.
    holds_gil: bool = False
    collective: str = ""
    gpu_state: str = ""


def has_moved(looks: Sequence[Look]) -> bool:
    """Between the last two. A loop inside one function, which calls no other, has not moved."""
    places = [_place(look) for look in looks[-2:] if look.frames]
    return len(set(places)) == 2


def is_spinning(looks: Sequence[Look]) -> bool:
    """Whether the thread keeps the GIL in a few places, and builds nothing in memory."""
    before, after = looks[-2:]
    growth = abs(after.usage.process.resident_pages - before.usage.process.resident_pages)
    is_held = before.holds_gil and after.holds_gil
    return is_held and growth < _GROWTH_PAGES and not (has_moved(looks) and _is_roaming(looks))


def _place(look: Look) -> tuple[RawFrame, ...]:
    return look.frames[0]._replace(line=0), *look.frames[1:]


def _is_roaming(looks: Sequence[Look]) -> bool:
    return len({_place(look) for look in looks if look.frames}) > _FEW_PLACES


def find_work(looks: Sequence[Look]) -> str:
    """The surest sign of work between the last two: "compile", "io", "gpu", "cpu", or none."""
    before, after = looks[-2:]
    seconds, old, new = after.time - before.time, before.usage, after.usage
    others = [(old.descendants.get(pid, Usage()), usage) for pid, usage in new.descendants.items()]
    others_cpu = sum(b.cpu_seconds - a.cpu_seconds for a, b in others)
    family = [(old.process, new.process), *others]
    others_cpu += sum(b.reaped_cpu_seconds - a.reaped_cpu_seconds for a, b in family)
    thread_cpu = new.thread.cpu_seconds - old.thread.cpu_seconds
    own_cpu = new.process.cpu_seconds - old.process.cpu_seconds
    # A host that waits for a collective or for its GPU may poll at full speed.
    if after.collective or after.gpu_state == "waiting" or is_spinning(looks):
        thread_cpu = own_cpu = 0.0
    computes = (
        (has_moved(looks) and (bool(after.collective) or _is_roaming(looks)))
        or thread_cpu > _THREAD_CORES * seconds
        or own_cpu + others_cpu > _FAMILY_CORES * seconds
    )
    if computes and is_compiling(after.frames):
        return "compile"
    if (
        new.thread.io_bytes - old.thread.io_bytes > _THREAD_BYTES_PER_SECOND * seconds
        or sum(b.io_bytes - a.io_bytes for a, b in family) > _FAMILY_BYTES_PER_SECOND * seconds
    ):
        return "io"
    if after.gpu_state == "working":
        return "gpu"
    return "cpu" if computes else ""
