"""`mfu-agent profile` and `run --profile` on real jobs, and each way in which Kineto harms one."""

import json
import os
import re
import stat
import sys
import types
from pathlib import Path

import pytest
import torch
from pytest import approx

from mfu_agent.agent import traces
from mfu_agent.torch_access import profiler
from tests.support.processes import MFU_AGENT, free_port, wait_for
from tests.support.programs import ROOT

_JOB = ROOT / "tests/profiles/captured_job.py"


@pytest.fixture
def start(processes, aggregator, tmp_path):
    def start(how, *steps, options=(), **env):
        env = {**aggregator.env, "TMPDIR": tmp_path, "MFU_AGENT_PEAK_TFLOPS": 1, **env}
        env["MFU_AGENT_RUN"] = f"{tmp_path.name}-{os.getpid()}"
        return processes.start(*MFU_AGENT, "run", *options, _JOB, how, *steps, env=env)

    return start


def test_a_running_jobs_ranks_are_recorded_and_the_summary_joins_the_record(
    processes, aggregator, start
):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [start("range", RANK=rank, **job) for rank in (0, 1)]
    name = aggregator.wait_for_run(lambda run: run["steps"] > 30 and run["step_parts"])["run"]
    assert "not other" in processes.start(*MFU_AGENT, "profile", "other").finish(1)
    output = processes.start(*MFU_AGENT, "profile", name).finish()
    assert (
        "2 ranks on CPU, under DDP: 3 steps of" in output and "From the peak to the MFU" in output
    )
    assert re.search(r"The capture cost the job .* Steps are .* since", output)
    folder = Path(re.search(r"The traces are in (\S+)\.\n", output)[1])
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())}
    assert modes == {folder.name: 0o700} | dict.fromkeys(
        ("rank0.json", "rank1.json", "explanation.json"), 0o600
    )
    found = json.loads((folder / "explanation.json").read_text())
    # Forward, and the gradients of both weights and of the second layer's input.
    flops = 2 * 256 * (2 * 512 * 512 + 3 * 512 * 8)
    assert [rank["matmul_flops"] for rank in found["ranks"]] == [4 * flops] * 2
    assert min(found["ranks"][0]["seconds"][p] for p in ("optimizer", "communication")) > 0
    # A range of the user's that began in the first capture ends in this one.
    processes.start(*MFU_AGENT, "profile", name).finish()
    assert all("Profile" not in rank.finish() for rank in ranks)
    run = aggregator.wait_for_run(state="finished")
    assert (run["profile"]["ranks"], run["profile"]["steps"], run["unexplained"]) == (2, 4, None)
    assert run["phase_seconds"]["profile"] > 0
    assert all(item["label"] != "profile" for item in run["verdict"])
    [rest] = (loss["ratio"] for loss in run["losses"] if loss["part"] == "rest")
    assert sum(loss["ratio"] for loss in run["profile"]["rest_losses"]) == approx(rest)

    def report():
        output = processes.start(*MFU_AGENT, "report", name, "--url", aggregator.url).finish()
        return f"from step {run['profile']['first_step']:,}" in output and output

    output = wait_for(report)
    assert "The optimizer" in output and "Rest of the step" not in output
    assert "Parts of a step" in output


def test_a_job_that_exits_in_a_capture_keeps_its_status_and_what_was_recorded(aggregator, start):
    job = start("exit", 100, options=("--profile", 9))
    job.finish(status=3)
    run = aggregator.wait_for_run(lambda run: run["profile"], steps=11)
    assert (run["profile"]["first_step"], run["profile"]["steps"]) == (9, 3)
    job.wait_for_output(f"`mfu-agent explain {run['profile']['folder']}` has the rest")


def test_a_capture_changes_no_loss_and_keeps_out_of_a_forked_worker(processes, aggregator, start):
    job, bare = (
        start("fork", 30, options=("--profile=10",)),
        processes.start(sys.executable, _JOB, "fork", 30),
    )
    assert "worker is profiled: False" in job.finish()
    assert re.search(r"loss .*", bare.finish())[0] in job.output
    run = aggregator.wait_for_run(lambda run: run["profile"], steps=30, tokens=30 * 256)
    assert run["profile"]["steps"] == 2


@pytest.mark.parametrize(
    ("how", "said"), [("own", "has a profiler of its own"), ("later", "mfu-agent explain")]
)
def test_the_users_own_profiler_is_left_alone(start, how, said):
    """The first is warming up as the capture is due, and the second starts during it."""
    job = start(how, 30, options=("--profile", 10))
    assert "own profile has products: True" in job.finish()
    job.wait_for_output(said)


def test_a_loop_on_a_thread_that_ends_in_a_capture_exits_well(start):
    assert "loss" in start("thread", 11, options=("--profile", 10)).finish()


@pytest.mark.parametrize(
    ("cuda", "pool", "variable", "obstacle"),
    [
        ("12.4", (0, 0), "", ""),
        ("12.4", (0, 1), "", "CUDA graphs"),
        (None, (1, 0), "", "CUDA graphs"),
        ("12.10", (0, 1), "", ""),
        ("13.0", (0, 0), "NSYS_PROFILING_SESSION_ID", "Nsight Systems"),
    ],
)
def test_a_capture_is_refused_where_cupti_is_known_to_hang(
    monkeypatch, cuda, pool, variable, obstacle
):
    monkeypatch.setattr(torch.autograd.profiler.KinetoStepTracker, "_step_dict", {})
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: [{"segment_pool_id": pool}])
    monkeypatch.setenv(variable or "UNUSED", "1")
    found = profiler.find_obstacle(uses_gpu=True)
    assert obstacle in found and bool(found) == bool(obstacle)


@pytest.mark.parametrize(("cuda", "teardown"), [("12.4", None), ("12.6", "1")])
def test_cupti_is_detached_after_a_capture_where_that_is_safe(monkeypatch, cuda, teardown):
    seen = []
    stand_in = types.SimpleNamespace(
        start=int, stop=lambda: seen.append(os.getenv("TEARDOWN_CUPTI"))
    )
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.profiler.profiler, "_KinetoProfile", lambda **_: stand_in)
    profiler.Recording(True, lambda *_: None).stop(None)
    assert (seen, os.getenv("TEARDOWN_CUPTI")) == ([teardown], None)


def test_traces_go_to_no_folder_that_others_can_reach_and_replace_none(tmp_path):
    def written():
        (path := tmp_path / "new/trace.json").parent.mkdir()
        path.write_text("{}")
        return str(path)

    folders = [traces.file_away(written(), "../a b", 5, rank) for rank in (0, 1, 0)]
    assert [Path(folder).name for folder in folders] == ["_a_b-step5"] * 2 + ["_a_b-step5-2"]
    Path(folders[0]).parent.chmod(0o777)
    with pytest.raises(OSError, match="not a private folder"):
        traces.file_away(written(), "run", 5, 0)
    assert (tmp_path / "new/trace.json").exists()
