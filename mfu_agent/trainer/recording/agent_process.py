"""Starts the agent process, and starts it again if it dies."""

from __future__ import annotations

import os
import sys
import time

from mfu_agent.channel.process import CANNOT_RUN, CHANNEL_FD, GROUP_SIGNALS, WAKE_SIGNAL
from mfu_agent.trainer.guard import warn_once

MAX_RESTARTS = 5
_UNKNOWN_STATUS = -1

# The agent finds packages where the trainer does, but the user's files shadow nothing.
_BOOT = (
    "import sys; sys.path[:] = [p for p in sys.path if p] + sys.argv[2].split(':'); "
    "from mfu_agent.sidecar.main import main; main(int(sys.argv[1]))"
)


class AgentProcess:
    def __init__(self, channel_fd: int) -> None:
        self._channel_fd = channel_fd
        self._restarts = 0
        self.pid: int | None = None
        self._spawn()

    def keep_alive(self) -> None:
        """Never waits. `pid` is None once there is no agent, and will be none."""
        status = self._exit_status()
        if status is not None:
            self._replace(status)

    def _replace(self, status: int) -> None:
        self.pid = None
        if status == CANNOT_RUN:
            return
        if self._restarts < MAX_RESTARTS:
            self._restarts += 1
            self._spawn()
        else:
            warn_once(
                "agent",
                f"The agent process died {MAX_RESTARTS + 1} times (last status {status}), so "
                "this rank reports no more. Look for an out-of-memory killer.",
            )

    def wait(self, deadline: float) -> None:
        """Gives the agent until `deadline`, on the monotonic clock, to deliver and exit."""
        if self.pid is not None:
            os.kill(self.pid, WAKE_SIGNAL)
        while self.pid is not None and time.monotonic() < deadline:
            status = self._exit_status()
            if status is None:
                time.sleep(0.01)
            elif status < _UNKNOWN_STATUS:  # A signal killed it, perhaps before it had delivered.
                self._replace(status)
            else:
                self.pid = None

    def _exit_status(self) -> int | None:
        if self.pid is None:
            return None
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # The user's code reaps children too.
            return _UNKNOWN_STATUS
        return os.waitstatus_to_exitcode(status) if pid else None

    def _spawn(self) -> None:
        home = os.path.dirname(os.path.abspath(sys.modules["mfu_agent"].__path__[0]))
        path = ":".join([home, *(p for p in sys.path[1:] if p and isinstance(p, str))])
        spare = None
        try:
            # dup2 onto the same number would leave the file set to close on exec.
            if self._channel_fd == CHANNEL_FD:
                spare = os.dup(CHANNEL_FD)
            # posix_spawn copies no page tables and runs none of the user's at-fork hooks. The
            # signals stay blocked until the agent can record them.
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-c", _BOOT, str(os.getpid()), path],
                os.environ,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, self._channel_fd if spare is None else spare, CHANNEL_FD),
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                ],
                setsigmask=GROUP_SIGNALS,
            )
        except (OSError, AttributeError, TypeError, ValueError) as error:
            warn_once(
                "agent",
                f"The agent could not be started with {sys.executable!r} ({error}), so this "
                "rank reports nothing. Training is not affected.",
            )
        finally:
            if spare is not None:
                os.close(spare)
