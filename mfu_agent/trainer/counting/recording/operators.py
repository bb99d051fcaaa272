"""Reads the operators in an execution trace. Most are never decoded beyond their names."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

_HEADER = re.compile(rb'"id": (\d+), "name": "([^\n]*)", "ctrl_deps": ')
_COLLECTIVE = re.compile(r"\w+:\w+")  # As "gloo:all_reduce".
_SCHEMA = re.compile(rb'"op_schema", "type": "string", "value": "[^("]*\(([^\n]*?)\) ->')
_SEQUENCE = re.compile(rb'"seq_id", "type": "int64", "value": (-?\d+)')
_THREAD = re.compile(rb'"tid", "type": "uint64", "value": (\d+)')
_ARGUMENT_NAME = re.compile(rb" (\w+)(?:=[^ ]*)?(?:, |$)")

Shape = tuple[int, ...]


class Operator:
    """One call. Operators are numbered in the order in which they began."""

    def __init__(self, trace: Trace, number: int) -> None:
        self.number, self._trace = number, trace
        self.name, self._offset = trace.headers[number]

    def ancestors(self) -> Iterator[tuple[int, str]]:
        """The number and the name of each operator that this one ran inside, innermost first."""
        trace, number = self._trace, self.number
        while number := trace.parents.get(number, 0):
            yield number, trace.headers[number][0]

    @cached_property
    def shapes(self) -> list[Any]:
        """Of the arguments. That of a number is empty, and that of a list is a list of shapes."""
        return self._read(1, b"shapes", b"types")

    @cached_property
    def output_shapes(self) -> list[Any]:
        return self._read(2, b"shapes", b"types")

    @cached_property
    def strides(self) -> list[Any]:
        return self._read(1, b"strides", b"")

    @cached_property
    def values(self) -> list[Any]:
        """Of the arguments. A tensor's value is a list that ends with its device."""
        return self._read(1, b"values", b"shapes")

    @property
    def tensor_shapes(self) -> list[Shape]:
        return [tuple(s) for s in self.shapes if s and all(type(size) is int for size in s)]

    @property
    def is_differentiable(self) -> bool:
        """True of an autograd.Function, and not of a range that somebody has named."""
        found = _SEQUENCE.search(self._lines[3])
        return found is not None and int(found[1]) >= 0

    @property
    def thread(self) -> bytes | None:
        found = _THREAD.search(self._lines[3])
        return found[1] if found else None

    def argument(self, name: str) -> Any:
        """The value of the argument that the operator's schema calls `name`, or None."""
        schema = _SCHEMA.search(self._lines[3])
        names = _ARGUMENT_NAME.findall(schema[1]) if schema else []
        value = dict(zip(names, self.values, strict=False)).get(name.encode())
        return None if value == "<None>" else value

    @cached_property
    def _lines(self) -> list[bytes]:
        data, lines, start = self._trace.data, [], self._offset
        for _ in range(4):  # The header, the inputs, the outputs and the attributes.
            end = data.index(b"\n", start)
            lines.append(data[start:end])
            start = end + 1
        return lines

    def _read(self, line: int, field: bytes, next_field: bytes) -> list[Any]:
        text = self._lines[line].rpartition(b'"%s": ' % field)[2]
        text = text.rpartition(b', "%s": ' % next_field if next_field else b"}")[0]
        return list(json.loads(text)) if text.startswith(b"[") else []


class Trace:
    """Operators are numbered as they begin and written as they end, which tells how they nest.

    The parents that torch writes can't be used. A collective that runs in the background, as DDP's
    do, is put on its caller's stack, and shifts the parents of whatever runs meanwhile.
    """

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.headers: dict[int, tuple[str, int]] = {}  # The name and the offset.
        self.parents: dict[int, int] = {}
        self.numbers: dict[str, list[int]] = {}  # By name.
        orphans: dict[bytes | None, list[int]] = {}  # By thread.
        for header in _HEADER.finditer(data):
            number, name = int(header[1]), header[2].decode(errors="replace")
            self.headers[number] = name, header.start()
            self.numbers.setdefault(name, []).append(number)
            if not _COLLECTIVE.fullmatch(name):
                thread = _THREAD.search(data, header.end())
                ended = orphans.setdefault(thread and thread[1], [])
                while ended and ended[-1] > number:
                    self.parents[ended.pop()] = number
                ended.append(number)

    def find(self, pattern: re.Pattern[str]) -> list[Operator]:
        """The operators whose whole names match, in order."""
        names = filter(pattern.fullmatch, self.numbers)
        return [Operator(self, n) for n in sorted(n for name in names for n in self.numbers[name])]
