"""Counts each watched step: by formula where that is right, or else from recorded steps."""

from __future__ import annotations

from collections.abc import Mapping
from time import monotonic
from typing import Any, NamedTuple

from mfu_agent.channel.messages import Layout
from mfu_agent.flops import StepFlops
from mfu_agent.flops.calls import has_decoder
from mfu_agent.flops.shape import TEXT_ONLY_NOTE
from mfu_agent.flops.sources import unwrap_model
from mfu_agent.trainer.counting.calls import Call, CallReader, Sequences
from mfu_agent.trainer.counting.formulas import Formulas
from mfu_agent.trainer.counting.product_sums import (
    AmbiguousPaddingError,
    Discounter,
    Tallier,
    Tally,
)
from mfu_agent.trainer.counting.recording import execution_trace
from mfu_agent.trainer.counting.recording.observer import Recording
from mfu_agent.trainer.counting.recording.unseen import find_unseen
from mfu_agent.trainer.counting.scaling import Scaling, StepShape
from mfu_agent.trainer.counting.watcher import ModelWatcher, WatchedStep
from mfu_agent.trainer.counting.weights import WeightShapes
from mfu_agent.trainer.frameworks.framework import Framework
from mfu_agent.trainer.inspection.modules import Chunks
from mfu_agent.trainer.options import Options

_REMEDY = "Set MFU_AGENT_FLOPS_PER_TOKEN to the FLOPs of one token or sample, forward and backward."
_OFF = "MFU_AGENT_OBSERVE is 0"
_IRREGULAR = "steps of the same shapes do different work, as when layers are dropped at random"
_SPLIT = "the model or its sequences are split among ranks by other means than DTensor's TP"
_NO_LAYOUT = "its products run on DTensors, and MFU_AGENT_MODEL_PARALLEL_SIZE does not give TP"
_PADDING = "sources and targets are padded to one width, so their products can't be told apart"
_NOT_LEARNED = "too few steps could be recorded to tell the work of the latest ones"
_NOT_RUN = "the model was not seen to run, as when a CUDA graph is replayed"
_UNDECLARED_SPLIT = (
    "The model takes only a part of each row, so ranks seem to share their batches: set "
    "MFU_AGENT_MODEL_PARALLEL_SIZE to the number that do."
)
_UNREAD_MASK_NOTE = "attention under a mask that could not be read counts every query-key pair"
_CHECK_SECONDS = 600.0  # One step is recorded this often, in case the job's work has changed.
_MAX_OWED_STEPS = 256
_PATIENCE_STEPS = 10  # Steps may go uncounted for this long before that needs a reason.
_MAX_STATES = 64
_MANY_PARAMETERS = 100  # Tensors, not their elements.


class Counted(NamedTuple):
    """The FLOPs of one replica, in this step and in earlier ones that could not yet be counted."""

    linear: float = 0.0
    scores: float = 0.0
    seconds: float = 0.0  # The length of those steps.


class CountStatus(NamedTuple):
    source: str = ""  # "formula" or "observed", once a step has been counted.
    reason: str = ""
    notes: tuple[str, ...] = ()
    recomputed_ratios: tuple[float, float] = (0.0, 0.0)


class _Owed(NamedTuple):
    step: WatchedStep
    reported: float
    seconds: float


class _Knowledge:
    """What is known of the models' work while one set of their weights is trained."""

    def __init__(self, models: list[Any], attention: str) -> None:
        self.formulas, self.scaling = Formulas(models, attention), Scaling()
        self.discounter = Discounter(attention, self.formulas.shape)
        self.obstacle = ""  # Why recordings can't count these steps.
        self.nodes: float | None = None  # Of the latest step that did not compile.


