"""`mfu-agent doctor`, on the real pynvml and real aggregators."""

import json
import re
import socket

import pytest
import trustme

from mfu_agent.cli.doctor.aggregators import check_aggregators
from mfu_agent.cli.doctor.variables import known_variables
from tests.support.nvml import GPM
from tests.support.processes import MFU_AGENT, free_port
from tests.support.programs import ROOT
from tests.support.servers import Aggregator
from tests.viewing.doctor import Diagnosis


def test_a_healthy_host_passes_and_leaves_no_run(processes, nvml, aggregator):
    nvml.add(2, reasons=0x4)  # A power cap is how healthy GPUs run.
    text = processes.start(*MFU_AGENT, "doctor", env={**nvml.env, **aggregator.env}).finish()
    for part in (
        "NVIDIA driver 580.105.08, with 2 GPUs",
        f"GPU 1: NVIDIA H100 80GB HBM3 ({nvml.uuids[1]}) is the catalogue's H100 SXM",
        "989.4 TFLOP/s in BF16 at 1830 MHz",
        "GPU 0: clock 1980 MHz, at most 1980 MHz, drawing 650 W, power limit 700 W, 60 C",
        "PyTorch 2.",
        "May wrap, in os: _exit",
        "optim.Optimizer.step",
        f"{aggregator.address} takes reports",
    ):
        assert part in text
    assert text.endswith("0 problems, 0 warnings.\n")
    assert aggregator.runs() == []


def test_each_sick_gpu_is_named_with_its_remedy(processes, nvml):
    nvml.add(clock_mhz=1110, reasons=0x48).add(name="NVIDIA RTX A1000").add(lost=1)
    nvml.add(limit_milliwatts=500_000).add(clock_mhz=1200, reasons=0x2).add(clock_mhz=None)
    nvml.add(reasons=0xA4).add(clock_mhz=1500, max_clock_mhz=1500).add(clock_mhz=345, reasons=0x1)
    found = Diagnosis(processes, env=nvml.env, status=1)
    found.assert_said(
        "fail",
        "gpus",
        "GPU 0 is slowed by hw_slowdown, hw_thermal...cooling",
        "GPU 1: NVIDIA RTX A1000...not in the catalogue...MFU_AGENT_PEAK_TFLOPS",
        "GPU 2...lost...dmesg",
    )
    found.assert_said(
        "warn",
        "gpus",
        "GPU 3 is limited to 500 W...nvidia-smi -i 3 -pl 700",
        "GPU 4 is held to a set clock...-rgc",
        "GPU 5: NVML gives no SM clock...mfu_datasheet_ratio",
        "GPU 6 signals sw_thermal, hw_power_brake, though its clock is full",
        "GPU 7 can't reach the 1830 MHz",
    )


def test_no_driver_fails_unless_a_peak_is_given(processes, nvml):
    nvml.set("driver", init="error 9")
    found = Diagnosis(processes, env=nvml.env, status=1)
    found.assert_said("fail", "gpus", "No NVIDIA driver answers...nvidia-smi...--measure")
    found = Diagnosis(processes, env={**nvml.env, "MFU_AGENT_PEAK_TFLOPS": 2}, status=0)
    found.assert_said("warn", "gpus", "there are no clocks")


def test_a_hung_driver_is_a_failure_and_the_other_checks_go_on(processes, nvml):
    nvml.add(clock_mhz="hang")
    found = Diagnosis(processes, "--timeout", 1, env=nvml.env, status=1)
    found.assert_said("fail", "gpus", "NVML gave no answer within 1 s")
    found.assert_said("ok", "aggregator", "rank 0 hosts its own")


def test_a_gpu_that_needs_a_reset_or_keeps_failing_fails(processes, nvml):
    nvml.add(clock_mhz="error 16").add(celsius="error 16").add(clock_mhz="error 999")
    nvml.add(uuid="error 16").add(field230_0=1).add(clock_mhz=1200, busy=99, memory_busy=40)
    found = Diagnosis(processes, env=nvml.add(clock_mhz=1200, busy=0, memory_busy=0).env, status=1)
    found.assert_said(
        "fail",
        "gpus",
        "GPU 0...needs a reset...dmesg",
        "GPU 1...needs a reset...dmesg",
        "GPU 2...Unknown Error...dmesg",
        "can't open GPU 3...dmesg",
        "GPU 4...asks for a reset",
    )
    found.assert_said("warn", "gpus", "GPU 5 is busy at a low clock with no reason...-rgc")


def test_it_says_whether_gpm_works(processes, nvml):
    nvml.add(**GPM).add().add(gpm="error 999").add(**{**GPM, "gpm5": "nan"})
    found = Diagnosis(processes, env=nvml.env, status=0)
    passed = "\n".join(found.said("ok", "gpus"))
    assert "GPU 0: activity counters (GPM) work: tensor cores 45%, SMs 85%" in passed
    assert "GPU 1: This GPU has no activity counters (GPM)" in passed
    found.assert_said("warn", "gpus", "GPU 2...fail...tensor_ratio", "GPU 3...give no tensor")


def test_opening_the_gpus_may_take_longer_than_one_answer(processes, nvml):
    nvml.add().set("driver", init="hang")
    found = Diagnosis(processes, "--timeout", 0.25, env=nvml.env, status=1)
    found.assert_said("fail", "gpus", "NVML gave no answer within 1.5 s...nvidia-smi -pm 1")


def test_a_torch_for_amd_needs_no_nvidia_driver(processes, nvml, tmp_path):
    (torch := tmp_path / "torch-2.9.0.dist-info").mkdir()
    (torch / "METADATA").write_text("Name: torch\nVersion: 2.9.0+rocm7.0\n")
    nvml.set("driver", init="error 9")
    found = Diagnosis(processes, env={**nvml.env, "PYTHONPATH": tmp_path}, status=0)
    found.assert_said("warn", "gpus", "built for AMD...mfu_datasheet_ratio")


