"""A job's other processes are not ranks, and a child that trains is one."""

import sys

import pytest

from tests.support.processes import wait_for
from tests.support.trainers import (
    MEASURABLE,
    Trainer,
    agents_of,
    finish_all,
    start_job,
    tell_all,
    unusual_lines,
)

_HELPERS = """
import multiprocessing, os, subprocess, sys, time, psutil
import mfu_agent

mfu_agent.init()  # A spawned helper runs this again, with the rank's variables.

def save():
    with mfu_agent.phase("checkpoint"):
        sys.exit(len(psutil.Process().children()))

if sys.argv[1:] == ["save"]:
    save()
elif __name__ == "__main__":
    for _ in range(2):  # Before the first step, and after it.
        for method in ("fork", "spawn"):
            helper = multiprocessing.get_context(method).Process(target=save)
            helper.start()
            helper.join()
            assert helper.exitcode == 0
        subprocess.run([sys.executable, __file__, "save"], check=True)
        time.sleep(0.05)
        mfu_agent.report_step(1000, 0.05)
"""


@pytest.fixture
def env(aggregator):
    return {**aggregator.env, **MEASURABLE, "MFU_AGENT_RUN": "job"}


@pytest.mark.parametrize("world_size", [1, 2])
def test_loaders_and_saves_start_no_agent(processes, env, aggregator, tmp_path, world_size):
    (tmp_path / "train.py").write_text(_HELPERS)
    launcher = {"RANK": 0, "WORLD_SIZE": world_size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
    output = processes.start(sys.executable, "train.py", env={**env, **launcher}).finish()
    assert unusual_lines(output) == []
    aggregator.wait_for_run(state="finished", steps=2, attempts=1)


_SPAWNED = """
import sys, time, torch.distributed as dist, torch.multiprocessing as mp
import mfu_agent

mfu_agent.init(flops_per_token=1e10)

def work(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    for _ in range(3):
        time.sleep(0.05)
        mfu_agent.report_step(1000, 0.05)
    open(f"stepped{rank}", "w")
    while not __import__("os").path.exists("go"):
        time.sleep(0.05)
    dist.barrier()
    raise ValueError("the loss is not finite")

if __name__ == "__main__":
    mp.start_processes(work, nprocs=2, start_method=sys.argv[2])
"""


@pytest.mark.parametrize(
    ("method", "name"), [("fork", None), pytest.param("spawn", "job", marks=pytest.mark.slow)]
)
def test_the_parent_of_workers_is_no_rank_and_workers_that_all_raise_have_failed(
    processes, env, aggregator, tmp_path, method, name
):
    (tmp_path / "train.py").write_text(_SPAWNED)
    command = (sys.executable, "train.py", tmp_path / "store", method)
    parent = processes.start(*command, env={**env, "MFU_AGENT_RUN": name})
    wait_for(lambda: [run["tokens"] for run in aggregator.runs()] == [6000], 120, aggregator.runs)
    wait_for(lambda: not agents_of(parent.pid))
    (tmp_path / "go").touch()
    parent.finish(1)
    run = aggregator.wait_for_run(state="failed", attempts=1, mfu=pytest.approx(0.2))
    assert "raised ValueError" in run["findings"][0]["message"]


def test_a_rank_that_restarts_alone_is_counted_once(processes, env, aggregator):
    env = {**env, "MASTER_PORT": 1}
    steady, first = start_job(processes, 2, env)
    tell_all([steady, first], "steps(5)")
    aggregator.wait_for_run(tokens=10_000)
    first.process.kill()
    [second] = start_job(processes, 2, env, ranks=[1])
    second.do("steps(3)")
    steady.do("count = 5")

    def has_rejoined():
        steady.do("steps(4); count += 4")
        run = aggregator.wait_for_run()
        return run["tokens"] == 1000 * (run["steps"] + 8)

    wait_for(has_rejoined, what=aggregator.runs)
    steady.do("steps(4); open('count', 'w').write(str(count + 4))")
    finish_all([steady, second])
    steps = int((processes.folder / "count").read_text())
    aggregator.wait_for_run(state="finished", attempts=1, steps=steps, tokens=1000 * (steps + 8))
    assert aggregator.metrics().value("mfu_tokens_total") == 1000 * (steps + 8)


def test_a_forked_trial_that_calls_init_reports(processes, env, aggregator):
    trainer = Trainer(processes, env)
    trainer.do(
        "import multiprocessing\n"
        "def trial(): mfu_agent.init(run='trial'); steps(3)\n"
        "steps(1); child = multiprocessing.get_context('fork').Process(target=trial)\n"
        "child.start(); child.join(); steps(1)"
    )
    aggregator.wait_for_run(name="trial", state="finished", steps=3)
    aggregator.wait_for_run(name="job", state="running", steps=2)
