"""Records the matrix products of one forward pass, and which mask each attention used.

Weights, and tensors computed from them, are fake. Token ids, positions and masks stay real.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from mfu_agent.calculator.tracing.masks import recognise
from mfu_agent.flops import Mask, UnsupportedModelError

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")
_UNCOUNTED = re.compile(
    r"mm(_|$)|matmul|attention|conv(?!ert)|lstm|gru|rnn|fft|linear|^(add)?mv$|bag"
)
_MIN_LOOP = 2000  # This many operators in one module's own forward indicate a loop over tokens.
_MAX_UNUSED_SHARE = 0.15
_NO_MASK = Mask(causal=False)


class TokenLoopError(Exception):
    """A module runs token by token, which would take minutes on a long sequence."""


@dataclass
class Product:
    """`batch` products of (rows x inner) by (inner x columns), in the module at `path`."""

    path: str
    kind: str  # "weight", "query_key", "probability_value", "convolution" or "other"
    batch: int
    rows: int
    inner: int
    columns: int
    passes: int
    mask: Mask | None = None

    @property
    def forward_flops(self) -> int:
        return 2 * self.batch * self.rows * self.inner * self.columns


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    """`length` is the sequence's, and must differ from every other dimension in the model."""

    def __init__(self, model: Any, length: int, *, allow_loops: bool) -> None:
        super().__init__()
        self.products: list[Product] = []
        self._length = length
        self._operators = 0
        self._max_operators = math.inf if allow_loops else max(_MIN_LOOP, length)
        self._paths = [""]
        self._results: list[tuple[Product, Any]] = []
        self._awaiting_mask: list[Product] = []
        self._weights = WeakIdKeyDictionary(dict.fromkeys(model.parameters(), True))
        self._masks = WeakIdKeyDictionary()  # The mask applied to each tensor of scores, or None.
        self._patterns = WeakIdKeyDictionary()
        for path, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, path=path: self._paths.append(path))
            module.register_forward_hook(self._leave)

    def drop_unreached_gradients(self, output: Any) -> None:
        """A product that the output doesn't depend on differentiably has no backward pass."""
        reached, waiting = set(), [output.grad_fn]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in reached:
                reached.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]
        unused = [p for p, out in self._results if p.passes > 1 and out.grad_fn not in reached]
        total = sum(product.forward_flops for product in self.products)
        if sum(product.forward_flops for product in unused) > _MAX_UNUSED_SHARE * total:
            raise UnsupportedModelError("many products go unused, as when a kernel is missing")
        for product in unused:
            product.passes = 1

    def _leave(self, *_: object) -> None:
        self._paths.pop()
        self._operators = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "prim":
            return result
        self._operators += 1
        if self._operators > self._max_operators:
            raise TokenLoopError
        name = func.overloadpacket.__name__
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if name in _PRODUCTS:
            self._product(args[-2], args[-1], result)
        elif name == "convolution":
            self._convolution(args[0], args[1], result)
        elif _UNCOUNTED.search(name) or func.namespace not in ("aten", "prims", "profiler"):
            raise UnsupportedModelError(f"it runs {func.namespace}.{name}, which is not counted")
        else:
            for output in tree_leaves(result):
                if isinstance(output, FakeTensor):
                    self._follow_weights(name, inputs, output)
                    self._follow_masks(name, inputs, output)
        return result

    def _product(self, left: Any, right: Any, result: Any) -> None:
        if not isinstance(left, FakeTensor) and not isinstance(right, FakeTensor):
            return  # It depends on no weight, as with rotary angles.
        if not torch._C._is_fwd_grad_enabled():  # as inside an autograd.Function
            raise UnsupportedModelError("it multiplies matrices under a backward pass of its own")
        *batch, rows, inner = left.shape
        columns, length = right.shape[-1], self._length
        gradients = (left.requires_grad + right.requires_grad) * torch.is_grad_enabled()
        product = Product(
            self._paths[-1], "other", math.prod(batch), rows, inner, columns, 1 + gradients
        )
        if right in self._weights:
            product.kind = "weight"
        elif left in self._weights:
            product.kind, product.rows, product.columns = "weight", columns, rows
        elif rows == columns == length:
            product.kind = "query_key"
            self._awaiting_mask.append(product)
        elif rows == inner == length:
            product.kind = "probability_value"
            for waiting in (*self._awaiting_mask, product):
                waiting.mask = self._masks.get(left, _NO_MASK)
            self._awaiting_mask.clear()
        self.products.append(product)
        self._results.append((product, result))

    def _convolution(self, given: Any, weight: Any, result: Any) -> None:
        rows = min(given[0, 0].numel(), result[0, 0].numel())  # padding is cut off afterwards
        kind = "convolution" if weight.shape[1] == 1 else "weight"
        inner = math.prod(weight.shape[1:])
        self.products.append(
            Product(self._paths[-1], kind, given.shape[0], rows, inner, weight.shape[0], 3)
        )

    def _follow_weights(self, name: str, inputs: list[Any], output: Any) -> None:
        """A weight is still a weight when cast, transposed, scaled or picked from a stack."""
        fakes = [x for x in inputs if isinstance(x, FakeTensor)]
        if name in ("embedding", "index", "index_select"):
            is_weight = inputs[0] in self._weights and inputs[0].dim() > 2
        else:
            is_weight = bool(fakes) and all(x in self._weights for x in fakes)
        if is_weight:
            self._weights[output] = True

    def _follow_masks(self, name: str, inputs: list[Any], output: Any) -> None:
        if not self._is_square(output):
            return
        found: set[Mask | None] = set()
        for tensor in inputs:
            if isinstance(tensor, FakeTensor):
                is_hidden = tensor.dtype == torch.bool or name.startswith("scatter")
                found.add(None if is_hidden else self._masks.get(tensor, _NO_MASK))
            elif self._is_square(tensor) and (
                tensor.dtype == torch.bool or tensor.is_floating_point()
            ):
                found.add(self._pattern(tensor, name.startswith("masked_fill")))
        found.discard(_NO_MASK)
        if len(found) > 1:
            found.discard(Mask())
        if found:
            self._masks[output] = found.pop() if len(found) == 1 else None

    def _pattern(self, mask: Any, true_is_masked: bool) -> Mask | None:
        if mask not in self._patterns:
            self._patterns[mask] = recognise(mask, true_is_masked=true_is_masked)
        pattern: Mask | None = self._patterns[mask]
        return pattern

    def _is_square(self, tensor: Any) -> bool:
        length = self._length  # an attention sink adds a column
        return tuple(tensor.shape[-2:]) in ((length, length), (length, length + 1))
