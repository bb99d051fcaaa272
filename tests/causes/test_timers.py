"""The timers in the training process: what they charge, and that they do no harm."""

import gc
import os
import pickle
import threading
import time
from array import array
from itertools import product

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from mfu_agent.agent.host.cpu_delay import CpuDelay
from mfu_agent.channel.messages import Layout
from mfu_agent.limits import WAIT_CAUSES, WAIT_PLACES
from mfu_agent.trainer.job.framework import Framework
from mfu_agent.trainer.timing import collection_timer, wait_clock
from mfu_agent.trainer.timing.loop_timers import LoopTimers
from mfu_agent.trainer.timing.phases import PhaseClock
from tests.support.lagging_gpu import LaggingGpu


class Loop:
    """Timers on a clock that only `sleep` moves."""

    def __init__(self):
        self.now, self.steps, self.phases = 0.0, 0, PhaseClock()
        self.timers = LoopTimers(self.phases, has_peers=True)

    def sleep(self, seconds):
        self.now += seconds

    def loader(self, seconds):
        return iter(DataLoader(range(1000), collate_fn=lambda batch: self.sleep(seconds)))

    def collect(self, seconds):
        cycle = type("Cycle", (), {"__del__": lambda _: self.sleep(seconds)})()
        cycle.itself = cycle
        del cycle
        gc.collect()

    def end_step(self, began_at=0.0):
        self.steps += 1
        self.timers.waits.settle(began_at, self.now, self.steps, self.now - began_at)
        totals = array("d", self.timers.waits.pack())
        keys = map(" ".join, product(WAIT_CAUSES, WAIT_PLACES))
        return {key: total for key, total in zip(keys, totals, strict=True) if total > 1e-9}


@pytest.fixture
def loop(monkeypatch):
    loop = Loop()
    monkeypatch.setenv("MFU_AGENT_DEBUG", "1")
    for module in (wait_clock, collection_timer):
        monkeypatch.setattr(module, "monotonic", lambda: loop.now)
    gc.freeze()  # Collections then take no real time.
    gc.disable()
    loop.timers.follow(None, Framework(), [], Layout())
    yield loop
    loop.timers.close()
    gc.enable()
    gc.unfreeze()


@pytest.fixture
def gpu(loop, monkeypatch):
    gpu = LaggingGpu(lambda: loop.now, loop.sleep)
    gpu.patch(monkeypatch, torch.cuda)
    loop.timers.follow(0, Framework(), [], Layout())
    return gpu


def test_a_wait_is_split_at_the_start_of_dt(loop):
    batches = loop.loader(0.03)
    next(batches)
    began_at = loop.now
    next(batches), next(batches)
    loop.collect(0.01)
    assert loop.end_step(began_at) == approx(
        {"input gap": 0.03, "input step": 0.06, "gc step": 0.01}
    )
    assert loop.timers.follow(None, Framework(), [], Layout()).loader_workers == 0


@pytest.mark.parametrize(("later_seconds", "is_at_start"), [(0.0, True), (0.2, False)])
def test_waits_for_each_epochs_first_batch_are_told_apart(loop, later_seconds, is_at_start):
    loader = DataLoader(
        range(30), collate_fn=lambda batch: loop.sleep(later_seconds if batch[0] else 2.0)
    )
    for _ in range(3):
        for _ in loader:
            loop.end_step()
    assert loop.timers.waits.loader.waits_at_start == is_at_start


def test_short_waits_are_kept_back_and_not_lost(loop):
    batches = loop.loader(0.0003)
    for _ in range(100):
        began_at = loop.now
        next(batches)
        loop.sleep(0.1)
        charged = loop.end_step(began_at)
    assert sum(charged.values()) == approx(100 * 0.0003, abs=0.001)


def test_a_collection_inside_the_loader_is_counted_once(loop):
    next(iter(DataLoader([0], collate_fn=lambda _: (loop.sleep(0.02), loop.collect(0.05)))))
    assert loop.end_step() == approx({"input step": 0.02, "gc step": 0.05})


@pytest.mark.parametrize(("queued", "charged"), [(0, 0.03), (0.01, 0.02), (0.05, 0)])
@pytest.mark.parametrize("cause", ["input", "gc"])
def test_a_wait_behind_queued_gpu_work_is_not_charged(loop, gpu, cause, queued, charged):
    batches = loop.loader(0.03)
    gpu.launch(queued)
    next(batches) if cause == "input" else loop.collect(0.03)
    gpu.launch(0.1)
    assert loop.end_step() == approx({f"{cause} step": charged} if charged else {})


