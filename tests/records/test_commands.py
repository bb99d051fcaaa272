"""`runs`, `report` and `compare`."""

import csv
import io
import json
import random
import re
import statistics
import time

import pytest

from mfu_agent.cli.terminal.view import figures
from mfu_agent.records.comparison import compare
from tests.records.recorded import RecordedBench, run_command
from tests.support.reports import job
from tests.support.schedules import Schedule

FORMULA = '=HYPERLINK("x");+1\n\x1b[2J'


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Four GPUs of Ada's, with 6 s of 36 s outside steps, and two small runs of two days ago."""
    monkeypatch.setenv("MFU_AGENT_RECORDS", str(tmp_path))
    old = RecordedBench(tmp_path, epoch=time.time() - 2 * 86_400)
    old.train_and_finish("old", steps=1, owner="bo", labels={"team": "vision"})
    old.train_and_finish(FORMULA, steps=9, owner="bo")
    bench = RecordedBench(tmp_path, epoch=time.time() - 1100)
    train(bench, "base", 1.0, startup=6, owner="ada", labels={"team": "speech"})
    return bench


def train(bench, name, seconds, startup=0, command="", tokens=1000, **profile):
    scripts = job(4, run=name, **profile)
    scripts[0].identity.command = command
    bench.send(*scripts)
    bench.wait(startup, scripts)
    for _ in range(30):
        bench.now += seconds
        for script in scripts:
            script.activity.step_age_seconds = 0
            report = script.step(tokens, seconds, mfu=0.4 / seconds).report()
            report.recent_steps.step_seconds.append(seconds)
            report.recent_steps.gap_seconds.append(0)
            report.recent_steps.wall_seconds = script.totals.wall_seconds
            rank = bench._streams[script]
            rank.reports_warm_up = True
            bench.cluster.receive(rank, report)
        bench.review()
    bench.finish(scripts)


def warm_up_slowly(bench):
    schedule = Schedule(2, random.Random(0), bench)
    for seconds in [10] + [1] * 29:
        schedule.step(seconds, flops_seconds=1)
    schedule.end()
    bench.finish([])


def listed(*flags):
    return json.loads(run_command("runs", "--json", *flags).stdout)


def test_compare_prints_a_steps_size_in_full(bench):
    train(bench, "large", 1.0, tokens=1024)
    assert re.search(
        r"work in a step +1,000 +1,024", run_command("compare", "base", "large").stdout
    )


def test_runs_and_top_give_a_finished_run_the_same_mfu_and_label_the_other(bench):
    warm_up_slowly(bench)
    assert re.search(r"(?m)^run .* 40\.0%", run_command("runs").stdout)
    shown = [figure.plain for figure in figures(bench.run())]
    assert "MFU 40.0% (30.8% with warm-up)" in shown  # 30 steps' work in 39 s.


def test_runs_totals_the_hours_held_and_lost_by_owner(bench):
    assert [
        (o["owner"], o["runs"], o["gpu_hours"], o["lost_gpu_hours"]) for o in listed()["owners"]
    ] == [
        ("ada", 1, pytest.approx(4 * 36 / 3600), pytest.approx(4 * 6 / 3600)),
        ("bo", 2, pytest.approx(2 * (1 + 9) / 3600), pytest.approx(0)),
    ]
    lines = run_command("runs").stdout.splitlines()
    assert lines[1].split()[:2] + lines[1].split()[4:] == (
        ["base", "finished", "ada", "4", "30", "40.0%", "1,000", "0.0400", "0.0067"]
    )
    assert lines[-2].split() == ["ada", "1", "0.0400", "0.0067", "17%"]
    assert len(lines) == 8 and "\x1b" not in "".join(lines)


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        (["--since", "1d"], ["base"]),
        (["--owner", "bo"], [FORMULA, "old"]),
        (["--label", "team=vision"], ["old"]),
        (["--label", "team=vision", "--since", "36h"], []),
    ],
)
def test_runs_filters(bench, flags, names):
    assert [run["run"] for run in listed(*flags)["runs"]] == names


def test_no_cell_of_the_csv_is_a_formula(bench):
    text = run_command("runs", "--csv").stdout
    rows = list(csv.DictReader(io.StringIO(text)))
    assert rows[1]["run"] == "'=HYPERLINK(\"x\");'+1\\n\\x1b[2J"
    assert float(rows[0]["startup_gpu_hours"]) == pytest.approx(24 / 3600)


def test_a_record_that_was_reformatted_or_renamed_opens_and_a_cut_one_is_named(bench, tmp_path):
    file, record = bench.folder.file_of("base"), bench.record("base")
    file.unlink()
    (tmp_path / "kept.json").write_text(json.dumps({**record, "new": 1}, indent=2), "utf-16")
    cut = bench.folder.file_of("old")
    cut.write_bytes(cut.read_bytes()[:-9])
    done = run_command("runs", "--json")
    assert [run["run"] for run in json.loads(done.stdout)["runs"]] == ["base", FORMULA]
    assert done.exit_code == 0 and f"{cut} is damaged" in done.stderr
    assert json.loads(run_command("report", "base", "--json").stdout)["new"] == 1


