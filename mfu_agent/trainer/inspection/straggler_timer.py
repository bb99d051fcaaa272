"""Times one module that holds no collective, so that a slow rank shows among equal step times."""

from __future__ import annotations

import sys
from itertools import pairwise
from time import perf_counter

from mfu_agent.trainer.frameworks import megatron
from mfu_agent.trainer.guard import warn_job
from mfu_agent.trainer.inspection.hooks import Watch
from mfu_agent.trainer.inspection.modules import Chunks, classes, is_compiled, walk

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CALLS_PER_SAMPLE = 3  # The median of a few microbatches, so that one hiccup names nobody.
_MAX_IDLE_SURVEYS = 3


class _UnsafeError(Exception):
    """Says why no module of this model can be timed."""


class _Call:
    """One forward pass. On a GPU it is timed by events, which are only ever polled."""

    def __init__(self, tensor: Any, work: float, offsets: Any) -> None:
        self._work, self._offsets = work, None
        if offsets is not None:  # It has arrived by the time the end event has.
            self._offsets = offsets.detach().to("cpu", non_blocking=True, copy=True)
        self._stream = (
            sys.modules["torch"].cuda.current_stream(tensor.device) if tensor.is_cuda else None
        )
        self._end: Any = None
        self._start = self._now()

    def _now(self) -> Any:
        if self._stream is None:
            return perf_counter()
        event = sys.modules["torch"].cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def stop(self) -> None:
        self._end = self._now()

    def is_done(self) -> bool:
        return self._stream is None or bool(self._end.query())

    def read(self) -> tuple[float, float]:
        work = self._work
        if self._offsets is not None:
            ends = self._offsets.flatten().tolist()
            work *= sum((end - start) ** 2 for start, end in pairwise(ends))
        if self._stream is None:
            return self._end - self._start, work
        return self._start.elapsed_time(self._end) / 1000, work


class Probe:
    """Its hooks are on the model from one survey until a few calls have been timed."""

    def __init__(self, chunks: list[Any], model_parallel_size: int) -> None:
        self._choices: list[tuple[Chunks, bool]] = []  # (lineage, whether it is attention)
        self._watch: Watch | None = None
        self._running: _Call | None = None
        self._calls: list[_Call] = []
        self._idle_surveys = 0
        try:
            self._choices = _choose(chunks, model_parallel_size)
        except _UnsafeError as error:
            self._turn_off(str(error))

    def timings(self) -> list[tuple[float, float]]:
        """A new (seconds, work) sample if one is ready; then the next step is timed."""
        if not self._choices or not all(call.is_done() for call in self._calls):
            return []
        samples = [sample for sample in map(_Call.read, self._calls) if min(sample) > 0]
        self._idle_surveys = self._idle_surveys + 1 if self._watch and not self._calls else 0
        self._calls = []
        self.close()
        lineage = tuple(self._choices[0][0].get())
        if lineage and is_compiled(lineage):
            self._turn_off("the model is compiled, and a hook would make it compile again")
        elif self._idle_surveys >= _MAX_IDLE_SURVEYS:
            self._turn_off("the module to time is never called from Python (a CUDA graph?)")
        elif lineage:
            self._watch = Watch(lineage[-1], self._before, self._after)
        samples.sort(key=lambda sample: sample[0] / sample[1])
        return samples[(len(samples) - 1) // 2 :][:1]

    def close(self) -> None:
        if self._watch is not None:
            self._watch.remove()
        self._watch = self._running = None

    def _turn_off(self, why: str) -> None:
        self._choices = []
        warn_job("straggler", f"The straggler timer stays off: {why}.")

    def _before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running = None
        torch = sys.modules["torch"]
        first = next(iter((*args, *kwargs.values())), None)
        if not module.training or not isinstance(first, torch.Tensor):
            return
        if first.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        packing = kwargs.get("packed_seq_params")
        offsets = getattr(packing, "cu_seqlens_q", None)
        if not self._choices[0][1]:
            self._running = _Call(first, first.numel(), None)
        elif offsets is None:  # Queries are [sequence, batch, heads, width].
            self._running = _Call(first, first.numel() * first.shape[0], None)
        elif len(self._choices) > 1:  # A linear's speed does not vary with documents' lengths.
            del self._choices[0]
            self.close()
        else:  # Queries are [tokens, heads, width].
            self._running = _Call(first, first.numel() / max(first.shape[0], 1), offsets)

    def _after(self, *_: Any) -> None:
        call, self._running = self._running, None
        if call is not None:
            call.stop()
            self._calls.append(call)
            if len(self._calls) >= CALLS_PER_SAMPLE:
                self.close()


def _choose(chunks: list[Any], model_parallel_size: int) -> list[tuple[Chunks, bool]]:
    """What to time, best first. All ranks of a stage choose alike."""
    if not chunks:
        raise _UnsafeError("it needs the model itself, so pass the module to mfu_agent.init")
    if megatron.core_model(chunks) is not None:
        return _choose_in_megatron(chunks)
    if model_parallel_size > 1:
        raise _UnsafeError("outside Megatron, any module of a split model may hold a collective")
    linears = [
        (any(name.isdigit() for name in path), _linear_size(lineage[-1]), lineage)
        for path, lineage in walk(chunks)
        if _linear_size(lineage[-1]) and "experts" not in path
    ]
    if not linears:
        raise _UnsafeError("the model has no linear layer")
    lineage = max(linears, key=lambda linear: linear[:2])[2]
    if "DataParallel" in classes(lineage[0], "torch"):
        raise _UnsafeError("nn.DataParallel runs several GPUs in one rank")
    return [(Chunks(lineage), False)]


def _linear_size(module: Any) -> int:
    if "Conv1D" in classes(module, "transformers"):
        return int(module.weight.numel())
    if "NonDynamicallyQuantizableLinear" in classes(module, "torch"):
        return 0  # nn.MultiheadAttention uses its weight, and never calls it.
    sizes = getattr(module, "in_features", None), getattr(module, "out_features", None)
    return sizes[0] * sizes[1] if isinstance(sizes[0], int) and isinstance(sizes[1], int) else 0


def _choose_in_megatron(chunks: list[Any]) -> list[tuple[Chunks, bool]]:
    config = megatron.settings(chunks)
    if megatron.uses_cuda_graphs(config):
        raise _UnsafeError("Megatron is set to use CUDA graphs, whose replays call no hook")
    names = []
    # Context parallelism exchanges keys inside attention; a window makes its work no square.
    if getattr(config, "context_parallel_size", 1) == 1 and not getattr(config, "window_size", 0):
        names.append("core_attention")
    # A column-parallel product has no collective going forward, unless it gathers an operand.
    gathers_weights = (getattr(config, "gtp_weight_remat_size", None) or 1) > 1
    if not getattr(config, "sequence_parallel", False) and not gathers_weights:
        names += ["linear_qkv", "linear_kv_up_proj", "in_proj"]
    found: dict[str, Any] = {}
    for path, lineage in walk(chunks):
        if path and path[-1] in names:
            found.setdefault(path[-1], lineage)
    if not found:
        raise _UnsafeError("under this layout, every large module of the stage holds a collective")
    return [(Chunks(found[name]), name == "core_attention") for name in names if name in found]
