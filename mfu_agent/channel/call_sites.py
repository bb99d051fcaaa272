"""Numbers the places that call collectives, in the same way for the trainer and for its agent."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import dropwhile, islice
from zlib import crc32

COLLECTIVE_FILES = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/_functional_collectives.py",
    "torch/distributed/c10d_logger.py",
)
_CALLERS = 3  # One would often be a library's wrapper, which all of its collectives go through.


def call_site(frames: Iterable[tuple[str, int]]) -> int:
    """`frames` has each frame's path and line, from the innermost on."""
    callers = dropwhile(lambda frame: frame[0].endswith(COLLECTIVE_FILES), frames)
    return crc32(ascii(list(islice(callers, _CALLERS))).encode())
