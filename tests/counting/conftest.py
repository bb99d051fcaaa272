"""Runs the real recorder in the test's own process, with no agent, and reads what it wrote."""

import pytest
import torch

import mfu_agent
from mfu_agent.channel.messages import StepTotals
from mfu_agent.trainer.lifecycle import LIFECYCLE
from mfu_agent.trainer.recording.agent_process import AgentProcess


class Reported:
    """What an agent would read."""

    @property
    def totals(self):
        channel = LIFECYCLE.recorder.link.channel
        return channel.read_slot(channel.written_steps) or StepTotals()

    @property
    def workload(self):
        return LIFECYCLE.recorder.link.channel.setup.read().workload

    @property
    def phases(self):
        return LIFECYCLE.recorder.link.phases.seconds

    @property
    def flops(self):
        """None unless every step has been counted."""
        totals = self.totals
        is_whole = totals.counted_seconds == pytest.approx(totals.seconds)
        return totals.linear_flops + totals.score_flops if is_whole else None

    @property
    def real_tokens(self):
        return self.totals.tokens - self.totals.padding_tokens


@pytest.fixture
def reported(monkeypatch):
    monkeypatch.setattr(AgentProcess, "keep_alive", lambda self: None)
    monkeypatch.setattr(LIFECYCLE, "_add_exit_hooks", lambda: None)
    monkeypatch.setenv("MFU_AGENT_ATTENTION", "full")  # As FlopCounterMode counts.
    state, threads = dict(vars(LIFECYCLE)), torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield Reported()
    mfu_agent.shutdown()
    vars(LIFECYCLE).update(state)
    torch.set_num_threads(threads)
