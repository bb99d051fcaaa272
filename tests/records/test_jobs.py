"""Real jobs and aggregators leave records and send messages."""

import json

from mfu_agent.records.folder import Folder
from tests.records.recorded import run_command
from tests.support.processes import wait_for
from tests.support.servers import Aggregator
from tests.support.trainers import MEASURABLE, Trainer

_TRAIN = "import mfu_agent\nfor _ in range(30): mfu_agent.report_step(1000, 0.05)\n"


def test_a_job_with_its_own_aggregator_is_recorded_and_tells_of_its_failure(
    processes, chat, tmp_path
):
    env = {**MEASURABLE, "MFU_AGENT_RUN": "job", "MFU_AGENT_WEBHOOK_URL": chat.url}
    folder = Folder(tmp_path / "state/mfu-agent/records")

    def wait_for_state(state):  # On a busy machine the agent outlives its trainer.
        wait_for(lambda: (folder.find("job")[0] or {}).get("state") == state)

    chat.is_answering.clear()
    output = processes.python(_TRAIN + "raise KeyError('@all')", env).finish(status=1)
    wait_for_state("failed")
    [post] = wait_for(lambda: chat.posts)
    assert "failed after 30 steps" in post["text"] and "KeyError" in post["text"]
    processes.python(_TRAIN, env).finish()
    wait_for_state("finished")
    record = json.loads(run_command("report", "--json", "--records", folder.path).stdout)
    assert (record["steps"], record["attempts"], len(chat.posts)) == (60, 2, 1)
    assert "secret" not in output + json.dumps(record)


def test_a_job_that_dies_before_its_first_step_is_told_of(processes, chat, tmp_path):
    env = {"MFU_AGENT_WEBHOOK_URL": chat.url, "MFU_AGENT_RECORDS": "off"}
    processes.python("import mfu_agent; mfu_agent.init(); raise MemoryError", env).finish(status=1)
    [post] = wait_for(lambda: chat.posts)
    assert "failed after 0 steps" in post["text"]
    assert not (tmp_path / "state").exists()


def test_a_killed_aggregator_continues_its_record_and_serves_it(processes, tmp_path):
    folder, aggregator = Folder(tmp_path / "records"), Aggregator(processes)
    aggregator.start("--records", folder.path)
    trainer = Trainer(processes, {**MEASURABLE, **aggregator.env, "MFU_AGENT_RUN": "job"})
    trainer.do("steps(5)")
    aggregator.wait_for_run(steps=5)
    wait_for(lambda: folder.find("job")[0])
    aggregator.process.end()
    aggregator.start("--records", folder.path)
    trainer.do("steps(3)")
    aggregator.wait_for_run(steps=8, attempts=1)
    trainer.finish()
    wait_for(lambda: folder.find("job")[0]["state"] == "finished")

    [run] = json.loads(run_command("runs", "--json", "--url", aggregator.url).stdout)["runs"]
    assert (run["steps"], run["tokens"], run["attempts"]) == (8, 8000, 1)
    assert "Run job finished: 8 steps" in run_command("report", "--url", aggregator.url).stdout
    assert aggregator.metrics().value("mfu_aggregator_record_failures_total") == 0


def test_a_default_folder_that_cannot_be_written_is_no_error(processes):
    aggregator = Aggregator(processes).start(env={"XDG_STATE_HOME": "/dev/null"})
    processes.python(_TRAIN, {**MEASURABLE, **aggregator.env}).finish()
    wait_for(lambda: aggregator.metrics().value("mfu_aggregator_record_failures_total"))
    aggregator.process.terminate()
    [line] = [line for line in aggregator.process.finish().splitlines() if "record" in line]
    assert "INFO Runs can't be recorded in /dev/null/mfu-agent/records" in line
