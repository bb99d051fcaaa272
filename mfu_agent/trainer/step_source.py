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

    _was_attached = False

    def attach(self) -> bool:
        """Is called as each step begins. False if reporting is off, or another framework reports.

        A first step that comes without a `dt` is timed from the first call.
        """
        if not self._was_attached:  # A new source reports again after `shutdown`.
            self._was_attached = True
            LIFECYCLE.start()
        if LIFECYCLE.recorder is None:
            return False
        # A source of the same type was left behind by a loop that raised.
        if LIFECYCLE.source is not self and isinstance(LIFECYCLE.source, type(self) | None):
            LIFECYCLE.set_source(self)
        return LIFECYCLE.source is self

    def detach(self) -> None:
        """Says that training has finished, though the process may live on."""
        if LIFECYCLE.source is self:
            LIFECYCLE.set_source(None)
            LIFECYCLE.finish_loop()

    def job_changed(self) -> None:
        """Has the job inspected again before the next step is counted."""
        if LIFECYCLE.source is self and LIFECYCLE.recorder:
            LIFECYCLE.recorder.inspect_soon()

    def report(
        self, tokens: Any, dt: Any, seq_lens: Any = None, squared_lengths: float | None = None
    ) -> None:
        """As `report_step`. The sum of the documents' squared lengths can replace `seq_lens`."""
        if LIFECYCLE.source is self and LIFECYCLE.recorder:
            LIFECYCLE.recorder.record(tokens, dt, seq_lens, None, squared_lengths)
