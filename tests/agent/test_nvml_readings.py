"""Single readings of the NVML backend, through the real pynvml in a process of its own."""

import json
import os
import subprocess
import sys

import pynvml
import pytest

from mfu_agent.agent.gpu.nvml_activity import METRICS
from tests.support.nvml import GPM, build_library

_PROGRAM = """
import json, os, pathlib, sys, time, pynvml
from mfu_agent.agent.gpu.backend import GpuError, GpuHint
from mfu_agent.agent.gpu.nvml import open_gpu

def answer(**fields):
    for name, value in fields.items():
        pathlib.Path(os.environ["NVML_STAND_IN"], f"0.{name}").write_text(str(value))

def show(read):
    try:
        print(json.dumps(read()))
    except GpuError as error:
        print(json.dumps(f"{type(error).__name__}: {error}"))

def activity():
    time.sleep(0.12)
    found = gpu.read_activity()
    return found and found.signals

gpu = open_gpu(GpuHint(local_rank=0), {})
exec(sys.argv[1])
"""


def read(nvml, script, **env):
    """What each `show` in the script gave."""
    command, env = [sys.executable, "-c", _PROGRAM, script], {**os.environ, **nvml.env, **env}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_ids_of_gpm_are_those_that_pynvml_names():
    names = "ANY_TENSOR_UTIL SM_UTIL DRAM_BW_UTIL NVLINK_TOTAL_RX_PER_SEC NVLINK_TOTAL_TX_PER_SEC"
    expected = [getattr(pynvml, f"NVML_GPM_METRIC_{name}") for name in names.split()]
    assert [metric_id for metric_id, _ in METRICS.values()] == expected


def test_gpm_gives_ratios_and_bytes_and_each_metric_fails_alone(nvml):
    script = """
show(activity); show(activity)
answer(gpm5=0, gpm2=100.4, gpm10="nan", gpm60="error 3", gpm61=-1); show(activity)
answer(gpm5=4294967295, gpm2="inf"); show(activity)
answer(gpm="error 999"); show(activity)
answer(gpm=1, gpm5=50); show(activity); show(activity)
"""
    first, usual, odd, impossible, failed, again, recovered = read(nvml.add(1, **GPM), script)
    assert first is again is None
    assert usual == pytest.approx(
        {
            "tensor_active_ratio": 0.45,
            "sm_active_ratio": 0.85,
            "dram_active_ratio": 0.3,
            "nvlink_receive_bytes_per_second": 2**31,
            "nvlink_transmit_bytes_per_second": 2**30,
        }
    )
    assert odd == {"tensor_active_ratio": 0, "sm_active_ratio": 1}
    assert impossible == {}
    assert failed == "GpuError: NVML's activity counters (GPM) fail (Unknown Error)"
    assert recovered == {"tensor_active_ratio": 0.5}


@pytest.mark.parametrize(
    ("fields", "script", "reason"),
    [
        ({}, "", "need Hopper or later"),
        ({"gpm": 0}, "", "need Hopper or later"),
        ({**GPM, "mig": 1}, "", "in MIG mode"),
        (GPM, "del pynvml.nvmlGpmQueryDeviceSupport", "nvidia-ml-py is too old"),
    ],
)
def test_missing_gpm_says_why(nvml, fields, script, reason):
    [answer] = read(nvml.add(1, **fields), f"{script}\nshow(activity)")
    assert reason in answer


def test_a_driver_without_gpms_functions_says_so(nvml, tmp_path):
    library = str(build_library(tmp_path, "-DOLD_DRIVER"))
    [answer] = read(nvml.add(1, **GPM), "show(activity)", LD_LIBRARY_PATH=library)
    assert "driver is too old" in answer
