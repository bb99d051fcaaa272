"""Parts fail separately, keep their figures so far, and leave no process behind."""

import json
import subprocess
import sys

import psutil
import pytest

from gpu_check import ROOT, report
from gpu_check.plan import PARTS, TOTAL_SECONDS, Part
from gpu_check.runner import Runner
from tests.support.processes import is_running, wait_for


@pytest.fixture
def run(tmp_path):
    def run(name, seconds_left=120, modules=()):
        part = Part(name, 120, modules, "tests.gpu_check.faulty")
        return Runner(tmp_path, tmp_path, is_rehearsal=False).run(part, seconds_left)

    return run


def test_a_part_that_hangs_is_stopped_with_its_children_and_logs_its_stack(
    run, tmp_path, monkeypatch
):
    wait = subprocess.Popen.wait

    def time_out_once_it_hangs(process, seconds):
        monkeypatch.setattr(subprocess.Popen, "wait", wait)
        wait_for((tmp_path / "hanging").exists)
        assert seconds == 30
        return wait(process, 0)

    monkeypatch.setattr(subprocess.Popen, "wait", time_out_once_it_hangs)
    outcome = run("hangs", seconds_left=30)
    assert (outcome.status, outcome.reason) == ("failed", "it was stopped after 30 s")
    assert "hangs.py" in outcome.log
    child = outcome.figures[0].value
    wait_for(lambda: not any(is_running(p) for p in psutil.process_iter() if p.pid == child))


def test_a_part_that_is_killed_keeps_its_figures(run):
    outcome = run("crashes")
    assert (outcome.status, outcome.reason) == ("failed", "its process ended with status -9")
    assert [(figure.name, figure.value) for figure in outcome.figures] == [("before", 1.5)]


def test_an_exception_is_the_reason(run):
    outcome = run("raises")
    assert outcome.status == "failed"
    assert outcome.reason == "RuntimeError: CUDA error: an illegal memory access"
    assert "Traceback" in outcome.log


def test_a_figure_that_misses_fails_its_part_in_the_table_and_the_json(run, tmp_path):
    outcome = run("misses")
    title, missed, not_a_number = (" ".join(r.split()) for r in report.table(outcome).splitlines())
    assert title.startswith("misses: failed")
    assert missed == "MISSED ratio 0.9 1 +/- 0.03"
    assert not_a_number == "MISSED quotient none: it came out as nan"
    report.save(tmp_path, [outcome], False, 1.0)
    (part,) = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert [figure["value"] for figure in part["figures"]] == [0.9, None]


def test_a_missing_package_is_named_and_a_part_with_no_time_left_is_skipped(run):
    lacking, late = run("raises", modules=("no_such.package",)), run("raises", seconds_left=1)
    assert (lacking.status, late.status) == ("skipped", "skipped")
    assert lacking.reason == f"{sys.executable} lacks no_such.package"
    assert "used up the time" in late.reason


def test_a_bare_python_is_told_what_it_lacks(processes, tmp_path):
    command = (sys.executable, "-S", "-m", "gpu_check", "--output", tmp_path / "out")
    output = processes.start(*command, env={"PYTHONPATH": None}, cwd=ROOT).finish(status=2)
    assert "nvidia-ml-py" in output and "pytest-xdist" in output and "Traceback" not in output
    document = json.loads((tmp_path / "out/report.json").read_text())
    assert document["rehearsal"] is False
    assert [(p["status"], p["figures"]) for p in document["parts"]] == [("skipped", [])] * len(
        PARTS
    )


def test_an_output_folder_that_cannot_be_made_is_refused_at_once(processes, tmp_path):
    (tmp_path / "file").touch()
    command = (sys.executable, "-m", "gpu_check", "--output", tmp_path / "file/out")
    assert "Not a directory" in processes.start(*command, cwd=ROOT).finish(status=2)


def test_every_part_is_planned_and_documented_and_the_plan_fits_in_eight_minutes():
    files = {path.stem for path in (ROOT / "gpu_check/parts").glob("[a-z]*.py")}
    assert {part.name for part in PARTS} == files
    page = (ROOT / "docs/contributing.md").read_text()
    assert [name for name in files if f"| `{name}` |" not in page] == []
    assert TOTAL_SECONDS + 10 < 8 * 60
