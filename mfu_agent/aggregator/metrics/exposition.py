"""Writes the /metrics page in small pieces, so that reports are taken in between."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator

import prometheus_client
from prometheus_client.registry import Collector

from mfu_agent.aggregator.cluster import Cluster
from mfu_agent.aggregator.metrics.definitions import METRICS
from mfu_agent.aggregator.metrics.gpu_series import shown_ranks, write_gpus
from mfu_agent.aggregator.metrics.run_series import Series, cluster_series, run_series

_RANKS_PER_PIECE = 1024
_PROCESS = prometheus_client.ProcessCollector(registry=None)


class _Family(Collector):
    def __init__(self, family: prometheus_client.Metric) -> None:
        self._family = family

    def collect(self) -> Iterable[prometheus_client.Metric]:
        return [self._family]


def render(cluster: Cluster) -> Iterator[bytes]:
    """Yields the page's parts. An empty one is only a chance to do something else."""
    now, unix_now = cluster.clock(), time.time()
    families = {
        m.name: prometheus_client.Metric(m.name.removesuffix("_total"), m.help, m.type)
        for m in METRICS.values()
    }
    gpu_lines: dict[str, list[str]] = {name: [] for name in METRICS}

    def add(series: Iterable[Series], **common: str) -> None:
        for name, labels, value in series:
            family = families.get(name) or families[name.rpartition("_")[0]]
            family.add_sample(name, {**common, **labels}, value)

    add(cluster_series(cluster))
    for run in list(cluster.runs.values()):
        add(run_series(run, now, unix_now), run=run.name)
        ranks = shown_ranks(run, cluster.settings.per_gpu_ranks)
        for start in range(0, len(ranks) or 1, _RANKS_PER_PIECE):
            if ranks:
                write_gpus(run, ranks[start : start + _RANKS_PER_PIECE], gpu_lines)
            yield b""
    for name, family in families.items():
        if family.samples or any(gpu_lines[name]):
            yield prometheus_client.generate_latest(_Family(family))
            yield "".join(gpu_lines[name]).encode()
    yield prometheus_client.generate_latest(_PROCESS)
