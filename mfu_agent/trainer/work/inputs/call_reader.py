"""Finds the tokens or samples, and the padding, in the arguments of a model's call."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from math import prod
from operator import attrgetter
from typing import Any

from mfu_agent.trainer.work.inputs import documents
from mfu_agent.trainer.work.inputs.calls import Call, Sequences
from mfu_agent.trainer.work.inputs.documents import (
    IGNORED_LABEL,
    Counts,
    is_readable,
    may_be_offsets,
)

_GRIDS = ("image_grid_thw", "video_grid_thw")
# Inputs with these words in their names describe the others, and bring no work of their own.
_DESCRIPTION = re.compile("mask|position|cu_seq|seq_idx|type_ids|num_items|_thw")
_TEXT = re.compile("token|seq")
_IMAGES = re.compile("image|img")
_NUMBERS = tuple(map(str, range(32)))  # The names of arguments that have none.
_MAX_INPUTS = 32
_SHAPE_AND_TYPE = attrgetter("shape", "dtype")


class CallReader:
    """Reads the calls of one module."""

    def __init__(
        self, model: int, entry: str, argument_names: tuple[str, ...], has_decoder: bool
    ) -> None:
        """`has_decoder` says that the model is an encoder-decoder."""
        self.model, self.entry, self._has_decoder = model, entry, has_decoder
        self._argument_names = (*argument_names, *_NUMBERS[len(argument_names) :])
        self._tensor_type = sys.modules["torch"].Tensor
        self._form: object = None  # Of the latest call: all that `_read_shapes` looks at.
        self._shapes_only = Call(model, entry, False, (), 0)

    def read(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], has_gradients: bool, labels: bool
    ) -> Call:
        """`labels` has the labelled tokens counted."""
        inputs: dict[str, Any] = {}
        given = dict(zip(self._argument_names, args), **kwargs) if args else kwargs  # noqa: B905
        is_flat = self._gather(inputs, given, 0)
        kept = kwargs.get("logits_to_keep", 0)
        kept = kept if isinstance(kept, int) else 0 if kept is None else len(kept)
        listed = 0 if is_flat else self._count_listed_samples(given)
        form = has_gradients, kept, listed, *inputs, *map(_SHAPE_AND_TYPE, inputs.values())
        if form != self._form:
            call = self._read_shapes(inputs, has_gradients, kept)
            self._form = form
            self._shapes_only = (
                call._replace(samples=listed) if listed and not call.tokens else call
            )
        call = self._shapes_only
        is_described = len(inputs) > len(call.shapes)
        has_labels = labels and ("labels" in inputs or "shift_labels" in inputs)
        if is_described or has_labels or self._has_decoder:
            return self._read_values(call, inputs, labels)
        return call

    def _count_listed_samples(self, given: Mapping[str, Any]) -> int:
        """The length of a batch that is a list, as a detector's is, or 0.

        A list may also hold several views of one batch, each with the batch's own dimension.
        """
        name, items = next(iter(given.items()), ("", None))
        if type(items) not in (list, tuple) or not items:
            return 0
        first = items[0]
        if isinstance(first, Mapping):  # As in detectron2.
            first = first.get("image")
            return len(items) if isinstance(first, self._tensor_type) and first.ndim == 3 else 0
        if not isinstance(first, self._tensor_type) or first.ndim > 3:
            return 0
        lists = (one for one in given.values() if type(one) in (list, tuple) and one is not items)
        has_targets = any(len(one) == len(items) for one in lists)
        are_images = first.ndim == 3 and (first.shape[0] in (1, 3, 4) or _IMAGES.search(name))
        is_uniform = all(getattr(one, "ndim", None) == first.ndim for one in items)
        return len(items) if is_uniform and (has_targets or are_images) else 0

    def _gather(self, inputs: dict[str, Any], batch: Mapping[Any, Any], depth: int) -> bool:
        """Finds the tensors in a batch, whose parts may be mappings, sequences or dataclasses.

        Returns whether the batch has no such parts.
        """
        is_flat = True
        for name, value in batch.items():
            if isinstance(value, self._tensor_type):
                if value.ndim and len(inputs) < _MAX_INPUTS and not value.is_nested:
                    inputs[f"{name}.{len(inputs)}" if name in inputs else str(name)] = value
            elif depth < 2 and value is not None and not isinstance(value, (int, float, str)):
                self._gather(inputs, _parts(name, value), depth + 1)
                is_flat = False
        return is_flat

    def _read_shapes(self, inputs: dict[str, Any], has_gradients: bool, kept_logits: int) -> Call:
        work = {name: one for name, one in inputs.items() if not _DESCRIPTION.search(name)}
        work = work or inputs
        first = next(filter(work.__contains__, self._argument_names), next(iter(work), ""))
        offsets = [name for name, one in work.items() if may_be_offsets(one) and name != first]
        is_packed = any(len(work[name]) != work[first].numel() for name in offsets)
        tokens = _find_tokens(inputs, first, is_packed or len(work) < len(inputs))
        for name in offsets:
            if tokens and len(work[name]) not in (tokens.rows, tokens.tokens):
                del work[name]
        others = [
            one for name, one in work.items() if not name.endswith(("inputs_embeds", "labels"))
        ]
        return Call(
            self.model,
            self.entry,
            has_gradients,
            tuple([(name, tuple(one.shape)) for name, one in work.items()]),
            samples=tokens.rows if tokens else work[first].shape[0] if first else 0,
            tokens=tokens,
            has_other_inputs=any(one.is_floating_point() for one in others),
            kept_logits=kept_logits,
        )

    def _read_values(self, call: Call, inputs: dict[str, Any], with_labels: bool) -> Call:
        """Adds what masks, positions and labels say."""
        tokens, labelled, image_pairs = call.tokens, None, None
        if tokens and tokens.rows * tokens.width:
            found = documents.find_documents(inputs, tokens.rows, tokens.width)
            tokens = Sequences(tokens.rows, tokens.width, found)
        labels: Any = inputs.get("shift_labels", inputs.get("labels")) if with_labels else None
        if labels is not None and tokens and is_readable(labels) and labels.ndim == 2:
            is_shifted = self._has_decoder or "shift_labels" in inputs
            labelled = Counts(((labels if is_shifted else labels[:, 1:]) != IGNORED_LABEL).sum())
        if (grid := documents.first_readable(inputs, _GRIDS)) is not None:
            image_pairs = Counts(grid.prod(-1) * grid[..., 1:].prod(-1))
        targets = _find_targets(inputs) if self._has_decoder else None
        return call.with_values(tokens, targets, labelled, image_pairs)


def _parts(name: str, value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        value, names = value[:_MAX_INPUTS], getattr(value, "_fields", None)
        return dict(zip(names or [f"{name}.{number}" for number in _NUMBERS], value, strict=False))
    fields = getattr(value, "__dataclass_fields__", ())
    return {field: getattr(value, field, None) for field in fields}


def _find_tokens(inputs: dict[str, Any], first: str, is_described: bool) -> Sequences | None:
    """One flat row of integers is samples, unless its name, its offsets or positions say tokens."""
    is_flat_text = is_described or _TEXT.search(first)
    if "input_ids" in inputs:
        shape = inputs["input_ids"].shape
    elif "inputs_embeds" in inputs and inputs["inputs_embeds"].ndim > 1:
        shape = inputs["inputs_embeds"].shape[:-1]
    elif first and str(inputs[first].dtype)[-5:] in ("int32", "int64"):
        if inputs[first].ndim == 1 and not is_flat_text:
            return None
        shape = inputs[first].shape
    else:
        return None
    return Sequences(prod(shape[:-1]), shape[-1])


def _find_targets(inputs: dict[str, Any]) -> Sequences | None:
    labels: Any = inputs.get("labels")
    mask: Any = inputs.get("decoder_attention_mask")
    given = inputs.get("decoder_input_ids", inputs.get("decoder_inputs_embeds", labels))
    if given is None or given.ndim < 2:
        return None
    rows, width = given.shape[:2]
    if is_readable(mask) and mask.shape == (rows, width):
        return Sequences(rows, width, documents.from_numbers(mask != 0))
    if is_readable(labels) and labels.shape == (rows, width):
        return Sequences(rows, width, documents.from_labels(labels))
    return Sequences(rows, width)
