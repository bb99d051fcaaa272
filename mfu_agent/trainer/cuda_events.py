"""Copies tensors and polls events without ever waiting for the GPU."""

from __future__ import annotations

import sys
from typing import Any


def is_capturing() -> bool:
    """Whether the user is capturing a CUDA graph, which any copy or poll of ours would ruin."""
    return bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def has_passed(event: Any) -> bool:
    return not is_capturing() and bool(event.query())


def mark_stream(device: int | None, *, only_if_busy: bool) -> Any:
    """An event that will tell when the GPU reached this point of the loop, or None."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized() or is_capturing():
        return None
    stream = cuda.current_stream(device)
    if only_if_busy and getattr(stream, "query", bool)():
        return None
    event = cuda.Event(enable_timing=True)
    event.record(stream)
    return event


class HostCopy:
    """A CUDA tensor on its way to the host. `tensor` may be read once `event` has passed."""

    def __init__(self, tensor: Any) -> None:
        cuda = sys.modules["torch"].cuda
        self.tensor = tensor.detach().to("cpu", non_blocking=True)
        self.event = cuda.Event()
        self.event.record(cuda.current_stream(tensor.device))
