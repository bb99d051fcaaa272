"""The flight recorder's dumps name the ranks that wait for nobody, and no victim."""

import json
import os
import pickle
import random
import sys

import pytest
from click.testing import CliRunner

from mfu_agent.agent.stacks.flight_recorder import pack
from mfu_agent.cli.explain import command
from mfu_agent.profiles.dumps.blame import find_blame
from mfu_agent.profiles.dumps.progress import summarise
from tests.hangs.dumps import Call, Job
from tests.hangs.test_blame import ITEM, QUEUE, detail, on_gpu, pause, wait
from tests.support.processes import free_port

FORMS = [{}, {"only_active": True}, {"batched": True}, {"only_active": True, "batched": True}]


def blame(dumps, world=8):
    return find_blame({rank: summarise(dump) for rank, dump in dumps.items()}, range(world))


def write(folder, dumps, as_json=False):
    for rank, dump in dumps.items():
        if as_json:
            (folder / f"rank{rank}.json").write_text(json.dumps(dump))
        else:
            (folder / f"comm_lib_trace_rank_{rank}").write_bytes(pickle.dumps(dump, 2))
    return folder


def explain(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)))


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("fault", ["hosts", "gpus"])
def test_one_or_two_faults_anywhere_in_a_step_are_named_alone(fault, form):
    for seed in range(60):
        rng = random.Random(seed)
        job = Job(rng.choice((2, 4)), 2, rng.choice((1, 2, 3)))
        moment = rng.randrange(20, 34)
        stops = {r: moment + rng.randrange(2) for r in rng.sample(range(job.world), 1 + seed % 2)}
        stale = rng.randrange(3, 9) * (fault == "gpus")
        dumps = job.hang(**{fault: stops}, stale=stale, **form)
        assert blame(dumps, job.world).ranks == job.struck, seed


def test_a_gpu_that_stops_with_all_queued_is_told_only_by_a_start_event():
    job = Job(pp=1)
    dumps = job.hang(gpus={2: 15})  # The next call is its tensor group's all-gather.
    [fault] = blame(dumps, 4).faults
    assert (fault.kind, fault.name, fault.ranks) == ("together", "_all_gather_base", (2, 3))
    next(e for e in dumps[3]["entries"] if e["state"] == "scheduled")["state"] = "started"
    assert [(fault.kind, fault.ranks) for fault in blame(dumps, 4).faults] == [("stuck", (2,))]


@pytest.mark.parametrize(("dp", "ranks"), [(2, [0, 1]), (4, [0])])
@pytest.mark.parametrize("odd", [Call("world", "broadcast"), Call("world", "all_reduce", None, 9)])
def test_a_rank_in_another_collective_is_named_with_its_only_peer(dp, ranks, odd):
    job = Job(1, dp, 1)
    job.calls[0][job.step_length[0] - 1] = odd
    found = blame(job.hang(), dp)
    assert (found.ranks, {fault.kind for fault in found.faults}) == (ranks, {"mismatch"})


def test_ranks_that_wait_for_each_other_are_named_without_those_behind_them():
    job = Job(tp=2, dp=2, pp=2)
    calls = job.calls[1]
    calls[1], calls[2] = calls[2], calls[1]
    found = blame(job.hang())
    assert (found.ranks, {fault.kind for fault in found.faults}) == ([0, 1], {"circle"})


@pytest.mark.parametrize("as_json", [False, True])
def test_explain_names_the_ranks_the_group_and_the_collective(tmp_path, as_json):
    folder = write(tmp_path, Job().hang(hosts={5: 19, 6: 19}), as_json)
    (folder / "train.log").write_text("pg_config\n")
    hang = json.loads(explain(folder, "--json").output)["hang"]
    assert hang["ranks"] == [5, 6]
    # A step has 16 calls, 4 of them among experts. Call 20 is the first such of the second step.
    assert "Ranks 5-6 never queued all_to_all, collective 5 of EXPERT_MODEL" in hang["message"]
    result = explain(*folder.glob("*rank*"), "--html", tmp_path / "hang.html")
    assert hang["message"] in result.output and "dumps of 8 of 8 ranks" in result.output
    assert "Ranks 5-6 never queued" in (tmp_path / "hang.html").read_text()


def test_a_rank_with_no_dump_or_half_of_one_is_named_only_if_it_is_waited_for(tmp_path):
    dumps = Job().hang(hosts={5: 19})
    write(tmp_path, dumps)
    (tmp_path / "comm_lib_trace_rank_5").unlink()
    (tmp_path / "comm_lib_trace_rank_0").write_bytes(pickle.dumps(dumps[0], 2)[:900])
    found = json.loads(explain(tmp_path, "--json").output)
    assert found["hang"]["ranks"] == [5]
    assert "Rank 5 left no dump" in found["hang"]["message"]
    assert "no dump from rank 0" in found["hang"]["message"]
    assert "rank_0 is no whole dump" in found["notes"][0]


