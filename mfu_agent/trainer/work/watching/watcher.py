"""Collects the calls that a step makes to its models, and has some steps observed."""

from __future__ import annotations

import os
from _thread import get_ident
from collections.abc import Callable, Mapping
from math import inf
from time import monotonic
from typing import Any
from weakref import ref

from mfu_agent.torch_access.autograd import NO_BACKWARD, ThreadState
from mfu_agent.torch_access.dispatch_mode import remove_stopped_modes
from mfu_agent.torch_access.hooks import Tap, has_pre_hooks, is_inside_own_call
from mfu_agent.trainer.work.inputs.call_reader import CallReader
from mfu_agent.trainer.work.inputs.calls import Call
from mfu_agent.trainer.work.observing.observer import Observer
from mfu_agent.trainer.work.observing.weights import TrainedWeights
from mfu_agent.trainer.work.watching.taps import ModelTaps
from mfu_agent.trainer.work.watching.watched_step import (
    Documents,
    StepReading,
    WatchedStep,
    join_documents,
)

_MAX_CALLS = 20_000  # In one step. More are a loop that has stopped reporting steps.
# Reading each weight's flag is a large part of our cost. After so many equal steps, a reading
# stands for this long, or until a step makes other autograd nodes, as it does after most freezes.
_STEADY_STEPS, _FLAGS_SECONDS = 64, 0.1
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
        self._trained = TrainedWeights(models)
        self._models = [ref(model) for model in models]
        self._calls: list[Call] = []
        self._documents: Documents = {}
        self._aids: dict[int, float] = {}  # When each call without gradients began, by its place.
        self.first_call_at: float | None = None  # This step's first call with gradients.
        self._latest = WatchedStep([], (), None, None, [], False)
        self._latest_documents: Documents = {}
        self._latest_fields: tuple[Any, ...] = ()
        self._is_replayed = False  # This step's calls were made earlier.
        self._state: tuple[bytes, ...] | None = None
        self._is_steady = False  # This step goes by the state that an earlier one read.
        self._state_expires_at, self._steady_from = 0.0, _STEADY_STEPS
        self._open: tuple[int, bool] | None = None  # The running module's id; is it evaluated?
        self._pauses = self._inner_calls = 0
        self._nodes, self._node_mark = 0, self._torch.count_nodes()
        self._forks = _forks
        self._thread: int | None = None
        self.taps = ModelTaps(models, with_parts, self._before, self._after)

    def trained(self) -> tuple[bytes, ...]:
        """Which parameters are trained in this step."""
        if self._state is None:
            self._state = self._trained.read()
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

    def take_batch(self, reader: CallReader, inputs: Mapping[str, Any]) -> bool:
        """Stands in for the hooks that are suspended. False if this call needs them after all."""
        trained = self._state = self._state or self._trained.read()
        call, documents = reader.read((), inputs, True, self.reads_labels)
        is_text = call.tokens is not None and not call.has_other_inputs
        is_usual = is_text and trained == self._latest.trained and not self.observer.is_observing
        if not is_usual or self._pauses or has_pre_hooks(self._models[0]()):
            self.taps.resume()
            return False
        if documents is not None:
            self._documents[len(self._calls)] = documents
        self._calls.append(call)
        if Tap.timer is not None:
            Tap.timer.begin_call()
        return True

    def count_calls(self) -> int:
        return len(self._calls)

    def take_calls(self, since: int) -> list[Call]:
        """The calls that a CUDA graph has captured. They run only when it is replayed."""
        self._join_documents()
        captured, self._calls[since:] = self._calls[since:], []
        self._aids = {place: at for place, at in self._aids.items() if place < since}
        return captured

    def replay(self, calls: list[Call] | None = None) -> None:
        """With no calls given, a step that has none of its own repeats those of the last."""
        if calls is None:
            latest = self._latest.with_documents(self._latest_documents)
            calls = [] if self._calls else latest.calls
        if calls and not self._pauses and self._open is None:
            self._calls += calls
            self._is_replayed, self.first_call_at = True, self.first_call_at or monotonic()

    def end_step(self, began_at: float | None) -> StepReading:
        """What a model computed without gradients before `began_at` was not part of the step."""
        mark, self._node_mark = self._node_mark, self._torch.count_nodes()
        nodes, observer = self._nodes + self._node_mark - mark, self.observer
        calls, usual_nodes = self._calls, self._latest.nodes
        if not calls or nodes / len(calls) != usual_nodes:
            calls = self._doubt_step(nodes)
        trained = self._state or self.trained()
        observer.steps += 1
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
        self._open = self.first_call_at = None
        if fields != self._latest_fields:
            observer.compiles.attach()  # A compile that was missed has changed the nodes.
            if fields[2] != usual_nodes:
                self.taps.see_new_path()
            self._latest, self._latest_fields = WatchedStep(*fields), fields
            self._steady_from = observer.steps + _STEADY_STEPS
        now = monotonic()
        self._is_steady = observer.steps > self._steady_from and now < self._state_expires_at
        if not self._is_steady:
            self._state, self._state_expires_at = None, now + _FLAGS_SECONDS
        if self.taps.part_ids:
            self.taps.unhook_unused_parts(calls)
        self._latest_documents, self._documents = self._documents, {}
        return self._latest, self._latest_documents

    def _doubt_step(self, nodes: int) -> list[Call]:
        """For a step with other nodes than the last. Returns its calls, if they can be all."""
        if self._is_steady:
            self._state = None
        usual_nodes = self._latest.nodes
        # With the hooks off, only its nodes show that a callback has run the model too.
        has_more_calls = usual_nodes and nodes / usual_nodes > len(self._calls) + 0.5
        if self.taps.batch_reader and has_more_calls and self.trained() == self._latest.trained:
            self._calls, self._documents = [], {}
        return self._calls

    def _end_unusual_step(
        self, trained: tuple[bytes, ...], nodes: int, began_at: float | None
    ) -> tuple[Any, ...]:
        """The fields of a WatchedStep that was observed, compiled or replayed, or had odd calls."""
        self._join_documents()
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
            self.taps.see_missed_step()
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

    def _join_documents(self) -> None:
        """Is called before calls leave their places."""
        self._calls, self._documents = join_documents(self._calls, self._documents), {}

    def close(self) -> None:
        self.observer.close()
        self.taps.close()

    def _before(
        self, reader: CallReader, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if self._open is not None and self._open[0] != id(module):
            return  # A part of the model that is running.
        torch = self._torch
        if not self._is_steady and torch.count_modes():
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
        calls, observer = self._calls, self.observer
        trained = self._state = self._state or self._trained.read()
        if len(calls) >= _MAX_CALLS:
            return observer.cancel()
        is_trained = has_grad and 1 in trained[reader.model]
        call, documents = reader.read(args, kwargs, is_trained, self.reads_labels)
        if not calls:
            earlier = self._latest.calls if self._latest.trained == trained else None
            is_as_before = earlier and (earlier[0] == call or earlier[0].has_shapes_of(call))
            if not (is_as_before or observer.is_observing or self._is_familiar(call)):
                observer.start(is_from_start=False)
            if self._thread is None:
                self._nodes, self._node_mark = 0, self._torch.count_nodes()
                observer.compiles.attach()
                self.taps.see_first_call(module)
        if observer.is_observing:
            observer.see_call()
        if not call.has_gradients:
            self._aids[len(calls)] = monotonic()
        elif self.first_call_at is None:
            self.first_call_at = monotonic()
        if documents is not None:
            self._documents[len(calls)] = documents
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
