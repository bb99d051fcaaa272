"""Wraps optimizers' steps, to time them and to tell when the outermost one has returned."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mfu_agent.safety.guard import swallow
from mfu_agent.torch_access.compiler import skip_frame, untraced
from mfu_agent.torch_access.hooks import Tap


class Updates:
    """Stands in for torch's own step hooks.

    Those run inside a profiler range, where no observation may start or stop, and they do not run
    in a compiled update.
    """

    def __init__(self, listener: Callable[[Any], None]) -> None:
        """`listener` is given each optimizer that has stepped."""
        self._listener = listener
        self._open_steps = 0
        self._returned: dict[int, Any] = {}  # Those that stepped in the open steps, by id.

    def wrap(self, step: Callable[..., Any], place: int = 0) -> Callable[..., Any]:
        """`place` is that of the optimizer among the arguments.

        torch.compile breaks its graph at an optimizer's step anyway, so these calls add no break.
        """
        enter, leave = untraced(Updates._enter), untraced(Updates._leave)

        @skip_frame
        def call(*args: Any, **kwargs: Any) -> Any:
            enter(self)
            try:
                result = step(*args, **kwargs)
            except BaseException:
                leave(self, None)
                raise
            leave(self, args[place] if place < len(args) else kwargs.get("optimizer"))
            return result

        return call

    def see_returned(self, optimizer: Any, *_: Any) -> None:
        """For torch's hook, which also sees the steps that are not wrapped."""
        self._enter()
        self._leave(optimizer)

    def _enter(self) -> None:
        self._open_steps += 1
        try:
            if Tap.timer is not None:
                Tap.timer.begin_update()
        except Exception as error:
            swallow(error, "timing a step's parts")

    def _leave(self, optimizer: Any) -> None:
        """`optimizer` is None if its step raised. It may have stepped others inside its own."""
        self._open_steps -= 1
        try:
            if Tap.timer is not None:
                Tap.timer.end_update()
            if self._open_steps or self._returned:
                self._leave_nested(optimizer)
            elif optimizer is not None:
                self._listener(optimizer)
        except Exception as error:
            swallow(error, "following the training loop")

    def _leave_nested(self, optimizer: Any) -> None:
        if optimizer is not None:
            self._returned[id(optimizer)] = optimizer
        if not self._open_steps:
            returned, self._returned = self._returned, {}
            for one in returned.values():
                self._listener(one)
