"""Finds a run that should use FP8 or FP4 and does not, on any of its ranks."""

from __future__ import annotations

from mfu_agent.aggregator.findings.finding import Finding, Scene
from mfu_agent.devices import PRECISIONS


def find_fallback(scene: Scene) -> Finding | None:
    requested = scene.lead.profile.requested_precision
    ever = {"fp4": scene.sums.fp4_flops > 0, "fp8": scene.sums.fp8_flops > 0}
    wanted = next((name for name in ever if ever[name] or name == requested), None)
    ranks = scene.census.running
    if wanted is None or not ranks or not scene.census.stages_balanced:
        return None
    # One pipeline stage may rightly run none of it.
    if any(getattr(rank.last_added, f"{wanted}_flops") for rank in ranks):
        return None
    if any(rank.profile.precision_source in ("unknown", "assumed") for rank in ranks):
        return None
    flops = {name: getattr(ranks[0].last_added, f"{name}_flops") for name in PRECISIONS}
    running = max(flops, key=lambda name: flops[name])
    if not flops[running]:
        return None
    how = (
        "ran earlier, and no longer does"
        if ever[wanted]
        else "was requested, but no layer runs in it"
    )
    message = (
        f"{wanted.upper()} {how}: the run computes in {running.upper()}. Check the recipe, the "
        "autocast block and --transformer-impl."
    )
    reason = "stopped" if ever[wanted] else "never_ran"
    return Finding("precision_fallback", "warning", message, reason=reason)
