"""Finds signs of products that an execution trace does not show, as in a Triton kernel."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from math import prod
from typing import NamedTuple

from mfu_agent.trainer.counting.recording.execution_trace import BACKWARD_PREFIX
from mfu_agent.trainer.counting.recording.operators import Operator, Shape, Trace
from mfu_agent.trainer.counting.recording.products import COUNTED, Product
from mfu_agent.trainer.counting.weights import WeightShapes, matrices_in, matrix_key

# Operators of other libraries, and autograd.Functions, which go by their class's name.
_FOREIGN = re.compile(r"(?!(aten|prims?|profiler|_?c10d\w*|fsdp|inductor|_dtensor)::)\w+(::\w+)?")
_UNCOUNTED_ATEN = re.compile(
    r"aten::(?!_scaled_dot_product_attention_math)"
    r"(\w*_mm|_\w*addmm|\w*attention_forward|_\w*attention|_convolution|conv_tbc|\w+_linear)"
)
_ATTENTION_NAME = re.compile(r"attn|attention|sdpa|fmha", re.IGNORECASE)
_PRODUCT_NAME = re.compile(r"gemm|matmul|(?<!bi)(?<!tri)linear|scan|conv(?!er)|delta", re.I)
_NEGLIGIBLE = 0.005  # Of the layers' weights. A compiler turns a tiny product into a sum.


class Unseen(NamedTuple):
    """What hides products with weights, and what hides attention. Empty if nothing does."""

    linear: str = ""
    scores: str = ""


def find_unseen(trace: Trace, products: list[Product], weights: WeightShapes) -> Unseen:
    if not products:
        return Unseen("no matrix product was seen, as when a CUDA graph is replayed")
    if any(product.is_sparse for product in products):
        return Unseen("it multiplies sparse matrices")
    if any(product.is_on_other_thread for product in products):
        return Unseen("another thread multiplies on the GPU too, and may or may not be training")
    inside: dict[int, list[Product]] = defaultdict(list)
    for product in products:
        for number, _ in product.operator.ancestors():
            inside[number].append(product)
    linear = scores = ""
    is_compiled = False
    for operator in (*trace.find(_FOREIGN), *trace.find(_UNCOUNTED_ATEN)):
        name, seen = operator.name, inside.get(operator.number, [])
        if name == "CompiledFunction":
            is_compiled = True
            linear = linear or _missing_layer(operator, seen, weights)
        elif not seen and not COUNTED.fullmatch(name) and _is_forward_kernel(operator):
            shapes = operator.tensor_shapes
            if _ATTENTION_NAME.search(name) or _takes_queries_keys_values(shapes):
                scores = f"its attention runs inside {name}"
            elif _PRODUCT_NAME.search(name) or "aten" in name or _takes_weight(shapes, weights):
                linear = f"some of its products run inside {name}"
    has_scores = any(product.kind in ("attention", "batched") for product in products)
    if is_compiled and weights.has_attention and not has_scores:
        scores = "its attention runs inside a compiled kernel, as FlexAttention does"
    return Unseen(linear, scores)


def _is_forward_kernel(operator: Operator) -> bool:
    for _, name in operator.ancestors():
        if name.startswith((BACKWARD_PREFIX, "Optimizer.step")) or COUNTED.fullmatch(name):
            return False
    return "::" in operator.name or operator.is_differentiable


def _takes_queries_keys_values(shapes: list[Shape]) -> bool:
    """Rotary embeddings take four tensors too, but two of those have no heads."""
    heads = [shape for shape in shapes if len(shape) == 4 and min(shape[1:]) > 1]
    return len(heads) >= 3 and heads[0][-1] == heads[1][-1] and heads[1][:-1] == heads[2][:-1]


def _takes_weight(shapes: list[Shape], weights: WeightShapes) -> bool:
    """Whether a kernel is given a weight and, before it, something to multiply by the weight."""
    return any(
        matrix_key(shape) in weights.matrices
        and any(
            other != shape and len(other) > 1 and (other[-1] in shape or other[1] in shape[:2])
            for other in shapes[:place]
        )
        for place, shape in enumerate(shapes)
    )


def _missing_layer(graph: Operator, seen: list[Product], weights: WeightShapes) -> str:
    """Each layer's weight that a compiled graph takes must turn up in one of its products."""
    taken = Counter(matrix_key(shape) for shape in graph.tensor_shapes)
    wanted = taken & weights.layer_counts
    others: list[Shape] = []  # These may hold weights that were joined, sliced or padded.
    for product in seen:
        if product.kind == "convolution":
            wanted[matrix_key(product.sizes)] -= 1
        elif product.kind == "matrix" and matrix_key(product.sizes[1:]) in weights.layers:
            wanted[matrix_key(product.sizes[1:])] -= 1
        elif product.kind in ("matrix", "batched"):
            if known := matrices_in(product.sizes) & set(+wanted):
                wanted[min(known)] -= 1
            elif product.kind == "matrix":
                others.append(product.sizes[1:])
    missing = +wanted
    size = sum(prod(key) * count for key, count in missing.items()) - sum(map(prod, others))
    # Weights that were joined can look like one wider weight, which is then seen too often.
    size -= sum(prod(key) * count for key, count in (-wanted).items())
    if size <= _NEGLIGIBLE * weights.layer_size:
        return ""
    layer = weights.layers[max(missing, key=prod)]
    return f"compiled kernels or a CUDA graph hide the products of layers such as {layer}"
