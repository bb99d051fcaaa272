"""Splits the rest of a step by what a capture of torch.profiler has shown of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mfu_agent.aggregator.accounting.figures.ratios import Loss

# Each part of `rest`: the parts of the capture's account that it holds, and the parts of the
# breakdown that have claimed some of that time already.
_SPLIT = {
    "gpu_idle": (
        ("input_wait", "sync", "allocation", "launches", "host_code", "queued", "kernel_gaps"),
        ("input", "host", "gc", "cpu", "between_steps"),
    ),
    "communication": (
        ("waiting", "pipeline_bubble", "moving", "communication"),
        ("waiting", "imbalance", "bubble", "gradient_sync"),
    ),
    "memory_bound": (("memory_bound", "copies"), ()),
    "optimizer": (("optimizer",), ()),
    "other_kernels": (("other_kernels",), ()),
    "below_peak": (
        ("below_peak", "unrated", "useful"),
        ("useful", "recomputation", "padding", "clocks"),
    ),
}


def split_by_capture(losses: Sequence[Loss], account: Mapping[str, float]) -> list[Loss]:
    """The parts add up to the breakdown's `rest`. It is empty if the capture adds nothing."""

    def claimed(*parts: str) -> float:
        return sum(loss.ratio for loss in losses if loss.part in parts)

    shares = {
        part: max(sum(account.get(name, 0.0) for name in names) - claimed(*claims), 0.0)
        for part, (names, claims) in _SPLIT.items()
    }
    total, rest = sum(shares.values()), claimed("rest")
    return [Loss(part, share / total * rest) for part, share in shares.items() if share and rest]
