"""Adds up the time that a loop spends in named phases."""

from __future__ import annotations

MAX_PHASES = 32
MAX_PHASE_NAME_LENGTH = 64


class PhaseClock:
    """Where phases nest, the innermost has the time."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.total_seconds = 0.0
        self.since = 0.0
        self._open: list[str] = []  # "" stands for a phase that turned out to hold steps.

    @property
    def current(self) -> str:
        return self._open[-1] if self._open else ""

    def enter(self, name: str, now: float) -> None:
        self._settle(now)
        if name not in self.seconds and len(self.seconds) >= MAX_PHASES - 1:
            name = "other"
        self.seconds.setdefault(name, 0.0)
        self._open.append(name)

    def leave(self, now: float) -> None:
        self._settle(now)
        del self._open[-1:]

    def disown(self) -> None:
        """A step ended inside the open phases, so their time is not time outside steps."""
        self._open = [""] * len(self._open)

    def _settle(self, now: float) -> None:
        if self.current:
            self.seconds[self.current] += now - self.since
            self.total_seconds += now - self.since
        self.since = now
