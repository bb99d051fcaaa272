"""Adds up the time that a loop spends in named phases."""

from __future__ import annotations

from mfu_agent.limits import MAX_PHASES
from mfu_agent.trainer.guard import warn_once

_MAX_NAME_LENGTH = 64


class PhaseClock:
    """Where phases nest, the innermost has the time."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.total_seconds = 0.0
        self.current, self.since = "", 0.0
        self._open: list[str] = []  # "" stands for a phase that turned out to hold steps.

    def enter(self, name: object, now: float) -> None:
        if not isinstance(name, str) or not name:
            warn_once("phase", "A phase's name must be text: this one is counted as 'other'.")
            name = "other"
        name = "".join(name[:_MAX_NAME_LENGTH])  # This gives a plain str, even from an Enum.
        if name not in self.seconds and len(self.seconds) >= MAX_PHASES - 1:
            name = "other"
        self._settle(now)
        self.seconds.setdefault(name, 0.0)
        self._open.append(name)
        self.current = name

    def leave(self, now: float) -> None:
        self._settle(now)
        del self._open[-1:]
        self.current = self._open[-1] if self._open else ""

    def disown(self) -> None:
        """A step ended inside the open phases, so their time is not time outside steps."""
        self._open, self.current = [""] * len(self._open), ""

    def _settle(self, now: float) -> None:
        if self.current:
            self.seconds[self.current] += now - self.since
            self.total_seconds += now - self.since
        self.since = now
