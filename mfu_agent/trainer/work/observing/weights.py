"""Lists what counting needs to know of a model's weights, without keeping any of them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Any
from weakref import ref

from mfu_agent.flops.kernels import Shape
from mfu_agent.torch_access.modules import own_buffers, own_weights

_CAUSAL_BUFFER = re.compile("mask|tril|causal|^bias$")


class WeightShapes:
    """Matrices are keyed by `matrix_key`, since a product may use one transposed."""

    def __init__(self, models: list[Any]) -> None:
        self.matrices: set[Shape] = set()  # Every parameter that could be multiplied.
        self.layers: Counter[Shape] = Counter()  # The weights of linear and convolutional layers.
        self.size = 0  # The elements of all the matrices.
        self.stacks: set[Shape] = set()  # The matrices in stacked weights, such as experts'.
        self.experts: set[Shape] = set()
        self.has_attention = self.declares_causal = False
        for model in models:
            self.declares_causal |= "CausalLM" in type(model).__name__
            for path, module in model.named_modules():
                self._add(path, module)

    def _add(self, path: str, module: Any) -> None:
        self.has_attention |= type(module).__name__.endswith(("SelfAttention", "Attention"))
        self.declares_causal |= vars(module).get("is_causal") is True or any(
            _CAUSAL_BUFFER.search(name) and _is_square(buffer)
            for name, buffer in own_buffers(module).items()
        )
        if hasattr(module, "num_embeddings"):
            return
        is_layer = any(hasattr(module, name) for name in ("in_features", "kernel_size", "nx"))
        for name, parameter in own_weights(module).items():
            shape = tuple(getattr(parameter, "ds_shape", getattr(parameter, "shape", ())))
            if not is_matrix(shape):
                continue
            self.matrices.add(matrix_key(shape))
            self.size += prod(shape)
            if is_layer and name.endswith("weight"):
                self.layers[matrix_key(shape)] += 1
            elif len(shape) == 3 and shape[0] > 1:
                self.stacks.add(matrix_key(shape[1:]))
            if "expert" in path:
                self.experts.add(matrix_key(shape[-2:]))


def is_matrix(shape: Shape) -> bool:
    return sum(size > 1 for size in shape) > 1


def matrix_key(shape: Shape) -> Shape:
    return tuple(sorted(shape))


def matrices_in(sizes: Shape) -> set[Shape]:
    """The keys of the three matrices in a product of these rows, inner size and columns."""
    rows, inner, columns = sizes
    return {matrix_key(pair) for pair in ((inner, columns), (rows, inner), (rows, columns))}


def _is_square(buffer: Any) -> bool:
    shape: Shape = getattr(buffer, "shape", ())
    return len(shape) > 1 and shape[-1] == shape[-2] > 1


class TrainedWeights:
    """Tells cheaply which parameters are trained, so that freezing in mid-run is noticed."""

    def __init__(self, models: list[Any]) -> None:
        # It keeps the modules' tables and not their tensors: torch refuses to swap a tensor that
        # has a weak reference, and FSDP puts other tensors in the tables.
        tables: list[Iterable[Any]] = []  # A view of each one's values.
        self._tables, self._by_model = tables, (b"",) * len(models)
        self._flags: list[bool] | None = None
        self._models = [ref(model, lambda _: tables.clear()) for model in models]

    def read(self) -> tuple[bytes, ...]:
        """A byte for each parameter of each model. New modules show once any flag has changed."""
        flags = [p.requires_grad for table in self._tables for p in table if p is not None]
        if flags != self._flags:
            self._list_tables()
        return self._by_model

    def _list_tables(self) -> None:
        tables, flags, by_model = [], [], list(self._by_model)
        for number, reference in enumerate(self._models):
            if (model := reference()) is not None:
                own = [one.values() for one in map(own_weights, model.modules()) if one]
                own_flags = [p.requires_grad for table in own for p in table if p is not None]
                tables += own
                flags += own_flags
                by_model[number] = bytes(own_flags)
        self._tables[:], self._flags, self._by_model = tables, flags, tuple(by_model)
