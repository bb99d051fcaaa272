"""Real processes hang as they do on GPUs. A thread stands in for NCCL's monitor."""

import os
import pickle
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mfu_agent.agent.stacks import flight_recorder
from mfu_agent.channel.messages import FlightRecorder
from mfu_agent.profiles.dumps.files import find_dumps
from mfu_agent.trainer.link import flight_recorder as link
from tests.hangs.dumps import Job
from tests.support.processes import free_port, wait_for
from tests.support.servers import Aggregator, findings
from tests.support.trainers import MEASURABLE, Trainer

# The monitor makes its pipe and answers as ProcessGroupNCCL's does. Both ranks stop at one line.
NCCL_JOB = """
import datetime, os, shutil, threading, time, torch, torch.distributed as dist, mfu_agent
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=24))
rank = dist.get_rank()
def monitor(path):
    os.mkfifo(path)
    print(path, flush=True)
    pipe = os.open(path, os.O_RDWR)
    while os.read(pipe, 128):
        print("preparing to dump", flush=True)
        open(os.devnull, "wb").write(bytes(30_000_000))  # As much as a large recorder's dump.
        shutil.copy(f"recorder_{rank}", f"cache/torch/comm_lib_trace_rank_{rank}")
path = f"{os.environ['TORCH_NCCL_DEBUG_INFO_PIPE_FILE']}{rank}.pipe"
threading.Thread(target=monitor, args=(path,), daemon=True).start()
for _ in range(8):
    dist.barrier(); time.sleep(0.1); mfu_agent.report_step(1000, 0.1)
time.sleep(600)
"""


@pytest.mark.parametrize("stem", ["", pytest.param("mine_", marks=pytest.mark.slow)])
def test_the_agent_asks_for_a_dump_in_time_and_leaves_the_files_alone(processes, aggregator, stem):
    folder = processes.folder
    (folder / "train.py").write_text(NCCL_JOB)
    (dumps := folder / "cache/torch").mkdir(parents=True)
    (earlier := dumps / "comm_lib_trace_rank_0").write_text("an earlier time-out")
    os.utime(earlier, (1, 1))
    for rank, dump in Job(2, 1, 1).hang(gpus={1: 18}, stale=3).items():
        (folder / f"recorder_{rank}").write_bytes(pickle.dumps(dump, 2))
    env = {**aggregator.env, **MEASURABLE, "XDG_CACHE_HOME": dumps.parent, "WORLD_SIZE": 2}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    env |= {"TORCH_NCCL_DEBUG_INFO_PIPE_FILE": folder / stem} if stem else {}
    command = sys.executable, "-m", "mfu_agent", "run", "train.py"
    ranks = [processes.start(*command, env={**env, "RANK": r, "LOCAL_RANK": r}) for r in (0, 1)]
    run = aggregator.wait_for_run(lambda run: "has not finished" in str(run), state="stalled")
    [stall] = findings(run, "stalled")
    assert stall["ranks"] == [1] and "of TENSOR_MODEL_PARALLEL_GROUP" in stall["message"]
    assert "reading or writing" not in stall["message"]
    assert [rank.output.count("preparing to dump") for rank in ranks] == [1, 1]
    assert (list(dumps.iterdir()), earlier.read_text()) == ([earlier], "an earlier time-out")
    pipes = [Path(next(w for w in rank.output.split() if w.endswith(".pipe"))) for rank in ranks]
    assert [pipe.name.startswith("mine_") for pipe in pipes] == [bool(stem)] * 2
    for rank in ranks:
        rank.signal_group(signal.SIGTERM)
    aggregator.wait_for_run(state="terminated")
    wait_for(lambda: [pipe.exists() for pipe in pipes] == [bool(stem)] * 2)


@pytest.mark.parametrize("answer", ["late", "half", "never"])
def test_an_earlier_dump_outlives_a_request_that_is_not_answered_in_time(
    tmp_path, monkeypatch, answer
):
    earlier, new = (pickle.dumps(Job(2, 1, 1).hang(gpus={1: at})[0], 2) for at in (10, 18))
    (dump := tmp_path / "trace_0").write_bytes(earlier)
    os.utime(dump, (1, 1))
    os.mkfifo(pipe := tmp_path / "0.pipe")
    recorder = FlightRecorder(100.0, str(pipe), [str(dump)])
    monkeypatch.setattr(flight_recorder, "_ANSWER_SECONDS", 0.5)
    with open(pipe, "r+b", buffering=0) as requests, ThreadPoolExecutor() as agent:
        asked = agent.submit(flight_recorder.ask_for_dump, recorder)
        requests.read(1)
        if answer == "half":
            dump.write_bytes(new[:100])
        assert asked.result() is None
    if answer == "late":
        dump.write_bytes(new)
        assert flight_recorder.read_newer(recorder, time.monotonic() - 60)
        assert find_dumps([tmp_path]) == [dump]
    [kept] = tmp_path.glob("earlier-*-trace_0")
    assert (kept.read_bytes(), find_dumps([kept])) == (earlier, [kept])
    assert (dump.read_bytes() == earlier) == (answer == "never")


