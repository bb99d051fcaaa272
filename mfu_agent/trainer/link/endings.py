"""Finds out, from inside the training process, how its training ends."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from time import monotonic
from types import CodeType, FrameType
from typing import Any, NoReturn

from mfu_agent.channel.messages import Ending
from mfu_agent.safety.patches import Patches, Target
from mfu_agent.torch_access.compiler import run_uncompiled
from mfu_agent.trainer.link.failures import describe_failure, first_error

_EXIT, _HARD_EXIT = Target("sys", "exit"), Target("os", "_exit")
# The built-ins `exit` and `quit` raise their SystemExit without `sys.exit`.
_QUIT = Target("_sitebuiltins", "Quitter.__call__")
_MONITOR = 4  # One of the two tool numbers that `sys.monitoring` reserves for nobody.
_patches = Patches()


def describe_ending(error: BaseException | None) -> Ending:
    """The ending of a process that leaves with `error`."""
    if isinstance(error, SystemExit) and error.code:
        # torch.multiprocessing turns a worker's exception into an exit status.
        status = error.code if isinstance(error.code, int) else 1
        if not isinstance(error.__context__, Exception):
            return Ending("exception", f"SystemExit({status})"[:100], monotonic())
        error = error.__context__
    if isinstance(error, KeyboardInterrupt):
        return Ending("signalled", "SIGINT", monotonic())
    if error is None or isinstance(error, SystemExit | GeneratorExit):
        return Ending("exited", "", monotonic())
    now, error = monotonic(), first_error(error)
    return Ending("exception", type(error).__name__[:100], now, describe_failure(error))


def comes_from(error: BaseException | None, type_name: str) -> bool:
    """Whether the process's fatal `error` is, or may follow from, an exception of that type."""
    for _ in range(100):
        if error is None:
            return False
        if type(error).__name__ == type_name or isinstance(error, SystemExit):
            return True
        error = error.__cause__ or error.__context__
    return False


class _ExitMark:
    """It hangs on a SystemExit, and is freed with it."""

    def __init__(self, watch: ExitWatch, error: SystemExit) -> None:
        self._watch, self._copy = watch, SystemExit(error.code)
        self._copy.__context__ = error.__context__

    def __del__(self) -> None:
        if sys._getframe().f_back is None:  # No code is running, so none has caught it.
            self._watch.script_exit = self._watch.script_exit or self._copy

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()


class ExitWatch:
    """An exit hook is not told the exit status, so this keeps the traces that it leaves."""

    def __init__(self) -> None:
        self.script_exit: SystemExit | None = None  # The one that nothing has caught.
        self.sees_all_exits = False  # As in a script that `mfu-agent run` runs itself.
        self._worker_frame: FrameType | None = None

    def follow_exits(self, before_hard_exit: Callable[[SystemExit], None]) -> None:
        """The agent learns of a SystemExit that `sys.exit` did not raise from the exit status.

        `os._exit` runs no exit hook, and can look like a kill from outside.
        """

        def marking(leave: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
            def exit(*args: Any, **kwargs: Any) -> NoReturn:
                try:
                    leave(*args, **kwargs)
                except SystemExit as error:
                    if error.code:
                        vars(error)["_mfu_agent_mark"] = _ExitMark(self, error)
                    raise

            return exit

        def announcing(leave: Callable[[Any], NoReturn]) -> Callable[..., NoReturn]:
            def exit(status: Any) -> NoReturn:
                try:
                    before_hard_exit(SystemExit(status))
                finally:
                    leave(status)

            return exit

        _patches.undo()  # A fork has its parent's.
        _patches.wrap({_EXIT: marking, _QUIT: marking, _HARD_EXIT: announcing})
        # A container ends with its PID 1, so its agent may not live to learn the exit status.
        if not self.sees_all_exits and 1 in (os.getpid(), os.getppid()):
            self._follow_outermost_frame()

    def _follow_outermost_frame(self) -> None:
        """From Python 3.12, the interpreter can tell of each frame that an exception leaves."""
        monitoring = getattr(sys, "monitoring", None)
        if monitoring is None or monitoring.get_tool(_MONITOR) is not None:
            return
        frame = sys._getframe()
        while frame.f_back is not None:
            frame = frame.f_back
        outermost = frame.f_code

        def see_unwinding(code: CodeType, _offset: int, error: BaseException) -> None:
            if code is outermost and isinstance(error, SystemExit):
                self.script_exit = error

        run_uncompiled(see_unwinding.__code__)
        monitoring.use_tool_id(_MONITOR, "mfu_agent")
        monitoring.register_callback(_MONITOR, monitoring.events.PY_UNWIND, see_unwinding)
        monitoring.set_events(_MONITOR, monitoring.events.PY_UNWIND)

    def follow_worker(self) -> None:
        """In a multiprocessing worker, keeps the frame that will hold its exit status."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            is_multiprocessing = frame.f_globals.get("__name__") == "multiprocessing.process"
            if is_multiprocessing and frame.f_code.co_name == "_bootstrap":
                self._worker_frame = frame
                return
            frame = frame.f_back

    def fatal_error(self) -> BaseException | None:
        """To be called from an exit hook."""
        if self._worker_frame is not None:
            # Before Python 3.12.4 a worker runs its exit hooks while its exception is on its way.
            return sys.exc_info()[1] or SystemExit(self._worker_frame.f_locals.get("exitcode"))
        # An error at an interactive prompt leaves `last_value` behind too, but ended nothing.
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        return self.script_exit or uncaught


def call_after_each_cell(listener: Callable[[], None]) -> None:
    """In a notebook, a loop that has returned or been interrupted leaves its process alive."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is not None:
        shell.events.register("post_run_cell", lambda _result: listener())
