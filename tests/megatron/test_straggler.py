"""A slow rank in real Megatron, where collectives make every rank's step equally long."""

import pytest

from tests.megatron.harness import machine, wheels
from tests.megatron.training import ARGUMENTS, RUN, SCRIPT


@pytest.mark.slow
def test_a_slow_rank_is_named_under_tensor_parallelism(processes, aggregator, nvml):
    env = {**aggregator.env, **nvml.add(2).env, **machine.variables(wheels.CURRENT)}
    flags = f"{ARGUMENTS} --bf16 --tensor-model-parallel-size 2 --num-layers 1 --train-iters 9999"
    processes.torchrun(
        2,
        *("-m", "tests.megatron.harness.launch", *RUN, SCRIPT, *flags.split()),
        env={**env, "MFU_AGENT_STRAGGLER": 1, "TINY": "slow=1"},
    )
    assert aggregator.wait_for_finding("straggler", seconds=240)["ranks"] == [1]


@pytest.fixture
def seen(jobs):
    def run(folder):
        job = jobs.machine(wheels.CURRENT).run(["-m", "tests.megatron.cases"], folder, ranks=2)
        return job.result()

    return jobs.once("megatron-cases", run)


@pytest.mark.parametrize(
    ("setting", "timed"),
    [
        ("plain", ["core_attention"]),
        ("sequence_parallel", ["core_attention"]),
        ("context_parallel", ["linear_qkv"]),
        ("window", ["linear_qkv"]),
        ("sequence_and_context_parallel", []),
        ("cuda_graphs", []),
        ("packed", ["linear_qkv"]),
    ],
)
def test_only_a_module_without_collectives_is_timed(seen, setting, timed):
    assert seen["timed"][setting] == timed


def test_attentions_work_follows_the_squares_of_the_lengths(seen):
    heads, width = 4, 16
    assert seen["work"] == {"8": 8**2 * heads * width, "3+5": (3**2 + 5**2) * heads * width}


def test_context_parallel_ranks_share_one_replicas_tokens(seen):
    found = seen["context_parallel"]
    assert found["sizes"] == {"tp": 1, "pp": 1, "cp": 2, "ep": 1, "dp": 1}
    assert (found["model_parallel_size"], found["token_scale"]) == (2, 1)


def test_an_unknown_megatron_release_has_no_precision_and_keeps_its_tokens(seen):
    found = seen["unknown_version"]
    assert (found["source"], found["token_scale"]) == ("unknown", 1)
    assert "Megatron 7.0.0" in found["reason"]


def test_fp32_master_weights_of_a_bf16_model_are_not_fp32_compute(seen):
    assert seen["master_weights"]["linear_shares"] == {"bf16": 1}


def test_looking_through_the_loops_variables_keeps_no_tensor_alive(seen):
    assert seen["freed"] == [True, True]
