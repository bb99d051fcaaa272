"""The base of every integration: a framework that reports its own steps."""

from __future__ import annotations

from typing import Any

from mfu_agent.trainer.frameworks.framework import Framework
from mfu_agent.trainer.lifecycle import LIFECYCLE


class StepSource(Framework):
    """While a source is attached, the user's own calls of `report_step` are ignored.

    A subclass sets `reported_scope`, overrides what its framework can tell, and names pauses
    with `mfu_agent.phase`. Its callbacks must be `guarded`, since these methods may raise.
    """

    def attach(self) -> bool:
        """Comes before the first step. False if reporting is off, or another framework reports."""
        if LIFECYCLE.ensure_started() is None:
            return False
        # A source of the same type was left behind by a loop that raised.
        if LIFECYCLE.source is not self and isinstance(LIFECYCLE.source, type(self) | None):
            LIFECYCLE.set_source(self)
        return LIFECYCLE.source is self

    def detach(self) -> None:
        if LIFECYCLE.source is self:
            LIFECYCLE.set_source(None)

    def job_changed(self) -> None:
        """Has the job inspected again before the next step is counted."""
        if LIFECYCLE.source is self and LIFECYCLE.recorder:
            LIFECYCLE.recorder.inspect_soon()

    def start_clock(self) -> None:
        """The next step that comes without a `dt` is timed from now."""
        if LIFECYCLE.source is self and LIFECYCLE.recorder:
            LIFECYCLE.recorder.start_clock()

    def report(
        self, tokens: Any, dt: Any, seq_lens: Any = None, squared_lengths: float | None = None
    ) -> None:
        """As `report_step`. The sum of the documents' squared lengths can replace `seq_lens`."""
        if LIFECYCLE.source is self and LIFECYCLE.recorder:
            LIFECYCLE.recorder.record(tokens, dt, seq_lens, None, squared_lengths)
