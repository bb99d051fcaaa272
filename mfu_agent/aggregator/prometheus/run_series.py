"""The series of each run, and of the cluster."""

from __future__ import annotations

import math
from collections.abc import Iterator

from prometheus_client.utils import floatToGoString

from mfu_agent.aggregator.accounting.figures.totals import RunTotals
from mfu_agent.aggregator.diagnosis.kinds import KINDS, detector_types
from mfu_agent.aggregator.model.checks import REFUSAL_REASONS
from mfu_agent.aggregator.prometheus.text import Sample, label, labels
from mfu_agent.aggregator.runs.attempt import Attempt
from mfu_agent.aggregator.runs.cluster import Cluster
from mfu_agent.aggregator.runs.run import Run
from mfu_agent.profiles.account.parts import ACCOUNT
from mfu_agent.version import __version__
from mfu_agent.wire.vocabulary import STEP_BOUNDS_SECONDS

_GAUGES = {
    "mfu": "mfu_ratio",
    "mfu_datasheet": "mfu_datasheet_ratio",
    "mfu_bf16": "mfu_bf16_ratio",
    "mfu_at_least": "mfu_at_least_ratio",
    "hfu": "mfu_hardware_ratio",
    "goodput": "mfu_goodput_ratio",
    "tokens_per_second": "mfu_tokens_per_second",
}
_PERCENTILES = (0, 1, 10, 50, 90, 100)
_MAX_IN_LABEL = 8
_BUCKETS = [label("le", floatToGoString(bound)) for bound in STEP_BOUNDS_SECONDS]  # type: ignore[no-untyped-call]


def cluster_series(cluster: Cluster) -> Iterator[Sample]:
    if (ratio := cluster.ratio()) is not None:
        yield "mfu_cluster_ratio", "", ratio
    for (name, basis), value in cluster.flops.items():
        yield f"mfu_cluster_{name}_flops_total", label("basis", basis), value
    yield "mfu_aggregator_info", label("version", __version__), 1
    yield "mfu_aggregator_runs", "", len(cluster.runs)
    yield "mfu_aggregator_ranks", "", cluster.rank_count
    yield "mfu_aggregator_reports_total", "", cluster.reports
    for reason in REFUSAL_REASONS:
        yield "mfu_aggregator_refused_total", label("reason", reason), cluster.refusals[reason]
    for part in ("review", "metrics", "api", *(each.__name__ for each in detector_types())):
        yield "mfu_aggregator_errors_total", label("part", part), cluster.guard.counts[part]


def run_series(run: Run, now: float, unix_now: float) -> Iterator[Sample]:
    """The samples come without the `run` label, which the caller adds."""
    attempt = run.current
    own = {f"label_{name}": text for name, text in attempt.lead.profile.labels.items()}
    yield "mfu_run_info", labels({**run.info(), **own}), 1
    yield "mfu_run_state", label("state", attempt.state), 1
    yield "mfu_internal_errors_total", "", run.internal_errors()
    if not attempt.is_mixed_up:
        yield from _counters(run.counters(), attempt)
    for finding in run.findings(now):
        kind = KINDS[finding.kind]
        if attempt.ended_at and not kind.outlives_attempt:
            continue
        few = len(finding.ranks) + len(finding.recovered) <= _MAX_IN_LABEL
        named = finding.ever_named() if few and kind.labels_ranks else []
        values = {
            "kind": finding.kind,
            "severity": finding.severity,
            "reason": finding.reason,
            "hostname": finding.hostname,
            "rank": ",".join(str(rank) for rank, _ in named),
            "UUID": ",".join(uuid for _, uuid in named if uuid),
        }
        yield "mfu_finding", labels(values), 1
        if finding.cost is not None:
            yield "mfu_finding_cost_ratio", labels(values), finding.cost
    if not attempt.ended_at:
        yield from _gauges(attempt)
        for item in run.current.diagnosis.verdict:
            values = {"kind": item.name, "loss": item.label, "advice": item.general_advice}
            yield "mfu_verdict_cost_ratio", labels(values), item.cost
        if attempt.rank_groups.stepped and attempt.stepped_at > -math.inf:
            yield "mfu_last_step_timestamp_seconds", "", unix_now - (now - attempt.stepped_at)


