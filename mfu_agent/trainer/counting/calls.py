"""Reads one call of a model: its inputs' shapes, its tokens or samples, and its padding."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

from mfu_agent.trainer.counting import documents
from mfu_agent.trainer.counting.documents import IGNORED_LABEL, Counts, is_readable
from mfu_agent.trainer.counting.recording.operators import Shape

_OFFSETS = ("cu_seq_lens_q", "cu_seqlens", "cu_seqlens_q", "cu_seq_lens")
_PADDING_MASKS = ("src_key_padding_mask", "key_padding_mask")  # True stands for padding.
_GRIDS = ("image_grid_thw", "video_grid_thw")
# These describe the other inputs, and bring no work of their own.
_DESCRIPTIONS = ("mask", "position", "cu_seq", "seq_idx", "type_ids", "num_items", "_thw")
_MAX_INPUTS = 32


class Sequences(NamedTuple):
    """Rows of tokens, each `width` long with its padding."""

    rows: int
    width: int
    documents: Counts | None = None

    @property
    def tokens(self) -> int:
        return self.rows * self.width

    def lengths(self) -> list[int]:
        return [self.width] * self.rows if self.documents is None else self.documents.positive()


class Call(NamedTuple):
    model: int  # Its place among the models.
    entry: str  # The path of the module that was called. It is empty for the model itself.
    has_gradients: bool
    began_at: float
    shapes: tuple[tuple[str, Shape], ...]  # Of the inputs that bring work, by name.
    samples: int
    tokens: Sequences | None = None
    targets: Sequences | None = None  # What an encoder-decoder's decoder takes.
    has_other_inputs: bool = False  # Images or audio, say.
    labelled: Counts | None = None  # The tokens that have a label.
    kept_logits: int = 0  # The tokens of each row that the head is asked to run on, if not all.
    image_pairs: Counts | None = None  # Pairs of patches in the same image.

    def has_arrived(self) -> bool:
        rows = (one.documents for one in (self.tokens, self.targets) if one)
        counts = (*rows, self.labelled, self.image_pairs)
        return all(one.has_arrived() for one in counts if one is not None)

    def as_padded(self) -> Call:
        """The call as the GPU ran it, with padding taken for tokens."""
        tokens, targets = (one and Sequences(*one[:2]) for one in (self.tokens, self.targets))
        return self._replace(tokens=tokens, targets=targets)

    def labelled_tokens(self) -> int | None:
        return None if self.labelled is None else sum(self.labelled.positive())


class CallReader(NamedTuple):
    """Reads the calls of one module."""

    model: int
    entry: str
    argument_names: tuple[str, ...] = ()
    has_decoder: bool = False  # The model is an encoder-decoder.

    def read(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        has_gradients: bool,
        now: float,
        with_labels: bool,
    ) -> Call:
        inputs: dict[str, Any] = {}
        tensor_type = sys.modules["torch"].Tensor
        names = (*self.argument_names, *map(str, range(len(self.argument_names), len(args))))
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            _gather(inputs, name, value, tensor_type, 0)
        work = {
            name: tensor
            for name, tensor in inputs.items()
            if not any(word in name for word in _DESCRIPTIONS)
        } or inputs
        shapes = tuple((name, tuple(tensor.shape)) for name, tensor in work.items())
        first = next((name for name in self.argument_names if name in work), next(iter(work), ""))
        tokens = _find_tokens(inputs, first)
        labels: Any = inputs.get("shift_labels", inputs.get("labels"))
        labelled = None
        if with_labels and tokens and is_readable(labels) and labels.ndim == 2:
            is_shifted = self.has_decoder or "shift_labels" in inputs
            labelled = Counts(((labels if is_shifted else labels[:, 1:]) != IGNORED_LABEL).sum())
        grid = next((inputs[name] for name in _GRIDS if is_readable(inputs.get(name))), None)
        kept = kwargs.get("logits_to_keep", 0)
        return Call(
            self.model,
            self.entry,
            has_gradients,
            now,
            shapes,
            samples=tokens.rows if tokens else work[first].shape[0] if first else 0,
            tokens=tokens,
            targets=_find_targets(inputs) if self.has_decoder else None,
            has_other_inputs=any(
                tensor.is_floating_point() and not name.endswith(("inputs_embeds", "labels"))
                for name, tensor in work.items()
            ),
            labelled=labelled,
            kept_logits=kept if isinstance(kept, int) else len(kept) if kept is not None else 0,
            image_pairs=None if grid is None else Counts(grid.prod(-1) * grid[..., 1:].prod(-1)),
        )


def _gather(inputs: dict[str, Any], name: str, value: Any, tensor_type: type, depth: int) -> None:
    """Finds the tensors in a batch, which may be a mapping, a sequence or an object."""
    if isinstance(value, tensor_type):
        tensor: Any = value
        if tensor.ndim and len(inputs) < _MAX_INPUTS and not tensor.is_nested:
            inputs[name if name not in inputs else f"{name}.{len(inputs)}"] = value
    elif depth < 2 and value is not None and not isinstance(value, int | float | str):
        if isinstance(value, list | tuple):
            named = getattr(value, "_fields", None) or [f"{name}.{i}" for i in range(len(value))]
            value = dict(zip(named, value[:_MAX_INPUTS], strict=False))
        elif hasattr(value, "__dataclass_fields__") and not isinstance(value, Mapping):
            value = {field: getattr(value, field, None) for field in value.__dataclass_fields__}
        if isinstance(value, Mapping):
            for key, item in value.items():
                _gather(inputs, str(key), item, tensor_type, depth + 1)


def _find_tokens(inputs: dict[str, Any], first: str) -> Sequences | None:
    if "input_ids" in inputs:
        shape = inputs["input_ids"].shape
    elif "inputs_embeds" in inputs and inputs["inputs_embeds"].ndim > 1:
        shape = inputs["inputs_embeds"].shape[:-1]
    elif first and inputs[first].ndim > 1 and str(inputs[first].dtype)[-5:] in ("int32", "int64"):
        shape = inputs[first].shape
    else:
        return None
    rows, width = prod(shape[:-1]), shape[-1]
    return Sequences(rows, width, _find_documents(inputs, rows, width) if rows * width else None)


def _find_documents(inputs: dict[str, Any], rows: int, width: int) -> Counts | None:
    def given(*names: str) -> Any:
        return next((inputs[name] for name in names if is_readable(inputs.get(name))), None)

    def by_token(*names: str) -> Any:
        tensor = given(*names)
        fits = tensor is not None and tensor.shape[-1] == width and tensor.numel() == rows * width
        return tensor.reshape(rows, width) if fits else None

    if (offsets := given(*_OFFSETS)) is not None:
        return documents.from_offsets(offsets)
    mask = given("attention_mask")
    if mask is not None and mask.ndim > 2 and (len(mask), *mask.shape[-2:]) == (rows, width, width):
        return documents.from_square_mask(mask)
    if (mask := by_token("attention_mask")) is not None:
        # A mask of floats is added to the scores, or multiplies them. Tokens have its top value.
        if mask.is_floating_point():
            return documents.from_numbers(mask == mask.amax(1, keepdim=True))
        return documents.from_numbers(mask)
    if (mask := by_token(*_PADDING_MASKS)) is not None:
        return documents.from_numbers(mask == 0)
    if (numbers := by_token("seq_idx")) is not None:
        return documents.from_numbers(numbers, first=0)
    positions = given("position_ids")
    if positions is not None and positions.shape == (4, rows, width):
        return documents.from_positions(positions[0])  # The text's, before three rotary axes.
    positions = by_token("position_ids")
    return None if positions is None else documents.from_positions(positions)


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


def counted_calls(calls: list[Call]) -> list[Call]:
    """The calls whose inputs are the step's tokens or samples: not a teacher's, nor a head's."""
    calls = [call for call in calls if call.samples]
    if not calls:
        return []
    model = min((call.model for call in calls if call.has_gradients), default=calls[0].model)
    own = [call for call in calls if call.model == model]
    own = [call for call in own if call.entry == own[0].entry]
    return [call for call in own if call.has_gradients] or own
