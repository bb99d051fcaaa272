"""Collects the calls that a step makes to its models, and has some steps recorded."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable, Mapping
from functools import partial
from os import getpid
from time import monotonic
from typing import Any, NamedTuple
from weakref import ref

from mfu_agent.flops.sources import unwrap_model
from mfu_agent.trainer.counting import taps
from mfu_agent.trainer.counting.calls import Call, CallReader, counted_calls
from mfu_agent.trainer.counting.documents import KnownCounts
from mfu_agent.trainer.counting.recording.observer import Observer, Recording
from mfu_agent.trainer.counting.weights import TrainedWeights
from mfu_agent.trainer.inspection.hooks import Listener
from mfu_agent.trainer.inspection.modules import is_compiled

_MAX_CALLS = 20_000  # In one step. More are a loop that has stopped reporting steps.


class WatchedStep(NamedTuple):
    calls: list[Call]
    trained: tuple[bytes, ...]  # Which parameters of each model were trained.
    nodes: float | None  # The autograd nodes made for each call. None if the step compiled.
    recording: Recording | None
    recorded_calls: list[Call]
    is_slowed: bool  # It was recorded, or began while the step before it was being read.

    def has_arrived(self) -> bool:
        return all(call.has_arrived() for call in (*self.calls, *self.recorded_calls))

    @property
    def samples(self) -> int:
        return sum(call.samples for call in counted_calls(self.calls))

    @property
    def tokens(self) -> int:
        return sum(call.tokens.tokens for call in counted_calls(self.calls) if call.tokens)

    @property
    def real_tokens(self) -> int:
        return sum(self.lengths())

    def lengths(self) -> list[int]:
        rows = (call.tokens for call in counted_calls(self.calls) if call.tokens)
        return [length for one in rows for length in one.lengths()]

    def with_lengths(self, lengths: list[int]) -> WatchedStep:
        """Gives all the step's documents to the first call of each kind."""
        calls, kinds = [], set()
        for call in self.calls:
            kind = call.model, call.entry, call.has_gradients
            documents = KnownCounts([] if kind in kinds else lengths)
            tokens = call.tokens and call.tokens._replace(documents=documents)
            calls.append(call._replace(tokens=tokens))
            kinds.add(kind)
        return self._replace(calls=calls)


