"""Watches the trainer from outside: whether it lives, is suspended, or was told to end."""

from __future__ import annotations

import fcntl
import os
import select
import signal
import struct
import time
from typing import NamedTuple, Protocol

from mfu_agent.channel.process import GROUP_SIGNALS, WAKE_SIGNAL

_WARNINGS = ("SIGUSR1", "SIGUSR2")
_SIGNAL_MEMORY_SECONDS = 1800.0  # A trainer that lives this long after a signal has ignored it.
_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8  # linux/pidfd.h, from Linux 6.15


class Death(NamedTuple):
    time: float
    exit_code: int | None  # Negative for a signal. None if the kernel does not show it.


class ReceivedSignal(NamedTuple):
    time: float
    name: str


class Trainer(Protocol):
    """The process whose steps the agent reports."""

    started: float  # On the monotonic clock, as all times here.
    died: Death | None

    def wait(self, seconds: float) -> None:
        """Returns early when there is news."""

    def signalled(self) -> ReceivedSignal | None: ...

    def is_stopped(self) -> bool: ...


class TrainerProcess:
    """The agent's parent. It is watched by pid, since forked workers would keep a pipe open."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self.started = time.monotonic() - self._age_seconds()
        self.died: Death | None = None
        self._signal: ReceivedSignal | None = None
        self._wakeup, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        signal.signal(WAKE_SIGNAL, lambda *_: None)
        for number in GROUP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # As the trainer's is, under nohup.
                signal.signal(number, self._record)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, GROUP_SIGNALS)
        try:
            self._pidfd: int | None = os.pidfd_open(pid)
        except (AttributeError, OSError):
            self._pidfd = None
        self.wait(0)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.died is None:
            left = max(deadline - time.monotonic(), 0.0)
            if self._pidfd is None:
                ready = select.select([self._wakeup], [], [], min(left, 0.1))[0]
            else:
                ready = select.select([self._wakeup, self._pidfd], [], [], left)[0]
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
            if self._pidfd in ready or os.getppid() != self._pid:
                self.died = Death(time.monotonic(), self._exit_code())
            if ready or time.monotonic() >= deadline:
                return

    def signalled(self) -> ReceivedSignal | None:
        if self._signal is None or time.monotonic() - self._signal.time > _SIGNAL_MEMORY_SECONDS:
            return None
        return self._signal

    def is_stopped(self) -> bool:
        return self._stat()[:1] == ["T"]

    def _record(self, number: int, _frame: object) -> None:
        # The first signal dates the ending, unless it was only a scheduler's early warning.
        if self._signal is None or self.signalled() is None or self._signal.name in _WARNINGS:
            self._signal = ReceivedSignal(time.monotonic(), signal.Signals(number).name)

    def _stat(self) -> list[str]:
        """/proc/PID/stat from its third field on."""
        try:
            with open(f"/proc/{self._pid}/stat", errors="replace") as file:
                return file.read().rpartition(")")[2].split()
        except OSError:
            return []

    def _age_seconds(self) -> float:
        stat = self._stat()
        if not stat:
            return 5.0  # Without /proc: enough to believe the first steps.
        started = int(stat[19]) / os.sysconf("SC_CLK_TCK")
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - started, 0.0)

    def _exit_code(self) -> int | None:
        """The kernel shows it while the process is a zombie, and newer ones after that too."""
        stat = self._stat()
        if stat[:1] == ["Z"] and len(stat) > 49 and int(stat[49]):
            return os.waitstatus_to_exitcode(int(stat[49]))
        for _ in range(20 if self._pidfd is not None else 0):
            info = bytearray(struct.pack("=Q56x", _PIDFD_INFO_EXIT))
            try:
                fcntl.ioctl(self._pidfd or -1, _PIDFD_GET_INFO, info)
            except OSError:
                return None
            mask, status = struct.unpack("=Q52xi", info)
            if mask & _PIDFD_INFO_EXIT:
                return os.waitstatus_to_exitcode(status)
            time.sleep(0.01)
        return None
