"""What a report says of the steps that the aggregator has yet to acknowledge."""

import struct

from mfu_agent.agent.accounting.recent_steps import RecentSteps
from mfu_agent.channel.messages import StepTotals
from mfu_agent.limits import TIMED_PARTS_FORMAT


def test_the_parts_of_a_step_are_sent_until_it_is_acknowledged():
    recent, newest = RecentSteps(world_size=1), StepTotals()
    for number, forward in ((1, 0.25), (2, 0.125)):
        parts = struct.pack(TIMED_PARTS_FORMAT, number, 1, 1.0, forward, 0.5, 0.0, 0.125)
        step = StepTotals(steps=number, seconds=number, ended_at=number, timed_parts=parts)
        recent.add(newest, step)
        newest = step
    sent = [recent.describe(after, newest, []).parts for after in (0, 0, 1, 2)]
    expected = [(2, 0.375), (2, 0.375), (1, 0.125), (0, 0.0)]
    assert [(parts.steps, parts.forward_seconds) for parts in sent] == expected