ASK_FOR_DUMP = """
from mfu_agent.agent.stacks.flight_recorder import ask_for_dump
from mfu_agent.channel.messages import FlightRecorder
ask_for_dump(FlightRecorder(100.0, "0.pipe", ["trace_0"]))
"""


def test_an_earlier_dump_outlives_an_agent_that_is_killed_while_it_waits(processes):
    earlier = pickle.dumps(Job(2, 1, 1).hang(gpus={1: 10})[0], 2)
    (dump := processes.folder / "trace_0").write_bytes(earlier)
    os.mkfifo(pipe := processes.folder / "0.pipe")
    with open(pipe, "r+b", buffering=0) as requests:
        agent = processes.start(sys.executable, "-c", ASK_FOR_DUMP)
        requests.read(1)
        agent.signal_group(signal.SIGKILL)
    dump.write_bytes(b"torch's answer")
    [kept] = processes.folder.glob("earlier-*-trace_0")
    assert kept.read_bytes() == earlier


@pytest.fixture
def impatient(processes):
    return Aggregator(processes).start("--stall-seconds", "3")


# Past this depth of nested backward passes, autograd goes on in a thread of its own, as on a GPU.
STUCK_HOOK = """
import torch
class Nested(torch.autograd.Function):
    @staticmethod
    def forward(context, depth):
        context.depth = int(depth)
        return depth.clone()
    @staticmethod
    def backward(context, gradient):
        if threading.get_ident() != threading.main_thread().ident:
            time.sleep(600)
        with torch.enable_grad():
            Nested.apply(torch.tensor(context.depth + 1.0, requires_grad=True)).backward()
steps(8)
Nested.apply(torch.tensor(0.0, requires_grad=True)).backward()
"""


def test_a_hook_that_is_stuck_on_autograds_thread_shows_its_line(processes, impatient):
    Trainer(processes, {**impatient.env, **MEASURABLE}).tell(STUCK_HOOK)
    assert "has been at <string>:11 in backward" in impatient.wait_for_finding("stalled")["message"]


SPIN = "ctypes.CDLL(None).pthread_spin_lock(ctypes.byref(ctypes.c_int(0)))"  # As a sync does.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "is_stall"),
    [(SPIN, True), ("while True:\n time.sleep(0.2)\n time.sleep(0.03)", False)],
    ids=["waits", "feeds its GPU"],
)
def test_a_gpu_that_looks_at_work_is_judged_by_its_host(processes, impatient, nvml, code, is_stall):
    nvml.add(1, busy=100, memory_busy=20)
    trainer = Trainer(processes, {**impatient.env, **MEASURABLE, **nvml.env})
    trainer.tell(f"import ctypes; steps(8)\n{code}")
    if is_stall:
        assert "waits for the GPU" in impatient.wait_for_finding("stalled")["message"]
    else:
        run = impatient.wait_for_run(lambda run: "No step for 2" in str(findings(run, "paused")))
        assert "its GPU is at work" in run["findings"][0]["message"]


@pytest.mark.parametrize(("value", "is_known"), [("0", True), ("1", False), ("True", False)])
def test_no_dump_is_asked_for_where_its_name_may_change(monkeypatch, value, is_known):
    monkeypatch.setattr(link, "process_group", object)
    monkeypatch.setattr(link, "collective_timeout_seconds", lambda: 100.0)
    monkeypatch.setenv("TORCH_NCCL_DEBUG_INFO_PIPE_FILE", "pipe_")
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", "trace_")
    monkeypatch.setenv("TORCH_FR_DUMP_DYNAMIC_FILE_NAME", value)
    known = FlightRecorder(100.0, "pipe_3.pipe", ["trace_3"])
    assert link.locate(3) == (known if is_known else FlightRecorder(100.0))