def test_wrong_variables_are_named_and_secrets_are_not_shown(processes, nvml, tmp_path):
    devices = tmp_path / "devices.json"
    devices.write_text(json.dumps({"devices": [{"id": "mine", "sm_cuont": 4}]}))
    variables = {
        "SEQ_LEN": "8k",
        "ADDRESS": "http://127.0.0.1:1",
        "MODEL": tmp_path / "absent.json",
        "DEVICES": devices,
        "TOKEN_FILE": "hunter2",
        "WINDOW_SECONDS": "soon",
        "DISABLE": "1",
        "TOKNE": "hunter2",
        "SERVICE_HOST": "set by Kubernetes",
        "PORT_9470_TCP_ADDR": "set by Kubernetes",
    }
    env = {f"MFU_AGENT_{name}": value for name, value in variables.items()}
    found = Diagnosis(processes, env={**nvml.add().env, **env}, status=1)
    found.assert_said(
        "fail",
        "variables",
        "MFU_AGENT_ADDRESS must be HOST:PORT",
        "MFU_AGENT_SEQ_LEN must be a positive number, not '8k'",
        "MFU_AGENT_WINDOW_SECONDS must be a number, at least 0.001, not 'soon'",
        "MFU_AGENT_MODEL can't be used...absent.json",
        "devices.json...unknown key 'sm_cuont'...MFU_AGENT_DEVICES",
        "MFU_AGENT_TOKEN_FILE names can't be read",
        "MFU_AGENT_DISABLE turns all reporting off",
    )
    found.assert_said("warn", "variables", "MFU_AGENT_TOKNE...if MFU_AGENT_TOKEN was meant")
    found.assert_said("fail", "aggregator", "was not tried")
    assert found.said("fail", "gpus") == []  # The GPU is not to blame for the device file.
    assert "hunter2" not in found.output


def test_it_knows_every_variable_that_the_package_names():
    source = "".join(path.read_text() for path in (ROOT / "mfu_agent").rglob("*.py"))
    assert set(re.findall(r"MFU_AGENT_[A-Z_]*[A-Z]\b", source)) <= known_variables()


def test_versions_are_read_without_importing_anything(processes, nvml, tmp_path):
    core, engine = tmp_path / "megatron/core", tmp_path / "transformer_engine-1.2.0.dist-info"
    core.mkdir(parents=True)
    (core / "__init__.py").write_text("raise SystemExit('imported')")
    (core / "package_info.py").write_text("MAJOR = 0\nMINOR = 21\nPATCH = 3\n")
    engine.mkdir()
    (engine / "METADATA").write_text("Name: transformer_engine\nVersion: 1.2.0+abc\n")
    found = Diagnosis(processes, env={**nvml.add().env, "PYTHONPATH": tmp_path}, status=0)
    assert "Megatron Core 0.21.3" in found.said("ok", "software")
    found.assert_said("warn", "software", "Transformer Engine 1.2.0+abc is older than 2.0")


def test_every_address_is_tried(processes, nvml, aggregator):
    closed = f"127.0.0.1:{free_port()}"
    env = {"MFU_AGENT_ADDRESS": f"{closed}, {aggregator.address},{aggregator.http}"}
    found = Diagnosis(processes, env={**nvml.add().env, **env}, status=1)
    assert found.output.startswith("{")  # gRPC logged nothing.
    found.assert_said("ok", "aggregator", f"{aggregator.address} takes reports")
    found.assert_said(
        "fail",
        "aggregator",
        f"{closed}...refused...--grpc 0.0.0.0:9470",
        f"{aggregator.http}...not its HTTP port",
    )


def test_a_port_that_never_answers_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        [check] = check_aggregators([f"127.0.0.1:{silent.getsockname()[1]}"], 0.3)
    assert check.status == "fail" and "firewall" in check.remedy


def test_each_missing_credential_gets_its_own_remedy(processes, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    pair = authority.issue_cert("mfu.test").private_key_and_cert_chain_pem
    pair.write_to_path(both := tmp_path / "both.pem")
    flags = ("--grpc-tls-cert", both, "--grpc-tls-key", both, "--grpc-tls-client-ca", ca)
    aggregator = Aggregator(processes).start(*flags, env={"MFU_AGENT_TOKEN": "open-sesame"})

    for variables, remedy in (
        ({}, "set MFU_AGENT_TLS=1"),
        ({"TLS": 1}, "Set MFU_AGENT_TLS_CA"),
        ({"TLS_CA": ca}, "MFU_AGENT_TLS_SERVER_NAME"),
        ({"TLS_SERVER_NAME": "mfu.test"}, "set MFU_AGENT_TLS_CERT"),
        ({"TLS_CERT": both, "TLS_KEY": both}, "Set MFU_AGENT_TOKEN"),
        ({"TOKEN": "wrong"}, "Set MFU_AGENT_TOKEN"),
        ({"TOKEN": "open-sesame"}, ""),
    ):
        for name, value in variables.items():
            monkeypatch.setenv(f"MFU_AGENT_{name}", str(value))
        [check] = check_aggregators([aggregator.address], 60)
        assert remedy in check.remedy and check.status == ("fail" if remedy else "ok"), check
    assert aggregator.runs() == []


@pytest.mark.parametrize("arguments", [("--address", "http://x"), ("--device", "cpu")])
def test_a_wrong_argument_is_status_2(processes, arguments):
    assert arguments[0] in processes.start(*MFU_AGENT, "doctor", *arguments).finish(2)
