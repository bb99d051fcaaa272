"""`mfu-agent doctor --measure`. The products run on the CPU; tests/gpu has those on a GPU."""

import json
import re
import sys

import pytest

from mfu_agent.cli.doctor.matmuls import Load, make_product, precisions_of
from mfu_agent.cli.doctor.measure import MeasuredRate
from mfu_agent.cli.doctor.verdict import judge
from tests.support.processes import MFU_AGENT
from tests.viewing.doctor import Diagnosis

BRIEFLY = ("--measure", "--seconds", 0.3)
# Stands in for torch and a GPU that takes 0.1 s over a product of 2 x 10,000^3 FLOPs: 20 TFLOP/s.
_ON_A_STAND_IN = """
import sys, time, types
from mfu_agent.cli import main
from mfu_agent.cli.doctor import matmuls

class StandIn:
    name, on_gpu, precisions = "a stand-in", True, ["bf16", "fp8", "fp4"]
    def __init__(self, torch, device):
        del sys.modules["torch"]
    def prepare(self, precision):
        if precision == "fp4":
            raise RuntimeError("no kernel image")
        return matmuls.Load(10_000, 1, None)
    def run(self, load):
        time.sleep(0.1)
        return 0.1

sys.modules["torch"], matmuls.Matmuls = types.ModuleType("torch"), StandIn
main()
"""


@pytest.mark.slow
def test_on_a_cpu_it_suggests_a_peak_and_never_uses_a_gpus(processes, nvml, aggregator):
    job = {"RANK": 3, "WORLD_SIZE": 8, "MFU_AGENT_PRECISION": "fp32", **aggregator.env}
    command = (*MFU_AGENT, "doctor", *BRIEFLY, "--device", "cpu")
    text = processes.start(*command, env={**nvml.add().env, **job}).finish()

    rows = {line.split()[0]: line.split() for line in text.splitlines() if line.endswith(" -")}
    assert rows.keys() == {"FP32", "BF16"}
    suggested = float(re.search(r"MFU_AGENT_PEAK_TFLOPS=([^,]+)", text)[1])
    assert suggested > float(rows["FP32"][2]) > 0
    assert "100%" in text  # The progress bar's end.
    assert "mfu_agent:" not in text  # The agent's log.
    assert aggregator.runs() == []


def test_mfu_is_at_the_measured_clock_and_fails_above_100_percent(processes, nvml, tmp_path):
    # At 800 MHz, 10 SMs make 16 TFLOP/s in BF16 and 32 in FP8. At boost they make 25 and 50.
    rates = {"bf16": {"flops_per_clock_per_sm": 2000}, "fp8": {"flops_per_clock_per_sm": 4000}}
    row = {"id": "Mine", "sm_count": 10, "boost_mhz": 1250, "rates": rates}
    (tmp_path / "devices.json").write_text(json.dumps([row]))
    env = {**nvml.add(name="Mine", clock_mhz=800).env, "MFU_AGENT_DEVICES": "devices.json"}
    program = (sys.executable, "-c", _ON_A_STAND_IN)
    found = Diagnosis(processes, *BRIEFLY, env=env, status=1, program=program)

    keys = ("tflops", "clock_mhz", "boost_mhz", "power_watts", "mfu", "mfu_datasheet")
    bf16, fp8, fp4 = ([row[key] for key in keys] for row in found.document["measurements"])
    assert bf16 == pytest.approx([20, 800, 1250, 650, 20 / 16, 20 / 25])
    assert fp8 == pytest.approx([20, 800, 1250, 650, 20 / 32, 20 / 50])
    assert fp4 == [None] * 6
    found.assert_said("fail", "measurement", "BF16 reads an MFU of 125.0%...MFU_AGENT_DEVICES")
    found.assert_said("warn", "measurement", "FP4 could not be run: no kernel image")
    assert found.document["suggested_peak_tflops"] is None


@pytest.mark.slow
def test_an_unknown_gpu_gets_a_suggestion_which_is_then_checked(processes, nvml):
    env, program = nvml.add(name="NVIDIA RTX A1000").env, (sys.executable, "-c", _ON_A_STAND_IN)
    found = Diagnosis(processes, *BRIEFLY, env=env, status=1, program=program)
    assert found.document["suggested_peak_tflops"] == 22

    env = {**env, "MFU_AGENT_PEAK_TFLOPS": 22}
    found = Diagnosis(processes, *BRIEFLY, env=env, status=0, program=program)
    assert found.document["measurements"][0]["mfu"] == pytest.approx(20 / 22)


def test_without_torch_it_says_so(processes, nvml, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('No module named torch')")
    env = {**nvml.add().env, "PYTHONPATH": tmp_path}
    found = Diagnosis(processes, *BRIEFLY, env=env, status=1)
    found.assert_said("fail", "measurement", "PyTorch can't be imported...pip install torch")


@pytest.mark.parametrize(
    ("given", "failing"),
    [
        ({}, ["FP8"]),
        ({"peak_tflops": 100}, []),
        ({"peak_tflops": 100, "precision": "fp8"}, ["FP8"]),
    ],
)
def test_a_users_one_peak_is_held_against_fp8_only_if_the_job_states_fp8(given, failing):
    results = [
        MeasuredRate("bf16", tflops=80, mfu=0.8, mfu_datasheet=0.8),
        MeasuredRate("fp8", tflops=150, mfu=1.5, mfu_datasheet=1.5),
    ]
    assert [c.message.split()[0] for c in judge(results, given) if c.status == "fail"] == failing


def test_a_clock_above_boost_is_no_failure():
    results = [MeasuredRate("bf16", tflops=80, mfu=0.95, mfu_datasheet=1.08)]
    assert [check.status for check in judge(results, {})] == ["ok"]


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ((7, 0), "fp32 fp16"),  # V100
        ((8, 0), "fp32 tf32 fp16 bf16"),  # A100
        ((8, 9), "fp32 tf32 fp16 bf16 fp8"),  # L40S
        ((10, 0), "fp32 tf32 fp16 bf16 fp8 fp4"),  # B200
    ],
)
def test_precisions_follow_the_compute_capability(capability, expected):
    assert precisions_of(capability) == expected.split()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "fp8", "fp4"])
def test_operands_pass_torchs_checks_and_have_the_flops_claimed(precision):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    product = make_product(torch, precision, 256, "meta")  # Checked by CUDA's rules.
    with FlopCounterMode(display=False) as counter:
        assert product().shape == (256, 256)
    packed = 2 if precision == "fp4" else 1  # torch counts a byte of two values as one.
    assert counter.get_total_flops() * packed == Load(256, 1, product).flops
