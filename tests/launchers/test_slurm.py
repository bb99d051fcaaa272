"""Jobs under a real Slurm get the right names, attempts, totals and endings."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.support.processes import wait_for
from tests.support.servers import fetch

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]
SCRIPT = Path(__file__).with_name("train.py")
TRAIN = shlex.join([sys.executable, str(SCRIPT)])
TORCHRUN = (
    f"{shlex.quote(sys.executable)} -m torch.distributed.run --nnodes 2 --nproc-per-node 2 "
    f"--rdzv-backend c10d --rdzv-endpoint gpu1:29500 --rdzv-id $SLURM_JOB_ID {SCRIPT}"
)
TWO_NODES = ("--nodes=2", "--ntasks-per-node=1")


@pytest.fixture
def sbatch(slurm, aggregator, tmp_path):
    """Submits a one-line batch script as the job "llama", and returns the job's id."""

    def submit(line, *options):
        (tmp_path / "job.sh").write_text(f"#!/bin/sh\n{line}\n")
        command = ("sbatch", "--parsable", "--job-name=llama", *options, "job.sh")
        return slurm.run(*command, env=aggregator.env, cwd=tmp_path)

    return submit


def wait_for_end(aggregator, name, ranks, seconds=60, attempts=1):
    """The run in detail, once all its ranks have ended."""
    aggregator.wait_for_run(
        lambda run: run["ranks"]["ended"] == ranks and run["state"] != "running",
        name,
        seconds,
        attempts=attempts,
    )
    return json.loads(fetch(f"{aggregator.url}/api/v1/run?name={name}"))


def assert_ended_well(run, state, ranks, steps=10):
    assert (run["state"], run["world_size"]) == (state, ranks), run["findings"]
    assert (run["steps"], run["tokens"]) == (steps, steps * 1000 * ranks)
    assert run["mfu_datasheet"] == pytest.approx(0.4)
    # The script sleeps. A run that is terminated in a pause keeps that pause's stacks.
    assert run["findings"] == [] or state == "terminated"
    for finding in (*run["findings"], *run["closed_findings"]):
        assert (finding["kind"], finding["severity"], finding["ranks"]) == ("paused", "info", [])


def test_a_batch_script_without_srun_is_one_rank(sbatch, aggregator):
    job_id = sbatch(TRAIN, "--ntasks=4")
    run = wait_for_end(aggregator, f"llama-{job_id}", ranks=1)
    assert_ended_well(run, "finished", ranks=1)
    assert run["info"]["job_id"] == job_id


def test_a_bare_srun_is_named_after_its_script_and_its_hosts_are_slurms(slurm, aggregator):
    command = ("srun", "--nodes=2", "--ntasks-per-node=2", sys.executable, SCRIPT)
    slurm.run(*command, env=aggregator.env)
    job_id = aggregator.wait_for_run()["info"]["job_id"]
    run = wait_for_end(aggregator, f"train-{job_id}", ranks=4)
    assert_ended_well(run, "finished", ranks=4)
    assert run["gpus"]["hostname"] == ["gpu1", "gpu1", "gpu2", "gpu2"]


def test_with_no_address_both_nodes_report_to_rank_zero(slurm, processes):
    env = {**slurm.env, "MFU_AGENT_TOKEN": "secret"}  # With no process group, they can't share one.
    output = processes.start("srun", *TWO_NODES, sys.executable, SCRIPT, env=env).finish()
    assert "finished: 10 steps, 20,000 tokens" in output


def test_srun_torchrun_is_one_run_of_torchruns_ranks(sbatch, aggregator):
    job_id = sbatch(f"srun {TORCHRUN}", *TWO_NODES)
    run = wait_for_end(aggregator, f"llama-{job_id}", ranks=4, seconds=180)
    assert_ended_well(run, "finished", ranks=4)
    assert sorted(run["gpus"]["hostname"]) == ["gpu1", "gpu1", "gpu2", "gpu2"]
    assert len(aggregator.runs()) == 1


