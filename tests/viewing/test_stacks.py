"""The page and `top` show a hang's groups of stacks as text, and mark the blamed rank."""

import pytest
from playwright.sync_api import expect

from mfu_agent.wire import pb
from tests.hangs.test_blame import ALL_REDUCE, stack
from tests.support.processes import MFU_AGENT
from tests.support.reports import job
from tests.viewing.scenes import HOSTILE

pytestmark = pytest.mark.xdist_group("chromium")


def test_a_hang_is_shown_with_its_stacks(serve, page, processes):
    served = serve()
    ranks = served.train(job(4), 6)
    for rank in ranks:
        frames = stack(("data.py", HOSTILE, 88)) if rank is ranks[2] else ALL_REDUCE
        rank.pause = pb.Pause(stack=frames, unmoved_seconds=80, idle_seconds=80)
    served.heartbeat(ranks, 80)
    page.goto(served.url)
    expect(page.locator(".stack.blamed b")).to_have_text("rank 2")
    expect(page.locator(".stack.blamed pre")).to_contain_text("data.py:88 in <img src=x")
    expect(page.locator(".stack:not(.blamed)")).to_contain_text("ranks 0-1, 3 · waiting")
    expect(page.locator(".tile.flagged")).to_have_count(1)
    text = processes.start(*MFU_AGENT, "top", "--once", "--url", served.url).finish()
    assert "! rank 2: at data.py:88 in <img src=x" in text
    assert "\x1b[2J" not in text
    for rank in ranks:
        rank.pause = None
    served.train(ranks)
    expect(page.locator("#stacks")).to_be_hidden()


def test_a_stack_is_whole_and_has_only_the_jobs_own_frames(serve, page):
    own = [("model.py", "forward", line) for line in range(20)]
    wrapper = ("/x/site-packages/mfu_agent/torch_access/compiler.py", "call", 1)
    start = [("<frozen runpy>", "run_path", 1), ("/x/mfu_agent/launch/script.py", "run", 1)]
    served = serve()
    [rank] = served.train(job(1), 6)
    frames = stack(*own[:5], wrapper, *own[5:], *start, ("/x/bin/mfu-agent", "<module>", 8))
    rank.pause = pb.Pause(stack=frames, unmoved_seconds=80, idle_seconds=80)
    served.heartbeat([rank], 80)
    page.goto(served.url)
    box = page.locator(".stack pre")
    assert box.inner_text().splitlines() == [f"model.py:{line} in forward" for line in range(20)]
    assert box.evaluate("box => box.scrollHeight <= box.clientHeight")
