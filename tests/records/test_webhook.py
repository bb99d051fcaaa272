"""Which messages a channel gets, and how they are delivered."""

import email.utils
import re
import time

import pytest

from mfu_agent.aggregator.webhook.notifier import Notifier
from mfu_agent.aggregator.webhook.sender import Pace, Sender, read_url
from tests.support.processes import free_port, wait_for
from tests.support.reports import Bench, job
from tests.viewing.scenes import overheat

QUICK = Pace(gap_seconds=0, retry_seconds=(0, 0))


class NotifiedBench(Bench):
    def __init__(self):
        super().__init__()
        self.messages = []
        self._notifier = Notifier(self.cluster, self.messages.append)

    def review(self):
        super().review()
        list(self._notifier.follow())


def test_a_hot_gpu_and_the_drop_that_it_causes_are_one_message_and_its_recovery_another():
    bench, scripts = NotifiedBench(), job(8)
    bench.train(scripts, 150)
    assert bench.messages == []
    overheat(scripts[5])
    for _ in range(100):  # The same work takes half as long again.
        bench.now += 0.5
        bench.train(scripts, mfu=0.4 / 1.5, seconds=1.5)
    assert {f["kind"] for f in bench.run()["findings"]} == {"throttled", "mfu_drop"}
    [opened] = bench.messages
    assert opened.startswith("Run run (trainer):\nCRITICAL GPU overheating (throttled): rank 5")
    scripts[5].gpu.CopyFrom(scripts[0].gpu)
    bench.train(scripts, 150)
    bench.send(*(script.end() for script in scripts))
    bench.wait(10)
    [closed] = bench.messages[1:]
    assert re.search(r"Closed after \d min: GPU overheating \(throttled\) on node0", closed)


def test_a_failure_is_one_message_even_if_the_job_is_relaunched_at_once():
    bench, scripts = NotifiedBench(), job(2)
    bench.train(scripts, 5)
    bench.send(scripts[1].end("EXCEPTION", "OutOfMemoryError", age=1), scripts[0].end("SIGNALLED"))
    bench.train(job(2), 400)
    [message] = bench.messages
    assert "failed after 5 steps" in message and "OutOfMemoryError" in message


def test_a_stall_is_told_and_closed_by_the_cancellation():
    bench, scripts = NotifiedBench(), job(2)
    bench.train(scripts, 30)
    bench.wait(700, scripts)
    [stalled] = [message for message in bench.messages if "(stalled)" in message]
    told = len(bench.messages)
    bench.send(*(script.end("SIGNALLED") for script in scripts))
    bench.wait(20)
    [ended] = bench.messages[told:]
    assert "CRITICAL" in stalled and "has ended (terminated)" in ended


def test_a_jobs_text_can_neither_mention_nor_link():
    text = "<!channel> @here <@U1> [x](https://a.example) www.b.example ~town #general\n&#64;all"
    bench, scripts = NotifiedBench(), job(1, run=text, owner=text)
    bench.train(scripts, 2)
    bench.send(scripts[0].end("EXCEPTION", text))
    bench.wait(5)
    [message] = bench.messages
    assert not re.search(r"[<>]|@\w|\]\(|://|\.example|[~#][a-z]|&#", message)
    assert message.replace("\u200b", "").count("@here") == 3


def test_a_refusal_is_tried_again_no_sooner_than_it_asks(chat, caplog):
    chat.answers += [(429, {"Retry-After": "1"}), (503, {})]
    sender = Sender(chat.url, QUICK)
    sender.send("hello")
    sender.wait(60)
    assert chat.posts == [{"text": "hello"}] * 3 and sender.failures == 2
    assert chat.times[1] - chat.times[0] >= 1
    assert "HTTP 429" in caplog.text and "secret" not in caplog.text


def test_retry_after_may_be_a_date(chat):
    until = int(time.time()) + 2
    chat.answers.append((503, {"Retry-After": email.utils.formatdate(until, usegmt=True)}))
    Sender(chat.url, QUICK).send("hello")
    wait_for(lambda: len(chat.posts) == 2)
    assert chat.times[1] >= until - 0.01


@pytest.mark.parametrize("status", [404, 302])
def test_a_wrong_url_is_logged_once_and_not_tried_again(chat, caplog, status):
    chat.answers += [(status, {"Location": chat.url})] * 2
    sender = Sender(chat.url, QUICK)
    for _ in range(2):
        sender.send("hello")
        sender.wait(60)
    assert len(chat.posts) == sender.failures == 2
    assert caplog.messages == [
        f"The webhook did not take a message (HTTP {status}). Check MFU_AGENT_WEBHOOK_URL."
    ]


def test_a_server_that_is_down_is_given_up_on(caplog):
    sender = Sender(f"http://127.0.0.1:{free_port()}/secret", QUICK)
    sender.send("hello")
    sender.wait(60)
    assert sender.failures == 3 and "Connection refused" in caplog.text
    assert "secret" not in caplog.text


def test_a_storm_is_joined_into_few_posts_and_what_is_dropped_is_counted(chat):
    sender = Sender(chat.url, Pace(burst=1, refill_seconds=3600))
    sender.send("first")
    wait_for(lambda: chat.posts)
    for number in range(150):
        sender.send(f"fault {number}")
    assert len(chat.posts) == 1
    sender.wait(60)
    [text] = [post["text"] for post in chat.posts[1:]]
    assert text.count("fault") == 100 and text.endswith("149\n\n50 earlier messages were dropped.")


@pytest.mark.parametrize(
    "url", ["secret", "ftp://h/secret", "http://u:secret@h", "http://h:secret"]
)
def test_a_url_that_cannot_work_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="must be like") as raised:
        read_url({"MFU_AGENT_WEBHOOK_URL": url})
    assert "secret" not in str(raised.value)
