"""Counts each watched step: by formula where that is right, or else from observed steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf
from time import monotonic
from typing import Any, NamedTuple

from mfu_agent.channel.messages import Layout
from mfu_agent.flops import StepFlops
from mfu_agent.flops.calls import has_decoder
from mfu_agent.flops.sources import unwrap_model
from mfu_agent.torch_access import dispatch_mode
from mfu_agent.torch_access.modules import WeakModules
from mfu_agent.trainer.job.framework import Framework
from mfu_agent.trainer.job.options import Options
from mfu_agent.trainer.work.inputs.calls import Call, counted_calls
from mfu_agent.trainer.work.observed_work import SPLIT, ObservedWork
from mfu_agent.trainer.work.observing.observer import Observation
from mfu_agent.trainer.work.observing.tally import Tally
from mfu_agent.trainer.work.repeats import Rates
from mfu_agent.trainer.work.scaling import StepShape
from mfu_agent.trainer.work.watching.batches import Batch, seems_shared, with_whole_batches
from mfu_agent.trainer.work.watching.taps import PROBATION_STEPS
from mfu_agent.trainer.work.watching.watched_step import StepReading, WatchedStep
from mfu_agent.trainer.work.watching.watcher import ModelWatcher

_REMEDY = "Set MFU_AGENT_FLOPS_PER_TOKEN to the FLOPs of one token or sample, forward and backward."
_OFF = "MFU_AGENT_OBSERVE is 0"
_NOT_LEARNED = (
    "too few steps could be observed to tell the work of the latest ones, for lack of time or "
    "because torch.profiler is on"
)
_NOT_RUN = "the model was not seen to run, as when a CUDA graph is replayed"
_UNDECLARED_SPLIT = (
    "The model takes only a part of each row, so ranks seem to share their batches: set "
    "MFU_AGENT_MODEL_PARALLEL_SIZE to the number that do."
)
_CHECK_SECONDS = 600.0  # One step is observed this often, in case the job's work has changed.
_MAX_OWED_STEPS = 256
_PATIENCE_STEPS = 10  # Steps may go uncounted for this long before that needs a reason.
_MAX_STATES = 64
_MANY_PARAMETERS = 100  # Tensors, not their elements.

# One replica's linear and score FLOPs, and the seconds that they took, over one step or several.
Counted = tuple[float, float, float]


class CountStatus(NamedTuple):
    """These are fields of `Workload`."""

    flops_source: str = ""  # "formula" or "observed", once a step has been counted.
    reason: str = ""
    notes: tuple[str, ...] = ()
    uncounted: str = ""  # What a lower bound leaves out.


class _Owed(NamedTuple):
    step: WatchedStep
    reported: float
    seconds: float


class WatchedCounter:
    """Follows one set of models. The first is the one that is trained."""

    def __init__(
        self,
        models: list[Any],
        framework: Framework,
        options: Options,
        wants_observation: Callable[[], bool],
    ) -> None:
        """`wants_observation` asks for one that counting may not need."""
        self.status, self.layout, self.world_size = CountStatus(), Layout(), 1
        self.is_wanted = True  # False while the user's own figures count the steps.
        self.would_repeat = True  # A step just like the latest has its FLOPs, and needs no `count`.
        self.linear_flops_per_token: float | None = 0.0  # Of the latest observation with tokens.
        self.model_name = type(unwrap_model(models[0])).__name__
        self._models, self._options = WeakModules(models), options
        self._is_plain = framework.runs_only_the_model and len(models) == 1
        self._states: dict[tuple[bytes, ...], ObservedWork] = {}  # By which weights are trained.
        self._owed: list[_Owed] = []
        self._uncounted_steps = self._plain_steps = 0
        self._has_early_products: bool | None = None
        self._held: tuple[ObservedWork, StepShape, Tally] | None = None
        self._batches: list[Batch] = []
        self._is_split_unseen = self._is_told_of_steps = False
        self._observes_next, self._checked_at = False, monotonic()
        self._latest = StepFlops(0.0, 0.0, 0.0, 0.0)
        self.watcher = ModelWatcher(
            models,
            not framework.calls_the_model,
            lambda call: self._is_familiar(call) and not wants_observation(),
        )

    def see_batch(self, inputs: Mapping[str, Any], sequence_shards: int) -> None:
        """A microbatch begins. It stands in for its calls where the ranks see only their parts."""
        reader = self.watcher.taps.batch_reader
        if reader is not None and self.watcher.take_batch(reader, inputs):
            return
        if not self._is_told_of_steps:
            formulas = self._know(self.watcher.trained()).formulas
            self._is_told_of_steps = True
            self._observes_next = not (self._is_plain and formulas.fit_weights({0}, is_split=True))
            self.begin_step()
        self._batches.append(({**inputs}, sequence_shards))

    def end_step(self, began_at: float | None) -> StepReading:
        reading, batches, self._batches = self.watcher.end_step(began_at), self._batches, []
        if not batches:
            return reading
        step, documents = reading
        if self._is_plain and self._plain_steps < PROBATION_STEPS:
            self._suspend_hooks_if_unneeded(step, batches)
        if step.calls and self.world_size == 1:
            return reading
        size = self.layout.model_parallel_size
        if not step.calls or (1 < size != self.layout.sizes.get("tp")):
            shape = self._know(step.trained).formulas.shape
            takes_targets = shape is not None and has_decoder(shape)
            return with_whole_batches(step.with_documents(documents), batches, takes_targets), {}
        if size == 1:
            self._is_split_unseen = seems_shared(batches[0][0], step.calls[0], self.world_size)
        return reading

    def begin_step(self) -> None:
        if self._observes_next and self._options.observe and self.is_wanted:
            self.watcher.observer.start(is_from_start=True)

    @property
    def recomputed_ratios(self) -> tuple[float, float]:
        """Of the latest step that was counted: its linear FLOPs, and its scores."""
        linear, scores, linear_again, scores_again = self._latest
        return round(linear_again / (linear or 1), 3), round(scores_again / (scores or 1), 3)

    def find_rates(self, step: WatchedStep) -> Rates | None:
        """For steps like the latest in all but their documents, if one formula counts them."""
        kinds = {(call.model, call.entry, call.has_gradients) for call in step.calls}
        if not self.is_wanted or self.status.flops_source != "formula" or len(kinds) != 1:
            return None
        return self._know(step.trained).formulas.find_rates(step.calls)

    def count(self, step: WatchedStep, reported: float, seconds: float) -> Counted:
        """`reported` is the replica's tokens. The step's values must have arrived."""
        known, is_observed = self._know(step.trained), step.observation is not None
        is_new_path = step.nodes is not None and known.see_nodes(step.nodes)
        if is_new_path and known.formulas.is_right:
            known.formulas.is_right = None  # So this step waits for the next observation's verdict.
        if step.observation is not None:
            self._learn(known, step.observed_calls, step.observation, reported)
        linear = scores = owed_seconds = 0.0
        if is_observed or self._uncounted_steps:
            step = replace(step, observation=None)
            linear, scores, owed_seconds = self._count_owed(step, reported)
        if (flops := self._count(step, reported)) is None:
            self._owed = [*self._owed[1 - _MAX_OWED_STEPS :], _Owed(step, reported, seconds)]
            self._uncounted_steps, self.would_repeat = self._uncounted_steps + 1, False
            self._plan_for_uncounted(known, has_run=bool(step.calls) or step.nodes != 0)
            return linear, scores, owed_seconds
        self._uncounted_steps = 0
        self._plan(known)
        return linear + flops.linear, scores + flops.scores, owed_seconds + seconds

    def _suspend_hooks_if_unneeded(self, step: WatchedStep, batches: list[Batch]) -> None:
        """A framework that hands each batch to the model as it is has told all that hooks would.

        This happens once, so hooks that have had to come back stay on.
        """
        is_plain = (
            self.status.flops_source == "formula"
            and len(step.calls) == len(batches)
            and self.layout.model_parallel_size == 1
            and not self._is_split_unseen
            and self._know(step.trained).has_one_path
        )
        self._plain_steps = self._plain_steps + 1 if is_plain else 0
        if self._plain_steps == PROBATION_STEPS:
            self.watcher.taps.suspend()

    def _know(self, trained: tuple[bytes, ...]) -> ObservedWork:
        if trained not in self._states:
            if len(self._states) >= _MAX_STATES:
                del self._states[next(iter(self._states))]
            self._states[trained] = ObservedWork(self._models.get(), self._options.attention)
        return self._states[trained]

    def _obstacle(self, known: ObservedWork) -> str:
        return known.obstacle or dispatch_mode.find_obstacle() if self._options.observe else _OFF

    def _settle_formulas(self, known: ObservedWork, calls: list[Call]) -> bool:
        """Whether the formulas count these calls. They are trusted where no check is called for."""
        formulas, is_split = known.formulas, self.layout.model_parallel_size > 1
        if not formulas.apply_to(calls):
            return False
        if not formulas.is_settled:
            can_check = not self._obstacle(known) and self.watcher.observer.can_afford(1)
            is_given_up = not can_check or self._uncounted_steps >= _PATIENCE_STEPS
            fit = formulas.fit_weights({call.model for call in calls}, is_split)
            if fit and (self._is_plain or is_split or is_given_up):
                formulas.trust()
        return True

    def _is_familiar(self, call: Call) -> bool:
        if not self.is_wanted:
            return True
        trained = self.watcher.trained()
        known = self._know(trained)
        # An observation that begins this late may be of no use, which a large model can't afford.
        is_large = len(trained[0]) > _MANY_PARAMETERS
        if is_large if self._has_early_products is None else self._has_early_products:
            return True
        if self._settle_formulas(known, [call]):
            is_known = known.formulas.is_right is not None
        else:
            is_known = known.scaling.is_familiar(call)
        return is_known or bool(self._obstacle(known))

    def _learn(
        self, known: ObservedWork, calls: list[Call], observation: Observation, reported: float
    ) -> None:
        self._checked_at = monotonic()
        if observation.is_from_start and calls:
            self._has_early_products = observation.has_early_products
        is_whole = observation.is_from_start or self._has_early_products is False
        tally = known.examine(observation, calls, is_whole, self.layout, self.world_size)
        held, self._held = self._held, None
        if held is not None and self._has_early_products is False:
            held[0].scaling.add(*held[1:])
        if tally is None:
            return
        tokens = sum(call.tokens.tokens for call in counted_calls(calls) if call.tokens)
        linear = sum(
            flops for term, flops in tally.items() if term.keys is None and not term.is_recomputed
        )
        self.linear_flops_per_token = linear / tokens if tokens else None
        shape = StepShape(calls, known.nodes, reported)
        if is_whole:
            known.scaling.add(shape, tally)
        else:  # The next observation will show whether this one missed anything.
            self._held = known, shape, tally

    def _count_owed(self, step: WatchedStep, reported: float) -> Counted:
        """Counts what it can of the earlier steps, with what has been learnt since."""
        linear = scores = seconds = 0.0
        owed, self._owed = self._owed, []
        for one in owed:
            # A step whose calls were missed is taken to be like the next one with the same tokens.
            if step.calls and not one.step.calls and one.reported in (0, reported):
                one = one._replace(step=replace(step, trained=one.step.trained))
            if (flops := self._count(one.step, one.reported)) is None:
                self._owed.append(one)
            else:
                linear, scores = linear + flops.linear, scores + flops.scores
                seconds += one.seconds
        return linear, scores, seconds

    def _count(self, step: WatchedStep, reported: float) -> StepFlops | None:
        if (known := self._states.get(step.trained)) is None:
            return None
        if self._is_split_unseen:
            self.status = self.status._replace(reason=_UNDECLARED_SPLIT)
            return None
        if self.layout.model_parallel_size > 1 and step.tokens not in (0, reported):
            self.status = self.status._replace(reason=_explain(SPLIT))
            return None
        if self._settle_formulas(known, step.calls):
            source, flops, notes = "formula", known.formulas.count(step.calls), known.formulas.notes
            uncounted = ""
        else:
            nodes = known.nodes if step.nodes is None else step.nodes
            source, (flops, notes) = "observed", known.count(StepShape(step.calls, nodes, reported))
            uncounted = known.uncounted
        if flops is not None:
            self._latest = flops
            if self.status != (source, "", notes, uncounted):
                self.status = CountStatus(source, "", notes, uncounted)
        return flops

    def _plan(self, known: ObservedWork) -> None:
        """Decides, after a step that was counted, when another is observed."""
        now, due = monotonic(), self._checked_at + _CHECK_SECONDS
        by_formula = self.status.flops_source == "formula"
        if by_formula and (self._is_plain or self.layout.model_parallel_size > 1):
            due = inf
        elif not by_formula and known.scaling.needs_samples:
            due = -inf
        elif now > due and (self._obstacle(known) or not self.watcher.observer.can_afford(2)):
            # A mere check must leave time for a step of a new kind, so it is put off.
            self._checked_at, due = now, now + _CHECK_SECONDS
        self._observes_next, self.would_repeat = now > due, now <= due
        self.watcher.reads_labels = (
            not by_formula or known.formulas.needs_labels or self._observes_next
        )

    def _plan_for_uncounted(self, known: ObservedWork, has_run: bool) -> None:
        """Has the next step observed if that may help, and says why this one has no count."""
        obstacle = self._obstacle(known) if has_run else _NOT_RUN
        self._observes_next, self.watcher.reads_labels = not obstacle, True
        if obstacle or (self._uncounted_steps > _PATIENCE_STEPS and not self.status.reason):
            self.status = self.status._replace(reason=_explain(obstacle or _NOT_LEARNED))


def _explain(obstacle: str) -> str:
    return f"The model's FLOPs can't be observed: {obstacle}. {_REMEDY}"
