"""Times the functions that a loop waits in, by wrapping them. No instance or pickle changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from mfu_agent.safety.guard import swallow
from mfu_agent.safety.patches import Patches, Target
from mfu_agent.torch_access import targets
from mfu_agent.torch_access.compiler import find_is_traced
from mfu_agent.trainer.job.placement import warn_when_training
from mfu_agent.trainer.timing.wait_clock import COMPILE, INPUT, WaitClock


class CallTimer:
    def __init__(self, clock: WaitClock) -> None:
        self._clock: WaitClock | None = clock
        self._patches = Patches(warn_when_training)

    def attach(self, other_loader_calls: Iterable[Target]) -> None:
        """Wraps the functions whose modules have been imported by now."""
        timed = dict.fromkeys(
            (*targets.LOADER_CALLS, *other_loader_calls), partial(self._timed, INPUT)
        )
        self._patches.wrap_loaded({**timed, targets.COMPILE: partial(self._timed, COMPILE)})

    def close(self) -> None:
        self._clock = None
        self._patches.undo()

    def _timed(self, cause: int, function: Callable[..., Any]) -> Callable[..., Any]:
        is_traced = find_is_traced()

        def timed(*args: Any, **kwargs: Any) -> Any:
            clock = None
            try:
                if not is_traced() and self._clock and self._clock.begin(cause, args):
                    clock = self._clock
            except Exception as error:
                swallow(error, "timing a wait")
            if clock is None:
                return function(*args, **kwargs)
            try:
                return function(*args, **kwargs)
            finally:
                try:
                    clock.end()
                except Exception as error:
                    swallow(error, "timing a wait")

        return timed
