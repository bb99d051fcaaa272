"""Keeps our problems out of the training loop: each is logged once, and none is raised."""

from __future__ import annotations

import os
import sys

from mfu_agent.text import printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    F = TypeVar("F")

_MAX_LINES = 50
_said: set[str] = set()
_untraced: dict[Any, Any] = {}


def warn_once(key: str, message: str) -> None:
    """Logs `message` as one line, unless something was logged under `key` before."""
    if key in _said or len(_said) >= _MAX_LINES:
        return
    _said.add(key)
    try:
        import logging

        logging.getLogger("mfu_agent").warning("mfu_agent: %s", printable(message))
    except Exception:
        pass  # A broken log handler is not ours to raise.


def warn_job(key: str, message: str) -> None:
    """`warn_once` for what every rank would say alike: only rank 0 speaks."""
    from mfu_agent.trainer.inspection.placement import find_placement

    if find_placement()[0] == 0:
        warn_once(key, message)


def untraced(function: F) -> F:
    """`function`, hidden from torch.compile.

    Called from a compiled step, it would otherwise have a hundred frames of ours compiled.
    """
    if function not in _untraced and "torch._dynamo" in sys.modules:
        disable = getattr(getattr(sys.modules.get("torch"), "compiler", None), "disable", None)
        _untraced[function] = disable(function) if disable else function
    hidden: F = _untraced.get(function, function)
    return hidden


def swallow(error: Exception, doing: str) -> None:
    """Handles a fault of our own. MFU_AGENT_DEBUG=1, which the test suite sets, raises it."""
    if os.environ.get("MFU_AGENT_DEBUG") == "1":
        raise error
    warn_once(
        f"internal {doing}",
        f"Internal error while {doing} ({type(error).__name__}: {error}). Training is not "
        "affected. MFU_AGENT_DEBUG=1 raises it, for a bug report.",
    )
