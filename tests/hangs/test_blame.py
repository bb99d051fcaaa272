"""From scripted stacks, the aggregator tells the ranks that wait from the one they wait for."""

import math

import pytest

from mfu_agent.agent.stacks.frames import make_stack
from mfu_agent.agent.stacks.py_spy import RawFrame
from mfu_agent.agent.uplink import Uplink, _QueuedReport
from mfu_agent.aggregator.views import api
from mfu_agent.cli.terminal.stacks import stack_lines
from mfu_agent.wire import pb
from tests.records.recorded import RecordedBench, run_command
from tests.support.reports import Bench, job

PYTHON = "/usr/lib/python3.11"
C10D = f"{PYTHON}/site-packages/torch/distributed/distributed_c10d.py"


def stack(*frames):
    return make_stack([RawFrame(*frame) for frame in frames])


def in_collective(name, line):
    wrapper = (C10D.replace("distributed_c10d", "c10d_logger"), "wrapper", 83)
    return stack((C10D, name, 3000), wrapper, ("/home/a/train.py", "main", line))


ALL_REDUCE, BARRIER = in_collective("all_reduce", 102), in_collective("barrier", 120)
ITEM = stack(("/home/a/train.py", "main", 105))
QUEUE = stack(
    (f"{PYTHON}/threading.py", "Condition.wait", 327),
    (f"{PYTHON}/queue.py", "Queue.get", 171),
    ("/home/a/train.py", "next_batch", 88),
)
DENIED = pb.Stack(problem="Yama's ptrace_scope of 2 denies reading the process")


def pause(*states, stages=None):
    """A job that has trained, with each rank's Pause from now on: a stack, or all its fields."""
    bench, ranks = Bench(), job(len(states))
    for rank, stage in zip(ranks, stages or (), strict=False):
        rank.profile.pipeline_stage = stage
    bench.train(ranks, 6)
    for rank, state in zip(ranks, states, strict=True):
        rank.pause = state and pb.Pause(**(state if isinstance(state, dict) else {"stack": state}))
    return bench, ranks


