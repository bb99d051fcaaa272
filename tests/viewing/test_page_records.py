"""The status page, in real Chromium, over a folder of records."""

import re
import shutil
import time

import pytest
from playwright.sync_api import expect

from tests.records.recorded import RecordedBench, run_command
from tests.records.test_format import SAMPLE
from tests.support.reports import job
from tests.support.trainers import MEASURABLE, Trainer
from tests.viewing.scenes import overheat

pytestmark = pytest.mark.xdist_group("chromium")


def bench_of(folder, minutes_ago, **settings):
    return RecordedBench(folder, epoch=time.time() - 1000 - 60 * minutes_ago, **settings)


def test_records_alone_are_listed_with_their_findings_and_no_empty_card(serve, page, tmp_path):
    bench_of(tmp_path, 24 * 60).train_and_finish("yesterday")
    shutil.copy(SAMPLE, tmp_path / "old.json")
    page.goto(serve(tmp_path).url)
    expect(page.locator("#runs a")).to_have_text(["yesterday", "llama"])
    expect(page.locator("#empty")).to_be_hidden()
    page.fill("#filter", "overheating")
    expect(page.locator("#runs a")).to_have_text(["llama"])


def test_a_folder_or_a_record_that_cannot_be_read_gives_the_apis_reason(serve, page, tmp_path):
    (tmp_path / "file").touch()
    served = serve(tmp_path / "file")
    page.goto(served.url)
    expect(page.locator("#records-problem")).to_contain_text("can't be read: Not a directory")
    expect(page.locator("#empty")).to_be_hidden()
    page.goto(f"{served.url}/#run=run")
    expect(page.locator("#gone")).to_contain_text("Not a directory")

    bench_of(tmp_path / "records", 5).train_and_finish().folder.file_of("run").write_text("{")
    page.goto(f"{serve(tmp_path / 'records').url}/#run=run")
    expect(page.locator("#gone")).to_contain_text("is damaged")


def test_a_recent_failure_keeps_its_place_and_its_finding_after_a_restart(serve, page, tmp_path):
    bench, failing = bench_of(tmp_path, 8), job(2, run="failed")
    bench.train(failing, 5)
    bench.send(failing[1].end("KILLED", "SIGKILL", age=1))
    bench.finish(failing[:1], "SIGNALLED")
    bench_of(tmp_path, 5, ends_with_job=True).train(job(2, run="killed"), 5)
    served = serve(tmp_path)
    served.train([script for number in range(30) for script in job(1, run=f"a{number:02}")])
    page.goto(f"{served.url}/#run=a29")
    expect(page.locator("#runs a").nth(0)).to_have_text("killed")
    expect(page.locator("#runs a").nth(1)).to_have_text("failed")
    expect(page.locator("#runs [aria-current]")).to_be_in_viewport(ratio=1)
    page.fill("#filter", "rank lost")
    expect(page.locator("#runs a")).to_have_text(["failed"])
    page.goto(f"{served.url}/#run=killed")
    expect(page.locator("#findings")).to_contain_text("killed together with its aggregator")
    expect(page.locator(".fine")).to_have_count(0)


@pytest.mark.slow
def test_a_large_runs_record_says_that_it_kept_the_worst_gpus(serve, page, tmp_path):
    bench, scripts = bench_of(tmp_path, 5, throttle_seconds=0), job(2048)
    overheat(scripts[1234])
    bench.train(scripts, 3)
    bench.finish(scripts)
    page.goto(f"{serve(tmp_path).url}/#run=run")
    expect(page.locator("#gpu-note")).to_contain_text("the record kept the worst 512 of 2,048")
    expect(page.locator("#gpu-map")).to_be_hidden()
    expect(page.locator("#gpu-slowest tbody tr").first).to_contain_text("1234")


def test_a_reports_plain_text_wraps_where_no_script_runs(browser, tmp_path):
    assert run_command("report", SAMPLE, "--html", tmp_path / "report.html").exit_code == 0
    page = browser.new_page(viewport={"width": 390, "height": 800}, java_script_enabled=False)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.evaluate("document.querySelector('noscript pre').scrollWidth") <= 390
    page.close()


@pytest.mark.slow
def test_once_a_jobs_aggregator_has_ended_another_run_says_how_to_open_it(processes, page):
    bench_of(processes.folder / "records", 5).train_and_finish("earlier")
    trainer = Trainer(processes, {**MEASURABLE, "MFU_AGENT_RECORDS": processes.folder / "records"})
    trainer.do("steps(3)")
    trainer.process.wait_for_output("is shown at")
    with page.expect_response("**/api/v1/final"):
        page.goto(re.search(r"http://\S+", trainer.process.output)[0])
    expect(page.locator("#runs a")).to_have_count(2)
    trainer.finish()
    expect(page.locator("#connection")).to_have_text("ended")
    page.click("#runs a:text('earlier')")
    expect(page.locator("#gone")).to_contain_text("mfu-agent report earlier")
    page.go_back()
    expect(page.locator("#title .finished")).to_be_visible()
