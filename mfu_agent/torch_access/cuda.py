"""Times the GPU and copies its tensors, without ever waiting for it."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any, NamedTuple


def is_capturing() -> bool:
    """Whether the user is capturing a CUDA graph, which any copy or poll of ours would ruin."""
    return bool(sys.modules["torch"].cuda.is_current_stream_capturing())


def has_passed(event: Any) -> bool:
    return not is_capturing() and bool(event.query())


def mark_stream(device: Any, *, only_if_busy: bool = False) -> Any:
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


def spare_bytes(device: int | None) -> int:
    """The allocator gives this much of its cache back before it fails."""
    cuda: Any = sys.modules.get("torch.cuda")
    if device is None or not hasattr(cuda, "memory_stats"):
        return 0
    sizes = cuda.memory_stats(device)
    spare = sizes.get("reserved_bytes.all.current", 0) - sizes.get("allocated_bytes.all.peak", 0)
    return int(max(spare, 0))


class GpuSpan(NamedTuple):
    """A stretch of the GPU's own timeline, which the host runs ahead of, between two marks."""

    start: Any = None
    end: Any = None

    def has_ended(self) -> bool:
        return self.start is None or self.end is None or has_passed(self.end)

    def seconds(self, host_seconds: float) -> float:
        """Only once it has ended. Where a mark is missing, the host's time stands in."""
        if self.start is None or self.end is None:
            return host_seconds
        milliseconds: float = self.start.elapsed_time(self.end)
        return max(milliseconds / 1000, 0.0)


def find_training_graph(module: Any) -> Any:
    """The `forward` that `make_graphed_callables` gave the module, if it replays in training."""
    forward = vars(module).get("forward")
    names = forward.__code__.co_freevars if type(forward) is FunctionType else ()
    cells = dict(zip(names, getattr(forward, "__closure__", None) or (), strict=False))
    mode = cells.get("graph_training_state")  # In torch's function, and in Transformer Engine's.
    return forward if mode is not None and mode.cell_contents else None


def multiply_scaled(left: Any, right: Any, scale: Any) -> Any:
    """A product of FP8 or FP4 matrices."""
    torch = sys.modules["torch"]
    return torch._scaled_mm(left, right, scale_a=scale, scale_b=scale, out_dtype=torch.bfloat16)


class HostCopy:
    """A CUDA tensor on its way to the host. `tensor` may be read once `event` has passed."""

    def __init__(self, tensor: Any) -> None:
        cuda = sys.modules["torch"].cuda
        self.tensor = tensor.detach().to("cpu", non_blocking=True)
        self.event = cuda.Event()
        self.event.record(cuda.current_stream(tensor.device))
