"""Finds the tokens or samples, and the padding, in the arguments of a model's call."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

from mfu_agent.trainer.work.inputs import documents
from mfu_agent.trainer.work.inputs.calls import Call, Sequences
from mfu_agent.trainer.work.inputs.documents import (
    IGNORED_LABEL,
    Counts,
    can_copy,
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


class CallReader:
    """Reads the calls of one module."""

    def __init__(
        self, model: int, entry: str, argument_names: tuple[str, ...], has_decoder: bool
    ) -> None:
        """`has_decoder` says that the model is an encoder-decoder."""
        self.model, self.entry, self._has_decoder = model, entry, has_decoder
        self._argument_names = (*argument_names, *_NUMBERS[len(argument_names) :])
        self._tensor_type = sys.modules["torch"].Tensor
        # The names, shapes and types of the latest call's inputs, and what follows from them.
        self._form: list[Any] = []
        self._shapes_only = Call(model, entry, False, (), 0)
        self._document_source: documents.Source | None = None
        self._has_labels = self._has_other_values = False

    def read(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], has_gradients: bool, labels: bool
    ) -> tuple[Call, Counts | None]:
        """The call, and apart from it the documents in its rows. `labels` has those counted."""
        inputs: dict[str, Any] = {}
        form: list[Any] = []
        is_flat = not args or self._gather(inputs, form, zip(self._argument_names, args), 0)  # noqa: B905
        is_flat &= not kwargs or self._gather(inputs, form, kwargs.items(), 0)
        kept = kwargs.get("logits_to_keep", 0)
        kept = kept if isinstance(kept, int) else 0 if kept is None else len(kept)
        listed = 0 if is_flat else self._count_listed_samples(args, kwargs)
        form.append((has_gradients, kept, listed))
        if form != self._form:
            self._read_form(inputs, has_gradients, kept, listed)
            self._form = form
        call, found = self._shapes_only, None
        if self._document_source is not None:
            name, read_documents = self._document_source
            found = read_documents(inputs[name]) if can_copy(inputs[name]) else None
        if self._has_other_values or (labels and self._has_labels):
            call = self._read_values(call, inputs, labels)
        return call, found

    def _read_form(
        self, inputs: dict[str, Any], has_gradients: bool, kept_logits: int, listed_samples: int
    ) -> None:
        call = self._read_shapes(inputs, has_gradients, kept_logits)
        tokens, self._document_source = call.tokens, None
        if listed_samples and not tokens:
            call = call._replace(samples=listed_samples)
        if tokens and tokens.tokens and len(inputs) > len(call.shapes):
            self._document_source = documents.find_source(inputs, tokens.rows, tokens.width)
        self._shapes_only = call
        self._has_labels = "labels" in inputs or "shift_labels" in inputs
        self._has_other_values = self._has_decoder or not inputs.keys().isdisjoint(_GRIDS)

    def _count_listed_samples(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int:
        """The length of a batch that is a list, as a detector's is, or 0.

        A list may also hold several views of one batch, each with the batch's own dimension.
        """
        given = dict(zip(self._argument_names, args, strict=False), **kwargs)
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

    def _gather(
        self, inputs: dict[str, Any], form: list[Any], batch: Iterable[tuple[Any, Any]], depth: int
    ) -> bool:
        """Finds the tensors in a batch, whose parts may be mappings, sequences or dataclasses.

        Returns whether the batch has no such parts.
        """
        is_flat = True
        for name, value in batch:
            if isinstance(value, self._tensor_type):
                if not value.is_nested and (shape := value.shape) and len(form) < _MAX_INPUTS:
                    inputs[f"{name}.{len(form)}" if name in inputs else f"{name}"] = value
                    form.append((name, type(value), shape, value.dtype))
            elif depth < 2 and value is not None and not isinstance(value, (int, float, str)):
                self._gather(inputs, form, _parts(name, value).items(), depth + 1)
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
        """Adds what labels, a decoder's mask and the grids of images say."""
        labelled = image_pairs = None
        labels: Any = inputs.get("shift_labels", inputs.get("labels")) if with_labels else None
        if labels is not None and call.tokens and is_readable(labels) and labels.ndim == 2:
            is_shifted = self._has_decoder or "shift_labels" in inputs
            labelled = Counts(((labels if is_shifted else labels[:, 1:]) != IGNORED_LABEL).sum())
        if (grid := next(filter(is_readable, map(inputs.get, _GRIDS)), None)) is not None:
            image_pairs = Counts(grid.prod(-1) * grid[..., 1:].prod(-1))
        targets = _find_targets(inputs) if self._has_decoder else None
        return call._replace(targets=targets, labelled=labelled, image_pairs=image_pairs)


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