def test_dumps_of_a_job_that_is_well_blame_nobody(tmp_path):
    job = Job()
    dumps = {rank: job.dump(rank, len(calls), len(calls)) for rank, calls in enumerate(job.calls)}
    hang = json.loads(explain(write(tmp_path, dumps), "--json").output)["hang"]
    assert hang["ranks"] == [] and "no hang" in hang["message"]


def test_a_pickle_that_names_a_function_is_refused_and_runs_nothing(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    result = explain(write(tmp_path, {0: {"pg_config": Maker()}}))
    assert result.exit_code == 1 and "a dump holds only data" in result.output
    assert not (tmp_path / "made").exists()


def test_the_dumps_of_two_hangs_are_refused(tmp_path):
    dumps = Job().hang(hosts={5: 19})
    result = explain(write(write(tmp_path, dumps), dumps, as_json=True))
    assert result.exit_code == 1 and "Give the dumps of one hang" in result.output


GLOO_JOB = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, pair = dist.get_rank(), dist.new_group([1, 2])
for _ in range(3):
    dist.all_reduce(torch.zeros(4))
if rank != 2:
    work = dist.all_reduce(torch.zeros(4), group=pair if rank else None, async_op=True)
time.sleep(0.2)
open(f"rank_{rank}", "wb").write(torch._C._distributed_c10d._dump_fr_trace())
dist.distributed_c10d._get_default_store().add("written", 1)
while dist.distributed_c10d._get_default_store().add("written", 0) < 3:
    time.sleep(0.05)
print("done", flush=True)
time.sleep(600)
"""


def test_dumps_that_torch_itself_wrote_lead_through_two_groups(processes):
    env = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [processes.start(sys.executable, "-c", GLOO_JOB, env={**env, "RANK": r}) for r in "012"]
    for rank in ranks:
        rank.wait_for_output("done")
    hang = json.loads(explain(*processes.folder.glob("rank_*"), "--json").output)["hang"]
    assert hang["ranks"] == [2] and "never queued all_reduce" in hang["message"]


def hang_live(dumps, state=None):
    bench, ranks = pause(*[state or on_gpu(ITEM, "waiting")] * 8)
    for number, dump in dumps.items():
        ranks[number].collectives = pack(summarise(dump))
    return bench, ranks


def test_live_the_recorders_tell_apart_ranks_whose_stacks_and_gpus_look_alike():
    bench, ranks = hang_live(Job().hang(gpus={5: 22, 6: 22}, stale=4))
    assert max(rank.collectives.ByteSize() for rank in ranks) < 600
    [stall] = wait(bench, ranks, 80, 10)
    assert (stall["kind"], stall["ranks"], stall["reason"]) == ("stalled", [5, 6], "stuck")
    assert "Rank 5 has not finished" in stall["message"] and "dmesg" in stall["advice"]
    assert detail(bench)["stacks"][0]["ranks"] == [5, 6]


def test_live_a_rank_that_holds_the_gil_is_named_though_it_can_write_no_dump():
    bench, ranks = hang_live(Job().hang(hosts={5: 19}))
    ranks[5].collectives, ranks[5].pause.state = None, "spinning"
    [stall] = wait(bench, ranks, 80, 10)
    assert stall["ranks"] == [5] and "holds the GIL" in stall["message"]


def test_live_a_rank_at_work_is_named_before_its_peers_time_out():
    bench, ranks = hang_live(Job().hang(hosts={5: 19}), {"stack": ITEM, "timeout_seconds": 100})
    ranks[5].pause.stack.CopyFrom(QUEUE)
    ranks[5].pause.work = "io"
    assert [finding["kind"] for finding in wait(bench, ranks, 70, 10)] == ["paused"]
    assert [(f["kind"], f["ranks"]) for f in wait(bench, ranks, 10, 10)] == [("stalled", [5])]


def test_the_watchdogs_dumps_arrive_with_the_endings_and_still_name_the_rank():
    bench, ranks = hang_live({})
    assert wait(bench, ranks, 80, 10)[0]["ranks"] == []
    for rank, dump in zip(ranks, Job().hang(gpus={5: 22}, stale=4).values(), strict=True):
        rank.pause, rank.collectives = None, pack(summarise(dump))
        bench.send(rank.end("KILLED", "SIGABRT"))
    bench.wait(5)
    _, stall = bench.run()["findings"]
    assert (stall["ranks"], stall["reason"]) == ([5], "stuck")
