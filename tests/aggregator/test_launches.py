"""One job is one run, whatever other processes and jobs report under its name."""

import itertools

import pytest

from tests.support.reports import Bench, Script, job
from tests.support.servers import findings


def withdraw(script):
    script.end().ending.withdrawn = True
    return script


def job_on(*masters):
    ranks = job(len(masters))
    for rank, master in zip(ranks, masters, strict=True):
        rank.identity.master = master
    return ranks


def train_both(bench, first, second, steps):
    for _ in range(steps):
        bench.send(*(rank.step(5000, mfu=0.2) for rank in second))
        bench.train(first, mfu=0.5)


def outline(bench):
    return sorted(
        (r["tokens"], r["mfu"], r["attempts"]) for r in map(bench.run, bench.cluster.runs)
    )


@pytest.mark.parametrize("was_known", [False, True])
def test_a_process_that_withdraws_leaves_no_run(was_known):
    bench, parent = Bench(), Script()
    bench.wait(was_known, [parent])
    bench.send(withdraw(parent))
    bench.wait()
    assert (bench.cluster.runs, bench.cluster.rank_count) == ({}, 0)


@pytest.mark.parametrize("workers_come_first", [False, True])
def test_a_process_that_withdraws_is_no_attempt(workers_come_first):
    bench, old, parent, workers = Bench(), Script(), Script(attempt="parent"), job(2)
    bench.send(old.step().end())
    bench.wait(2, [parent])
    bench.train(workers, 2 * workers_come_first)
    bench.send(withdraw(parent))
    bench.wait()
    assert bench.run()["state"] == ("running" if workers_come_first else "finished")
    assert bench.run()["attempts"] == 1 + workers_come_first
    assert bench.run()["steps"] == 1 + 2 * workers_come_first


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("place", [{"world": 2}, {"attempt": "parent"}], ids=["helper", "parent"])
def test_a_process_that_never_steps_is_no_rank_whenever_it_comes(order, place):
    bench, ranks, other = Bench(), job(2), Script(**place)
    bench.send(*([*ranks, other][index] for index in order))
    for _ in range(70):
        bench.train(ranks)
        bench.send(other)
    bench.send(*(rank.end() for rank in ranks))
    bench.wait(5, [other])
    bench.send(other.end())
    bench.wait(40)
    assert outline(bench) == [(70_000, pytest.approx(0.4), 1)]
    assert (bench.run()["state"], bench.run()["findings"]) == ("finished", [])
    assert (bench.cluster.rank_count, bench.metrics().value("mfu_tokens_total")) == (2, 70_000)


def test_a_process_that_never_steps_does_not_end_a_stall():
    bench, ranks = Bench(), job(2, attempt="job")
    ranks[0].activity.names_phases = ranks[1].activity.names_phases = True
    bench.train(ranks, 3)
    bench.wait(2000, ranks)
    assert bench.run()["state"] == "stalled"
    bench.wait(60, [*ranks, Script(world=2, attempt="job")])
    assert (bench.run()["state"], bench.run()["attempts"]) == ("stalled", 1)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))))
@pytest.mark.parametrize("first_steps", [0, 1])
def test_jobs_with_one_key_on_two_masters_keep_their_own_ranks(order, first_steps):
    bench, first, second = Bench(), job_on("a", "a"), job_on("b", "b")
    for _ in range(first_steps):
        for one, other in zip(first, second, strict=True):
            one.step(mfu=0.5), other.step(5000, mfu=0.2)
    bench.send(*([*first, *second][index] for index in order))
    train_both(bench, first, second, 8 - first_steps)
    assert outline(bench) == [(8000, pytest.approx(0.5), 1), (40_000, pytest.approx(0.2), 1)]
    assert sorted(s.value for s in bench.metrics().select("mfu_tokens_total")) == [8000, 40_000]


def test_nodes_may_spell_their_master_differently_beside_a_job_that_starts_later():
    bench, first, second = Bench(), job_on("a", "10.0.0.1"), job_on("b", "10.0.0.2")
    bench.train(first, 3, mfu=0.5)
    bench.wait()
    train_both(bench, first, second, 5)
    assert outline(bench) == [(8000, pytest.approx(0.5), 1), (25_000, pytest.approx(0.2), 1)]


@pytest.mark.parametrize("masters", ["aaaa", "abcd"])
def test_jobs_whose_ranks_cannot_be_told_apart_have_no_figures(masters):
    bench, first, second = Bench(), job_on(*masters[:2]), job_on(*masters[2:])
    bench.send(first[0], second[1], second[0], first[1])
    train_both(bench, first, second, 8)
    for run in map(bench.run, ("run", "run#2")):
        assert run["mfu"] is run["mfu_bf16"] is run["tokens_per_second"] is None
        assert "give each its own MFU_AGENT_RUN" in run["reason"]
    assert bench.metrics().select("mfu_used_flops_total") == []


@pytest.mark.parametrize("seconds_between", [0, 15])
@pytest.mark.parametrize("old_steps", [0, 2])
def test_a_relaunch_after_a_kill_during_start_up_is_one_run(seconds_between, old_steps):
    bench, [old, _], ranks = Bench(), job(2), job(2)
    bench.send(old)
    bench.train([old], old_steps)
    bench.cut(old)
    bench.wait(seconds_between)
    bench.wait(2, ranks[1:])
    bench.train(ranks, 40)
    bench.send(*(rank.end() for rank in ranks))
    bench.wait()
    assert (list(bench.cluster.runs), bench.run()["state"]) == (["run"], "finished")
    assert bench.run()["tokens"] == 40_000 + 500 * old_steps


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize("with_its_agent", [False, True])
def test_a_rank_that_restarts_alone_continues_its_totals(number, with_its_agent):
    bench, ranks = Bench(), job(2)
    ranks[number].activity.internal_errors = 2
    bench.train(ranks, 100)
    if not with_its_agent:
        bench.send(ranks[number].end("KILLED", "SIGKILL"))
    bench.cut(ranks[number])
    bench.train([ranks[1 - number]], 10)
    ranks[number] = Script(rank=number, world=2)
    ranks[number].activity.internal_errors = 1
    bench.train(ranks, 30)
    assert (bench.run()["state"], bench.run()["mfu"]) == ("running", pytest.approx(0.4))
    bench.send(*(rank.end() for rank in ranks))
    bench.wait()
    run, metrics = bench.run(), bench.metrics()
    assert (run["state"], run["attempts"], run["findings"]) == ("finished", 1, [])
    assert run["steps"] == metrics.value("mfu_steps_total") == 140
    assert run["tokens"] == metrics.value("mfu_tokens_total") == 500 * (140 + 130)
    assert metrics.value("mfu_internal_errors_total") == 3


def test_a_whole_relaunch_is_a_new_attempt_although_an_old_rank_still_hangs():
    bench, old, new = Bench(), job(2), job(2)
    bench.train(old, 3)
    bench.send(old[1].end("KILLED"))
    bench.wait(5, [old[0], new[1]])
    for _ in range(5):
        bench.train(new)
        bench.send(old[0])
    assert (list(bench.cluster.runs), bench.run()["attempts"]) == (["run"], 2)
    assert (bench.run()["steps"], findings(bench.run(), "rank_lost")[0]["ranks"]) == (8, [1])
