"""A failure, a finish and a cancellation are told apart by how and when ranks left."""

import pytest

from tests.support.reports import Bench, job
from tests.support.servers import findings

CUT = None  # The agent's stream closes with no ending.


@pytest.mark.parametrize(
    ("endings", "state", "first"),
    [  # For each rank: how it left, a detail, and how many seconds ago.
        ([("EXITED", "", 0), ("EXITED", "", 9)], "finished", None),
        ([("EXITED", "", 0), CUT], "finished", None),
        ([("SIGNALLED", "SIGTERM", 1), ("SIGNALLED", "SIGTERM", 0)], "terminated", None),
        ([("SIGNALLED", "SIGTERM", 1), ("EXCEPTION", "RuntimeError", 0.5)], "terminated", None),
        ([("SIGNALLED", "SIGTERM", 1), CUT], "terminated", None),
        ([("KILLED", "SIGTERM", 1), ("KILLED", "SIGTERM", 0)], "terminated", None),
        ([("SIGNALLED", "SIGTERM", 0.9), ("EXITED", "", 1)], "failed", 1),
        ([("SIGNALLED", "SIGTERM", 1), ("KILLED", "SIGKILL", 0.9)], "failed", 1),
        ([("SIGNALLED", "SIGTERM", 0.9), ("KILLED", "SIGTERM", 1)], "failed", 1),
        ([("EXCEPTION", "RuntimeError", 1), ("KILLED", "SIGSEGV", 0.99)], "failed", 1),
        ([("EXCEPTION", "RuntimeError", 0.9), ("EXCEPTION", "MemoryError", 1)], "failed", 1),
        ([("KILLED", "SIGTERM", 0.6), ("EXCEPTION", "MemoryError", 1)], "failed", 1),
        ([("KILLED", "SIGABRT", 0), ("SIGNALLED", "SIGTERM", 600)], "failed", 1),
        ([("SIGNALLED", "SIGTERM", 0), CUT], "failed", 1),
    ],
)
def test_the_ending_is_judged(endings, state, first):
    bench, ranks = Bench(), job(2)
    bench.train(ranks, 3)
    for rank, ending in zip(ranks, endings, strict=True):
        if ending:
            bench.send(rank.end(*ending))
        bench.cut(rank)
    bench.wait(10)
    run = bench.run()
    assert run["state"] == state
    assert [f["ranks"] for f in run["findings"]] == ([] if first is None else [[first]])


def test_clean_exits_at_different_steps_are_a_failure_of_the_rank_behind():
    bench, ranks = Bench(), job(2)
    bench.train(ranks, 3)
    bench.send(ranks[0].step().end(age=5), ranks[1].end())
    bench.wait()
    assert findings(bench.run(), "rank_lost")[0]["ranks"] == [1]


def test_a_crash_fails_the_run_while_its_peers_still_hang():
    bench, ranks = Bench(), job(3)
    bench.train(ranks, 3)
    bench.send(ranks[2].end("KILLED"))
    bench.wait(5, ranks[:2])
    assert (bench.run()["state"], bench.run()["findings"][0]["ranks"]) == ("failed", [2])


def test_an_agent_lost_long_before_a_cancellation_is_not_blamed():
    bench, ranks = Bench(), job(2)
    bench.train(ranks, 3)
    bench.cut(ranks[1])
    bench.train(ranks[:1], 60)
    assert findings(bench.run(), "agent_unreachable")[0]["ranks"] == [1]
    bench.send(ranks[0].end("SIGNALLED"))
    bench.wait()
    assert (bench.run()["state"], bench.run()["findings"]) == ("terminated", [])


def test_a_job_that_ignores_sigterm_and_is_then_killed_whole_was_terminated():
    bench, ranks = Bench(), job(2)
    for rank in ranks:
        rank.activity.signal_age_seconds = 0.0
    bench.train(ranks, 3)
    for rank in ranks:
        bench.cut(rank)
    bench.wait(10)
    assert (bench.run()["state"], bench.run()["findings"]) == ("terminated", [])


def test_a_run_that_is_never_heard_again_ends_with_no_rank_blamed_and_can_come_back():
    bench, ranks = Bench(), job(2)
    bench.train(ranks, 3)
    bench.wait(590)
    assert (bench.run()["state"], bench.run()["mfu"]) == ("running", None)
    bench.wait(20)
    assert bench.run()["state"] == "failed"
    assert [finding["kind"] for finding in bench.run()["findings"]] == ["agent_unreachable"]
    assert bench.metrics().select("mfu_finding") == []
    bench.train(ranks, 2)
    assert (bench.run()["state"], bench.run()["steps"]) == ("running", 5)
