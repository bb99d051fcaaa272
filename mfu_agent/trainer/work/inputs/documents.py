"""Finds a batch's padding and packed documents from its masks or positions, with no sync."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

from mfu_agent.torch_access.cuda import HostCopy, has_passed, is_capturing

IGNORED_LABEL = -100
_OFFSETS = ("cu_seq_lens_q", "cu_seqlens", "cu_seqlens_q", "cu_seq_lens")
_PADDING_MASKS = ("src_key_padding_mask", "key_padding_mask")  # True stands for padding.
_MASKED_OUT = -9999.0  # Old models add -10000, and new ones the lowest float.
_FEW_NUMBERS = 512  # Python counts so many in less time than it takes to start torch's operators.


class Counts:
    """Numbers that were worked out on the batch's device, and may be on their way to the host.

    They are made before the forward pass, so a copy has usually arrived by the step's end.
    """

    def __init__(self, counts: Any) -> None:
        self._copy = HostCopy(counts) if counts.is_cuda else None
        self._tensor = counts if self._copy is None else self._copy.tensor
        self._positive: list[int] | None = None

    def has_arrived(self) -> bool:
        return self._copy is None or has_passed(self._copy.event)

    def positive(self) -> list[int]:
        """The counts that are above zero. Only to be read once they have arrived."""
        if self._positive is None:
            few = self._tensor if self._tensor.numel() < 256 else self._tensor[self._tensor > 0]
            self._positive = [int(count) for count in few.flatten().tolist() if count > 0]
        return self._positive


class KnownCounts(Counts):
    def __init__(self, counts: list[int]) -> None:
        self._copy, self._positive = None, counts


class Offsets(Counts):
    """A vector that is taken for the offsets of packed documents, if it then divides the rows."""

    def __init__(self, offsets: Any, rows: int, width: int) -> None:
        super().__init__(offsets.clone())
        self._rows, self._width = rows, width

    def positive(self) -> list[int]:
        ends = self._tensor.tolist()
        if ends[0] == 0 and ends[-1] == self._rows * self._width and ends == sorted(ends):
            return [end - start for start, end in pairwise(ends) if end > start]
        return [self._width] * self._rows


class Numbered(Counts):
    """Each token's document number. They are counted on the host, which launches no kernel."""

    def positive(self) -> list[int]:
        if self._positive is None:
            self._positive, self._tensor = _count_on_host(self._tensor), None
        return self._positive


def may_be_offsets(tensor: Any) -> bool:
    """Attention's kernels take offsets in 32 bits, while indices and labels usually have 64."""
    return tensor.ndim == 1 and len(tensor) > 1 and str(tensor.dtype) == "torch.int32"


def is_readable(tensor: Any) -> bool:
    """False for a DTensor, whose operators may communicate, and for devices that copy slowly."""
    return hasattr(tensor, "is_cpu") and not hasattr(tensor, "placements") and can_copy(tensor)


def can_copy(tensor: Any) -> bool:
    """For a plain tensor: whether it is on the host, or can be copied there without a wait."""
    return bool(tensor.is_cpu or (tensor.is_cuda and not is_capturing()))


# The name of an input, and the function that reads the documents' lengths from it.
Source = tuple[str, Callable[[Any], Counts]]


def find_source(inputs: dict[str, Any], rows: int, width: int) -> Source | None:
    """The first input that tells the documents in these rows, going by names, shapes and types."""
    inputs = {name: one for name, one in inputs.items() if not hasattr(one, "placements")}
    for name in _OFFSETS:
        if name in inputs:
            return name, from_offsets
    mask = inputs.get("attention_mask")
    if mask is not None and mask.ndim > 2 and (len(mask), *mask.shape[-2:]) == (rows, width, width):
        return "attention_mask", from_square_mask
    by_token: dict[str, Callable[[Any], Counts]] = {
        "attention_mask": from_numbers,
        **dict.fromkeys(_PADDING_MASKS, _from_padding_mask),
        "seq_idx": partial(from_numbers, first=0),
        "position_ids": from_positions,
    }
    if mask is not None and mask.is_floating_point():
        by_token["attention_mask"] = _from_float_mask
    # A model that takes one flat row keeps its documents apart, whatever it calls the positions.
    if "positions" in inputs and inputs["positions"].shape == (rows * width,):
        by_token["positions"] = from_positions
    for name in filter(inputs.__contains__, by_token):
        read, shape = by_token[name], inputs[name].shape
        if shape == (rows, width):
            return name, read
        if shape[-1] == width and shape.numel() == rows * width:
            return name, partial(_read_as_rows, read, rows, width)
        if name == "position_ids" and shape == (4, rows, width):
            return name, _from_rotary_positions
    for name, one in inputs.items():
        if may_be_offsets(one) and len(one) != rows * width:
            return name, partial(Offsets, rows=rows, width=width)
    return None


