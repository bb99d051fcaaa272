"""Keeps our problems out of the training loop: each is counted, logged once, and never raised."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from mfu_agent.safety.interruptions import pass_on_interruption
from mfu_agent.safety.job_log import log_warning
from mfu_agent.settings.table import DEBUG

_MAX_LINES = 50
_logged_keys: set[str] = set()
internal_errors = 0


def warn_once(key: str, message: str) -> None:
    """Logs `message` as one line, unless something was logged under `key` before."""
    if key in _logged_keys or len(_logged_keys) >= _MAX_LINES:
        return
    _logged_keys.add(key)
    try:
        log_warning(message)
    except Exception as error:  # A full disk or a broken log handler must not stop training.
        pass_on_interruption(error)


def swallow(error: Exception, doing: str) -> str:
    """Handles a fault of our own, and words it. MFU_AGENT_DEBUG=1, as in the tests, raises it."""
    global internal_errors
    pass_on_interruption(error)
    if DEBUG.read():
        raise error
    internal_errors += 1
    warn_once(
        f"internal {doing}",
        f"Internal error while {doing} ({type(error).__name__}: {error}). Training is not "
        "affected. MFU_AGENT_DEBUG=1 raises it, for a bug report.",
    )
    return f"mfu_agent failed while {doing} ({error!r:.200})"


def guarded(listener: Callable[..., None]) -> Callable[..., None]:
    """`listener`, with its faults kept out of the training loop."""

    @functools.wraps(listener)
    def call(*args: Any, **kwargs: Any) -> None:
        try:
            listener(*args, **kwargs)
        except Exception as error:
            swallow(error, "following the training loop")

    return call


class contained:
    """A `with` block that fails alone. Afterwards, `problem` says what went wrong, or is empty."""

    def __init__(self, doing: str) -> None:
        self._doing, self.problem = doing, ""

    def __enter__(self) -> contained:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if isinstance(error, Exception):
            self.problem = swallow(error, self._doing)
        return bool(self.problem)