class ModelWatcher:
    """It keeps no model alive. Calls inside a phase, and evaluation, are not a step's."""

    def __init__(
        self, models: list[Any], with_parts: bool, is_familiar: Callable[[Call], bool]
    ) -> None:
        """A step is recorded if its first call is not familiar."""
        self.observer = Observer()
        self.reads_labels = True
        self._is_familiar = is_familiar
        self._trained = [TrainedWeights(model) for model in models]
        self._models = [ref(model) for model in models]
        self._taps: dict[int, tuple[taps.Tap, Listener]] = {}
        self._calls: list[Call] = []
        self._state: tuple[bytes, ...] | None = None
        self._open: tuple[int, bool] | None = None  # The running module's id; is it evaluated?
        self._pauses = self._missed_steps = 0
        self._nodes, self._node_mark = 0, _node_count()
        self._was_recorded = False
        self._process = getpid()
        self._thread: int | None = None
        self._hook(with_parts)

    @property
    def first_call_at(self) -> float | None:
        """When the current step first called a model with gradients."""
        return next((call.began_at for call in self._calls if call.has_gradients), None)

    def trained(self) -> tuple[bytes, ...]:
        """Which parameters are trained in this step."""
        if self._state is None:
            self._state = tuple(weights.read() for weights in self._trained)
        return self._state

    def see_call(self, module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """For a call that had already begun when its hook was added."""
        if id(module) in self._taps:
            self._taps[id(module)][1](module, args, dict(kwargs))

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            self._count_nodes()
            self.observer.pause()

    def resume(self) -> None:
        if self._pauses == 1:
            self._node_mark = _node_count()
            self.observer.resume()
        self._pauses = max(self._pauses - 1, 0)

    def end_step(self, began_at: float | None) -> WatchedStep:
        """What a model computed without gradients before `began_at` was not part of the step."""
        self._count_nodes()
        nodes, trained = self._nodes, self.trained()
        seen = self._calls if len(self._calls) < _MAX_CALLS else []
        self._calls, self._nodes, self._state, self._open, self._pauses = [], 0, None, None, 0
        self._thread = get_ident()
        recording = self.observer.finish(len(seen))
        has_compiled, self.observer.has_compiled = self.observer.has_compiled, False
        self.observer.follow_compiles()
        if not seen and (nodes or has_compiled):
            self._look_further()
        calls = [c for c in seen if c.has_gradients or began_at is None or c.began_at >= began_at]
        per_call = nodes / (sum(call.has_gradients for call in calls) or 1)
        recorded = seen[: recording.call_count] if recording else []
        is_slowed, self._was_recorded = bool(recording) or self._was_recorded, bool(recording)
        known_nodes = None if has_compiled else per_call
        return WatchedStep(calls, trained, known_nodes, recording, recorded, is_slowed)

    def close(self) -> None:
        self.observer.close()
        for tap, listener in self._taps.values():
            tap.close(listener)
        self._taps = {}

    def _hook(self, with_parts: bool, with_wrappers: bool = False) -> None:
        for number, reference in enumerate(self._models):
            if (model := reference()) is None:
                continue
            entries = taps.find_entries(model, with_parts)
            if with_wrappers:
                entries += [("", wrapper) for wrapper in taps.find_compiled_wrappers(model)]
            config = getattr(unwrap_model(model), "config", None)
            has_decoder = getattr(config, "is_encoder_decoder", False) is True
            for path, module in entries:
                if id(module) not in self._taps:
                    reader = CallReader(number, path, taps.argument_names(module), has_decoder)
                    before = partial(self._before, reader)
                    self._taps[id(module)] = taps.Tap.listen(module, before, self._after), before

    def _look_further(self) -> None:
        """The loop calls the model's parts, or a compiled wrapper that swallows our hook."""
        self._missed_steps += 1
        if self._missed_steps == 1:
            models = [model for reference in self._models if (model := reference()) is not None]
            has_graph = any(is_compiled((model,)) for model in models)
            self._hook(with_parts=not has_graph, with_wrappers=has_graph)

    def _before(
        self, reader: CallReader, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        torch = sys.modules["torch"]
        if self._thread not in (None, get_ident()) or torch._C._current_graph_task_id() != -1:
            return  # Another thread's call, or recomputation.
        if self._process != getpid() or torch._C._get_tracing_state():
            return  # A loader's worker, or an export.
        if self._open is not None and self._open[0] == id(module):
            self._after(module)  # Its last call raised.
        if self._open is not None or self._pauses:
            return
        is_trained, has_grad = any(self.trained()[reader.model]), torch.is_grad_enabled()
        is_evaluated = not (has_grad or module.training or self._is_aid(reader))
        self._open = id(module), is_evaluated
        if is_evaluated:
            self._state = self._state if self._calls else None
            return self.pause()
        if len(self._calls) >= _MAX_CALLS:
            return self.observer.cancel()
        call = reader.read(args, kwargs, is_trained and has_grad, monotonic(), self.reads_labels)
        if not self._calls and not self.observer.is_recording and not self._is_familiar(call):
            self.observer.start(is_from_start=False)
        if self._thread is None and not self._calls:
            self._nodes, self._node_mark = 0, _node_count()
        self.observer.see_call(len(self._calls))
        self._calls.append(call)

    def _is_aid(self, reader: CallReader) -> bool:
        """A second model, or a part of the first, often runs in eval mode inside a step."""
        model = self._models[reader.model]()
        return reader.model > 0 or (bool(reader.entry) and model is not None and model.training)

    def _after(self, module: Any) -> None:
        if self._open is not None and self._open[0] == id(module):
            (_, was_evaluated), self._open = self._open, None
            self.observer.end_call()
            if was_evaluated:
                self.resume()

    def _count_nodes(self) -> None:
        now = _node_count()
        self._nodes, self._node_mark = self._nodes + now - self._node_mark, now


def _node_count() -> int:
    return int(getattr(sys.modules["torch"]._C._autograd, "_get_sequence_nr", int)())
