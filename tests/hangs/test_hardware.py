"""Only what rises during a run is a hardware warning. NVML is the stand-in, and sysfs made up."""

import pytest

from mfu_agent.agent.gpu.backend import GpuHealth
from mfu_agent.agent.gpu.health import HealthWatch
from mfu_agent.agent.hardware_log import HardwareLog
from mfu_agent.agent.host.infiniband import PortWatch
from mfu_agent.wire import pb
from tests.support.reports import Bench, job
from tests.support.servers import findings
from tests.support.trainers import MEASURABLE, Trainer


def report(log, now):
    bench, ranks = Bench(), job(2)
    ranks[1].hardware_events = log.describe(now)
    bench.train(ranks, 2)
    return bench.run()["findings"]


def counted(name, *counts):
    return [GpuHealth(counters={name: count}) for count in counts]


def widths(*lanes):
    return [GpuHealth(pcie_lanes=count, max_pcie_lanes=16) for count in lanes]


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        (counted("ecc", 5, 5), None),
        (counted("ecc", 5, 6, 7), ("gpu_fault", "critical", "2 uncorrected ECC errors")),
        (counted("row_remap", 1, 1), None),
        (counted("row_remap", 0, 1), ("gpu_fault", "critical", "a failed row remapping")),
        (counted("recovery_action", 1, 1, 0), None),
        (counted("recovery_action", 0, 2), ("gpu_fault", "critical", "asks for a reboot")),
        ([GpuHealth(xids=(13, 31, 43, 45))], None),
        ([GpuHealth(xids=(63,))], ("gpu_fault", "warning", "Xid 63")),
        (counted("nvlink_retries", 900, 902, 902), None),
        (counted("nvlink_retries", 900, 902, 903, 909), ("link_degraded", "warning", "9 NVLink")),
        (counted("nvlink_recoveries", 0, 1), ("link_degraded", "warning", "1 NVLink error.")),
        (widths(16, 16, 8, 16), None),
        (widths(16, 8, 8, 16, 16), None),
        (widths(16, 8, 8), ("link_degraded", "warning", "narrowed from x16 to x8")),
        (widths(8, 8), ("link_degraded", "info", "x8 of x16 from the start")),
    ],
)
def test_what_a_gpus_readings_mean(readings, expected):
    log = HardwareLog()
    watch = HealthWatch(log)
    for index, health in enumerate(readings):
        watch.take("GPU-1", health, True, 5 * index)
    found = report(log, 30)
    assert [(f["kind"], f["severity"]) for f in found] == ([expected[:2]] if expected else [])
    for finding in found:
        assert (finding["ranks"], finding["blame"]) == ([1], "node")
        assert expected[2] in finding["message"]


def test_an_idle_gpus_link_and_another_gpus_counters_are_no_warning():
    log = HardwareLog()
    watch = HealthWatch(log)
    for index, health in enumerate(widths(16, 1, 1)):
        watch.take("GPU-0", health, not index, index)
    assert report(log, 9) == []
    for uuid, health in zip(("GPU-0", "GPU-0", "GPU-1"), counted("ecc", 0, 1, 9), strict=True):
        watch.take(uuid, health, True, 9)
    assert report(log, 9) == []


def test_an_infiniband_port_that_goes_down_is_named_for_half_an_hour(tmp_path):
    def read(now, downed):
        for device, state in (("mlx5_0", "4: ACTIVE"), ("mlx5_1", "1: DOWN")):
            port = tmp_path / f"class/infiniband/{device}/ports/1"
            (port / "counters").mkdir(parents=True, exist_ok=True)
            (port / "state").write_text(f"{state}\n")
            (port / "counters/link_downed").write_text(f"{downed}\n")
        ports.read(now)
        return [finding["message"] for finding in report(log, now)]

    log = HardwareLog()
    ports = PortWatch(log, str(tmp_path))
    assert read(0, 7) == read(15, 7) == []
    assert read(30, 9) == ["rank 1, node0, GPU-1: InfiniBand port mlx5_0:1 went down 2 times."]
    assert read(1900, 9) == []


def test_many_hosts_with_many_events_make_few_and_short_findings():
    bench, ranks = Bench(), job(400)
    for rank in ranks:
        flap = pb.HardwareEvent(kind="ib_flap", subject="{0}\n" * 99, age_seconds=-1)
        rank.hardware_events = [
            pb.HardwareEvent(kind="new"),
            flap,
            *[pb.HardwareEvent(kind="ecc")] * 99,
        ]
    bench.train(ranks, 2)
    found = bench.run()["findings"]
    assert len(found) == 2 * 17
    assert all(len(f["message"]) < 4000 and f["message"].isprintable() for f in found)


def test_faults_come_through_the_real_pynvml(processes, aggregator, nvml):
    old = {"xids": "48", "field4_0": 3, "field145_0": 0, "field230_0": 0, "field162_5": 40}
    nvml.add(1, lanes=16, max_lanes=16, **old)
    trainer = Trainer(processes, {**aggregator.env, **MEASURABLE, **nvml.env})
    trainer.tell("steps_until_told()")
    assert aggregator.wait_for_run(lambda run: run["steps"] > 120)["findings"] == []
    nvml.set(0, xids="48 31 94", field4_0=4, field145_0=1, field230_0=1, field162_5=42, lanes=8)
    run = aggregator.wait_for_run(lambda run: "x8" in str(run["findings"]))
    [fault], [link] = findings(run, "gpu_fault"), findings(run, "link_degraded")
    assert set(fault["message"].rstrip(".").partition(": ")[2].split(", ")) == {
        "Xid 94",
        "1 uncorrected ECC error",
        "a failed row remapping",
        "the driver asks for a reset",
    }
    assert "2 NVLink errors" in link["message"]
    assert (fault["uuids"], link["reason"]) == (nvml.uuids, "pcie_narrowed")
    assert trainer.finish() == []
