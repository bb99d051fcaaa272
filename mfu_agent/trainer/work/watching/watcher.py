"""Collects the calls that a step makes to its models, and has some steps observed."""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic
from typing import Any
from weakref import ref

from mfu_agent.flops.sources import unwrap_model
from mfu_agent.safety.guard import contained
from mfu_agent.torch_access.autograd import NO_BACKWARD, ThreadState
from mfu_agent.torch_access.compiler import is_compiled, is_compiled_in_place, run_uncompiled
from mfu_agent.torch_access.dispatch_mode import remove_stopped_modes
from mfu_agent.torch_access.entries import argument_names, find_entries, would_be_traced
from mfu_agent.torch_access.hooks import Listener, Tap, is_inside_own_call
from mfu_agent.torch_access.modules import COMPILED_CHILD, classes
from mfu_agent.trainer.work.inputs.call_reader import CallReader
from mfu_agent.trainer.work.inputs.calls import Call
from mfu_agent.trainer.work.observing.observer import Observer
from mfu_agent.trainer.work.observing.weights import TrainedWeights
from mfu_agent.trainer.work.watching.watched_step import WatchedStep

_MAX_CALLS = 20_000  # In one step. More are a loop that has stopped reporting steps.
_PROBATION_STEPS = 16  # The hooks on a model's parts come off if so many steps have not used them.
_forks = 0  # That lie between this process and the one that imported this.


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


