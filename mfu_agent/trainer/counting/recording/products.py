"""Finds the matrix products in an execution trace, and tells which are recomputation."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod

from mfu_agent.trainer.counting.recording.execution_trace import BACKWARD_PREFIX, END_MARK
from mfu_agent.trainer.counting.recording.operators import Operator, Shape, Trace

_BUILT_IN_NODE = re.compile(r"\w+Backward\d+")  # A compiled or a user's node has no number.
_PRODUCT_NODE = re.compile(r"(Mm|Addmm|Bmm|Baddbmm|Addbmm|Mv|Addmv|GroupedMm)Backward\d+")


@dataclass
class Product:
    kind: str  # "matrix", "batched", "attention", "convolution" or "recurrent"
    flops: float
    sizes: Shape  # Rows, inner size and columns; queries and keys; or the weight's shape.
    batch: int = 1
    is_causal: bool = False
    has_mask: bool = False
    is_gradient: bool = False  # The operator is one that only backward passes run.
    is_sparse: bool = False
    # The rest is filled in from the operator's place in the trace.
    role: str = "forward"  # Or "backward", or "recomputed".
    is_distributed: bool = False  # It ran on DTensors, and its sizes are the whole tensors'.
    is_on_other_thread: bool = False  # Neither the training thread nor autograd ran it.
    operator: Operator = field(init=False, repr=False)


def _matrix(first: int) -> Callable[[Operator], Product]:
    def read(operator: Operator) -> Product:
        left, right = operator.shapes[first : first + 2]
        *batch, rows, inner = left
        columns = right[-1] if len(right) > 1 else 1
        flops = 2.0 * prod(left) * columns
        product = Product("batched" if batch else "matrix", flops, (rows, inner, columns))
        product.batch = prod(batch)
        product.is_sparse = not all(value[-1] for value in operator.values[first : first + 2])
        return product

    return read


def _grouped(operator: Operator) -> Product:
    left, right = operator.shapes[:2]
    # Where only the left operand is a stack, the groups divide the right operand's columns.
    rows = left[-2] if len(right) == 2 else prod(left[:-1])
    return Product("matrix", 2.0 * rows * left[-1] * right[-1], (rows, left[-1], right[-1]))


def _convolution(operator: Operator) -> Product:
    is_gradient = operator.name.endswith("backward")
    given, weight = operator.shapes[is_gradient : is_gradient + 2]
    result = operator.shapes[0] if is_gradient else operator.output_shapes[0]
    places = given if operator.argument("transposed") else result
    passes = sum(operator.argument("output_mask")[:2]) if is_gradient else 1
    flops = 2.0 * prod(places) * prod(weight[1:]) * passes
    return Product("convolution", flops, tuple(weight), is_gradient=is_gradient)


def _attention(operator: Operator) -> Product:
    is_gradient = "backward" in operator.name
    query, key, value = operator.shapes[is_gradient : is_gradient + 3]
    flops = 2.0 * prod(query[:-1]) * key[-2] * (query[-1] + value[-1]) * (1 + is_gradient)
    mask = operator.argument("attn_mask") or operator.argument("attn_bias")
    return Product(
        "attention",
        flops,
        (query[-2], key[-2]),
        batch=prod(query[:-2]),
        is_causal=bool(operator.argument("is_causal")),
        has_mask=bool(mask and mask[-1]),  # An undefined tensor has no device.
        is_gradient=is_gradient,
    )


def _recurrent(operator: Operator) -> Product:
    is_gradient = operator.name.endswith("backward")
    given, *others = operator.shapes
    weights = others[:2] if "mkldnn" in operator.name else others[0]
    size = sum(prod(shape) for shape in weights if len(shape) == 2)
    flops = 2.0 * prod(given[:-1]) * size * (1 + is_gradient)
    return Product("recurrent", flops, (prod(given[:-1]),), is_gradient=is_gradient)


_READERS = {
    "mm|bmm|mv|_scaled_mm|_scaled_mm_v2|_int_mm": _matrix(0),
    "addmm_?|baddbmm_?|addbmm_?|addmv_?|_addmm_activation": _matrix(1),
    "_grouped_mm|_scaled_grouped_mm": _grouped,
    "convolution|convolution_backward": _convolution,
    r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention\w*": _attention,
    "(mkldnn_rnn_layer|_cudnn_rnn|miopen_rnn)(_backward)?": _recurrent,
}
COUNTED = re.compile(f"aten::({'|'.join(_READERS)})")
_READ_BY_PATTERN = [(re.compile(f"aten::({names})"), read) for names, read in _READERS.items()]


def find_products(trace: Trace, until_last_backward: bool) -> list[Product]:
    """The products that the model ran. An optimizer's own, such as Muon's, are left out."""
    backward = [max(n) for name, n in trace.numbers.items() if name.startswith(BACKWARD_PREFIX)]
    last_backward = max(backward, default=0)
    training_thread = Operator(trace, max(trace.numbers[END_MARK])).thread
    products: dict[int, Product] = {}
    for operator in trace.find(COUNTED):
        ancestors = list(operator.ancestors())
        outer = next((products[n] for n, _ in ancestors if n in products), None)
        if outer and outer.is_sparse and outer.operator.name == operator.name:
            outer.role = ""  # Its operands had no storage because vmap or grad wraps them.
        elif outer:
            outer.is_distributed |= outer.operator.name == operator.name
            continue
        read = next(read for names, read in _READ_BY_PATTERN if names.fullmatch(operator.name))
        product = products[operator.number] = read(operator)
        product.operator = operator
        names = [name for _, name in ancestors]
        if any(name.startswith(BACKWARD_PREFIX) for name in names):
            product.role = "backward"
        elif operator.number > last_backward and (
            until_last_backward or any(name.startswith("Optimizer.step") for name in names)
        ):
            product.role = ""
        else:
            product.is_on_other_thread = operator.thread != training_thread
    found = [product for product in products.values() if product.role and product.flops]
    # Beside an accelerator, or on another thread, what the CPU multiplies prepares the data.
    has_accelerator = bool({_device(product) for product in found} - {"cpu", "meta", ""})
    found = [
        product
        for product in found
        if _device(product) != "cpu" or not (has_accelerator or product.is_on_other_thread)
    ]
    _mark_recomputation(found)
    return found


def _device(product: Product) -> str:
    return str(product.operator.values[0][-1])


def _mark_recomputation(products: list[Product]) -> None:
    """Recomputation is the forward products that a backward pass runs again."""
    forward = Counter(_layout(p) for p in products if p.role == "forward" and p.kind == "matrix")
    allowance: dict[str, float] = {"matrix": 0.0, "batched": 0.0}  # Two gradients a product.
    undecided = []
    for product in products:
        if product.kind not in allowance:
            # A gradient's own gradient, as a GAN's penalty has, is made of forward operators.
            is_second = any("BackwardBackward" in name for _, name in product.operator.ancestors())
            if product.role == "backward" and not (product.is_gradient or is_second):
                product.role = "recomputed"
        elif product.role == "forward":
            allowance[product.kind] += 2 * product.flops
        else:
            names = [name for _, name in product.operator.ancestors()]
            node = next(name for name in names if name.startswith(BACKWARD_PREFIX))
            if _PRODUCT_NODE.fullmatch(names[0]) and "add" not in product.operator.name:
                allowance[product.kind] -= product.flops
            elif _BUILT_IN_NODE.fullmatch(node.removeprefix(BACKWARD_PREFIX)):
                is_own = re.search("Linear|Trilinear|Matmul|Rnn|Linalg|Cdist|Dist", node)
                product.role = "backward" if is_own else "recomputed"
            elif product.kind == "matrix" and forward[_layout(product)] > 0:
                forward[_layout(product)] -= 1
                product.role = "recomputed"
            else:
                undecided.append(product)
    # Attention's gradients look just like its forward products, so only their number tells.
    for kind, allowed in allowance.items():
        same = [product for product in undecided if product.kind == kind]
        total = sum(product.flops for product in same)
        if total > max(allowed, 0.0) * 1.001:
            for product in same:
                again = Product(kind, product.flops * (1 - max(allowed, 0.0) / total), ())
                again.sizes, again.batch, again.role = product.sizes, product.batch, "recomputed"
                again.operator, product.flops = product.operator, product.flops - again.flops
                products.append(again)


def _layout(product: Product) -> tuple[object, ...]:
    """A gradient's product has one operand transposed, against the forward product."""
    first = "add" in product.operator.name
    strides = product.operator.strides[first : first + 2]
    return product.sizes, *(bool(one) and one[-1] == 1 for one in strides)
