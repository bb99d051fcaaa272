"""Memory that climbs toward its limit is told in time, and a cache that levels off is not."""

import math
import os
import random
import sys
from types import SimpleNamespace

import pytest

from mfu_agent.agent.growth import Climb
from mfu_agent.agent.host.memory import MemoryWatch
from mfu_agent.agent.symptoms import SymptomReader
from mfu_agent.channel.messages import RankSetup, StepTotals, TrainerStatus
from mfu_agent.torch_access.cuda import spare_bytes
from mfu_agent.wire import pb
from tests.support.reports import Bench, job
from tests.support.servers import findings
from tests.support.trainers import MEASURABLE, Trainer

GIB = 2**30


def follow(used, seconds):
    """Each warning with its time, under a limit of 100."""
    climb, rng = Climb("host"), random.Random(0)
    found = ((t, climb.add(used(t) + rng.random() / 20, 100, t)) for t in range(0, seconds, 2))
    return [(time, growth) for time, growth in found if growth]


@pytest.mark.parametrize(
    ("used", "full_at"),
    [
        (lambda t: 40 + t, 60),
        (lambda t: 40 + t / 600, 36_000),
        (lambda t: 40 + max(t - 20_000, 0) / 10, 20_600),  # It begins late.
        (lambda t: 40 + 3 * (t // 300), 6000),  # It comes with each evaluation.
        (lambda t: 40 + t / 100 + 10 * (t % 200 < 10), 5000),  # Each save takes 10 more.
    ],
)
def test_a_leak_is_told_about_halfway_with_the_time_that_is_left(used, full_at):
    warnings = follow(used, full_at)
    time, growth = warnings[0]
    began_at = 20_000 * (full_at == 20_600)
    assert 0.45 < (time - began_at) / (full_at - began_at) < 0.6
    left = (100 - growth.used_bytes) / growth.grown_bytes * growth.seconds
    assert left == pytest.approx(full_at - time, rel=0.15)
    assert warnings[-1][0] > began_at + 0.9 * (full_at - began_at)


@pytest.mark.parametrize(
    "used",
    [
        lambda t: min(40 + t / 10, 65),  # A cache that fills evenly.
        lambda t: 97 - 57 * math.exp(-t / 100),  # One that fills ever more slowly.
        lambda t: 40 + 55 * (t > 500),  # An evaluation's first batch.
        lambda t: 40 + 20 * (t > 100) + 35 * (t > 900),
        lambda t: 40 + (t % 300) / 12,  # Workers that start anew at each epoch.
        lambda t: 99.5,
    ],
)
def test_what_fills_and_levels_off_is_no_leak(used):
    assert follow(used, 5000) == []


def test_a_cache_that_took_most_of_the_room_is_forgotten_once_it_has_levelled_off():
    """It fills for 500 s, and a quarter of the climb may take half as long again."""
    assert 450 < follow(lambda t: min(40 + t / 10, 90), 5000)[-1][0] < 500 + 125 / 2


def test_the_limit_is_the_lowest_above_the_trainer_and_the_page_cache_is_no_use(tmp_path):
    files = {
        "7/cgroup": "0::/job/step",
        "7/statm": "9 9",
        "7/limits": "Max address space         unlimited            unlimited            bytes",
        "job/step/memory.events": "oom_kill 0",
        "job/step/memory.max": "max",
        "job/memory.events": "oom_kill 0",
        "job/memory.max": "1000",
        "job/memory.stat": "anon 300\nfile 650\nshmem 50\nanon_thp 100\nshmem_thp 7",
        "meminfo": "MemTotal:       1000000 kB\nMemAvailable:    600000 kB",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    watch = MemoryWatch(7, str(tmp_path), str(tmp_path))
    watch.read(0)
    pools = watch.read_pools()
    assert (pools["cgroup"], pools["address_space"][1]) == ((350, 1000), 0)
    (tmp_path / "meminfo").write_text("MemTotal: 1000000 kB\nMemAvailable: 100000 kB\n")
    assert watch.read_pools()["host"] == pools["host"] == (409_600_000, 1_024_000_000)


def test_the_warning_says_when_and_the_death_says_that_it_grew():
    bench, ranks = Bench(), job(2)
    sizes = {"used_bytes": 60 * GIB, "limit_bytes": 80 * GIB, "grown_bytes": 30 * GIB}
    ranks[1].memory_growth = [pb.MemoryGrowth(pool="gpu", **sizes, seconds=1800)]
    bench.train(ranks, 5)
    [growth] = bench.run()["findings"]
    assert (growth["kind"], growth["severity"], growth["reason"]) == (
        "memory_growth",
        "warning",
        "gpu",
    )
    assert growth["ranks"] == [1] and growth["message"].endswith("runs out in about 20 min.")
    ranks[1].end("EXCEPTION", "OutOfMemoryError").ending.cause = "gpu_oom"
    bench.send(ranks[1])
    bench.wait(5, ranks[:1])
    [lost] = bench.run()["findings"]
    assert "had been growing steadily, by 30.00 GiB in 30 min" in lost["message"]
    assert "Find what each step keeps" in lost["advice"]


LEAK = """
import psutil, resource
steps(8)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 300 * 2**20, -1))
kept = []
while not os.path.exists("warned"):
    kept += [bytearray(2**19)] * (len(kept) < 560)
    steps(1)
bytearray(2**30)
"""


def test_a_real_leak_is_told_before_it_ends_the_job(processes, aggregator):
    Trainer(processes, {**aggregator.env, **MEASURABLE}).tell(LEAK)
    assert aggregator.wait_for_finding("memory_growth")["reason"] == "host"
    (processes.folder / "warned").touch()
    [lost] = findings(aggregator.wait_for_run(state="failed"), "rank_lost")
    assert lost["reason"] == "host_oom" and "had been growing steadily" in lost["message"]


def test_the_allocators_idle_cache_is_no_use_of_the_gpu(monkeypatch):
    sizes = {"reserved_bytes.all.current": 78 * GIB, "allocated_bytes.all.peak": 50 * GIB}
    cuda = SimpleNamespace(memory_stats=lambda _: sizes)
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    sampler = SimpleNamespace(recent_memory=lambda: (reserved, 80 * GIB), take_health=list)
    assert spare_bytes(0) == 28 * GIB
    for is_cache in (True, False):
        reader, report = SymptomReader(os.getpid(), sampler), pb.ReportRequest()
        for step, reserved in enumerate(range(40 * GIB, 70 * GIB, GIB), 1):
            status = TrainerStatus(spare_gpu_bytes=(reserved - 40 * GIB) * is_cache)
            reader.watch(
                RankSetup(), status, StepTotals(step, ended_at=2 * step), False, 2 * step + 1
            )
        reader.fill(report, RankSetup(), status, 2 * step + 1)
        assert [growth.pool for growth in report.memory_growth] == ["gpu"] * (not is_cache)