class ModelWatcher:
    """It keeps no model alive. Calls inside a phase, and evaluation, are not a step's."""

    def __init__(
        self, models: list[Any], with_parts: bool, is_familiar: Callable[[Call], bool]
    ) -> None:
        """A step is observed if its first call is not familiar."""
        self.observer = Observer(ends_with_backward=not models)
        self.reads_labels = True
        self.on_training: Callable[[], None] | None = None  # Is told of such a call in a pause.
        self._is_familiar, self._torch = is_familiar, ThreadState()
        self._trained = [TrainedWeights(model) for model in models]
        self._models = [ref(model) for model in models]
        self._taps: dict[int, tuple[Tap, Listener]] = {}
        self._calls: list[Call] = []
        self._aids: dict[int, float] = {}  # When each call without gradients began, by its place.
        self.first_call_at: float | None = None  # This step's first call with gradients.
        self._latest = WatchedStep([], (), None, None, [], False)
        self._latest_fields: tuple[Any, ...] = ()
        self._is_replayed = False  # This step's calls were made earlier.
        self._state: tuple[bytes, ...] | None = None
        self._open: tuple[int, bool] | None = None  # The running module's id; is it evaluated?
        self._pauses = self._missed_steps = self._inner_calls = 0
        self._nodes, self._node_mark = 0, self._torch.count_nodes()
        self._forks = _forks
        self._models_alone_steps = 0  # In a row, in which no part of a model was called directly.
        self._part_ids: set[int] = set()  # Of the tapped modules that are parts of a model.
        self._thread: int | None = None
        self._hook(with_parts)
        self._stop_awaiting_compile: Callable[[], object] = int
        if any(map(would_be_traced, models)):
            hooks = sys.modules["torch.nn.modules.module"]
            run_uncompiled(ModelWatcher._see_child.__code__)
            handle = hooks.register_module_module_registration_hook(self._see_child)
            self._stop_awaiting_compile = handle.remove

    def trained(self) -> tuple[bytes, ...]:
        """Which parameters are trained in this step."""
        if self._state is None:
            self._state = tuple(map(TrainedWeights.read, self._trained))
        return self._state

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            self._count_nodes()
            self.observer.pause()

    def resume(self) -> None:
        if self._pauses == 1:
            self._node_mark = self._torch.count_nodes()
            self.observer.resume()
        self._pauses = max(self._pauses - 1, 0)

    def count_calls(self) -> int:
        return len(self._calls)

    def take_calls(self, since: int) -> list[Call]:
        """The calls that a CUDA graph has captured. They run only when it is replayed."""
        captured, self._calls[since:] = self._calls[since:], []
        self._aids = {place: at for place, at in self._aids.items() if place < since}
        return captured

    def replay(self, calls: list[Call] | None = None) -> None:
        """With no calls given, a step that has none of its own repeats those of the last."""
        if calls is None:
            calls = [] if self._calls else self._latest.calls
        if calls and not self._pauses and self._open is None:
            self._calls += calls
            self._is_replayed, self.first_call_at = True, self.first_call_at or monotonic()

    def end_step(self, began_at: float | None) -> WatchedStep:
        """What a model computed without gradients before `began_at` was not part of the step."""
        mark, self._node_mark = self._node_mark, self._torch.count_nodes()
        nodes, observer = self._nodes + self._node_mark - mark, self.observer
        calls, trained = self._calls, self._state or self.trained()
        observer.end_step()
        is_unusual = (
            self._aids or self._is_replayed or observer.is_observing or observer.has_compiled
        )
        fields: tuple[Any, ...]
        if 0 < len(calls) < _MAX_CALLS and not is_unusual:
            is_slowed = self._latest.observation is not None
            fields = calls, trained, nodes / len(calls), None, [], is_slowed
        else:
            fields = self._end_unusual_step(trained, nodes, began_at)
        self._calls, self._thread = [], get_ident()
        self._nodes = self._pauses = self._inner_calls = 0
        self._state = self._open = self.first_call_at = None
        if self._part_ids:
            self._unhook_unused_parts(calls)
        elif self._models_alone_steps == _PROBATION_STEPS and fields[2] != self._latest.nodes:
            self._models_alone_steps += 1  # The loop has taken another path, so they stay on.
            self._hook(with_parts=True)
        if fields != self._latest_fields:
            self._latest, self._latest_fields = WatchedStep(*fields), fields
        return self._latest

    def _end_unusual_step(
        self, trained: tuple[bytes, ...], nodes: int, began_at: float | None
    ) -> tuple[Any, ...]:
        """The fields of a WatchedStep that was observed, compiled or replayed, or had odd calls."""
        calls = seen = self._calls if len(self._calls) < _MAX_CALLS else []
        observer, aids, self._aids = self.observer, self._aids, {}
        # The step began no later than its first call with gradients, whatever `dt` says.
        began_at = min(began_at, self.first_call_at) if began_at and self.first_call_at else None
        is_slowed = observer.is_observing or self._latest.observation is not None
        observation = observer.finish(began_at or -inf)
        has_compiled, observer.has_compiled = observer.has_compiled, False
        is_replayed, self._is_replayed = self._is_replayed, False
        if (
            is_replayed
            and observation
            and (observation.log.has_unknown_graph or not observation.products)
        ):
            observation = None  # It saw none of the replayed work.
        if not seen and (nodes or has_compiled):
            self._look_further()
        if aids and began_at is not None:
            calls = [call for at, call in enumerate(seen) if aids.get(at, began_at) >= began_at]
        return (
            calls,
            trained,
            None if has_compiled or is_replayed else nodes / max(len(seen) - len(aids), 1),
            observation,
            calls[: max(observation.call_count - len(seen) + len(calls), 0)] if observation else [],
            is_slowed,
        )

    def close(self) -> None:
        self._stop_awaiting_compile()
        self.observer.close()
        for tap, listener in self._taps.values():
            tap.close(listener)
        self._taps = {}

    def _hook(self, with_parts: bool) -> None:
        for number, reference in enumerate(self._models):
            if (model := reference()) is None:
                continue
            config = getattr(unwrap_model(model), "config", None)
            has_decoder = getattr(config, "is_encoder_decoder", False) is True
            for path, module in find_entries(model, with_parts):
                if id(module) not in self._taps:
                    reader = CallReader(number, path, argument_names(module), has_decoder)
                    before = partial(self._before, reader)
                    self._taps[id(module)] = Tap.listen(module, before, self._after), before
                    if path and with_parts and not self._models_alone_steps:
                        self._part_ids.add(id(module))

    def _see_child(self, parent: Any, name: str, child: Any) -> None:
        """Moves our hooks to torch.compile's wrapper, where they leave the graph as it is."""
        if name == COMPILED_CHILD and id(child) in self._taps:
            with contained("hooking a compiled model"):
                if "OptimizedModule" in classes(parent, "torch"):
                    tap, listener = self._taps.pop(id(child))
                    tap.close(listener)
                    moved = Tap.listen(parent, listener, self._after)
                    self._taps[id(parent)] = moved, listener

    def _unhook_compiled_parts(self, module: Any) -> None:
        """A module that was compiled in place is about to have the hooks inside it traced."""
        if is_compiled_in_place(module):
            for key in self._taps.keys() & {id(one) for one in module.modules()} - {id(module)}:
                tap, listener = self._taps.pop(key)
                tap.close(listener)

    def _unhook_unused_parts(self, calls: list[Call]) -> None:
        """A hook makes torch call a module in a slower way."""
        if any(call.entry for call in calls):
            self._part_ids = set()
        self._models_alone_steps = self._models_alone_steps + 1 if calls and self._part_ids else 0
        if self._models_alone_steps == _PROBATION_STEPS:
            for key in self._part_ids & self._taps.keys():
                tap, listener = self._taps.pop(key)
                tap.close(listener)
            self._part_ids = set()

    def _look_further(self) -> None:
        """The loop calls the model's parts. Those of a compiled model are left alone."""
        self._missed_steps += 1
        if self._missed_steps == 1:
            models = [model for reference in self._models if (model := reference()) is not None]
            self._hook(with_parts=not any(is_compiled((model,)) for model in models))

    def _before(
        self, reader: CallReader, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if self._open is not None and self._open[0] != id(module):
            return  # A part of the model that is running.
        torch = self._torch
        if torch.count_modes():
            remove_stopped_modes()
        if self._thread not in (None, get_ident()) or torch.backward_task() != NO_BACKWARD:
            return  # Another thread's call, or recomputation.
        if self._forks != _forks or torch.find_jit_trace():
            return  # A loader's worker, or an export.
        if self._open is not None:
            if is_inside_own_call(module):
                self._inner_calls += 1  # As when DDP calls a LightningModule's `training_step`.
                return
            self._inner_calls = 0
            self._after(module)  # Its last call raised.
        has_grad = torch.has_gradients()
        if self._pauses:
            if has_grad and module.training and self.on_training:
                self.on_training()
            if self._pauses:
                return
        is_evaluated = not (has_grad or module.training or self._is_aid(reader))
        self._open = id(module), is_evaluated
        if is_evaluated:
            return self.pause()
        calls, observer, trained = self._calls, self.observer, self.trained()
        if len(calls) >= _MAX_CALLS:
            return observer.cancel()
        call = reader.read(args, kwargs, has_grad and any(trained[reader.model]), self.reads_labels)
        if not calls:
            earlier = self._latest.calls if self._latest.trained == trained else None
            is_as_before = earlier and (earlier[0] == call or earlier[0].has_shapes_of(call))
            if not (is_as_before or observer.is_observing or self._is_familiar(call)):
                observer.start(is_from_start=False)
            if self._thread is None:
                self._nodes, self._node_mark = 0, self._torch.count_nodes()
                observer.compiles.attach()
                self._stop_awaiting_compile()
                self._unhook_compiled_parts(module)
        if observer.is_observing:
            observer.see_call()
        if not call.has_gradients:
            self._aids[len(calls)] = monotonic()
        elif self.first_call_at is None:
            self.first_call_at = monotonic()
        calls.append(call)

    def _is_aid(self, reader: CallReader) -> bool:
        """A second model, or a part of the first, often runs in eval mode inside a step."""
        model = self._models[reader.model]()
        return reader.model > 0 or (bool(reader.entry) and model is not None and model.training)

    def _after(self, module: Any) -> None:
        if self._open is None or self._open[0] != id(module):
            return
        if self._inner_calls:
            self._inner_calls -= 1
        else:
            (_, was_evaluated), self._open = self._open, None
            if self.observer.is_observing:
                self.observer.end_call()
            if was_evaluated:
                self.resume()

    def _count_nodes(self) -> None:
        now = self._torch.count_nodes()
        self._nodes, self._node_mark = self._nodes + now - self._node_mark, now
