"""Finds what is wrong with the measurement itself: no MFU, too much of it, or odd tokens."""

from __future__ import annotations

from collections import Counter, defaultdict

from mfu_agent.aggregator.findings.finding import Finding, Scene, about, name_ranks
from mfu_agent.aggregator.state.rank import Rank

_UNSEEN_STAGES = (
    "The FP8 share differs by pipeline stage, and not all stages show theirs, so only "
    "mfu_bf16_ratio is given: call report_step on every rank, or set MFU_AGENT_PRECISION."
)


def find_unavailable(scene: Scene, settled: bool) -> list[Finding]:
    census, findings = scene.census, []
    ranks = [rank for rank in census.stepped if rank.unavailable_reason]
    if ranks:
        message = ranks[0].unavailable_reason
        if len(ranks) < len(census.stepped):
            message = f"On {name_ranks(rank.number for rank in ranks)}: {message}"
        findings.append(
            Finding("mfu_unavailable", "warning", message, tuple(r.number for r in ranks))
        )
    elif settled and not census.stages_balanced:
        findings.append(Finding("mfu_unavailable", "warning", _UNSEEN_STAGES, reason="stages"))
    if scene.sums.dropped_steps:
        ranks = [r for r in (*census.stepped, *census.starting) if r.sums.dropped_steps]
        count = max((rank.sums.dropped_steps for rank in ranks), default=scene.sums.dropped_steps)
        message = (
            f"Up to {count:.0f} steps a rank were dropped for bad input. The job's log says why."
        )
        findings.append(Finding("steps_dropped", "info", message, tuple(r.number for r in ranks)))
    if scene.twins:
        message = (
            f"Another live job was given this name, and is shown as {', '.join(scene.twins[:4])}: "
            "give each its own MFU_AGENT_RUN."
        )
        findings.append(Finding("duplicate_run", "warning", message))
    return findings


def find_implausible(scene: Scene) -> Finding | None:
    figures, profile = scene.figures, scene.lead.profile
    if not figures.implausible:
        return None
    ratio, world = figures.of_peak or 0.0, scene.census.world_size
    replicas = world // max(profile.model_parallel_size, 1)
    suspects = []
    if not profile.global_scope and replicas >= ratio:
        suspects.append("tokens is the global batch (set token_scope='global')")
        if profile.model_parallel_size <= 1:
            suspects.append("ranks share a replica (set model_parallel_size)")
    if profile.precision_source == "assumed" and ratio < 2:
        suspects.append("it runs in FP8 (set precision)")
    suspects.append("dt ends before the GPU's work does")
    suspects.append("the FLOPs, the peak or the token scope given are wrong")
    message = (
        f"MFU reads {ratio:.0%} of the peak, which can't be. Likely: {'; or '.join(suspects)}."
    )
    return Finding("implausible_mfu", "warning", message)


def find_token_mismatch(scene: Scene) -> Finding | None:
    """Ranks of one replica, or all ranks under global scope, must report the same tokens."""
    census, profile = scene.census, scene.lead.profile
    size, step = profile.model_parallel_size, scene.lead.activity.milestone_step
    if not step or (size <= 1 and not profile.global_scope):
        return None
    ranks = [rank for rank in census.stepped if rank.activity.milestone_step == step]
    if profile.global_scope or profile.HasField("replica"):
        replicas: defaultdict[int, list[Rank]] = defaultdict(list)
        for rank in ranks:
            replicas[0 if profile.global_scope else rank.profile.replica].append(rank)
        odd = [rank for group in replicas.values() for rank in _minority(group)]
    elif len(ranks) == census.world_size:
        # The layout is not known, but each count must occur in whole replicas.
        counts = Counter(rank.activity.milestone_tokens for rank in ranks)
        odd = [rank for rank in ranks if counts[rank.activity.milestone_tokens] % size]
    else:
        return None
    if not odd:
        return None
    whose = "the global batch" if profile.global_scope else "their replica's whole batch"
    message = (
        f"By step {step}, {name_ranks(rank.number for rank in odd)} had reported other tokens "
        f"than ranks that share the batch. All must report {whose}, or MFU is off."
    )
    return about("token_mismatch", "warning", message, odd)


def _minority(group: list[Rank]) -> list[Rank]:
    counts = Counter(rank.activity.milestone_tokens for rank in group)
    usual = counts.most_common(1)[0][0]
    return [r for r in group if r.activity.milestone_tokens != usual] if len(counts) > 1 else []
