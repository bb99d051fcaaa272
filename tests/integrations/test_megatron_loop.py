"""What Megatron's loop tells, and the step that is reported from it."""

from types import SimpleNamespace
from unittest.mock import Mock

from mfu_agent.integrations.megatron_loop import Loop
from mfu_agent.trainer import api
from mfu_agent.trainer.inspection.modules import Offer


def test_a_middle_stage_of_a_bridge_builder_takes_the_length_from_the_jobs_config(monkeypatch):
    reporter, loop = Mock(), Loop()
    monkeypatch.setattr(api, "current_reporter", lambda: reporter)
    config = SimpleNamespace(model=SimpleNamespace(seq_length=32))
    try:
        loop.begin([])
        loop.end()
        loop.count(config, batch_size=8, seqlen_sum=None, seqlen_squared_sum=None)
        loop.finish()
    finally:
        Offer.withdraw()
    (step,) = reporter.full_step.call_args_list
    assert (step.args[0], step.kwargs["squared_lengths"]) == (8 * 32, None)