@pytest.mark.parametrize(
    ("command", "ranks"), [(TRAIN, 2), (TORCHRUN, 4)], ids=["srun", "torchrun"]
)
def test_scancel_terminates_the_run_and_blames_nobody(slurm, sbatch, aggregator, command, ranks):
    job_id = sbatch(f"srun {command} wait", *TWO_NODES)
    aggregator.wait_for_run(tokens=10_000 * ranks, seconds=180)
    slurm.run("scancel", job_id)
    assert_ended_well(wait_for_end(aggregator, f"llama-{job_id}", ranks), "terminated", ranks)


def test_the_time_limit_terminates_the_run_and_blames_nobody(slurm, sbatch, aggregator):
    job_id = sbatch(f"srun {TRAIN} wait", *TWO_NODES, "--time=1")
    # The shortest limit is a minute, and Slurm checks it every 30 s.
    run = wait_for_end(aggregator, f"llama-{job_id}", ranks=2, seconds=150)
    assert_ended_well(run, "terminated", ranks=2)
    assert "All 2 ranks are at train.py:" in run["findings"][0]["message"]
    wait_for(lambda: slurm.state(job_id) == "TIMEOUT")


def test_a_requeued_job_is_a_second_attempt_of_the_same_run(slurm, sbatch, aggregator):
    job_id = sbatch(f"srun {TRAIN} wait", *TWO_NODES, "--requeue")
    aggregator.wait_for_run(tokens=20_000)
    slurm.run("scontrol", "requeue", job_id)
    aggregator.wait_for_run(state="terminated", attempts=1, findings=[])
    run = wait_for_end(aggregator, f"llama-{job_id}", ranks=2, attempts=2)
    assert_ended_well(run, "finished", ranks=2, steps=20)
    assert len(aggregator.runs()) == 1


def test_each_task_of_an_array_is_a_run_of_its_own(slurm, sbatch, aggregator):
    array_id = sbatch(f"srun {TRAIN}", *TWO_NODES, "--array=0-2")
    wait_for(lambda: len(aggregator.runs()) == 3, what=aggregator.runs)
    job_ids = slurm.run("squeue", "--noheader", "--states=all", "--format=%A", "--jobs", array_id)
    assert len(job_ids.split()) == 3
    for job_id in job_ids.split():
        assert_ended_well(wait_for_end(aggregator, f"llama-{job_id}", ranks=2), "finished", ranks=2)


def test_a_crash_names_the_node_to_drain(sbatch, aggregator):
    job_id = sbatch(f"srun --kill-on-bad-exit {TRAIN} crash", *TWO_NODES)
    [lost] = aggregator.wait_for_run(name=f"llama-{job_id}", state="failed")["findings"]
    assert (lost["kind"], lost["ranks"], lost["hostname"]) == ("rank_lost", [1], "gpu2")
    assert "MemoryError" in lost["message"]


@pytest.mark.parametrize("opts_out", [False, True])
def test_the_task_prolog_attaches_to_an_unedited_job(sbatch, slurm, aggregator, tmp_path, opts_out):
    script = Path(__file__).parents[1] / "integrations/jobs/launched.py"
    torchrun = TORCHRUN.replace(str(SCRIPT), f"{script} ddp").replace("per-node 2", "per-node 1")
    job_id = sbatch(f"{'MFU_AGENT_ATTACH=0' * opts_out} srun {torchrun}", *TWO_NODES)
    wait_for(lambda: slurm.state(job_id) == "COMPLETED", 180)
    if opts_out:
        assert aggregator.runs() == []
        assert "mfu_agent" not in (tmp_path / f"slurm-{job_id}.out").read_text()
    else:
        run = wait_for_end(aggregator, f"llama-{job_id}", ranks=2)
        assert (run["state"], run["steps"], run["tokens"]) == ("finished", 5, 2 * 5 * 2 * 64)
        assert len(aggregator.runs()) == 1
