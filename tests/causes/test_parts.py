"""What the aggregator makes of steps' parts, of skipped updates and of debugging switches."""

from types import SimpleNamespace

import pytest
from pytest import approx

from mfu_agent.aggregator.accounting.ledger.parts import PartAccounts
from mfu_agent.aggregator.model.listed_steps import PartSums
from mfu_agent.wire import pb
from tests.causes.jobs import Job
from tests.causes.test_verdict import costs


def even(_number, world=4):
    return [(0.1, 0.2)] * world


def test_the_parts_add_up_to_the_step_and_an_exchange_that_all_wait_for_is_slow():
    job = Job(4).train_in_parts(40, even, exchange=0.1)
    run, found = job.bench.run(), job.findings()["gradient_sync"]
    expected = {"forward": 0.1, "backward": 0.2, "gradient_sync": 0.1, "optimizer": 0, "outside": 0}
    assert run["step_parts"] == approx(expected, abs=1e-9)
    assert job.bench.metrics().value("mfu_step_part_seconds", part="backward") == approx(0.2)
    assert (found["reason"], found["severity"]) == ("slow_exchange", "info")
    assert costs(run) == approx({"gradient_sync": 0.25}, abs=0.01)
    assert job.losses()["gradient_sync"] == approx(0.25, abs=0.01)
    ended = job.end()
    assert sum(ended["step_parts"].values()) == approx(ended["steady"]["step_seconds"])


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_wait_for_one_late_rank_names_it_and_its_part_and_not_the_network(has_ended):
    job = Job(4).train_in_parts(60, lambda _: [*even(0, 3), (0.3, 0.2)], exchange=0.005)
    run = job.end() if has_ended else job.bench.run()
    [found] = run["findings"]
    assert (found["kind"], found["reason"], found["ranks"]) == ("gradient_sync", "late_rank", [3])
    assert "the forward pass takes 200 ms longer" in found["message"]
    assert costs(run) == approx({"gradient_sync": 0.2 / 0.505}, abs=0.01)
    assert run["step_parts"]["forward"] == approx(0.3)


def test_lateness_that_moves_from_rank_to_rank_is_no_slow_exchange():
    def passes(number):
        return [(0.1 + 0.2 * (rank == number % 4), 0.2) for rank in range(4)]

    job = Job(4).train_in_parts(60, passes, exchange=0.002)
    assert job.findings() == {}
    assert job.losses()["gradient_sync"] < 0.03


def test_a_report_that_is_sent_again_does_not_stand_in_for_another_ranks():
    def report(number, step, wait):
        parts = PartSums(steps=1, seconds=1.0, gradient_sync=wait)
        listed = SimpleNamespace(parts=parts, gradient_syncs=[(step, wait)])
        accounts.add(SimpleNamespace(number=number, recent_steps=listed))

    accounts = PartAccounts()
    for number in (0, 1):
        report(number, step=1, wait=0.01)
    accounts.book()
    for _ in range(2):
        report(0, step=2, wait=0.5)  # It waits for rank 1, which is late.
    assert accounts.book()[1] == approx(0.01)
    report(1, step=2, wait=0.02)
    assert accounts.book()[1] == approx(0.02)


def test_a_drop_names_the_part_that_grew():
    job = Job(2).train_in_parts(400, lambda _: even(0, 2))
    job.train_in_parts(150, lambda _: [(0.1, 0.3)] * 2)
    message = job.findings()["mfu_drop"]["message"]
    assert "the backward pass, which grew from 200 ms to 300 ms a step" in message


def test_a_verdict_with_no_cause_gives_what_is_unexplained_and_the_command():
    run = Job().train(30).bench.run()
    assert (run["verdict"], run["step_parts"]) == ([], None)
    assert "backward pass" in run["step_parts_reason"]
    assert run["unexplained"]["cost"] == approx(0.6, abs=0.001)
    assert "`mfu-agent profile run`" in run["unexplained"]["advice"]


@pytest.mark.parametrize(
    ("is_skipped", "severity"),
    [
        (lambda number: number <= 36, None),  # A scale of 2 ** 50 comes down.
        (lambda number: number % 100 == 0 or 300 < number < 312, None),
        (lambda number: number % 4 == 0, "warning"),
        (lambda number: number > 360, "critical"),
        (lambda number: True, "critical"),
    ],
)
def test_skipped_updates_are_told_from_a_loss_scale_that_settles(is_skipped, severity):
    job, seen = Job(1), set()
    for _ in range(40):
        job.train_in_parts(2.99, lambda _: even(0, 1), is_skipped=is_skipped)
        found = job.findings().get("skipped_updates")
        seen.add(found and found["severity"])
    assert (found and found["severity"]) == severity
    assert severity or seen == {None}


def test_a_debugging_switch_has_a_bound_from_the_start_and_a_cost_if_it_came_later():
    switch = pb.WaitNotes(debug_switches=["distributed_debug"])
    always, later = Job(), Job().train(40)
    for job in (always, later):
        job.describe(1, waits=switch)
        job.train(40, work=0.1, busy=0.2)
    [bound] = always.bench.run()["verdict"]
    assert bound["label"].endswith("at most") and "TORCH_DISTRIBUTED_DEBUG" in bound["advice"]
    assert (bound["ranks"], always.findings()["debug_mode"]["severity"]) == ([1], "info")
    found = later.findings()["debug_mode"]
    assert (found["severity"], found["cost"]) == ("warning", approx(0.5, abs=0.02))
