"""The rules under `promtool test rules`, on series that the aggregator's own code exported."""

import json

import pytest

from tests.deploy import scripted
from tests.deploy.chart import ALERTS, WARNINGS, render_rules
from tests.deploy.recording import Recording, check_rules
from tests.deploy.scripted import FAULTS, NAMING_A_GPU, ScriptedRun

FIRING = 'ALERTS{alertstate="firing"}'
EVER_FIRED = f"group without (alertstate, job) (count_over_time({FIRING}[2d]))"
NAMES_FIRED = f"group by (alertname) (count_over_time({FIRING}[2d]))"
RUN = {"run": "llama", "owner": "speech", "simulated": "false"}
GPU = {"hostname": "node1", "rank": "2", "UUID": "GPU-2"}


def record(script, **keywords):
    return Recording(ScriptedRun("llama", script), **keywords)


def alert(name, **labels):
    if name in NAMING_A_GPU:
        labels = {**GPU, "severity": "critical", **labels}
    if name in ("MfuInputWait", "MfuGcPauses", "MfuRecompiling", "MfuCpuStarved"):
        labels = {"hostname": "node1"}
    if name == "MfuUpdatesSkipped":
        labels = {"severity": "critical"}
    if name == "MfuMemoryGrowth":
        labels = {"hostname": "node0"}
    if name in WARNINGS:
        labels = GPU
    if name == "MfuLinkDegraded":
        labels["severity"] = "warning"
    if name == "MfuRanksUnreachable":
        labels = {"rank": "0,1,2,3", "UUID": "GPU-0,GPU-1,GPU-2,GPU-3"}
    return {"alertname": name, "severity": "warning", **RUN, **labels}, 1


def fired(*names):
    return {NAMES_FIRED: [({"alertname": name}, 1) for name in names]}


def rules_file(folder, **keywords):
    (folder / "rules.yml").write_text(json.dumps(render_rules(**keywords)))
    return folder / "rules.yml"


def test_every_alert_has_a_fault_here():
    assert {names[0] for names in FAULTS.values()} | {"MfuAggregatorDown"} == {*ALERTS, *WARNINGS}


def test_an_alert_that_is_given_one_severity_keeps_one_name_for_all_its_findings(tmp_path):
    rules = rules_file(tmp_path, rules={"MfuGpuThrottled": {"severity": "critical"}})
    recording = record(scripted.mild_throttle).play(23)
    recording.check(tmp_path, {EVER_FIRED: [alert("MfuGpuThrottled")]}, rules)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_fault_fires_its_alert_once_naming_the_run_owner_host_and_gpu(fault, tmp_path):
    recording = record(fault).play(80 if fault is scripted.slow_decay else 23)
    recording.check(tmp_path, {EVER_FIRED: [alert(name) for name in FAULTS[fault]]})


@pytest.mark.slow
def test_a_day_with_a_two_percent_swing_is_quiet(tmp_path):
    run = ScriptedRun("llama", scripted.daily_swing, ranks=1)
    mean = "round(avg(avg_over_time(cluster:mfu:ratio_rate1h[1d])), 0.01)"
    recording = Recording(run, scrape_ticks=20).play(25 * 60)
    recording.check(tmp_path, {**fired(), mean: [({}, 0.4)]})


@pytest.mark.parametrize(
    "script", [scripted.checkpoint, scripted.finish, scripted.cancel, scripted.killed_when_done]
)
def test_checkpoints_and_good_endings_are_quiet(script, tmp_path):
    record(script).play(33).check(tmp_path, fired())


def test_a_run_under_the_floor_that_finishes_before_the_alert_is_due_is_quiet(tmp_path):
    def short_and_slow(run, since):
        scripted.low_mfu(run, since)
        scripted.finish(run, since + 4)

    record(short_and_slow).play(35).check(tmp_path, fired())


