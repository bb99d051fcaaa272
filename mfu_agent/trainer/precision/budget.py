"""Says how much of the model's FLOPs each group of modules stands for."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from mfu_agent.flops import Layer, Matmul, ModelShape, Scores, layer_breakdown
from mfu_agent.trainer.job.framework import StageContents
from mfu_agent.trainer.precision.products import UnknownPrecisionError
from mfu_agent.trainer.precision.weight_sums import EXPERTS, HEAD, LAYERS, WeightSums

OTHER = "other"  # What no linear module does, such as scans and convolutions.


class FlopsShares(NamedTuple):
    """Shares of the linear FLOPs by group, and of the attention scores. Each adds up to 1.

    For a pipeline stage they add up to its FLOPs over the mean stage's.
    """

    linear: dict[str, float]
    scores: float


def whole_model(shape: ModelShape) -> FlopsShares:
    flops = _by_group((*shape.layers, *shape.mtp_layers), shape.head)
    return FlopsShares({group: part / sum(flops.values()) for group, part in flops.items()}, 1.0)


def one_stage(
    shape: ModelShape, contents: StageContents, stages: int, attention: str
) -> FlopsShares:
    numbers, has_head, has_mtp = contents
    every_layer = (*shape.layers, *shape.mtp_layers)
    layers = [shape.layers[number] for number in numbers]
    if has_mtp:
        layers += shape.mtp_layers
    whole, mine = _by_group(every_layer, shape.head), _by_group(layers, ())
    mine[HEAD] = whole[HEAD] if has_head else 0.0  # It also computes the logits of each MTP depth.

    def scores(some: Iterable[Layer]) -> float:
        parts = tuple(part for layer in some for part in layer if isinstance(part, Scores))
        length = shape.seq_len or shape.max_seq_len or 4096  # It only weighs windowed layers.
        return sum(layer_breakdown(parts, length, attention).values())

    linear = {group: part * stages / sum(whole.values()) for group, part in mine.items()}
    return FlopsShares(linear, scores(layers) * stages / (scores(every_layer) or 1))


def from_sizes(sums: WeightSums, flops_per_token: float | None, quantized: bool) -> FlopsShares:
    """With no shape, each token is taken to pass once through each linear."""
    flops = sums.flops_by_group()
    total = sum(flops.values())
    if quantized and (EXPERTS in flops or total > (flops_per_token or 0) * 1.01):
        raise UnknownPrecisionError("the quantized layers' share of the FLOPs is not known")
    whole = max(total, flops_per_token or 0) or 1
    linear = {group: part / whole for group, part in flops.items()}
    return FlopsShares({**linear, OTHER: (whole - total) / whole}, 1.0)


def _by_group(layers: Iterable[Layer], head: Layer) -> dict[str, float]:
    flops: dict[str, float] = defaultdict(float)
    for group, parts in (*((LAYERS, layer) for layer in layers), (HEAD, head)):
        for part in parts:
            if not isinstance(part, Scores):
                own = {"routed_experts": EXPERTS, "logits": HEAD}.get(part.component, group)
                flops[own if isinstance(part, Matmul) else OTHER] += (
                    part.forward_flops * part.passes
                )
    return flops
