"""Works out why a run is slow, stuck or mismeasured."""

from mfu_agent.aggregator.findings.finding import Finding

__all__ = ["Finding"]
