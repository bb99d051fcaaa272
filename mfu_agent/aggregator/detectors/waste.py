"""Finds a set-up that wastes the GPUs: uneven stages, a bubble, padding, or a slow precision."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from mfu_agent.aggregator.accounting.figures.pipeline import Pipeline, best_split, megatron_flags
from mfu_agent.aggregator.evidence.detector import (
    AttemptSnapshot,
    Evidence,
    LatchedDetector,
)
from mfu_agent.aggregator.model.finding import LEAST_COST, Finding, finding_for_ranks
from mfu_agent.settings.thresholds import Settings

_LEAST_STEPS, _LEAST_SECONDS = 5, 5.0
_OPENING_MARGIN = 1.1
_WARNING_GROWTH = 0.1
_HEAVY_RATIO = 0.98  # Stages this close to the heaviest are named with it.


class WasteDetector(LatchedDetector):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._first_shares: dict[str, float] | None = None
        self._grew_at: dict[str, float] = {}

    def detect(self, attempt: AttemptSnapshot, evidence: Evidence) -> Iterator[Finding]:
        lead, goodput = attempt.lead.sums, attempt.figures.goodput
        if lead.steps < _LEAST_STEPS or lead.step_seconds < _LEAST_SECONDS or not goodput:
            return
        # Growth is judged inside steps, so that a checkpoint that passes by changes nothing.
        found = {finding.kind: finding for finding in _find_all(attempt)}
        if self._first_shares is None:
            self._first_shares = {kind: finding.cost or 0.0 for kind, finding in found.items()}
        costly = []
        for kind, finding in found.items():
            share = finding.cost or 0.0
            cost = share * goodput * attempt.busy_ratio
            # Stages that report late are no news, and a schedule does not change by accident.
            can_grow = kind in ("padding", "fp32_matmuls") and not attempt.outcome
            if can_grow and share - self._first_shares.get(kind, 0.0) >= _WARNING_GROWTH:
                grew_at = self._grew_at.setdefault(kind, attempt.now)
                finding = replace(finding, severity="warning", grew_at=grew_at)
            else:
                self._grew_at.pop(kind, None)
            if cost >= LEAST_COST * (1.0 if kind in self.latch.held else _OPENING_MARGIN):
                message = f"{finding.message}, costing the run {cost:.0%}."
                costly.append(replace(finding, message=message, cost=cost, blame="code"))
        evidence.priced += costly
        yield from self.hold(costly, attempt.now)


def _find_all(attempt: AttemptSnapshot) -> Iterator[Finding]:
    """Each one's `cost` is its share of the time that the ranks are busy."""
    if (pipeline := attempt.pipeline) is not None:
        yield _bubble(attempt, pipeline)
        if pipeline.imbalance_share >= LEAST_COST:
            yield _stage_imbalance(attempt, pipeline)
    if attempt.padding_ratio:
        yield _padding(attempt)
    if found := _slow_precision(attempt):
        yield found


def _of_all_ranks(attempt: AttemptSnapshot, kind: str, message: str) -> Finding:
    return finding_for_ranks(kind, "info", message, attempt.ranks.stepped)


def _bubble(attempt: AttemptSnapshot, pipeline: Pipeline) -> Finding:
    count, virtual = pipeline.microbatches, pipeline.virtual_stages
    message = (
        f"GPUs idle while {pipeline.size} pipeline stages fill and drain, with {count} "
        f"microbatch{'es' if count != 1 else ''} a step"
    )
    advice = (
        f"To halve the bubble, run {2 * count} microbatches, with a larger --global-batch-size or "
        "a smaller --micro-batch-size"
    )
    if attempt.lead.profile.pipeline.counts_own_part:
        advice = f"To halve the bubble, give the schedule {2 * count} microbatches"
    layers = {stage.layers for stage in pipeline.stages}
    # Megatron interleaves only equal stages, and at least as many microbatches as stages.
    if len(layers) == 1 and min(layers) % (2 * virtual) == 0 and count >= pipeline.size:
        advice += f", or pass --num-virtual-stages-per-pipeline-rank {2 * virtual}"
    finding = _of_all_ranks(attempt, "pipeline_bubble", message)
    return replace(finding, cost=pipeline.bubble_share, advice=f"{advice}.")


def _stage_imbalance(attempt: AttemptSnapshot, pipeline: Pipeline) -> Finding:
    weights, split = pipeline.weights, best_split(pipeline)
    heavy = {stage for stage, own in enumerate(weights) if own >= _HEAVY_RATIO * max(weights)}
    ranks = [rank for rank in attempt.ranks.stepped if rank.peer_key.pipeline_stage in heavy]
    message = (
        f"Pipeline stage {weights.index(max(weights))} has {max(weights):.2f} times the mean "
        "stage's FLOPs, and the others wait for it"
    )
    advice = "No split of whole layers is more even: use fewer stages."
    if attempt.lead.profile.pipeline.counts_own_part:  # Its layers are not known.
        advice = "Move layers from that stage to the lighter ones."
    elif split.gain >= LEAST_COST / 3:
        layers = "+".join(map(str, split.layers))
        flags = megatron_flags(split.layers, pipeline.virtual_stages)
        advice = f"Split the layers {layers}, which saves {split.gain:.0%} of a step: {flags}."
    finding = finding_for_ranks("stage_imbalance", "info", message, ranks)
    return replace(finding, cost=pipeline.imbalance_share, advice=advice)


def _padding(attempt: AttemptSnapshot) -> Finding:
    ratio = attempt.padding_ratio
    finding = _of_all_ranks(attempt, "padding", f"{ratio:.0%} of the tokens are padding")
    advice = (
        f"Pack sequences, or group them by length: the same batches could hold "
        f"{1 / max(1 - ratio, 0.01):.2f} times as many real tokens."
    )
    return replace(finding, cost=ratio, advice=advice)


def _slow_precision(attempt: AttemptSnapshot) -> Finding | None:
    """The two MFUs differ by the time that these products would save at the 16-bit peak."""
    figures = attempt.figures
    slow = {name: figures.precision.get(name, 0.0) for name in ("fp32", "tf32")}
    if figures.mfu_datasheet is None or figures.mfu_bf16 is None or figures.implausible:
        return None
    if not any(slow.values()) or figures.mfu_datasheet <= figures.mfu_bf16:
        return None
    name = max(slow, key=slow.__getitem__)
    message = f"{slow[name]:.0%} of the model's FLOPs run in {name.upper()}"
    saved = min((figures.mfu_datasheet - figures.mfu_bf16) / max(attempt.busy_ratio, 0.01), 0.99)
    how = 'Run the forward pass under torch.autocast("cuda", dtype=torch.bfloat16)'
    if attempt.lead.profile.waits.uses_megatron:
        how = "Pass --bf16"
    advice = f"{how}, which saves at least {saved:.0%} of a step."
    if name == "fp32":
        advice += ' If that is too coarse, call torch.set_float32_matmul_precision("high").'
    finding = _of_all_ranks(attempt, "fp32_matmuls", message)
    return replace(finding, cost=saved, advice=advice, reason=name)
