"""The loop's own code and the exchange of gradients, from real jobs to their findings."""

import json
import re

import pytest
from pytest import approx

from mfu_agent.agent.stacks import py_spy
from mfu_agent.agent.stacks.host_code import HostCodeWatch
from mfu_agent.channel.messages import RankSetup, WaitNotes
from mfu_agent.wire import pb
from tests.support.processes import MFU_AGENT, free_port
from tests.support.programs import ROOT
from tests.support.servers import findings
from tests.support.trainers import unusual_lines

_JOB = ROOT / "tests/causes/slow_job.py"
_SLOW_LINE = 1 + _JOB.read_text().partition("# The slow line.")[0].count("\n")


def start(processes, aggregator, how, **env):
    env = {**aggregator.env, "MFU_AGENT_RUN": how, "MFU_AGENT_PEAK_TFLOPS": 1, **env}
    return processes.start(*MFU_AGENT, "run", _JOB, how, env={"PYTHONPATH": ROOT, **env})


def wait_for_host_code(aggregator, name, words, cost):
    def is_found(run):
        return any(
            words in found["message"] and found["cost"] == approx(cost, abs=0.05)
            for found in findings(run, "host_code")
        )

    return aggregator.wait_for_run(is_found, name, seconds=150)


def test_only_the_line_at_which_the_gpu_idles_is_named(processes, aggregator):
    """In each job the host spends most of its time in `item`, waiting for the GPU."""
    for how in ("exposed", "hidden", "averaged"):
        start(processes, aggregator, how)
    start(processes, aggregator, "exposed", MFU_AGENT_RUN="denied", MFU_AGENT_STACKS=0)
    line = f"at slow_job.py:{_SLOW_LINE} (get_batch)"
    run = wait_for_host_code(aggregator, "exposed", line, 0.1 / 0.3)
    assert run["step_parts"]["forward"] == approx(0.2, abs=0.03)
    assert line in next(item for item in run["verdict"] if item["name"] == "host_code")["advice"]
    wait_for_host_code(aggregator, "denied", "The line is not known", 0.1 / 0.3)
    run = aggregator.wait_for_run(lambda run: run["steps"] > 40, "hidden")
    assert not findings(run, "host_code")
    assert run["step_parts"]["outside"] < 0.02
    # The GPU averages weights outside the model, and the host's wait for that is no idling.
    wait_for_host_code(aggregator, "averaged", line, 0.1 / 0.5)


def test_a_slow_exchange_is_timed_under_ddp_with_nothing_added_to_the_log(processes, aggregator):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [start(processes, aggregator, "ddp", RANK=rank, **job) for rank in (0, 1)]
    found = aggregator.wait_for_finding("gradient_sync", seconds=120)
    assert found["reason"] == "slow_exchange" and 0.3 < found["cost"] < 0.6
    assert aggregator.run()["step_parts"]["gradient_sync"] > 0.09
    output = "".join(rank.finish() for rank in ranks)
    assert unusual_lines(output) == []
    assert re.search(
        r"Waiting for gradients, \d+%.*is unexplained.*mfu-agent run --profile", output
    )


@pytest.mark.parametrize(("busy_ratio", "charged"), [(None, 0.5), (0.5, 0.5), (0.8, 0.2), (1, 0)])
def test_no_more_is_charged_than_the_driver_sees_the_gpu_idle(monkeypatch, busy_ratio, charged):
    monkeypatch.setenv("MFU_AGENT_STACKS", "0")
    watch, report = HostCodeWatch(0), pb.ReportRequest()
    for _ in range(3):
        watch.see_gpu(busy_ratio)
    recent = report.recent_steps
    recent.MergeFrom(pb.RecentSteps(step_seconds=[1], gap_seconds=[0]))
    recent.waits.add(name="host", place=pb.WAIT_PLACE_STEP, seconds=[0.5], mean_seconds=0.5)
    watch.fill(report, RankSetup(waits=WaitNotes(uses_gpu=True)), 0.0)
    assert sum(wait.seconds[0] for wait in recent.waits) == approx(charged)


def test_samples_are_dated_from_the_traces_end_however_late_the_first_one_came(monkeypatch):
    def event(phase, name, milliseconds):
        place = {"filename": "train.py", "line": 1}
        return {"args": place, "name": name, "ph": phase, "tid": 7, "ts": 1000 * milliseconds}

    events = [("B", "sync", 45), ("E", "sync", 510), ("B", "log", 510), ("E", "log", 1000)]
    trace = json.dumps([event(*one) for one in events]).encode()
    monkeypatch.setattr(py_spy, "_run", lambda *_: (101.0, None, trace, 0))
    *_, log = py_spy.sample_thread(1, 7, seconds=1, rate=100)
    assert (log.frames[0].function, log.start) == ("log", pytest.approx(100.5))
