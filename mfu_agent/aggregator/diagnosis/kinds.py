"""The table of finding kinds. The detectors, titles, ordering and docs all come from it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from mfu_agent.aggregator.detectors import (
    debugging,
    drops,
    exchange,
    measurement,
    mismatch,
    precision,
    straggler,
    throttle,
    waits,
    waste,
)
from mfu_agent.aggregator.detectors.failures import absences, hardware, memory, skips, stall
from mfu_agent.aggregator.evidence.detector import Detector
from mfu_agent.aggregator.model.finding import SEVERITIES, Finding


@dataclass(frozen=True)
class Kind:
    name: str
    detector: type[Detector]  # Several kinds may share one.
    title: str
    severity: str  # As the docs give it. The detector sets each finding's own.
    opens_when: str  # Markdown, for docs/runbook.md.
    advice: str = ""  # With no numbers: for a finding that brings none, and for a metric's label.
    titles_by_reason: Mapping[str, str] = field(default_factory=dict)
    per_host: bool = False  # Each host has its own finding, whose severity never falls.
    outlives_attempt: bool = False  # Still shown after the attempt has ended, so that it alerts.
    explains_drop: bool = False  # A drop in MFU may name it as the cause.
    explains_missing_mfu: bool = False  # Its message is the API's reason for a null MFU.
    flags_gpus: bool = False  # The status page and `top` mark its ranks' GPUs.
    labels_ranks: bool = True  # Its ranks and their GPUs are labels in /metrics.
    logs_new_ranks: bool = False  # It is logged again when it names other ranks.
    logged_by_agents: bool = False  # The agents of its ranks write it to the job's log.


_NEW_OR_ADVICE = "warning if new"
_CHECK_THE_NODE = "Have the GPU checked, or move the job off its node."

# Causes come before their effects: detectors run in this order, and findings are listed in it.
# fmt: off
_ROWS = (
    Kind("gpu_lost", absences.LossDetector, "GPU lost", "critical",
         "NVML says that the GPU is lost or needs a reset",
         outlives_attempt=True, explains_drop=True),
    Kind("gpu_fault", hardware.HardwareDetector, "GPU fault",
         "by its Xid",
         "the driver reports a [hardware fault](stuck-or-dead.md#hardware) during the run",
         per_host=True, outlives_attempt=True, flags_gpus=True),
    Kind("rank_lost", absences.LossDetector, "Rank lost", "critical",
         "the run [failed](stuck-or-dead.md#it-is-dead)",
         outlives_attempt=True, logs_new_ranks=True, flags_gpus=True),
    Kind("stalled", stall.StallDetector, "Training has stalled", "critical",
         "there is no step for [too long](stuck-or-dead.md#when-a-pause-pages)",
         flags_gpus=True),
    Kind("paused", stall.StallDetector, "Steps have stopped", "info",
         "there is no step for 10 s and three usual steps",
         flags_gpus=True, labels_ranks=False),
    Kind("skipped_updates", skips.SkipDetector, "Updates are skipped",
         "warning or critical",
         "GradScaler or Megatron has skipped 20 of the last 200 updates",
         advice="Go back to a checkpoint from before the loss turned NaN."),
    Kind("memory_growth", memory.MemoryDetector, "Memory is running out", "warning",
         "the host's or a GPU's memory has [climbed steadily](stuck-or-dead.md#memory)",
         labels_ranks=False, advice="Save a checkpoint, and find what each step keeps."),
    Kind("link_degraded", hardware.HardwareDetector, "A link is degraded",
         "warning if new",
         "a PCIe, NVLink or InfiniBand [link fails](stuck-or-dead.md#hardware) during the run",
         per_host=True),
    Kind("throttled", throttle.ThrottleDetector, "GPU running slow",
         "by its cause and cost",
         "a GPU's clock is [held down](slow.md#a-slow-gpu)",
         titles_by_reason=throttle.TITLES, per_host=True, explains_drop=True,
         advice=_CHECK_THE_NODE),
    Kind("straggler", straggler.StragglerDetector, "Slower than its peers",
         "by its cost",
         "a rank's [timed module](slow.md#a-slow-gpu) takes 20% longer than its peers'",
         per_host=True, explains_drop=True, flags_gpus=True,
         advice=_CHECK_THE_NODE),
    Kind("precision_fallback", precision.FallbackDetector, "Precision fell back", "warning",
         "FP8 or FP4 was requested, or ran earlier, and no rank runs it", explains_drop=True),
    Kind("debug_mode", debugging.DebugDetector, "A debugging switch is on", _NEW_OR_ADVICE,
         "anomaly detection, `CUDA_LAUNCH_BLOCKING=1`, `TORCH_DISTRIBUTED_DEBUG=DETAIL` or a "
         "profiler is left on",
         explains_drop=True, labels_ranks=False, advice="Turn the debugging switch off."),
    Kind("input_wait", waits.WaitDetector, "Waiting for input", _NEW_OR_ADVICE,
         "the named ranks keep the run waiting for their data loader",
         explains_drop=True, labels_ranks=False,
         advice="Have the data loader read further ahead."),
    Kind("host_code", waits.WaitDetector, "Waiting for the loop's own code", _NEW_OR_ADVICE,
         "the same, for code outside the model while the GPU idles",
         explains_drop=True, labels_ranks=False,
         advice="Move the work at the finding's line to a worker, or do it less often."),
    Kind("gc_pauses", waits.WaitDetector, "Garbage collection pauses", _NEW_OR_ADVICE,
         "the same, for Python's garbage collector",
         explains_drop=True, labels_ranks=False,
         advice="Call gc.freeze() after set-up, or collect on all ranks at the same step."),
    Kind("recompiling", waits.WaitDetector, "Compiling again and again", _NEW_OR_ADVICE,
         "the same, for `torch.compile`",
         explains_drop=True, labels_ranks=False,
         advice="Keep shapes fixed, or compile with dynamic=True."),
    Kind("cpu_starved", waits.WaitDetector, "Waiting for a CPU", _NEW_OR_ADVICE,
         "the same, for a free CPU",
         explains_drop=True, labels_ranks=False,
         advice="Ask for more CPUs, or check the pinning."),
    Kind("length_imbalance", waits.WaitDetector, "Uneven batches", _NEW_OR_ADVICE,
         "some replicas have more FLOPs than others in a step",
         explains_drop=True, labels_ranks=False,
         advice="Pack sequences, or sort them by length."),
    Kind("gradient_sync", exchange.ExchangeDetector, "Waiting for gradients", _NEW_OR_ADVICE,
         "steps wait for the exchange itself (`slow_exchange`), or for a `late_rank`",
         titles_by_reason={"late_rank": "Waiting for a late rank"},
         explains_drop=True, labels_ranks=False,
         advice="Use a larger batch or check the network, or look at the rank that is late."),
    Kind("stage_imbalance", waste.WasteDetector, "Uneven pipeline stages", "info",
         "one pipeline stage has more FLOPs than the others",
         explains_drop=True, labels_ranks=False,
         advice="Move layers off the heaviest stage."),
    Kind("pipeline_bubble", waste.WasteDetector, "Pipeline bubble", "info",
         "the schedule leaves GPUs idle",
         explains_drop=True, labels_ranks=False,
         advice="Run more microbatches, or more virtual stages."),
    Kind("padding", waste.WasteDetector, "Padding", _NEW_OR_ADVICE,
         "the GPUs work on padding",
         explains_drop=True, labels_ranks=False,
         advice="Pack sequences, or group them by length."),
    Kind("fp32_matmuls", waste.WasteDetector, "Matrix products in FP32", _NEW_OR_ADVICE,
         "the model computes in FP32 or TF32",
         explains_drop=True, labels_ranks=False,
         advice="Compute in BF16."),
    Kind("mfu_drop", drops.DropDetector, "MFU has dropped",
         "warning if new",
         "MFU is 10% under its baseline for 60 s (`sudden`), or 4.5% for half an hour (`slow`)",
         labels_ranks=False),
    Kind("goodput_drop", drops.DropDetector, "More time outside steps", "warning",
         "goodput is 10% under its baseline for 60 s", labels_ranks=False),
    Kind("implausible_mfu", measurement.DoubtDetector, "MFU is too high to be true", "warning",
         "MFU would be above 100% of the observed precision's peak, and is withheld",
         explains_missing_mfu=True),
    Kind("flops_mismatch", mismatch.MismatchDetector, "The GPUs contradict the FLOPs", "warning",
         "the [tensor cores' activity](mfu.md#the-gpus-own-measure) is far from HFU for 30 s"),
    Kind("token_mismatch", measurement.DoubtDetector, "Ranks disagree on tokens", "warning",
         "ranks that share a batch report different tokens"),
    Kind("mfu_unavailable", measurement.SetupDetector, "MFU is missing",
         "warning",
         "a ratio is [absent](mfu.md#when-a-figure-is-absent), or only a lower bound (`info`)",
         titles_by_reason={"lower_bound": "MFU is a lower bound"},
         explains_missing_mfu=True, logged_by_agents=True),
    Kind("duplicate_run", measurement.SetupDetector, "Two jobs share a name", "warning",
         "two live jobs have one name"),
    Kind("agent_unreachable", absences.SilenceDetector, "Ranks have gone quiet", "warning",
         "an agent stopped reporting without notice",
         explains_missing_mfu=True),
    Kind("ending_unknown", absences.LossDetector, "The ending is not known", "info",
         "all ranks were killed at once, and none reported a fault"),
    Kind("ranks_missing", absences.SilenceDetector, "Not all ranks report", "info",
         "some ranks report no steps"),
    Kind("steps_dropped", measurement.SetupDetector, "Steps were dropped", "info",
         "`report_step` was given bad values"),
)
# fmt: on
KINDS = {kind.name: kind for kind in _ROWS}


def detector_types() -> list[type[Detector]]:
    return list(dict.fromkeys(kind.detector for kind in KINDS.values()))


def worst_first(finding: Finding) -> tuple[int, int, str]:
    """The key to sort findings by."""
    return SEVERITIES.index(finding.severity), list(KINDS).index(finding.kind), finding.hostname


def costliest_first(finding: Finding) -> tuple[int, float]:
    """For people, in a list that `worst_first` has sorted. What has no bound comes first."""
    return SEVERITIES.index(finding.severity), -finding.price


def title(finding: Finding) -> str:
    kind = KINDS[finding.kind]
    # A finding about several hosts has only the reason of its worst GPU.
    is_vague = kind.per_host and not finding.hostname
    return kind.title if is_vague else kind.titles_by_reason.get(finding.reason, kind.title)