@pytest.mark.parametrize("instance", ["a", "another"])
def test_an_aggregator_restart_is_quiet_and_counts_nothing_twice(instance, tmp_path):
    recording = record(scripted.healthy).play(15).stop_aggregator().play(1.5)
    recording.start_aggregator(instance).play(18)
    # Each tick has 28.5 s of steps at 40% of 1e15 FLOP/s, and a token costs 1e10 FLOPs.
    tokens_per_second = 28.5 * 0.4e15 / 1e10 / 30
    expected = {
        f"max_over_time(run:mfu_tokens:rate5m[1h]) > {tokens_per_second * 1.5}": [],
        "round(sum(run:mfu_tokens:rate5m))": [({}, round(tokens_per_second))],
        "round(max(max_over_time(cluster:mfu:ratio_rate5m[1h])) * 1000)": [({}, 400)],
        "round(min(min_over_time(run:mfu:ratio_rate5m[1h])) * 1000)": [({}, 400)],
        "round(sum(run:mfu_goodput:ratio_rate1h) * 1000)": [({}, 950)],
    }
    recording.check(tmp_path, {**fired(), **expected})


@pytest.mark.parametrize("fault", [scripted.throttle, scripted.low_mfu])
def test_an_alert_fires_on_through_an_aggregator_restart(fault, tmp_path):
    recording = record(fault).play(22).stop_aggregator().play(1)
    name = FAULTS[fault][0]
    evaluations = f'sum(count_over_time(ALERTS{{alertname="{name}",alertstate="firing"}}[599s]))'
    recording.start_aggregator("another").play(5).check(tmp_path, {evaluations: [({}, 20)]})


def test_a_cause_fires_before_its_effect_and_ends_after_it(tmp_path):
    def cools_down(run, since):
        scripted.throttle(run, since if since < 16 else -1)
        if since == 16:
            gpu = run.reports[scripted.CULPRIT].gpu
            gpu.step_clock_hertz, gpu.step_reasons, run.mfu = 1830e6, 0, 0.4

    unmuted = f'{FIRING} unless on (run) ALERTS{{alertname="MfuGpuThrottled",alertstate="firing"}}'
    expected = {f"count_over_time(({unmuted})[1h:30s])": [], FIRING: []}
    recording = record(cools_down).play(35)
    recording.check(tmp_path, {**fired("MfuGpuThrottled", "MfuDropSudden"), **expected})


def test_an_aggregator_that_stays_down_fires_that_alert_alone(tmp_path):
    down = {"alertname": "MfuAggregatorDown", "severity": "critical", "instance": "a"}
    recording = record(scripted.low_mfu).play(10).stop_aggregator().play(20)
    recording.check(tmp_path, {EVER_FIRED: [(down, 1)]})


@pytest.mark.parametrize(("present", "alerts"), [(3, 0), (2, 1), (0, 1)])
def test_a_shard_that_is_not_even_a_target_is_down(present, alerts, tmp_path):
    series = {f'up{{job="mfu-agent",instance="{n}"}}': "1x20" for n in range(present)}
    series['up{job="other",instance="0"}'] = "0x20"
    expected = {f"count({FIRING}) or vector(0)": [({}, alerts)]}
    check_rules(tmp_path, series, expected, 30, 600, rules_file(tmp_path, shards=3))


def test_a_run_that_two_shards_hold_alerts_once(tmp_path):
    series = {}
    for instance, user in (("a", "old"), ("a", "new"), ("b", "new")):
        run = f'job="mfu-agent",instance="{instance}",run="llama"'
        series[f'mfu_run_info{{{run},user="{user}"}}'] = "1x20"
        series[f'mfu_finding{{{run},kind="rank_lost"}}'] = "1x20"
    series['up{job="mfu-agent",instance="a"}'] = "1x20"
    check_rules(tmp_path, series, {f"count({FIRING})": [({}, 1)]}, 30, 600)


def test_values_set_an_alerts_threshold_wait_severity_and_labels(tmp_path):
    rules = rules_file(
        tmp_path,
        floor=0.45,
        labels={"site": "north"},
        runLabels=["label_team"],
        rules={
            "MfuBelowFloor": {"for": "2m", "severity": "info"},
            "MfuAggregatorDown": {"enabled": False},
        },
    )
    expected = alert("MfuBelowFloor", severity="info", site="north", label_team="audio")
    recording = record(scripted.healthy).play(5).stop_aggregator().play(10)
    recording.check(tmp_path, {EVER_FIRED: [expected]}, rules)