def wait(bench, ranks, seconds, stride=1):
    for _ in range(seconds // stride):
        bench.now += stride - 1
        for rank in ranks:
            rank.activity.quiet_seconds += stride - 1
            rank.activity.step_age_seconds += stride - 1
            if rank.pause:
                rank.pause.unmoved_seconds += stride
                rank.pause.idle_seconds += 0 if rank.pause.work else stride
        bench.wait(1, ranks)
    return bench.run()["findings"]


def detail(bench):
    return api.describe_run_in_detail(bench.cluster.runs["run"], bench.now)


def test_a_hang_is_told_at_once_and_pages_within_90_seconds():
    bench, ranks = pause(*[ALL_REDUCE] * 58, QUEUE, *[ALL_REDUCE] * 5)
    [paused] = wait(bench, ranks, 70, 10)
    assert (paused["kind"], paused["severity"], paused["ranks"]) == ("paused", "info", [58])
    assert paused["message"].endswith(
        "rank 58 on node7 has been at train.py:88 in next_batch (queue.get) for 70 s. "
        "The other 63 wait in all_reduce, at train.py:102 in main."
    )
    [stall] = wait(bench, ranks, 6)
    assert (stall["kind"], stall["reason"], stall["ranks"]) == ("stalled", "stuck", [58])
    blamed, others = detail(bench)["stacks"]
    assert (blamed["blamed"], blamed["ranks"], others["count"]) == (True, [58], 63)
    lines = [line.plain for line in stack_lines(detail(bench))]
    assert lines[0] == "! rank 58: at train.py:88 in next_batch (queue.get)"
    assert lines[-1] == "  ranks 0-57, 59-63: in all_reduce, at train.py:102 in main"
    for rank in ranks:
        rank.pause = None
    bench.train(ranks)
    assert (bench.run()["findings"], detail(bench)["stacks"]) == ([], [])


def on_gpu(frames, gpu_state):
    return {"stack": frames, "gpu_state": gpu_state}


@pytest.mark.parametrize(
    ("states", "stages", "blamed", "reason"),
    [
        ([ALL_REDUCE, QUEUE], None, [1], "stuck"),
        ([QUEUE, QUEUE, QUEUE, ALL_REDUCE], None, [0, 1, 2], "stuck"),
        ([ALL_REDUCE, BARRIER, ALL_REDUCE], None, [1], "mismatch"),
        ([ALL_REDUCE, BARRIER], None, [0, 1], "mismatch"),
        ([ALL_REDUCE] * 3, None, [], ""),
        ([QUEUE] * 3, None, [], ""),
        ([ITEM, ITEM, QUEUE], None, [2], "stuck"),
        ([ALL_REDUCE] * 3 + [BARRIER], [0, 0, 0, 1], [], ""),
        ([ALL_REDUCE] * 3 + [BARRIER, BARRIER, ALL_REDUCE], [0, 0, 0, 1, 1, 1], [5], "mismatch"),
        ([on_gpu(ITEM, "waiting"), on_gpu(QUEUE, "idle")], None, [1], "stuck"),
        ([on_gpu(ALL_REDUCE, "idle"), on_gpu(ALL_REDUCE, "waiting")], None, [0], "stuck"),
        ([on_gpu(ITEM, "waiting")] * 2, None, [], ""),
        ([ALL_REDUCE, DENIED], None, [], ""),
        ([DENIED, {"stack": DENIED, "state": "disk"}], None, [1], "stuck"),
    ],
)
def test_who_is_blamed(states, stages, blamed, reason):
    [stall] = wait(*pause(*states, stages=stages), 80, 10)
    assert (stall["kind"], stall["ranks"], stall["reason"]) == ("stalled", blamed, reason)
    assert stall["advice"]
    assert stall["blame"] != "node"


def test_stages_that_wait_in_one_place_are_told_together():
    [stall] = wait(*pause(QUEUE, *[ALL_REDUCE] * 3, stages=[0, 0, 1, 1]), 80, 10)
    assert stall["message"].endswith("The other 3 wait in all_reduce, at train.py:102 in main.")


def test_a_gap_that_is_the_loops_habit_is_no_pause():
    bench, ranks = pause(ITEM)
    ranks[0].activity.longest_quiet_seconds = 20
    bench.train(ranks)
    assert wait(bench, ranks, 25, 5) == []
    assert [finding["kind"] for finding in wait(bench, ranks, 1)] == ["paused"]


def test_the_step_after_a_long_phase_is_no_pause():
    bench, ranks = pause(ITEM)
    ranks[0].activity.step_age_seconds = 50
    assert wait(bench, ranks, 5) == []


@pytest.mark.parametrize("names_phases", [False, True])
@pytest.mark.parametrize(
    ("work", "seconds"), [("cpu", 600), ("io", 1800), ("gpu", 1800), ("compile", 1800)]
)
def test_a_rank_that_is_visibly_working_pages_nobody_for_long(work, seconds, names_phases):
    bench, ranks = pause({"stack": ITEM, "work": work}, BARRIER)
    for rank in ranks:
        rank.activity.names_phases = names_phases
    assert [finding["kind"] for finding in wait(bench, ranks, seconds, 10)] == ["paused"]
    assert [finding["kind"] for finding in wait(bench, ranks, 10)] == ["stalled"]


def test_a_rank_that_is_not_watched_may_be_the_one_at_work():
    assert [finding["kind"] for finding in wait(*pause(BARRIER, None), 300, 10)] == ["paused"]


def test_a_named_phase_is_no_pause_while_it_works():
    bench, ranks = pause({"stack": ITEM, "work": "io"}, BARRIER)
    ranks[0].activity.phase = "checkpoint"
    assert wait(bench, ranks, 300, 10) == []
    ranks[0].pause.work = ""
    assert [finding["kind"] for finding in wait(bench, ranks, 70, 10)] == ["paused"]


@pytest.mark.parametrize(("seconds", "kind"), [(30, "paused"), (100, "stalled")])
def test_the_culprit_outlasts_the_victims_that_time_out(seconds, kind):
    bench, ranks = pause(ALL_REDUCE, ALL_REDUCE, QUEUE)
    wait(bench, ranks, seconds, 10)
    for victim in ranks[:2]:
        victim.end("EXCEPTION", "DistBackendError").ending.cause, victim.pause = "collective", None
        bench.send(victim)
        wait(bench, ranks[2:], 2)
    bench.send(ranks[2].end("SIGNALLED", "SIGTERM"))
    bench.wait(5)
    lost, hang = bench.run()["findings"]
    assert (lost["reason"], lost["blame"]) == ("collective", "unknown")
    assert (hang["kind"], hang["ranks"]) == (kind, [2])
    assert "train.py:88" in hang["message"]
    assert detail(bench)["stacks"][0]["ranks"] == [2]


@pytest.mark.parametrize("states", [(ALL_REDUCE, QUEUE), (ALL_REDUCE, ALL_REDUCE)])
def test_a_hang_that_is_cancelled_before_it_pages_keeps_its_stacks(states):
    bench, ranks = pause(*states)
    [before] = wait(bench, ranks, 20, 10)
    for index, rank in enumerate(ranks):
        rank.end("SIGNALLED", "SIGTERM").pause = None
        bench.send(rank)
        wait(bench, ranks[index + 1 :], 1)
    [after] = bench.run()["findings"]
    assert (bench.run()["state"], after["kind"]) == ("terminated", "paused")
    assert after["ranks"] == before["ranks"]
    assert sum(group["count"] for group in detail(bench)["stacks"]) == 2


def test_a_cancelled_hangs_report_leads_with_it_and_has_its_stacks(tmp_path):
    bench, ranks = RecordedBench(tmp_path), job(2)
    bench.train(ranks, 6)
    ranks[0].pause, ranks[1].pause = pb.Pause(stack=ALL_REDUCE), pb.Pause(stack=QUEUE)
    wait(bench, ranks, 20, 10)
    assert bench.run()["unexplained"] is None  # No profile can be taken now.
    bench.finish(ranks, "SIGNALLED", "SIGTERM")
    lines = run_command("report", "--records", tmp_path).stdout.splitlines()
    assert "The run ended while it was paused" in lines[1]
    assert "queue.py:171 in get" in [line.strip() for line in lines]


@pytest.mark.parametrize(
    ("phase", "timeout", "work", "seconds"),
    [("eval", 100, "", 76), ("eval", 600, "", 451), ("", 40, "", 31), ("eval", 100, "io", 1801)],
)
def test_a_stall_is_found_before_torch_ends_the_job(phase, timeout, work, seconds):
    waiting = {**on_gpu(ITEM, "waiting"), "timeout_seconds": timeout}
    bench, ranks = pause(waiting, {"stack": QUEUE, "work": work})
    ranks[1].activity.phase = phase
    kinds = [finding["kind"] for finding in wait(bench, ranks, seconds - 1, 5)]
    assert "stalled" not in kinds
    [stall] = wait(bench, ranks, 1)
    assert (stall["kind"], stall["ranks"]) == ("stalled", [1])


def test_a_stack_is_sent_once_and_is_kept_once_for_all_ranks():
    uplink = Uplink.__new__(Uplink)
    bench, ranks = pause(*[ALL_REDUCE] * 99, QUEUE)
    wait(bench, ranks, 10, 10)
    for rank in ranks:
        rank.pause = uplink._make_request(_QueuedReport(rank.report(), 0), rank.report()).pause
        assert rank.pause.ByteSize() < 30
    assert wait(bench, ranks, 70, 10)[0]["ranks"] == [99]
    kept = bench.cluster.runs["run"].current.ranks.values()
    assert len({id(rank.pause.stack) for rank in kept}) == 2


def test_a_report_with_impossible_stacks_is_cut_down_and_its_steps_are_kept():
    frame = pb.Frame(file="\x1b[2J\n" * 100, function="<b>" * 100, line=2**32 - 1, origin=77)
    odd = {"stack": pb.Stack(frames=[frame] * 60), "state": "x" * 999, "work": "?" * 999}
    bench, ranks = pause({**odd, "unmoved_seconds": math.nan, "idle_seconds": -1}, ALL_REDUCE)
    [paused] = wait(bench, ranks, 20, 10)
    assert paused["message"].isprintable()
    assert len(paused["message"]) < 500
    assert len(detail(bench)["stacks"][0]["frames"]) == 32
    api.encode(detail(bench))
    bench.train(ranks)
    assert bench.run()["steps"] == 7


def test_a_deep_stack_keeps_the_users_line_and_names_the_librarys():
    inner = [(f"{PYTHON}/site-packages/megatron/core/p2p.py", "_communicate", 7)] * 80
    bench, ranks = pause(stack(*inner, ("/home/a/pretrain.py", "<module>", 9)))
    assert (
        "at megatron/core/p2p.py:7 in _communicate, called from pretrain.py:9 in <module>"
        in wait(bench, ranks, 20, 10)[0]["message"]
    )