def from_positions(positions: Any) -> Counts:
    """As in transformers' masks, a document starts wherever a position does not follow the last."""
    return _count((positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1), 0)


def from_numbers(numbers: Any, first: int = 1) -> Counts:
    """Each token has its document's number, and lower ones are padding: a 0/1 mask is one case."""
    numbers = numbers if first == 1 else numbers.long() + (1 - first)
    if not numbers.is_cuda:  # The loop may write its next batch into the same tensor.
        return KnownCounts(_count_on_host(numbers))
    is_mask = numbers.dtype is sys.modules["torch"].bool
    return Counts(numbers.sum(1)) if is_mask else Numbered(numbers)


def from_square_mask(mask: Any) -> Counts:
    """A document starts at a token that can't see the one before it. Padding can't see itself."""
    square = mask[:, 0] if mask.ndim == 4 else mask
    own, earlier = (square.diagonal(offset, -2, -1) for offset in (0, -1))
    if mask.is_floating_point():
        own, earlier = own > _MASKED_OUT, earlier > _MASKED_OUT
    numbers = own.new_ones(own.shape).long()
    numbers[:, 1:] += (earlier == 0).cumsum(1)
    return _count(numbers * (own != 0), 1)


def from_offsets(offsets: Any) -> Counts:
    return Counts(offsets.flatten().diff())


def from_last_offset(offsets: Any) -> Counts:
    return Counts(offsets[-1:].clone())


def from_labels(labels: Any) -> Counts:
    """A decoder's target ends at its last label."""
    remaining = (labels != IGNORED_LABEL).flip(1).cumsum(1)
    return Counts((remaining > 0).sum(1))


def _read_as_rows(read: Callable[[Any], Counts], rows: int, width: int, tensor: Any) -> Counts:
    return read(tensor.reshape(rows, width))


def _from_padding_mask(mask: Any) -> Counts:
    return from_numbers(mask == 0)


def _from_float_mask(mask: Any) -> Counts:
    """It is added to the scores, or multiplies them. Either way, tokens have its top value."""
    return from_numbers(mask == mask.amax(1, keepdim=True))


def _from_rotary_positions(positions: Any) -> Counts:
    """The text's positions come before three rotary axes."""
    return from_positions(positions[0])


def _count_on_host(numbers: Any) -> list[int]:
    """A mask of zeros and ones needs only the ones in each row."""
    if numbers.numel() > _FEW_NUMBERS:
        ones = numbers.sum(1).tolist()
        if sum(ones) == numbers.count_nonzero().item():
            return [count for count in ones if count > 0]
        return _count_numbers(numbers)
    lengths = []
    for row in numbers.tolist():
        length = row.count(1)
        if any(row[length:]) and length + row.count(0) != len(row):  # Most pad on the right.
            return _count_numbers(numbers)
        if length:
            lengths.append(length)
    return lengths


def _count_numbers(numbers: Any) -> list[int]:
    return _count(numbers.long().clamp(0, numbers.shape[1]), 1).positive()


def _count(numbers: Any, first: int) -> Counts:
    # The number of documents can't be known without a sync, so this has room for any.
    counts = numbers.new_zeros((numbers.shape[0], numbers.shape[1] + 1))
    return Counts(counts.scatter_add_(1, numbers, numbers.new_ones(numbers.shape))[:, first:])
