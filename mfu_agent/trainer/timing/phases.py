"""Adds up the time that a loop spends in named phases."""

from __future__ import annotations

import struct
from math import inf
from typing import Any, NamedTuple

from mfu_agent.limits import AGENTS_PHASES, MAX_PHASES
from mfu_agent.safety.guard import warn_once
from mfu_agent.torch_access.cuda import GpuSpan

_MAX_NAME_LENGTH = 64
_MAX_OWN = MAX_PHASES - len(AGENTS_PHASES)


class PhaseSpan(NamedTuple):
    """An unbroken stay in one phase.

    A host runs ahead of its GPU, so a phase may begin while a step's kernels are still queued, and
    end while its own are. Two events mark the span on the GPU's own timeline.
    """

    name: str
    host_seconds: float
    on_gpu: GpuSpan


class PhaseClock:
    """Where phases nest, the innermost has the time. The spans that it closes must be `add`ed."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.entries: dict[str, int] = {}  # How often each phase has been entered.
        self.total_seconds = 0.0
        self.packed_seconds = b""  # The values of `seconds`, as each step's record carries them.
        self.current, self.since = "", 0.0
        self.start_event: Any = None
        self.queued: dict[str, float] = {}  # What phases left the GPU to do after they had ended.
        self._open: list[str] = []  # "" stands for a phase that turned out to hold steps.

    def enter(self, name: object, now: float, event: Any = None) -> PhaseSpan | None:
        if not isinstance(name, str) or not name:
            warn_once("phase", "A phase's name must be text: this one is counted as 'other'.")
            name = "other"
        name = "".join(name[:_MAX_NAME_LENGTH])  # This gives a plain str, even from an Enum.
        if name not in self.seconds and (
            len(self.seconds) >= _MAX_OWN - 1 or name in AGENTS_PHASES
        ):
            name = "other"
        self.seconds.setdefault(name, 0.0)
        self.entries[name] = self.entries.get(name, 0) + 1
        self._open.append(name)
        return self._switch(now, event)

    def leave(self, now: float, event: Any = None) -> PhaseSpan | None:
        del self._open[-1:]
        return self._switch(now, event)

    def disown(self) -> None:
        """A step ended inside the open phases, so their time is not time outside steps."""
        self._open, self.current = [""] * len(self._open), ""

    def add(self, name: str, seconds: float, host_seconds: float = inf) -> None:
        """The time beyond the host's is added once a step is seen to have waited for it."""
        self._add(name, min(seconds, host_seconds))
        if seconds > host_seconds:
            self.queued[name] = self.queued.get(name, 0.0) + seconds - host_seconds

    def claim(self, late_seconds: float, *, is_last_chance: bool) -> float:
        """Gives a step's lateness to the work that phases left queued. Returns what they took."""
        taken = 0.0
        for name, seconds in self.queued.items():
            part = max(min(seconds, late_seconds - taken), 0.0)
            self._add(name, part)
            self.queued[name], taken = seconds - part, taken + part
        self.queued = {n: s for n, s in self.queued.items() if s > 0 and not is_last_chance}
        return taken

    def _add(self, name: str, seconds: float) -> None:
        self.seconds[name] += seconds
        self.total_seconds += seconds
        self.packed_seconds = struct.pack(f"={len(self.seconds)}d", *self.seconds.values())

    def _switch(self, now: float, event: Any) -> PhaseSpan | None:
        span = PhaseSpan(self.current, now - self.since, GpuSpan(self.start_event, event))
        self.current = self._open[-1] if self._open else ""
        self.since, self.start_event = now, event
        return span if span.name else None