def test_a_run_whose_aggregator_was_killed_is_not_said_to_be_running(tmp_path):
    RecordedBench(tmp_path, epoch=time.time() - 7200).train(job(1), 3)
    assert listed("--records", tmp_path)["runs"][0]["state"] == "unknown"
    assert "has no known ending" in run_command("report", "--records", tmp_path).stdout


def test_report_gives_the_verdict_of_the_newest_run_first(bench):
    assert run_command("report").stdout.splitlines()[0] == (
        "Run base finished: 30 steps, 30,000 tokens, steady MFU 40.0%, 0.0400 GPU-hours, of which "
        "17% were outside steps."
    )
    scripts = job(2, run="crash")
    bench.train(scripts, 3)
    bench.send(scripts[1].end("EXCEPTION", "ValueError", age=1))
    first, second, *_ = bench.finish(scripts[:1], "SIGNALLED") and run_command(
        "report"
    ).stdout.split("\n")
    assert first.startswith("Run crash failed") and "rank 1" in second and "ValueError" in second


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["report", "nothing"], 1, "No run is called 'nothing'"),
        (["report", "--html", "/dev/null/page.html"], 1, "can't be written"),
        (["runs", "--since", "7"], 2, "such as 90m"),
        (["runs", "--label", "team"], 2, "NAME=VALUE"),
        (["runs", "--records", "/dev/null/x"], 1, "There is no folder"),
        (["compare", "base", "nothing", "--fail-slower", "5"], 2, "No run is called"),
        (["compare", "base", "old", "--fail-slower", "5"], 2, "old has no steady figures"),
        (["compare", "base", "base", "--fail-slower", "nan"], 2, "not a percentage"),
    ],
)
def test_a_mistake_is_named(bench, words, status, message):
    done = run_command(*words)
    assert done.exit_code == status and message in done.stderr


def test_compare_says_what_differs_and_gates_on_the_time_for_each_token(bench):
    train(bench, "slow", 1.25, recipe="other", owner="ada", labels={"team": "speech"}, model="big")
    done = run_command("compare", bench.folder.file_of("base"), "slow", "--fail-slower", "20%")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.exit_code == 1
    assert lines[0].startswith("B is slower than A. Its time for each token is +25.0%")
    assert {"model - big", "Tokens/s 1,000 800 -20.0% (-20.0% to -20.0%)"} <= set(lines)
    assert "Rest of the step 60.0% 68.0% +8.0 points" in lines
    assert not any(line.startswith(("owner", "label")) for line in lines)
    for words in (
        ["base", "slow"],
        ["base", "slow", "--fail-slower", 25],
        ["slow", "base", "--fail-slower", 0],
    ):
        assert run_command("compare", *words).exit_code == 0
    found = json.loads(run_command("compare", "base", "slow", "--json").stdout)
    assert found["slowdown"]["ratio"] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("steps", "limit", "slowdown", "least", "most"),
    [(100, 0.05, 0.10, 0.95, 1), (100, 0, 0.05, 0.95, 1), (100, 0, 0, 0, 0.01), (4, 0, 0, 0, 0.01)],
)
def test_the_gate_tells_a_slowdown_from_noise_of_three_percent(
    bench, steps, limit, slowdown, least, most
):
    rng, record = random.Random(0), bench.record("base")

    def trial(seconds):
        times = [rng.gauss(seconds, 0.03 * seconds) for _ in range(steps)]
        mean = statistics.fmean(times)
        deviation = (sum((t - mean) ** 2 for t in times) / (steps - 1)) ** 0.5
        steady = {"steps": steps, "spread": deviation / mean, "tokens_per_second": 1000 / mean}
        return {**record, "steady": steady}

    failed = [compare(trial(1), trial(1 + slowdown)).is_slower_than(limit) for _ in range(2000)]
    assert least <= statistics.fmean(failed) <= most


def test_samples_are_neither_called_tokens_nor_added_to_them(bench):
    second = bench.successor(5)
    train(second, "base", 1.0, counts_samples=True)
    text = run_command("report", "base").stdout
    assert "60 steps, 30,000 samples" in text and "Samples/s" in text
    train(second, "text", 1.0)
    done = run_command("compare", "base", "text", "--fail-slower", 5)
    assert done.exit_code == 2 and "the other samples" in done.stderr


def test_the_report_leads_with_the_losses_to_act_on_and_totals_real_tokens(bench):
    for _ in range(2):
        bench, scripts = bench.successor(5), job(1, run="padded", sees_padding=True)
        for _ in range(20):
            scripts[0].totals.padding_tokens += 250
            scripts[0].totals.recomputed_flops += 0.2e15
            bench.train(scripts)
        bench.finish(scripts)
    verdict = run_command("report", "padded").stdout.split("\n\n")[0]
    assert "40,000 tokens, 30,000 without padding" in verdict
    # A third of the FLOPs are repeated, in the three quarters of the time that are not padding.
    assert "Recomputation cost 25%. Recompute fewer layers" in verdict


def test_a_slow_first_step_draws_no_ramp(bench):
    warm_up_slowly(bench)
    drawn = [value for value in bench.record()["history"]["mfu"] if value is not None]
    assert len(drawn) > 20 and drawn == pytest.approx([0.4] * len(drawn), abs=0.001)
