"""The Trainer callback, on the real library, with a real agent and aggregator."""

import json
import sys

import pytest

from tests.integrations import trainer_job
from tests.support.trainers import unusual_lines

LINEAR = 6 * (4 * 16 * 16 + 3 * 16 * 32 + 16 * 64)  # FLOPs a token


def flops(length):
    return LINEAR * length + 3 * 4 * 16 * length * (length + 1) / 2


@pytest.mark.parametrize("batching", ["padded", pytest.param("packed", marks=pytest.mark.slow)])
def test_accumulated_steps_are_counted_once_and_exactly(processes, aggregator, nvml, batching):
    env = {**aggregator.env, **nvml.add().env}
    output = processes.start(sys.executable, trainer_job.__file__, batching, env=env).finish()
    result = json.loads(output.partition("RESULT")[2].splitlines()[0])
    run = aggregator.wait_for_run(state="finished")

    batches = result["watched"]["batches"]
    lengths = [length for rows, length in batches for _ in range(rows)]
    if batching == "packed":
        lengths = 2 * trainer_job.LENGTHS
    assert (len(batches), run["steps"]) == (10, 6)
    assert run["tokens"] == sum(lengths)
    assert (run["unit"], run["real_tokens"]) == ("tokens", sum(lengths))
    assert (run["flops_source"], run["notes"]) == ("formula", [])
    assert run["model_flops"] == sum(map(flops, lengths))
    assert run["precision"] == {"bf16": 1}  # The weights are FP32, under autocast.
    assert run["phase_seconds"].keys() == {"eval", "checkpoint"}
    # A save that follows is named by nobody, and must not be taken for a stall.
    assert result["names_phases"] == {"during": True, "after": False}
    assert result["watched"] == result["alone"]
    assert not any("mfu_agent:" in line for line in unusual_lines(output))
