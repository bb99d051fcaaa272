"""The /metrics page. Series are built at each scrape, so that what has ended vanishes."""

from mfu_agent.aggregator.metrics.definitions import METRICS
from mfu_agent.aggregator.metrics.exposition import render

__all__ = ["METRICS", "render"]
