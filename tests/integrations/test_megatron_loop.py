"""What Megatron's loop tells, and the step that is reported from it."""

from types import SimpleNamespace
from unittest.mock import Mock

from mfu_agent.integrations.megatron import MegatronLoop


def test_a_middle_stage_of_a_bridge_builder_takes_the_length_from_the_jobs_config():
    loop = MegatronLoop()
    loop.attach, loop.report = Mock(), Mock()
    config = SimpleNamespace(model=SimpleNamespace(seq_length=32))
    loop.begin([])
    loop.end()
    loop.count(config, batch_size=8, seqlen_sum=None, seqlen_squared_sum=None)
    loop.finish()
    (step,) = loop.report.call_args_list
    assert (step.args[0], step.kwargs["squared_lengths"]) == (8 * 32, None)
