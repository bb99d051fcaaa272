"""Reads what the recorder in this process has written."""

import pytest

from mfu_agent.channel.memory import read_timed_parts
from mfu_agent.channel.messages import StepTotals
from mfu_agent.trainer.steps.lifecycle import LIFECYCLE


class Reported:
    """What an agent would read."""

    @property
    def totals(self):
        channel = LIFECYCLE.queue.link.channel
        return channel.read_slot(channel.written_steps) or StepTotals()

    @property
    def workload(self):
        return LIFECYCLE.queue.link.channel.setup.read().workload

    @property
    def parts(self):
        return read_timed_parts(self.totals)

    @property
    def phases(self):
        return LIFECYCLE.queue.link.phases.seconds

    @property
    def flops(self):
        """None unless every step has been counted."""
        totals = self.totals
        is_whole = totals.counted_seconds == pytest.approx(totals.seconds)
        return totals.linear_flops + totals.score_flops if is_whole else None

    @property
    def real_tokens(self):
        return self.totals.tokens - self.totals.padding_tokens
