"""Finds the lengths of a packed batch's documents from its positions, with no sync."""

from __future__ import annotations

from typing import Any

from mfu_agent.trainer.cuda_events import HostCopy, has_passed, is_capturing


class Documents:
    """Made before the batch's forward pass, so that its copy is on the host by the step's end."""

    def __init__(self, positions: Any) -> None:
        # As in transformers' masks, a document starts wherever a position does not follow the last.
        numbers = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1)
        # The number of documents can't be known without a sync, so this has room for any.
        counts = numbers.new_zeros(numbers.shape)
        self._counts = counts.scatter_add_(1, numbers, numbers.new_ones(numbers.shape))
        self._copy = HostCopy(self._counts) if positions.is_cuda and not is_capturing() else None

    def lengths(self) -> Any:
        """A tensor. It is the device's, zeros and all, only if the copy is still on its way."""
        if self._copy is not None and not has_passed(self._copy.event):
            return self._counts
        counts = self._counts if self._copy is None else self._copy.tensor
        return counts[counts > 0] if counts.is_cpu else counts