def test_no_event_is_recorded_while_a_graph_is_captured(loop, gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.cuda, "Event", None)
    gpu.launch(1)
    next(loop.loader(0.03))
    loop.collect(0.03)
    assert loop.timers.waits.open_cause is None


def test_other_threads_and_rare_phases_are_not_charged(loop):
    thread = threading.Thread(target=lambda: (next(loop.loader(1)), loop.collect(1)))
    thread.start()
    thread.join()
    for step in range(1, 21):
        for name in ("data", "eval") if step % 10 == 0 else ("data",):
            loop.phases.enter(name, loop.now)
            next(loop.loader(1 if name == "eval" else 0.01))
            loop.phases.leave(loop.now)
        charged = loop.end_step()
    assert charged == approx({"input phase": 0.19})  # From the second step on.
    assert loop.timers.follow(None, Framework(), [], Layout()).input_phase == "data"


def test_loaders_pickle_and_fail_as_before_and_closing_leaves_nothing(loop):
    assert b"mfu_agent" not in pickle.dumps(DataLoader([1, 2]))
    with pytest.raises(ZeroDivisionError):
        next(iter(DataLoader([0], collate_fn=lambda _: 1 / 0)))
    assert [batch.item() for batch in DataLoader([1, 2])] == [1, 2]
    callbacks = len(gc.callbacks)
    loop.timers.close()
    assert len(gc.callbacks) == callbacks - 2
    assert not hasattr(_BaseDataLoaderIter.__next__, "__wrapped__")


def test_recompiling_is_timed_with_its_reason_and_no_timer_causes_any(loop):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        loop.sleep(1)
        return graph

    def double(x):
        return x * 2

    torch.compiler.reset()
    compiled = torch.compile(double, backend=backend, dynamic=False, fullgraph=True)
    loop.timers.follow(None, Framework(), [], Layout())
    for size in (2, 3):
        compiled(torch.ones(size))
    threshold = gc.get_threshold()
    gc.set_threshold(1)
    gc.enable()
    try:
        with torch.compiler.set_stance("fail_on_recompile"):
            for batch in DataLoader(torch.ones(30), batch_size=3):
                compiled(batch)
    finally:
        gc.set_threshold(*threshold)
    assert len(graphs) == 2
    assert loop.end_step() == approx({"compile step": 2})
    reason = loop.timers.follow(None, Framework(), [], Layout()).recompile_reason
    assert reason.startswith("double: ") and "expected 2, actual 3" in reason


_INTERRUPTED = """
import gc, signal, mfu_agent

def interrupt(*_):
    raise KeyboardInterrupt

mfu_agent.report_step(1, 0.01)
signal.signal(signal.SIGALRM, interrupt)
heap = [[] for _ in range(300_000)]
for _ in range(5):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        for _ in range(100):
            gc.collect()
        print("lost")
    except KeyboardInterrupt:
        print("caught")
"""


def test_a_signal_during_a_collection_still_reaches_the_loop(processes, aggregator):
    output = processes.python(_INTERRUPTED, aggregator.env).finish()
    assert output.count("caught") == 5
    assert "Exception ignored" not in output


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/pod/job", {"pod/cpu.max": "150000 100000", "pod/job/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "150000", "cpu/cpu.cfs_period_us": "100000"}),
    ],
)
def test_cpu_delay_is_read_with_the_quota_that_throttles(tmp_path, cgroup, files):
    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    pid, reader = os.getpid(), CpuDelay(tmp_path)
    write(f"proc/{pid}/cgroup", cgroup)
    for name, text in files.items():
        write(f"sys/fs/cgroup/{name}", text)
        write(f"sys/fs/cgroup/{os.path.dirname(name)}/cpu.stat", "nr_periods 20\nnr_throttled 9\n")
    found = []
    for now, (running, delay) in enumerate([(0, 0), (0.6, 0.4), (0.601, 0.6), (1.6, 0.601)]):
        write(f"proc/{pid}/task/{pid}/schedstat", f"{running * 1e9:.0f} {delay * 1e9:.0f} 7")
        found.append(reader.measure(pid, now))
    first, starved, sleeping, served = found
    assert (first, sleeping, served) == (None, None, None)
    assert (starved.delay_ratio, starved.quota_cpus) == approx((0.4, 1.5))
    assert CpuDelay(tmp_path / "none").measure(pid, time.monotonic()) is None
