"""Works out why a run is slow, stuck or mismeasured. One file looks for each cause."""

from mfu_agent.aggregator.findings.diagnosis import Examiner
from mfu_agent.aggregator.findings.finding import KINDS, Finding, Scene

__all__ = ["KINDS", "Examiner", "Finding", "Scene"]
