"""Each wait is priced on the critical path, and named with its ranks."""

import pytest
from pytest import approx

from mfu_agent.aggregator.model.checks import RefusedError
from mfu_agent.wire import pb
from mfu_agent.wording.summary import summarise
from tests.causes.jobs import Job
from tests.support.reports import Bench, Script

KINDS = {"input": "input_wait", "gc": "gc_pauses", "compile": "recompiling"}


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("place", ["step", "gap"])
@pytest.mark.parametrize("cause", KINDS)
def test_a_wait_costs_the_same_whichever_rank_has_it_and_wherever(cause, place, rank):
    job = Job(3).train(12, waits={rank: {cause: 0.025}}, place=place)
    [(kind, found)] = job.findings().items()
    assert (kind, found["ranks"], found["severity"]) == (KINDS[cause], [rank], "info")
    assert found["cost"] == approx(0.025 / 0.125)
    losses = job.losses()
    assert losses[cause] == approx(0.2, abs=0.005)
    assert losses["between_steps"] == approx(0, abs=1e-6)
    assert [item["name"] for item in job.bench.run()["verdict"]] == [kind]


@pytest.mark.parametrize("world", [1, 2])
def test_steps_that_are_too_many_to_list_are_priced_by_their_means(world):
    job = Job(world).train(9, work=0.002, waits={world - 1: {"input": 0.001}})
    assert job.findings()["input_wait"]["cost"] == approx(1 / 3, abs=0.01)


def test_ranks_that_wait_at_the_same_time_cost_the_wait_once():
    found = Job(4).train(12, waits={r: {"input": 0.1} for r in range(4)}).findings()["input_wait"]
    assert (found["ranks"], found["cost"]) == ([0, 1, 2, 3], approx(0.5))


def test_pauses_that_move_from_rank_to_rank_add_up():
    found = Job(4).train(12, waits=lambda n: {n % 4: {"gc": 0.1}}).findings()["gc_pauses"]
    assert (found["ranks"], found["cost"]) == ([0, 1, 2, 3], approx(0.5))
    assert "gc.freeze()" in found["advice"]
    assert "100 steps now lose 10 s" in found["advice"]


def test_rare_long_pauses_are_priced_over_the_time_between_them():
    job = Job().train(75, work=0.5, waits=lambda n: {1: {"compile": 5.0 * (n % 30 == 0)}})
    found = job.findings()["recompiling"]
    assert (found["severity"], found["cost"]) == ("info", approx(5 / 20, abs=0.02))


def test_one_pause_and_the_warm_up_are_no_finding():
    job = Job().train(60, work=0.5, waits=lambda n: {0: {"compile": 5.0 * (n in (1, 2, 3, 40))}})
    assert "recompiling" not in job.findings()


def test_two_faults_on_one_rank_each_cost_their_own_time():
    found = Job().train(12, waits={1: {"input": 0.06, "gc": 0.04}}).findings()
    assert {kind: f["cost"] for kind, f in found.items()} == approx(
        {"input_wait": 0.3, "gc_pauses": 0.2}
    )


def test_a_wait_behind_another_ranks_longer_one_costs_nothing():
    found = Job().train(12, waits={0: {"input": 0.1}, 1: {"gc": 0.04}}).findings()
    assert list(found) == ["input_wait"]
    assert found["input_wait"]["cost"] == approx(0.06 / 0.2)  # Then the collections would show.
    assert "alone gains 30%, and 50% with" in found["input_wait"]["message"]


def test_under_three_percent_there_is_no_advice():
    job = Job().train(30, waits={0: {"input": 0.003}})
    assert job.findings() == {}
    assert job.bench.run()["verdict"] == []
    assert job.losses()["input"] == approx(0.003 / 0.103, abs=1e-3)


@pytest.mark.parametrize(("place", "drop"), [("step", "mfu_drop"), ("gap", "goodput_drop")])
def test_a_wait_that_begins_later_is_a_warning_and_the_drop_names_it(place, drop):
    job = Job().train(150, work=0.5).train(12, work=0.5, waits={1: {"input": 0.25}}, place=place)
    found = job.findings()["input_wait"]
    assert (found["severity"], found["cost"]) == ("warning", approx(1 / 3, abs=0.01))
    job.train(90, work=0.5, waits={1: {"input": 0.25}}, place=place)
    assert "Likely cause: input_wait" in job.findings()[drop]["message"]
    assert job.findings()[drop]["ranks"] == [1]
    assert "input_wait" not in job.train(40, work=0.5).findings()


