"""The series of each run, and of the cluster."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client.utils import floatToGoString

from mfu_agent import __version__
from mfu_agent.aggregator.figures.totals import Tally
from mfu_agent.aggregator.ingest.checks import REFUSAL_REASONS
from mfu_agent.aggregator.state.attempt import Attempt
from mfu_agent.aggregator.state.cluster import Cluster
from mfu_agent.aggregator.state.run import Run
from mfu_agent.wire.vocabulary import STEP_BOUNDS_SECONDS

Series = tuple[str, dict[str, str], float]  # A sample's name, labels and value.

_GAUGES = {
    "mfu": "mfu_ratio",
    "mfu_datasheet": "mfu_datasheet_ratio",
    "mfu_bf16": "mfu_bf16_ratio",
    "hfu": "mfu_hardware_ratio",
    "goodput": "mfu_goodput_ratio",
    "tokens_per_second": "mfu_tokens_per_second",
}
_PERCENTILES = (0, 1, 10, 50, 90, 100)
_MAX_IN_LABEL = 8
_BUCKETS = [{"le": floatToGoString(bound)} for bound in STEP_BOUNDS_SECONDS]  # type: ignore[no-untyped-call]


def cluster_series(cluster: Cluster) -> Iterator[Series]:
    if (ratio := cluster.ratio()) is not None:
        yield "mfu_cluster_ratio", {}, ratio
    for (name, basis), value in cluster.counters.items():
        yield f"mfu_cluster_{name}_flops_total", {"basis": basis}, value
    yield "mfu_aggregator_info", {"version": __version__}, 1
    yield "mfu_aggregator_runs", {}, len(cluster.runs)
    yield "mfu_aggregator_ranks", {}, cluster.rank_count
    yield "mfu_aggregator_reports_total", {}, cluster.reports
    for reason in REFUSAL_REASONS:
        yield "mfu_aggregator_refused_total", {"reason": reason}, cluster.refusals[reason]


def run_series(run: Run, now: float, unix_now: float) -> Iterator[Series]:
    """Without the `run` label."""
    attempt = run.current
    own = {f"label_{name}": text for name, text in attempt.lead.profile.labels.items()}
    yield "mfu_run_info", {**run.info(), **own}, 1
    yield "mfu_run_state", {"state": attempt.state}, 1
    yield from _counters(run.counters(), attempt)
    for finding in run.findings(now):
        # An ended run has nothing left to mend, unless it failed.
        if attempt.ended_at and finding.kind not in ("rank_lost", "gpu_lost"):
            continue
        few = len(finding.ranks) + len(finding.recovered) <= _MAX_IN_LABEL
        named = finding.ever_named() if few and finding.kind != "mfu_drop" else []
        labels = {
            "kind": finding.kind,
            "severity": finding.severity,
            "reason": finding.reason,
            "hostname": finding.hostname,
            "rank": ",".join(str(rank) for rank, _ in named),
            "UUID": ",".join(uuid for _, uuid in named if uuid),
        }
        yield "mfu_finding", labels, 1
        if finding.cost is not None:
            yield "mfu_finding_cost_ratio", labels, finding.cost
    if not attempt.ended_at:
        yield from _gauges(attempt)
        if attempt.census.stepped and attempt.stepped_at > -1e18:
            yield "mfu_last_step_timestamp_seconds", {}, unix_now - (now - attempt.stepped_at)


def _counters(counters: Tally, attempt: Attempt) -> Iterator[Series]:
    def total(name: str) -> float:
        return counters.get((name, ""), 0.0)

    yield "mfu_steps_total", {}, total("steps")
    yield "mfu_dropped_steps_total", {}, total("dropped_steps")
    yield "mfu_wall_seconds_total", {}, total("wall_seconds")
    if total("tokens") or not attempt.lead.profile.tokens_unknown:
        yield "mfu_tokens_total", {}, total("tokens")
    if total("model_flops") or attempt.totals.get(("model_flops", "")):
        yield "mfu_model_flops_total", {}, total("model_flops")
    for (name, label), value in counters.items():
        if name in ("used", "available"):
            yield f"mfu_{name}_flops_total", {"basis": label}, value
        elif name == "phase":
            yield "mfu_phase_seconds_total", {"phase": label}, value
    steps = 0.0
    for index, labels in enumerate(_BUCKETS):
        steps += counters.get(("step_count", str(index)), 0)
        yield "mfu_step_seconds_bucket", labels, steps
    yield "mfu_step_seconds_count", {}, steps
    yield "mfu_step_seconds_sum", {}, total("step_seconds")


def _gauges(attempt: Attempt) -> Iterator[Series]:
    for figure, name in _GAUGES.items():
        if (value := getattr(attempt.figures, figure)) is not None:
            yield name, {}, value
    if baseline := attempt.examiner.drops.mfu.baseline:
        yield "mfu_baseline_ratio", {}, baseline
    for precision, share in attempt.figures.precision.items():
        yield "mfu_precision_ratio", {"precision": precision}, share
    if (stored := attempt.census.quantized_weight_ratio()) is not None:
        yield "mfu_quantized_weight_ratio", {}, stored
    for loss in attempt.losses:
        yield "mfu_loss_ratio", {"part": loss.part, "phase": loss.phase}, loss.ratio
    for state, count in attempt.census.counts().items():
        yield "mfu_ranks", {"state": state}, count
    ratios = sorted(r for rank in attempt.census.running if (r := rank.boost_ratio) is not None)
    if ratios:
        yield "mfu_throttled_gpus", {}, len(attempt.examiner.throttled)
        for percentile in _PERCENTILES:
            value = ratios[round(percentile / 100 * (len(ratios) - 1))]
            yield "mfu_boost_spread_ratio", {"percentile": str(percentile)}, value
