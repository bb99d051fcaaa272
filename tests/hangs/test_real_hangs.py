"""Real hangs are read from outside, and harm nothing."""

import json
import os
import re
import signal
import sys

import psutil
import pytest

from mfu_agent.agent.stacks import py_spy
from mfu_agent.agent.stacks.frames import NativeWaits
from tests.hangs.trials import FINAL_KINDS, FIRST_STEP, Hang, Launcher, plan_jobs
from tests.support.processes import is_running, wait_for
from tests.support.servers import Aggregator, findings
from tests.support.trainers import MEASURABLE, Trainer, start_job, tell_all
from tests.system.test_embedded import api_of


@pytest.fixture
def impatient(processes):
    return Aggregator(processes).start("--stall-seconds", "3")


@pytest.mark.parametrize(
    ("ranks", "hangs"),
    [
        (2, [Hang("loader", 1, 7)]),
        pytest.param(2, [Hang("mismatch", 0, FIRST_STEP, 1)], marks=pytest.mark.slow),
        pytest.param(2, [Hang("skipped", 1, FIRST_STEP, 0)], marks=pytest.mark.slow),
        *(pytest.param(4, hangs, marks=pytest.mark.slow) for hangs in plan_jobs(0, 4, 2)),
    ],
    ids=lambda value: value if isinstance(value, int) else "-".join(hang.kind for hang in value),
)
def test_a_gloo_job_that_hangs_names_the_rank_and_the_line(processes, impatient, ranks, hangs):
    launcher = Launcher(processes, impatient)
    for trial in launcher.run("job", ranks, hangs):
        message, run = trial.stall["message"], trial.run
        is_tie = ranks == 2 and trial.hang.kind in FINAL_KINDS  # Each is in another collective.
        assert trial.stall["ranks"] == ([0, 1] if is_tie else [trial.hang.culprit]), message
        assert trial.names_line, message
        assert trial.skipped_line in message
        assert re.search(r" in all_(reduce|gather), at jobs.py:", message)
        assert run["gpus"]["flagged"][trial.hang.culprit] == "stalled"
        assert "hunter2" not in json.dumps(run)
        assert os.path.dirname(__file__) not in json.dumps(run)
    launcher.process.signal_group(signal.SIGTERM)
    run = impatient.wait_for_run(state="terminated")
    assert re.search(trial.line, findings(run, "stalled")[0]["message"])


def fake_py_spy(folder, script):
    (folder / "py-spy").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "py-spy").chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.mark.slow
def test_a_save_pages_nobody_and_a_wait_in_the_training_thread_does(processes, impatient):
    trainer = Trainer(processes, {**impatient.env, **MEASURABLE})
    trainer.tell(
        "def save(file):\n"
        " while not os.path.exists('saved'): file.write(bytes(99999)); time.sleep(0.05)\n"
        "def train(): steps(8); save(open(os.devnull, 'wb')); threading.Event().wait()\n"
        "threading.Thread(target=train).start()"
    )
    run = impatient.wait_for_run(lambda run: "reading or writing" in str(run["findings"]))
    [paused] = run["findings"]
    assert (run["state"], paused["kind"], paused["severity"]) == ("running", "paused", "info")
    assert "<string>:2 in save" in paused["message"]
    (processes.folder / "saved").touch()
    assert (
        "<string>:3 in train (threading.wait)" in impatient.wait_for_finding("stalled")["message"]
    )


@pytest.mark.slow
def test_where_stacks_are_denied_or_off_the_gpus_name_the_rank(processes, impatient, nvml):
    nvml.add(1, busy=100, memory_busy=0).add(1, busy=0, memory_busy=0)
    denied = fake_py_spy(processes.folder, "echo $* >> calls; echo Permission Denied >&2; exit 1")
    env = {**impatient.env, **MEASURABLE, **nvml.env, **denied, "MASTER_PORT": 1}
    ranks = start_job(processes, 2, env, [0])
    ranks += start_job(processes, 2, {**env, "MFU_AGENT_STACKS": 0}, [1])
    tell_all(ranks, "steps_until_told()")
    impatient.wait_for_run(lambda run: run["steps"] > 40, coverage=1)
    assert not (processes.folder / "calls").exists()  # Nothing is read while steps flow.
    tell_all(ranks, "pass")
    run = impatient.wait_for_run(lambda run: "GPU is idle" in str(run["findings"]), state="stalled")
    [stall] = run["findings"]
    assert stall["ranks"] == [1]
    assert "No stack from rank 1: MFU_AGENT_STACKS turns them off." in stall["message"]
    assert "No stack from rank 0: the kernel or the container denies" in stall["message"]
    calls = (processes.folder / "calls").read_text()
    assert calls == f"dump --json --nonblocking --pid {ranks[0].process.pid}\n"