class WorkCounter:
    """Follows one set of models. The first is the one that is trained."""

    def __init__(self, models: list[Any], framework: Framework, options: Options) -> None:
        self.status, self.layout, self.world_size = CountStatus(), Layout(), 1
        self.is_wanted = True  # False while the user's own figures count the steps.
        self.model_name = type(unwrap_model(models[0])).__name__
        self._models, self._options = Chunks(models), options
        self._is_plain = framework.runs_only_the_model and len(models) == 1
        self._states: dict[tuple[bytes, ...], _Knowledge] = {}
        self._owed: list[_Owed] = []
        self._uncounted_steps = 0
        self._has_early_products: bool | None = None
        self._held: tuple[_Knowledge, StepShape, Tally] | None = None
        self._batches: list[tuple[dict[str, Any], int]] = []
        self._is_split_unseen = False
        self._records_next, self._checked_at = False, monotonic()
        self._is_told_of_steps = False
        self.watcher = ModelWatcher(models, not framework.calls_the_model, self._is_familiar)

    def see_batch(self, inputs: Mapping[str, Any], sequence_shards: int) -> None:
        """A microbatch begins. It stands in for its calls where the ranks see only their parts."""
        if not self._is_told_of_steps:
            self._is_told_of_steps, self._records_next = True, self._needs_first_recording()
            self.begin_step()
        self._batches.append((dict(inputs), sequence_shards))

    def end_step(self, began_at: float | None) -> WatchedStep:
        step, batches, self._batches = self.watcher.end_step(began_at), self._batches, []
        is_split = self.layout.model_parallel_size > 1
        if batches and (not step.calls or (is_split and not self._is_tensor_parallel)):
            shape = self._know(step.trained).formulas.shape
            reader = CallReader(0, "", has_decoder=shape is not None and has_decoder(shape))
            read = [_widened(reader.read((), one, True, 0, True), n) for one, n in batches]
            if all(batch.samples for batch in read):
                calls = _as_batches(step.calls, read)
                return step._replace(calls=calls, recorded_calls=step.recorded_calls or calls)
        elif batches and not is_split and step.calls[0].tokens:
            width = getattr(batches[0][0].get("input_ids"), "shape", (0,))[-1]
            parts = width / max(step.calls[0].tokens.width, 1)
            self._is_split_unseen = parts > 1 and parts % 1 == self.world_size % parts == 0
        return step

    def begin_step(self) -> None:
        if self._records_next and self._options.observe and self.is_wanted:
            self.watcher.observer.start(is_from_start=True)

    def count(self, step: WatchedStep, reported: float, seconds: float) -> Counted:
        """`reported` is the replica's tokens. The step's values must have arrived."""
        known = self._know(step.trained)
        known.nodes = known.nodes if step.nodes is None else step.nodes
        if step.recording is not None:
            self._learn(known, step, step.recording, reported)
        # A step whose calls were missed is taken to be like the next one with the same tokens.
        owed = [
            one._replace(step=step._replace(trained=one.step.trained))
            if step.calls and not one.step.calls and one.reported in (0, reported)
            else one
            for one in (self._owed if step.recording or self._uncounted_steps else ())
        ]
        self._owed = [] if owed else self._owed
        totals = Counted()
        for one in (*owed, _Owed(step._replace(recording=None), reported, seconds)):
            if (flops := self._count(one)) is None:
                self._owed.append(one._replace(step=one.step._replace(recording=None)))
            else:
                totals = Counted(*map(sum, zip(totals, (*flops[:2], one.seconds), strict=True)))
        del self._owed[:-_MAX_OWED_STEPS]
        self._uncounted_steps = self._uncounted_steps + 1 if flops is None else 0
        self._plan(known, has_run=bool(step.calls) or step.nodes != 0)
        return totals

    def close(self) -> None:
        self.watcher.close()

    @property
    def _is_tensor_parallel(self) -> bool:
        size = self.layout.model_parallel_size
        return size > 1 and self.layout.sizes.get("tp") == size

    def _know(self, trained: tuple[bytes, ...]) -> _Knowledge:
        if trained not in self._states:
            if len(self._states) >= _MAX_STATES:
                del self._states[next(iter(self._states))]
            self._states[trained] = _Knowledge(self._models.get(), self._options.attention)
        return self._states[trained]

    def _obstacle(self, known: _Knowledge) -> str:
        if not self._options.observe:
            return _OFF
        own = known.obstacle or _IRREGULAR * known.scaling.is_irregular
        return own or execution_trace.find_obstacle()

    def _settle_formulas(self, known: _Knowledge, calls: list[Call]) -> bool:
        """Whether the formulas count these calls. They are trusted where no check is called for."""
        formulas, is_split = known.formulas, self.layout.model_parallel_size > 1
        if not formulas.apply_to(calls):
            return False
        can_check = not self._obstacle(known) and self.watcher.observer.can_afford
        is_given_up = not can_check or self._uncounted_steps >= _PATIENCE_STEPS
        if (self._is_plain or is_split or is_given_up) and formulas.fit_weights(calls, is_split):
            formulas.trust()
        return True

    def _needs_first_recording(self) -> bool:
        known = self._know(self.watcher.trained())
        probe = Call(0, "", True, 0.0, (), 0)
        return not (self._is_plain and known.formulas.fit_weights([probe], True))

    def _is_familiar(self, call: Call) -> bool:
        if not self.is_wanted:
            return True
        known = self._know(self.watcher.trained())
        # A recording that begins this late may be of no use, which a large model can't afford.
        is_large = len(self.watcher.trained()[0]) > _MANY_PARAMETERS
        may_miss = is_large if self._has_early_products is None else self._has_early_products
        if self._obstacle(known) or may_miss:
            return True
        if self._settle_formulas(known, [call]):
            return known.formulas.is_right is not None
        return known.scaling.is_familiar(call)

    def _learn(
        self, known: _Knowledge, step: WatchedStep, recording: Recording, reported: float
    ) -> None:
        calls, products, weights = (
            step.recorded_calls,
            recording.products,
            WeightShapes(self._models.get()),
        )
        self._checked_at = monotonic()
        if recording.is_from_start and calls:
            self._has_early_products = recording.has_early_products
        is_whole = recording.is_from_start or self._has_early_products is False
        unseen = find_unseen(recording.trace, products, weights)
        size = self.layout.model_parallel_size
        is_distributed = any(product.is_distributed for product in products)
        if size == 1 < self.world_size and is_distributed:
            known.obstacle, known.formulas.is_right = _NO_LAYOUT, False
        elif size > 1 and not (is_distributed and self.layout.sizes.get("tp", size) == size):
            known.obstacle = _SPLIT
        else:
            if is_whole and size == 1 and known.formulas.apply_to(calls):
                known.formulas.check(calls, products, is_complete=not unseen.linear)
            if not (known.formulas.is_right and known.formulas.apply_to(calls)):
                known.obstacle = unseen.linear or unseen.scores
        if known.obstacle or not products:
            return
        tally = Tallier(recording.trace, calls, weights, self._options.attention).tally(
            products, head_shards=size
        )
        held, self._held = self._held, None
        if held is not None and self._has_early_products is False:
            held[0].scaling.add(*held[1:])
        shape = StepShape(calls, known.nodes or 0.0, reported)
        if is_whole:
            known.scaling.add(shape, tally)
        else:  # The next recording will show whether this one missed anything.
            self._held = known, shape, tally

    def _count(self, owed: _Owed) -> StepFlops | None:
        known, calls = self._states.get(owed.step.trained), owed.step.calls
        if known is None:
            return None
        if self._is_split_unseen:
            self.status = self.status._replace(reason=_UNDECLARED_SPLIT)
            return None
        if self.layout.model_parallel_size > 1 and owed.step.tokens not in (0, owed.reported):
            self.status = self.status._replace(reason=_explain(_SPLIT))
            return None
        if self._settle_formulas(known, calls):
            flops, source, shape = known.formulas.count(calls), "formula", known.formulas.shape
            notes = tuple(n for n in (shape.notes if shape else ()) if _is_true_of_calls(n))
        else:
            nodes = known.nodes if owed.step.nodes is None else owed.step.nodes
            tally = known.scaling.predict(StepShape(calls, nodes or 0.0, owed.reported))
            try:
                is_usable = tally is not None and not known.obstacle
                flops = known.discounter.model_flops(tally or {}, calls) if is_usable else None
            except AmbiguousPaddingError:
                known.obstacle, flops = _PADDING, None
            is_unread = any(term.mask == "unread" for term in tally or ())
            source = "observed"
            notes = (_UNREAD_MASK_NOTE,) * (is_unread and self._options.attention != "full")
        if flops is not None:
            ratios = (
                round(flops.recomputed_linear / (flops.linear or 1), 3),
                round(flops.recomputed_scores / (flops.scores or 1), 3),
            )
            self.status = CountStatus(source, "", notes, ratios)
        return flops

    def _plan(self, known: _Knowledge, has_run: bool) -> None:
        """Decides whether the next step is recorded, and why this one has no count."""
        obstacle, by_formula = self._obstacle(known), self.status.source == "formula"
        obstacle = obstacle if has_run else _NOT_RUN
        is_due = monotonic() - self._checked_at > _CHECK_SECONDS
        if self._uncounted_steps:
            self._records_next = not obstacle
            is_overdue = self._uncounted_steps > _PATIENCE_STEPS and not self.status.reason
            if obstacle or is_overdue:
                self.status = self.status._replace(reason=_explain(obstacle or _NOT_LEARNED))
        else:
            self._records_next = not by_formula and (known.scaling.needs_samples or is_due)
        self.watcher.reads_labels = not by_formula or known.formulas.needs_labels


def _explain(obstacle: str) -> str:
    return f"The model's FLOPs can't be observed: {obstacle}. {_REMEDY}"


def _is_true_of_calls(note: str) -> bool:
    """A formula's notes on lengths and towers are about a count that has not seen the inputs."""
    return note != TEXT_ONLY_NOTE and "seq_len" not in note


def _widened(call: Call, sequence_shards: int) -> Call:
    """Under Ulysses a batch comes already split, and so do its masks."""
    if call.tokens is None or sequence_shards == 1:
        return call
    return call._replace(tokens=Sequences(call.tokens.rows, call.tokens.width * sequence_shards))


def _as_batches(calls: list[Call], batches: list[Call]) -> list[Call]:
    """Each model is taken to have run once on each whole batch."""
    kinds = {(call.model, call.has_gradients) for call in calls} or {(0, True)}
    return [
        batch._replace(model=model, has_gradients=has_gradients)
        for model, has_gradients in sorted(kinds)
        for batch in batches
    ]
