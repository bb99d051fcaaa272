"""Finds the SystemExit that a script has raised itself, before the interpreter discards it.

No exit hook is told of it, and an agent whose container ends with the trainer can't wait for the
exit status. But the interpreter flushes stderr between running a script's file and handling its
exception.
"""

from __future__ import annotations

import gc
import io
import sys
from collections.abc import Callable

from mfu_agent.safety.guard import contained
from mfu_agent.safety.patches import Patches, Target
from mfu_agent.torch_access.compiler import skip_frame

_FLUSH = Target("sys", "stderr.flush")
_YOUNG_GENERATIONS = (0, 1)
_patches = Patches()


def follow_script(listener: Callable[[SystemExit], None]) -> None:
    def looking(flush: Callable[[], None]) -> Callable[[], None]:
        @skip_frame
        def call() -> None:
            if sys._getframe().f_back is None:  # No code is running, so the script has ended.
                with contained("shutting down"):
                    stop_following_script()
                    if error := _find_uncaught_exit():
                        listener(error)
            flush()

        return call

    stop_following_script()  # A fork has its parent's patch.
    if type(sys.stderr) is io.TextIOWrapper and not hasattr(sys, "ps1"):
        _patches.wrap({_FLUSH: looking})


def stop_following_script() -> None:
    _patches.undo()


def _find_uncaught_exit() -> SystemExit | None:
    """Only the interpreter holds it, while one that was caught and kept has a referrer."""
    young = map(gc.get_objects, _YOUNG_GENERATIONS)
    errors = [one for objects in young for one in objects if type(one) is SystemExit]
    for error in errors:
        if all(referrer is errors for referrer in gc.get_referrers(error)):
            return error
    return None
