"""One rank's collectives, by process group, with the time in which no computation hid them."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mfu_agent.profiles.account.intervals import Interval
from mfu_agent.profiles.account.products import first_input
from mfu_agent.profiles.reading.trace import GpuEvent, Span

_KINDS = (
    ("all-to-all", r"all_?to_?all|dispatch|combine|internode|intranode"),
    ("reduce-scatter", r"reduce_?scatter|_rs_"),
    ("all-reduce", r"all_?reduce|cross_device_reduce"),
    ("all-gather", r"all_?gather|_ag_"),
    ("broadcast", r"broadcast"),
    ("send and receive", r"^(nccl:|gloo:)?(send|recv|coalesced)"),
    ("send, receive or all-to-all", r"sendrecv"),
)
_BYTES = ((8, "double|long|int64"), (2, "half|bfloat16|short"), (1, "float8|byte|char|bool"))


class Route(NamedTuple):
    """Collectives of one kind in one group, which all its ranks run in the same order."""

    kind: str
    group: str = ""  # Its name and ranks.
    description: str = ""
    size: int = 0


@dataclass
class Series:
    """They are columns, since all ranks' are held at once."""

    starts: array[float] = field(default_factory=lambda: array("d"))
    ends: array[float] = field(default_factory=lambda: array("d"))
    sizes: array[float] = field(default_factory=lambda: array("d"))  # In bytes, or 0.
    sequences: array[int] = field(default_factory=lambda: array("q"))  # Or -1.
    _exposed: array[float] = field(default_factory=lambda: array("d"))  # Starts and ends.
    _offsets: array[int] = field(default_factory=lambda: array("L", [0]))

    def add(self, event: Interval, size: float, sequence: int, exposed: Iterable[Interval]) -> None:
        self.starts.append(event[0])
        self.ends.append(event[1])
        self.sizes.append(size)
        self.sequences.append(sequence)
        self._exposed.extend(time for interval in exposed for time in interval)
        self._offsets.append(len(self._exposed))

    def exposed(self, place: int) -> Iterator[Interval]:
        times = self._exposed[self._offsets[place] : self._offsets[place + 1]]
        return zip(times[::2], times[1::2], strict=True)


def describe_collective(event: GpuEvent, operators: Sequence[Span]) -> tuple[Route, float, int]:
    """Its route, its larger buffer's bytes, and its number. Older kernels carry no arguments."""
    given = (event.arguments, *(one.arguments for one in operators))
    arguments = next((one for one in given if one and one.collective), None)
    names = [str(arguments.collective) if arguments else "", *(one.name for one in operators)]
    found = (
        kind
        for name in (*names, event.name)
        for kind, pattern in _KINDS
        if re.search(pattern, name.lower())
    )
    kind = next(found, "other")
    if arguments is None:
        marks = (first_input(one) for one in operators if one.name.startswith(("nccl:", "gloo:")))
        elements, dtype = next(marks, (0, ""))
        return Route(kind), elements * _element_bytes(dtype) if kind != "all-gather" else 0, -1
    description = str(arguments.group_description or "").replace("undefined", "")
    group = f"{arguments.group_name or ''} {arguments.group_ranks or ''}".strip()
    elements = max(_whole(arguments.elements_in), _whole(arguments.elements_out), 0)
    return (
        Route(kind, group, description, max(_whole(arguments.group_size), 0)),
        elements * _element_bytes(str(arguments.dtype)),
        _whole(arguments.sequence),
    )


def _element_bytes(dtype: str) -> int:
    return next((size for size, pattern in _BYTES if re.search(pattern, dtype.lower())), 4)


def _whole(value: object) -> int:
    return value if type(value) is int and 0 <= value < 2**62 else -1
