"""Writes the /metrics page in small pieces, so that reports are taken in between."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from functools import lru_cache

import prometheus_client
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from mfu_agent.aggregator.metrics.definitions import METRICS
from mfu_agent.aggregator.metrics.gpu_series import shown_ranks, write_gpus
from mfu_agent.aggregator.metrics.run_series import cluster_series, run_series
from mfu_agent.aggregator.state.cluster import Cluster

_RANKS_PER_PIECE = 1024
_PROCESS = prometheus_client.ProcessCollector(registry=None)
_Labels = tuple[tuple[str, str], ...]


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
    for name, labels, value in cluster_series(cluster):
        families[name].add_sample(name, labels, value)
    lines: dict[str, list[str]] = {name: [] for name in METRICS}
    for run in list(cluster.runs.values()):
        own = _write_labels((("run", run.name),))
        for name, labels, value in run_series(run, now, unix_now):
            family, before, after = _around_run(name, tuple(labels.items()))
            lines[family].append(f"{before}{own}{after}{floatToGoString(value)}\n")  # type: ignore[no-untyped-call]
        ranks = shown_ranks(run, cluster.settings.per_gpu_ranks)
        for start in range(0, len(ranks) or 1, _RANKS_PER_PIECE):
            if ranks:
                write_gpus(run, ranks[start : start + _RANKS_PER_PIECE], lines)
            yield b""
    for name, metric in families.items():
        if metric.samples or any(lines[name]):
            yield prometheus_client.generate_latest(_Family(metric))
            yield "".join(lines[name]).encode()
    yield prometheus_client.generate_latest(_PROCESS)


# With thousands of runs, writing every sample's labels anew would be most of a scrape.
@lru_cache(maxsize=8192)
def _around_run(name: str, labels: _Labels) -> tuple[str, str, str]:
    """A sample's metric, and the text of its line before and after the `run` label."""
    before = _write_labels(tuple(pair for pair in labels if pair[0] < "run"))
    after = _write_labels(tuple(pair for pair in labels if pair[0] > "run"))
    family = name if name in METRICS else name.rpartition("_")[0]
    return family, f"{name}{{{before}{',' * bool(before)}", f"{',' * bool(after)}{after}}} "


@lru_cache(maxsize=8192)
def _write_labels(labels: _Labels) -> str:
    """As prometheus_client writes them, without the braces."""
    metric = prometheus_client.Metric("any", "", "gauge")
    metric.add_sample("any", dict(labels), 0)
    page: str = prometheus_client.generate_latest(_Family(metric)).decode()
    return page.partition("{")[2].rpartition("}")[0]