def _counters(counters: RunTotals, attempt: Attempt) -> Iterator[Sample]:
    yield "mfu_steps_total", "", counters.steps
    yield "mfu_dropped_steps_total", "", counters.dropped_steps
    yield "mfu_wall_seconds_total", "", counters.wall_seconds
    if counters.tokens or not attempt.lead.profile.tokens_unknown:
        yield "mfu_tokens_total", "", counters.tokens
    profile = attempt.lead.profile
    if profile.sees_padding:
        yield "mfu_padding_tokens_total", "", counters.padding_tokens
    if profile.flops_source or profile.counts_samples:
        unit = "samples" if profile.counts_samples else "tokens"
        yield "mfu_count_info", labels({"unit": unit, "flops_source": profile.flops_source}), 1
    if counters.model_flops or attempt.accounts.totals.model_flops:
        yield "mfu_model_flops_total", "", counters.model_flops
    for (name, basis), flops in counters.flops.items():
        yield f"mfu_{name}_flops_total", label("basis", basis), flops
    for part, seconds in counters.gpu_seconds.items():
        yield "mfu_gpu_seconds_total", label("part", part), seconds
    for phase, seconds in counters.phase_seconds.items():
        yield "mfu_phase_seconds_total", label("phase", phase), seconds
    steps = 0.0
    for index, bucket in enumerate(_BUCKETS):
        steps += counters.step_counts.get(index, 0)
        yield "mfu_step_seconds_bucket", bucket, steps
    yield "mfu_step_seconds_count", "", steps
    yield "mfu_step_seconds_sum", "", counters.step_seconds


def _gauges(attempt: Attempt) -> Iterator[Sample]:
    for figure, name in _GAUGES.items():
        if (value := getattr(attempt.figures, figure)) is not None:
            yield name, "", value
    if attempt.measured.activity.tensor_ratio is not None:
        yield "mfu_tensor_ratio", "", attempt.measured.activity.tensor_ratio
    if baseline := attempt.diagnosis.evidence.mfu_baseline:
        yield "mfu_baseline_ratio", "", baseline
    for precision, share in attempt.figures.precision.items():
        yield "mfu_precision_ratio", label("precision", precision), share
    if (stored := attempt.rank_groups.quantized_weight_ratio()) is not None:
        yield "mfu_quantized_weight_ratio", "", stored
    for loss in attempt.measured.losses:
        yield "mfu_loss_ratio", labels({"part": loss.part, "phase": loss.phase}), loss.ratio
    for loss in attempt.measured.rest_losses:
        yield "mfu_rest_loss_ratio", label("part", loss.part), loss.ratio
    if capture := attempt.profiled and attempt.profiled.capture:
        for part, *_ in ACCOUNT:
            yield "mfu_profile_ratio", label("part", part), capture.account.get(part, 0.0)
    for part, seconds in (attempt.measured.step_parts(has_ended=False) or {}).items():
        yield "mfu_step_part_seconds", label("part", part), seconds
    for state, count in attempt.rank_groups.counts().items():
        yield "mfu_ranks", label("state", state), count
    ratios = sorted(
        r for rank in attempt.rank_groups.running if (r := rank.boost_ratio) is not None
    )
    if ratios:
        yield "mfu_throttled_gpus", "", len(attempt.diagnosis.evidence.throttled)
        for percentile in _PERCENTILES:
            value = ratios[round(percentile / 100 * (len(ratios) - 1))]
            yield "mfu_boost_spread_ratio", label("percentile", str(percentile)), value
