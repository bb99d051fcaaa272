"""Every metric's name, type, labels and help."""

from __future__ import annotations

from typing import NamedTuple

from mfu_agent.wire.signals import SIGNALS


class Metric(NamedTuple):
    name: str
    labels: tuple[str, ...]
    help: str

    @property
    def type(self) -> str:
        if self.name == "mfu_step_seconds":
            return "histogram"
        return "counter" if self.name.endswith("_total") else "gauge"


_RUN = ("run",)
GPU_LABELS = ("run", "rank", "hostname", "UUID")
_FINDING = ("run", "kind", "severity", "reason", "hostname", "rank", "UUID")

# fmt: off
_INFO = ("run", "model", "layout", "gpu", "attention", "token_scope", "precision_source",
         "requested_precision", "recipe", "user", "owner", "job_id", "job_namespace", "simulated")
_ROWS = (
    ("mfu_ratio", _RUN, "MFU against the peak at the measured clock and observed precision."),
    ("mfu_datasheet_ratio", _RUN, "MFU against the peak at boost and the observed precision."),
    ("mfu_bf16_ratio", _RUN, "MFU against the 16-bit peak at boost. It can pass 1 under FP8."),
    ("mfu_at_least_ratio", _RUN, "A lower bound of MFU, in its place while work goes uncounted."),
    ("mfu_baseline_ratio", _RUN,
     "The usual mfu_bf16_ratio or mfu_at_least_ratio, which drops are measured from."),
    ("mfu_hardware_ratio", _RUN, "HFU: mfu_ratio with recomputation counted as work."),
    ("mfu_tensor_ratio", _RUN,
     "The tensor cores' activity in steps, as the GPUs measure it. It compares with HFU."),
    ("mfu_goodput_ratio", _RUN, "The share of wall time inside steps."),
    ("mfu_tokens_per_second", _RUN, "Tokens for each second inside steps."),
    ("mfu_precision_ratio", ("run", "precision"), "The share of model FLOPs run at a precision."),
    ("mfu_quantized_weight_ratio", _RUN, "The share of weights stored in FP8 or FP4."),
    ("mfu_loss_ratio", ("run", "part", "phase"),
     "Where the peak over wall time goes. A run's parts add up to 1."),
    ("mfu_rest_loss_ratio", ("run", "part"),
     "The part rest of mfu_loss_ratio, split by the GPUs' activity. The parts add up to it."),
    ("mfu_profile_ratio", ("run", "part"),
     "The account of the newest profile: each part's share of the recorded steps."),
    ("mfu_step_part_seconds", ("run", "part"),
     "A step's time in forward, backward, gradient_sync, optimizer and outside the model."),
    ("mfu_tokens_total", _RUN, "Tokens trained on."),
    ("mfu_padding_tokens_total", _RUN, "The part of mfu_tokens_total that was padding, if seen."),
    ("mfu_count_info", ("run", "unit", "flops_source"),
     "Whether the token metrics count tokens or samples, and where the FLOPs come from."),
    ("mfu_steps_total", _RUN, "Optimizer steps."),
    ("mfu_dropped_steps_total", _RUN, "Steps dropped for bad input, on the rank with most."),
    ("mfu_internal_errors_total", _RUN,
     "Faults of mfu_agent's own that the training processes contained."),
    ("mfu_model_flops_total", _RUN, "Model FLOPs, forward and backward."),
    ("mfu_used_flops_total", ("run", "basis"), "The numerator of MFU, in 16-bit equivalents."),
    ("mfu_available_flops_total", ("run", "basis"), "The denominator of MFU."),
    ("mfu_step_seconds", _RUN, "The length of steps."),
    ("mfu_wall_seconds_total", _RUN, "Wall time from the first step on: goodput's denominator."),
    ("mfu_gpu_seconds_total", ("run", "part"),
     "The GPU time that the run has held, by what it was spent on."),
    ("mfu_phase_seconds_total", ("run", "phase"), "Time in named phases."),
    ("mfu_last_step_timestamp_seconds", _RUN, "When the last step ended."),
    ("mfu_run_info", _INFO, "Always 1. The user's own labels are added as label_NAME."),
    ("mfu_run_state", ("run", "state"), "1 for the state that the run is in."),
    ("mfu_ranks", ("run", "state"), "Ranks that are running, starting, silent, ended or missing."),
    ("mfu_finding", _FINDING, "1 while a finding is open."),
    ("mfu_finding_cost_ratio", _FINDING, "The share of throughput that a finding takes."),
    ("mfu_verdict_cost_ratio", ("run", "kind", "loss", "advice"),
     "The share of throughput that each of a run's three largest avoidable losses takes."),
    ("mfu_throttled_gpus", _RUN, "How many of the run's GPUs are throttled."),
    ("mfu_boost_spread_ratio", ("run", "percentile"), "Percentiles of mfu_gpu_boost_ratio."),
    ("mfu_cluster_ratio", (), "mfu_ratio of all runs, less simulated and implausible ones."),
    ("mfu_cluster_used_flops_total", ("basis",), "mfu_used_flops_total of those runs."),
    ("mfu_cluster_available_flops_total", ("basis",), "mfu_available_flops_total of those runs."),
    *((f"mfu_gpu_{s.name}", GPU_LABELS, s.help) for s in SIGNALS.values() if s.exported),
    ("mfu_gpu_boost_clock_hertz", GPU_LABELS, "The clock that the datasheet peak is rated at."),
    ("mfu_gpu_boost_ratio", GPU_LABELS, "The SM clock during recent steps, over boost."),
    ("mfu_gpu_energy_joules_total", GPU_LABELS,
     "Energy drawn while the rank ran. Of ranks that share a GPU, only one has it."),
    ("mfu_gpu_throttled", (*GPU_LABELS, "reason"), "1 while the GPU is found to be throttled."),
    ("mfu_gpu_throttle_seconds_total", (*GPU_LABELS, "reason"),
     "Step time under one of NVML's clock event reasons."),
    ("mfu_aggregator_info", ("version",), "Always 1."),
    ("mfu_aggregator_runs", (), "Runs held, ended ones too."),
    ("mfu_aggregator_ranks", (), "Ranks held, ended ones too."),
    ("mfu_aggregator_reports_total", (), "Reports taken."),
    ("mfu_aggregator_refused_total", ("reason",), "Streams that were ended with an error."),
    ("mfu_aggregator_record_failures_total", (),
     "Writes of a record that failed or hung. Absent while recording is off."),
    ("mfu_aggregator_webhook_failures_total", (),
     "Posts to the webhook that failed, and messages dropped. Absent with no webhook."),
    ("mfu_aggregator_errors_total", ("part",), "Internal errors, by the part that failed."),
)
# fmt: on

METRICS = {name: Metric(name, labels, text) for name, labels, text in _ROWS}