def test_a_wait_that_was_always_there_explains_no_drop_until_it_grows():
    job = Job().train(150, work=0.5, waits={1: {"gc": 0.2}})
    job.train(100, work=0.5, busy=0.7, waits={1: {"gc": 0.2}})
    assert job.findings()["gc_pauses"]["severity"] == "info"
    assert "No cause was found" in job.findings()["mfu_drop"]["message"]
    job.train(30, work=0.5, busy=0.7, waits={1: {"gc": 1.0}})
    assert job.findings()["gc_pauses"]["severity"] == "warning"


def test_an_ended_run_keeps_its_advice_and_its_summary_gives_it():
    job = Job().train(10).train(12, waits={1: {"input": 0.1}})
    job.describe(1, waits=pb.WaitNotes(loader_workers=4))
    run = job.end()
    assert [(f["kind"], f["severity"]) for f in run["findings"]] == [("input_wait", "info")]
    assert summarise(run).endswith(
        "Largest losses: (1) Waiting for input, 27%: It is on rank 1 (sim-node0000). "
        "Raise the loader's num_workers from 4 to 8 or more. 44% of the peak is unexplained. "
        "To explain it, start the job with `mfu-agent run --profile 20`."
    )


def test_a_wait_between_steps_does_not_explain_slower_steps():
    job = Job().train(150, work=0.5).train(100, 0.5, {1: {"input": 0.25}}, "gap", busy=0.7)
    assert "No cause was found" in job.findings()["mfu_drop"]["message"]


def test_the_verdict_has_the_three_largest_losses_in_the_api_and_in_the_metrics():
    job = Job().train(15, waits={1: {"input": 0.04, "gc": 0.02, "compile": 0.03}})
    for _ in range(3):
        job.step(0.1, {0: [("checkpoint", 0.4)]})
    job.train(5, waits={1: {"input": 0.04, "gc": 0.02, "compile": 0.03}})
    verdict = job.bench.run()["verdict"]
    assert [item["name"] for item in verdict] == ["input_wait", "recompiling", "gc_pauses"]
    assert 0.03 < job.losses()["checkpoint"] < verdict[-1]["cost"]
    series = job.bench.metrics().value("mfu_verdict_cost_ratio", loss="Waiting for input")
    assert series == approx(verdict[0]["cost"])


def test_one_hosts_slow_input_is_blamed_on_that_host():
    found = Job(16).train(14, work=0.5, waits={9: {"input": 0.5}}).findings()["input_wait"]
    assert (found["blame"], found["hostname"]) == ("node", "sim-node0001")
    assert "storage and CPUs of sim-node0001" in found["advice"]


def test_a_wait_in_the_loops_own_phase_is_found_and_stays_that_phases():
    job = Job()
    job.describe(1, waits=pb.WaitNotes(input_phase="data"))
    job.train(12, waits={1: {"input": 0.1}}, place="phase")
    assert job.findings()["input_wait"]["cost"] == approx(0.5)
    assert job.losses()["data"] == approx(0.5, abs=0.01)
    assert "input" not in job.losses()
    assert [item["name"] for item in job.bench.run()["verdict"]] == ["input_wait"]


def test_a_phase_inside_dt_shows_as_that_phase():
    job = Job()
    for _ in range(200):
        rank = job.ranks[1]
        rank.phases.enter("logging", 0.0)
        rank.phases.add(*rank.phases.leave(0.05)[:2])
        rank.publish()
        job.step(0.2, flops_seconds=0.15)
    assert job.losses()["logging"] == approx(0.25, abs=0.01)
    assert job.bench.run()["goodput"] == approx(1)


def test_uneven_lengths_are_seen_step_by_step_though_the_totals_are_even():
    job = Job().train(40, loads=lambda n: [1.5, 0.5] if n % 2 else [0.5, 1.5])
    found = job.findings()["length_imbalance"]
    assert (found["ranks"], found["cost"]) == ([0, 1], approx(1 / 3))
    assert "1.50 times as fast" in found["advice"]
    assert job.losses()["imbalance"] == approx(1 / 3, abs=0.05)