@pytest.mark.slow
def test_a_pause_adds_no_line_to_the_log_of_a_job_that_hosts_its_aggregator(processes):
    trainer = Trainer(processes, MEASURABLE)
    trainer.do("steps(8)")
    api = api_of(trainer.process)
    api.wait_for_run(lambda run: findings(run, "paused"))
    trainer.do("steps(1)")
    api.wait_for_run(lambda run: not findings(run, "paused"), steps=9)
    url, summary = trainer.finish()
    assert "is shown at" in url and "finished: 9 steps" in summary


def test_a_py_spy_that_hangs_is_ended_at_its_time(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", fake_py_spy(tmp_path, "exec sleep 600")["PATH"])
    before = set(psutil.Process().children())
    with pytest.raises(py_spy.StackError, match="did not answer"):
        py_spy.read_threads(os.getpid(), timeout_seconds=1)
    assert set(psutil.Process().children()) == before


def test_a_py_spy_that_is_older_than_python_is_named(tmp_path, monkeypatch):
    script = "echo 'Error: Unsupported version of Python: 3.14.0' >&2; exit 1"
    monkeypatch.setenv("PATH", fake_py_spy(tmp_path, script)["PATH"])
    with pytest.raises(py_spy.StackDeniedError, match=r"3\.14 needs 0\.4\.2"):
        py_spy.read_threads(os.getpid())


def test_py_spy_holds_no_file_of_the_job_and_dies_with_its_agent(processes):
    code = "import os; from mfu_agent.agent.stacks import py_spy\n"
    code += "os.dup2(2, 9); py_spy.read_threads(os.getpid(), 600)"
    agent = processes.python(code, fake_py_spy(processes.folder, "exec sleep 600"))
    children = psutil.Process(agent.pid).children
    [reader] = wait_for(lambda: [child for child in children() if child.name() == "sleep"])
    held = wait_for(lambda: reader.num_fds() == 3 and os.listdir(f"/proc/{reader.pid}/fd"))
    job_log = os.readlink(f"/proc/{agent.pid}/fd/2")
    assert job_log not in [os.readlink(f"/proc/{reader.pid}/fd/{fd}") for fd in held]
    agent.kill()
    wait_for(lambda: not is_running(reader))


def test_a_process_that_the_kernel_protects_is_said_to_be_denied(processes):
    """It gives up root's rights, and makes itself unreadable as a hardened program does."""
    code = (
        "import ctypes, os; from mfu_agent.agent.stacks import py_spy\n"
        "libc = ctypes.CDLL(None); libc.prctl(24, 19, 0, 0, 0); libc.prctl(4, 0, 0, 0, 0)\n"
        "try: py_spy.read_threads(os.getpid())\n"
        "except py_spy.StackDeniedError as error: print(error)"
    )
    assert "denies reading the process" in processes.python(code).finish()


def test_a_native_wait_is_known_by_its_line(processes):
    script = processes.folder / "train.py"
    script.write_text("import time\ntime.sleep(600)  # work.wait()\nwork.wait()\n")
    process = processes.start(sys.executable, script)

    def innermost():
        try:
            return next(f for t in py_spy.read_threads(process.pid) for f in t.frames[:1])
        except (py_spy.StackError, StopIteration):
            return None

    frame = wait_for(lambda: (found := innermost()) and found.path == str(script) and found)
    waits = NativeWaits()
    assert not waits.is_waiting(frame._replace(line=2))
    wait_for(lambda: waits.is_waiting(frame._replace(line=3)))
