"""Follows any PyTorch loop, plain or under accelerate, through its optimizers' steps."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from mfu_agent.integrations.idle import IDLE_WATCH
from mfu_agent.integrations.pytorch.dtensor import DTensorJob
from mfu_agent.integrations.pytorch.evaluations import Evaluations
from mfu_agent.integrations.pytorch.graphs import Graphs
from mfu_agent.integrations.pytorch.hand_updates import HandUpdates
from mfu_agent.integrations.pytorch.rounds import OptimizerRounds
from mfu_agent.integrations.pytorch.updates import Updates
from mfu_agent.safety.guard import guarded
from mfu_agent.safety.patches import STEPS
from mfu_agent.torch_access.autograd import NO_BACKWARD, backward_task
from mfu_agent.torch_access.compiler import is_compiled
from mfu_agent.torch_access.distributed import exchanges_in_backward
from mfu_agent.torch_access.hooks import HiddenHooks
from mfu_agent.torch_access.live_modules import LIVE_MODULES
from mfu_agent.torch_access.modules import WeakModules, weights_in, weights_of
from mfu_agent.torch_access.pipelining import Schedule, read_schedule
from mfu_agent.trainer.job.framework import surroundings
from mfu_agent.trainer.job.options import is_under_run
from mfu_agent.trainer.steps.lifecycle import LIFECYCLE
from mfu_agent.trainer.steps.sources import FROM_OPTIMIZERS
from mfu_agent.trainer.steps.step_source import StepSource

if TYPE_CHECKING:
    from mfu_agent.trainer.work.watching.watcher import ModelWatcher

_MAX_EARLIER_RUNS = 8  # That a process can go back to.


class _Succession(NamedTuple):
    """A new model has an optimizer, and the old one has not yet been seen to stop."""

    old_rounds: OptimizerRounds
    hooks: list[HiddenHooks]  # On the old model. A call shows that the two are trained together.
    since: float


class OptimizerSteps(StepSource, DTensorJob):
    """The model is whatever owns the optimizers' weights, and its input gives the tokens.

    A new model with a new optimizer begins a new run, once the old one has stopped.
    """

    reported_scope = "replica"
    precedence = FROM_OPTIMIZERS

    def __init__(self) -> None:
        self.updates, self.graphs = Updates(self.see_step), Graphs(self._watcher, self.see_step)
        self._hand_updates: HandUpdates | None = None  # While there is no optimizer.
        self._rounds = OptimizerRounds()
        self._succession: _Succession | None = None
        self._earlier_rounds: list[OptimizerRounds] = []  # Of runs whose optimizers still exist.
        self._takes_turns = False  # A model that seemed to have stopped has stepped again.
        self._chunks = WeakModules()
        self._weight_ids: set[int] = set()  # Of the chunks.
        self._evaluations = Evaluations(self._watcher)
        self._schedule: Schedule | None = None
        self._has_stepped = self._is_pipelined = False

    def find_model(self) -> list[Any]:
        return self._chunks.get()

    @property
    def calls_the_model(self) -> bool:  # type: ignore[override]
        """A loop may call `model.encode`, say. A compiled model's parts are left alone."""
        return any(is_compiled((chunk,)) for chunk in self._chunks.get())

    @property
    def shows_training(self) -> bool:  # type: ignore[override]
        """A script that only evaluates may make an optimizer too."""
        return is_under_run()

    def layout(self, chunks: list[Any], world_size: int) -> Any:
        if self._schedule is None:
            return None if self._is_pipelined else super().layout(chunks, world_size)
        of_stage = self.read_meshes(chunks, world_size)
        return of_stage and self._schedule.add_to(of_stage, world_size)

    def microbatches(self) -> int:
        return self._schedule.microbatches if self._schedule else 0

    def give_way(self) -> None:
        """Its patches stay, for any loop that follows the other source's."""
        self._end_succession()
        self._evaluations.close()
        self._end_hand_updates()

    def leave_loop(self) -> None:
        if self._hand_updates is not None:
            self._hand_updates.look(is_last=True)
        self._evaluations.end()
        self._has_stepped = False  # The next step begins with its first call of the model.

    def forget(self) -> None:
        """Nothing follows the optimizers any more."""
        self.give_way()
        self._rounds, self._earlier_rounds, self._has_stepped = OptimizerRounds(), [], False

    def follow_models(self, models: list[Any]) -> None:
        """For models that the user has named. They may be older than any hook of ours."""
        LIVE_MODULES.start()
        LIVE_MODULES.add(models)
        if LIFECYCLE.source in (None, self) and self._may_report() and not self._rounds.known:
            self._set_chunks(models)
            self.attach()

    @guarded
    def see_new_optimizer(self, optimizer: Any) -> None:
        """Is called as one is made, so that the model is known before its first forward pass."""
        if LIFECYCLE.source in (None, self) and self._may_report():
            self._add_optimizer(optimizer)
        if LIFECYCLE.source is None and not LIFECYCLE.has_reported():
            optimizers = [*self._rounds.optimizers(), optimizer]
            LIFECYCLE.offer_model(LIVE_MODULES.find_owners(_weight_ids(optimizers)))

    def _add_optimizer(self, optimizer: Any) -> None:
        self._end_hand_updates()
        if not self._succession and _has_new_model(optimizer):
            self._follow_new_model()
        self._rounds.add(optimizer)
        self._find_model(optimizer)
        self.attach()

    @guarded
    def see_compiled(self, wrapper: Any, *_: Any, **__: Any) -> None:
        """A model that is compiled after its optimizer was made is called through `wrapper`."""
        inside, chunks = set(map(id, wrapper.modules())), self._chunks.get()
        if any(id(chunk) in inside for chunk in chunks):
            outermost = (wrapper if id(chunk) in inside else chunk for chunk in chunks)
            self._chunks = WeakModules(list(dict.fromkeys(outermost)))
            self.job_changed()

    def see_backward(self, *_: Any) -> bool:
        """Returns whether `end_backward` is to be called."""
        if self._hand_updates is not None:
            self._hand_updates.look()  # In case no call of the model was seen.
        self._rounds.see_backward()
        if self._succession:
            self._succession.old_rounds.see_backward()
        for rounds in self._earlier_rounds:
            rounds.see_backward()
        if LIFECYCLE.source is self and LIFECYCLE.queue:
            LIFECYCLE.queue.confirm_first_step()
            if not LIFECYCLE.has_started:
                LIFECYCLE.start()
        if not self._has_stepped:
            IDLE_WATCH.see_backward()
        return not self._rounds.known

    def end_backward(self, _result: Any) -> None:
        """A loop that has no optimizer may update its weights by hand."""
        if self._rounds.known or backward_task() != NO_BACKWARD:
            return
        if any(rounds.known for rounds in self._earlier_rounds):
            return  # The loop may have gone back to one of those.
        updates = self._hand_updates
        if updates is not None and not updates.is_over:
            updates.see_backward()
        elif updates is not None and not updates.has_updated:
            updates.close()  # It stays, so that no other is begun.
        elif LIFECYCLE.source in (None, self) and self._may_report():
            if updates is not None:
                updates.look(is_last=True)
            self._end_hand_updates()
            self._hand_updates = HandUpdates(LIVE_MODULES.outermost(), self._see_hand_update)

    def _see_hand_update(self, models: list[Any], dt: float | None) -> None:
        if models and not self._chunks.holds(models):
            if LIFECYCLE.is_new_model(weights_of(models)):
                LIFECYCLE.begin_experiment(monotonic())
            self._set_chunks(models)
        if self.attach():
            self._evaluations.end()
            self._end_step(dt if self._has_stepped else self._first_step_seconds() or dt)

    def _end_hand_updates(self) -> None:
        updates, self._hand_updates = self._hand_updates, None
        if updates is not None:
            updates.close()

    @guarded
    def see_pipeline_stage(self, *_: Any, **__: Any) -> None:
        self._is_pipelined = True

    @guarded
    def begin_pipeline_set_up(self, schedule: Any) -> None:
        """A schedule runs its stages once to learn their shapes, which is no step's work."""
        if self.is_reporting() and (queue := LIFECYCLE.queue):
            if not (self._schedule and self._schedule.source() is schedule):
                self._schedule = read_schedule(schedule)
                self._set_chunks(self._schedule.chunks.get())
                self.job_changed()
            queue.work.pause()

    @guarded
    def end_pipeline_set_up(self) -> None:
        if self.is_reporting() and LIFECYCLE.queue:
            LIFECYCLE.queue.work.resume()

    def see_step(self, optimizer: Any) -> None:
        is_reporting = LIFECYCLE.source is self
        if not (is_reporting or self._may_report()):
            return
        if self.graphs.is_capturing:
            return self.graphs.capture_step(optimizer)
        if id(optimizer) not in self._rounds.known:
            self._see_other_optimizer(optimizer)
        if self._succession and LIFECYCLE.queue:
            if self._succession.old_rounds.known and not _is_on_all_ranks(self._chunks.get()):
                self._takes_turns = True
                self._train_together()
            else:
                self._begin_experiment()
        ended = self._rounds.see_step(optimizer)
        if ended and (is_reporting or self.attach()):
            self._evaluations.end()
            if not self._chunks.get():
                self._find_model(optimizer)
            self._end_step(None if self._has_stepped else self._first_step_seconds())
            if ended == 2:
                self.report(0, None)

    @guarded
    def see_mode(self, module: Any, is_training: object) -> None:
        if self._hand_updates is not None and not is_training:
            self._hand_updates.look()
        if self._has_stepped and self.is_reporting():
            self._evaluations.see_mode(module, is_training)

    def _end_step(self, dt: float | None) -> None:
        rounds, evaluations = self._rounds, self._evaluations
        if not rounds.has_backward and (watcher := self._watcher()):
            watcher.replay()
        tokens = 0 if self._schedule and not self._schedule.has_first_stage else None
        self.report(tokens, dt)
        self._has_stepped, rounds.has_backward = True, False
        evaluations.steps += 1
        if evaluations.steps.bit_count() == 1:  # A search takes milliseconds.
            evaluations.follow(self._chunks.get())
            evaluations.find_copies(LIVE_MODULES.outermost())

    def _watcher(self) -> ModelWatcher | None:
        counter = self._counter()
        return counter.watcher if counter else None

    def _follow_new_model(self) -> None:
        """The new model is followed at once. Its first step shows whether it is a run's own."""
        has_stopped = _has_loop_finished() or not self._rounds.optimizers()
        if self._takes_turns and not has_stopped:
            return
        old_models = [] if has_stopped else self._chunks.get()
        hooks = [HiddenHooks(model, lambda *_: self._train_together()) for model in old_models]
        self._evaluations.close()
        self._succession = _Succession(self._rounds, hooks, monotonic())
        self._follow(OptimizerRounds())
        if has_stopped:
            self._begin_experiment()

    def _see_other_optimizer(self, optimizer: Any) -> None:
        earlier = next((one for one in self._earlier_rounds if id(optimizer) in one.known), None)
        if self._succession and id(optimizer) in self._succession.old_rounds.known:
            self._train_together()
        elif earlier is None:  # It was unpickled, or copied.
            self._add_optimizer(optimizer)
        else:
            self._earlier_rounds.remove(earlier)
            has_stopped = _has_loop_finished()
            self._succession = self._succession or _Succession(self._rounds, [], monotonic())
            self._follow(earlier)
            if self._takes_turns and not has_stopped:
                return self._train_together()
            self._takes_turns = self._takes_turns or not has_stopped
            self._find_model(optimizer)
            self._begin_experiment()

    def _follow(self, rounds: OptimizerRounds) -> None:
        self._rounds, self._chunks, self._has_stepped = rounds, WeakModules(), False
        self._schedule = None
        self.job_changed()

    def _begin_experiment(self) -> None:
        assert self._succession is not None and LIFECYCLE.queue is not None
        old_rounds, trial = self._succession.old_rounds, LIFECYCLE.queue.link.trial.number
        if not LIFECYCLE.begin_experiment(self._succession.since, self._rounds.trial):
            self._takes_turns = True
            return self._train_together()
        self._end_succession()
        old_rounds.trial = trial
        self._earlier_rounds = [one for one in (*self._earlier_rounds, old_rounds) if one.known]
        del self._earlier_rounds[:-_MAX_EARLIER_RUNS]
        LIFECYCLE.trained.add(self._chunks.get())

    def _train_together(self) -> None:
        """The new optimizers join the old ones in the current run, as a GAN's second one does."""
        if self._succession is not None:
            new_optimizers, self._rounds = self._rounds.optimizers(), self._succession.old_rounds
            self._end_succession()
            for optimizer in new_optimizers:
                self._rounds.add(optimizer)
            self._chunks, self._has_stepped = WeakModules(), True
            self._find_model(None)

    def _end_succession(self) -> None:
        succession, self._succession = self._succession, None
        for hooks in succession.hooks if succession else ():
            hooks.remove()

    def _first_step_seconds(self) -> float | None:
        """What came between making the optimizer and the first forward pass is start-up."""
        watcher = self._watcher()
        began_at = watcher.first_call_at if watcher else None
        return None if began_at is None else monotonic() - began_at

    def _may_report(self) -> bool:
        is_hindered = self.explain_absence(STEPS) or surroundings().recognise([]).is_self_contained
        return LIFECYCLE.admits(self) and not is_hindered

    def _find_model(self, optimizer: Any) -> None:
        if self._chunks.get() and _weight_ids([optimizer]) <= self._weight_ids:
            return
        self._set_chunks(LIVE_MODULES.find_owners(_weight_ids(self._rounds.optimizers())))

    def _set_chunks(self, chunks: list[Any]) -> None:
        if not self._chunks.holds(chunks):
            self._chunks, self._evaluations.steps = WeakModules(chunks), 0
            self._weight_ids = {id(weight) for chunk in chunks for weight in chunk.parameters()}
            self.job_changed()
        if not self._succession:
            LIFECYCLE.trained.add(chunks)


def _has_loop_finished() -> bool:
    """As when a framework's loop has returned, or a notebook's cell has ended."""
    return LIFECYCLE.queue is not None and LIFECYCLE.queue.link.finished_at is not None


def _has_new_model(optimizer: Any) -> bool:
    """An optimizer of bare tensors has none, nor one of a part that is added to the old model."""
    if not LIFECYCLE.is_new_model(weights_in([optimizer])):
        return False
    return LIFECYCLE.is_new_model(weights_of(LIVE_MODULES.find_owners(_weight_ids([optimizer]))))


def _is_on_all_ranks(chunks: list[Any]) -> bool:
    """One rank may train a model of its own on the side, and ranks must begin a run together."""
    is_alone = LIFECYCLE.queue is None or LIFECYCLE.queue.link.placement.world_size == 1
    return is_alone or exchanges_in_backward(chunks)


def _weight_ids(optimizers: Any) -> set[int]:
    return set(map(id, weights_in(optimizers)))


OPTIMIZER_STEPS = OptimizerSteps()