@pytest.mark.parametrize(("heavier_steps", "ranks"), [(15, [0, 1]), (19, [0]), (20, [0])])
def test_a_replica_is_named_alone_only_if_it_nearly_always_has_the_most_work(heavier_steps, ranks):
    job = Job().train(40, loads=lambda n: [1.5, 0.5] if n % 20 < heavier_steps else [0.5, 1.5])
    assert job.findings()["length_imbalance"]["ranks"] == ranks


@pytest.mark.parametrize("seconds_before", [0.35, 1, 3])
@pytest.mark.parametrize("offset", [0.1, 0.3])
def test_one_slow_step_does_not_hide_what_uneven_lengths_cost(seconds_before, offset):
    def loads(number):
        own = (0.1, 0.2, -0.3, -0.1, -0.2, 0.3)[number % 6]
        return [1 + own, 1 - own]

    job = Job().train(seconds_before, loads=loads)
    job.train(0.1, busy=0.8, loads=lambda _: [1 + offset, 1 - offset]).train(15, loads=loads)
    # The heavier replica has 1.2 times the mean's work, on average.
    assert job.findings()["length_imbalance"]["cost"] == approx(0.2 / 1.2, abs=0.015)


def test_a_wait_is_free_in_the_steps_in_which_its_rank_has_less_work():
    job = Job().train(
        20, waits={1: {"input": 0.04}}, loads=lambda n: [[1.5, 0.5], [0.5, 1.5]][n % 2]
    )
    costs = {kind: finding["cost"] for kind, finding in job.findings().items()}
    # Steps take 0.15 and 0.19 s. They would take 0.15 s without the wait, and 0.14 s if even.
    assert costs == approx({"input_wait": 0.02 / 0.17, "length_imbalance": 0.03 / 0.17}, abs=0.015)


def test_uneven_flops_that_do_not_lengthen_steps_cost_nothing():
    job = Job()
    job.train(20, busy=0.2, loads=lambda n: [job.rng.uniform(0.3, 1.7) for _ in range(2)])
    assert job.findings() == {}


def starve(job, number, **cpu):
    report = type(job.ranks[number].agent).report

    def starved(*arguments):
        message = report(job.ranks[number].agent, *arguments)
        message.recent_steps.cpu.CopyFrom(pb.CpuDelay(**cpu))
        return message

    job.ranks[number].agent.report = starved


def test_cpu_delay_must_last_and_a_quota_is_named():
    job = Job()
    starve(job, 1, delay_ratio=0.5, running_ratio=0.5, quota_cpus=2)
    assert job.train(15, busy=0.2).findings() == {}
    found = job.train(15, busy=0.2).findings()["cpu_starved"]
    assert (found["ranks"], found["reason"], found["cost"]) == ([1], "quota", approx(0.5))
    assert "quota of 2 CPUs: raise the CPU request and limit to" in found["advice"]


@pytest.mark.parametrize(("busy", "cost"), [(0.1, None), (0.2, 0.5), (0.125, 0.2)])
def test_on_a_gpu_cpu_delay_costs_only_what_it_added_to_the_steps(busy, cost):
    job = Job()
    job.describe(0, waits=pb.WaitNotes(uses_gpu=True))
    job.train(30)
    starve(job, 1, delay_ratio=0.5, running_ratio=0.5, allowed_cpus=1)
    found = job.train(55, busy=busy).findings().get("cpu_starved", {})
    assert found.get("cost") == (cost and approx(cost, abs=0.03))


@pytest.mark.parametrize(
    "spoiled",
    [
        {"waits": [pb.RecentWait(name="gc", mean_seconds=float("nan"))]},
        {"waits": [pb.RecentWait(name="gc", seconds=[1.0, 1.0])]},
        {"flops": [-1.0]},
        {"cpu": pb.CpuDelay(delay_ratio=float("inf"))},
    ],
)
def test_impossible_waits_are_refused(spoiled):
    report = Script().step().report()
    report.recent_steps.CopyFrom(pb.RecentSteps(step_seconds=[1], gap_seconds=[0], **spoiled))
    with pytest.raises(RefusedError):
        Bench().cluster.connect(report)


@pytest.mark.parametrize(("before", "after"), [(0.005, 0.05), (0.1, 0.025)])
def test_a_cost_that_changes_for_good_is_soon_the_new_one(before, after):
    job = Job().train(20, waits={1: {"input": before}}).train(10, waits={1: {"input": after}})
    assert job.findings()["input_wait"]["cost"] == approx(after / (0.1 + after), abs=0.01)
