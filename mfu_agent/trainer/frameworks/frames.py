"""Reads variables of the user's calling frames, and keeps none of them alive."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def outer_variables(*names: str) -> Iterator[tuple[Any, ...]]:
    """The values of `names` in each caller that has them all, innermost first. None if unset."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        own = (*frame.f_code.co_varnames, *frame.f_code.co_cellvars)
        if all(name in own for name in names):
            yield read_variables(frame, names)
        frame = frame.f_back


def read_variables(frame: FrameType, names: tuple[str, ...]) -> tuple[Any, ...]:
    variables = frame.f_locals
    values = tuple(map(variables.get, names))
    # Before Python 3.13 that was a copy of every variable, which the frame keeps until it returns:
    # one step's logits, say, for the whole run. Any reference beyond the frame's, ours and the
    # argument's is the user's own `locals()`, which must stay whole. So must a debugger's copy,
    # which is written back.
    is_traced = sys.gettrace() or sys.getprofile()
    if type(variables) is dict and sys.getrefcount(variables) == 3 and not is_traced:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)
    return values
