"""Three shards under a real Prometheus add up to what one aggregator gives."""

import json

import pytest

from mfu_agent.wire.connection import pick_shard
from tests.deploy import scripted
from tests.deploy.chart import render_rules
from tests.deploy.scripted import ScriptedRun, Streams
from tests.support.processes import wait_for
from tests.support.servers import Aggregator, Prometheus

# For each shard, the ranks and MFU of its runs. A mean of the shards' ratios would read 0.33.
RUNS = (((8, 0.6), (2, 0.5)), ((2, 0.3),), ((1, 0.1), (1, 0.1)))
CLUSTER_MFU = (8 * 0.6 + 2 * 0.5 + 2 * 0.3 + 0.1 + 0.1) / 14


def name_for(shard, addresses, prefix):
    names = (f"{prefix}-{number}" for number in range(1000))
    return next(name for name in names if pick_shard(name, addresses) == shard.address)


def test_three_shards_give_the_same_cluster_mfu_as_one_aggregator(processes, tmp_path):
    single, *shards = (Aggregator(processes).start() for _ in range(4))
    jobs = {"single": [single.http], "sharded": [shard.http for shard in shards]}
    for job, targets in jobs.items():
        (tmp_path / f"{job}.rules").write_text(json.dumps(render_rules(job, len(targets))))
    prometheus = Prometheus(
        processes,
        [],
        rule_files=[str(tmp_path / "*.rules")],
        scrape_configs=[
            {"job_name": job, "scrape_interval": "200ms", "static_configs": [{"targets": targets}]}
            for job, targets in jobs.items()
        ],
    )
    addresses = [shard.address for shard in shards]
    runs = [
        ScriptedRun(name_for(shard, addresses, f"run{index}"), scripted.healthy, ranks, mfu)
        for shard, sizes in zip(shards, RUNS, strict=True)
        for index, (ranks, mfu) in enumerate(sizes)
    ]
    simulated = ScriptedRun("simulated", scripted.healthy, mfu=0.9)
    simulated.simulated = True
    runs += [simulated, ScriptedRun("implausible", scripted.implausible)]
    streams = [
        Streams(run, address)
        for run in runs
        for address in (single.address, pick_shard(run.name, addresses))
    ]

    def advance(ticks):
        for _ in range(ticks):
            for run in runs:
                run.tick()
            for stream in streams:
                stream.send()
        # Each tick makes 28.5 s of 1e15 FLOP/s available on each of the 14 GPUs that count.
        total = pytest.approx([runs[0].ticks * 28.5e15 * 14] * 2)
        query = 'sum by (job) (mfu_cluster_available_flops_total{basis="clock"})'
        wait_for(lambda: [value for _, value in prometheus.query(query)] == total)

    advance(1)
    advance(4)
    exact = "sum by (job, basis) (mfu_cluster_{}_flops_total)"
    ratios = prometheus.query(f"{exact.format('used')} / {exact.format('available')}")
    assert [value for _, value in ratios] == pytest.approx([CLUSTER_MFU] * 6, rel=1e-9)

    # Prometheus extrapolates each young series a little differently, and less as it ages.
    def recorded():
        return [value for _, value in prometheus.query("cluster:mfu:ratio_rate5m")]

    wait_for(lambda: recorded() == pytest.approx([CLUSTER_MFU] * 6, rel=0.01), what=recorded)
    for stream in streams:
        stream.close()
