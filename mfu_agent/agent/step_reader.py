"""Takes new steps from the channel: each one, or an even choice of them where they are too many."""

from __future__ import annotations

import time

from mfu_agent.agent.accounting.ledger import Ledger
from mfu_agent.channel.memory import RING_SLOTS, Channel
from mfu_agent.channel.messages import StepTotals
from mfu_agent.limits import WARM_UP_STEPS

_RECORDS_PER_SECOND = 20
_MILESTONE_STRIDE = 256


def milestone(step: int) -> int:
    """The last step, up to `step`, that is a power of two or a multiple of 256."""
    return step - step % _MILESTONE_STRIDE or 1 << step.bit_length() >> 1


class StepReader:
    def __init__(self, channel: Channel, ledger: Ledger) -> None:
        self.milestone = StepTotals()
        self._channel, self._ledger = channel, ledger

    def read(self) -> list[StepTotals]:
        """The steps after the ledger's last, in order."""
        last, last_end = self._ledger.last_step.steps, self._ledger.last_step.ended_at
        newest = self._channel.newest_step(last)
        if newest == last:
            return []
        allowed = _RECORDS_PER_SECOND * max(round(time.monotonic() - last_end), 1)
        stride = -((last - newest) // allowed)
        wanted = {
            *range(newest, max(last, newest - RING_SLOTS // 2), -stride),
            *range(max(last + 1, newest - self._ledger.recent_steps.capacity), newest),
            *range(last + 1, min(newest, WARM_UP_STEPS + 2)),
        }
        slots = (self._channel.read_slot(step) for step in wanted)
        records = sorted({record for record in slots if record and record.steps > last})
        mark = milestone(newest)
        if mark != self.milestone.steps:
            record = self._channel.read_slot(mark)
            if record and record.steps == mark:
                self.milestone = record
        return records
