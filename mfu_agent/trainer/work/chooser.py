"""Chooses how each step is counted: by the user's figures, a formula, or what ran."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from mfu_agent.channel.messages import Layout, Workload
from mfu_agent.safety.guard import swallow
from mfu_agent.safety.patches import MFU
from mfu_agent.torch_access.modules import WeakModules
from mfu_agent.trainer.job.framework import Framework, surroundings
from mfu_agent.trainer.job.options import Options
from mfu_agent.trainer.work.repeats import Repeat, StepCount, StepInputs
from mfu_agent.trainer.work.token_formula import FlopsRule, TokenFormula

if TYPE_CHECKING:
    from mfu_agent.trainer.work.call_counter import CountStatus, WatchedCounter
    from mfu_agent.trainer.work.observed_precision import ObservedPrecision
    from mfu_agent.trainer.work.observing.weights import TrainedWeights
    from mfu_agent.trainer.work.watching.watched_step import Documents, StepReading, WatchedStep
    from mfu_agent.trainer.work.watching.watcher import ModelWatcher

_DT_MARGIN = 1.1  # A step is reported a little after it has been timed.
# With a wrong value for one of these options, its default would give a plausible wrong figure.
_OPTIONS = ("flops_per_token", "seq_len", "peak_tflops", "precision", "attention", "observe")


class FlopsChooser:
    def __init__(self, options: Options, problems: dict[str, str]) -> None:
        """`problems` are the wrong variables, by option. Raises ValueError for a wrong model."""
        self.rule, self.token_scale = FlopsRule(), 1.0  # As the latest inspection found them.
        self.counter: WatchedCounter | None = None  # It exists only while the models are hooked.
        self._is_refused = False  # No count of this job can be right, whatever is seen.
        self.latest_flops = 0.0  # Of a step that was watched, and counted by itself.
        self.has_changed = False  # `describe` has something new to say.
        self.formula = TokenFormula(options, problems.get("model", ""))
        self._options = options._replace(model=None)
        self._wrong_option = next((problems[name] for name in _OPTIONS if name in problems), "")
        self._models, self._source = WeakModules(), Framework()
        self._given_source: Framework | None = None
        self._trained: TrainedWeights | None = None  # For a formula that needs no hooks.
        self._trained_then: tuple[bytes, ...] = ()
        # The counter's, or else one that stays only until a step has been observed.
        self._watcher: ModelWatcher | None = None
        self._observed: ObservedPrecision | None = None
        self._replicas, self._missed_steps, self._has_seen_calls = 1.0, 0, False
        self._description: dict[str, Any] = {}
        self._described_status: CountStatus | None = None  # If nothing has been described since.
        self._repeat: Repeat | None = None  # It ends at an inspection, or for an observation.

    def follow(self, chunks: list[Any], source: Framework | None, layout: Layout) -> None:
        """Hooks the models if their steps can't be counted otherwise."""
        models = [*chunks, *(source.find_other_models() if source and chunks else ())]
        is_formula_sure = surroundings().recognise(models).is_self_contained or (
            source is not None and source.model_config() is not None
        )
        # With no modules, only an observation can tell the precision.
        may_watch = not is_formula_sure and bool(
            models or (source is None and "torch.autograd" in sys.modules)
        )
        is_same = self._models.holds(models) and source is self._given_source
        if is_same and may_watch == (self._observed is not None):
            return
        self.close()
        self._models, self._source = WeakModules(models), source or Framework()
        self._given_source, self._has_seen_calls = source, False
        if not may_watch:
            return
        from mfu_agent.trainer.precision.inventory import hides_precision
        from mfu_agent.trainer.work.call_counter import WatchedCounter
        from mfu_agent.trainer.work.observed_precision import ObservedPrecision
        from mfu_agent.trainer.work.observing.weights import TrainedWeights

        options, has_own_count = self._options, self._source.own_shape() is not None
        is_hidden = not options.precision and (not models or hides_precision(models))
        self._observed = ObservedPrecision(models, options.observe, has_own_count or is_hidden)
        is_split = (options.model_parallel_size or layout.model_parallel_size) > 1
        is_told = has_own_count or not models or (source is None and self._is_stated)
        if not is_told and source is None and self.formula.is_complete(models, is_split):
            self._trained = TrainedWeights(models[:1])
            self._trained_then = self._trained.read()
        elif not is_told:
            self.counter = WatchedCounter(models, self._source, options, self._wants_observation)
            self.counter.is_wanted, self._watcher = not self._is_stated, self.counter.watcher
        self._hook_for_observation()

    def choose_rule(self, framework: Framework) -> None:
        """Decides how tokens become FLOPs, as far as that needs no look at the step."""
        problem = self._wrong_option or framework.problem or framework.explain_absence(MFU)
        self._is_refused = bool(problem)
        self.rule = FlopsRule(reason=problem) if problem else self.formula.rule(framework)

    def fall_back(self, problem: str) -> None:
        """After an inspection has failed, only the user's own figure is left."""
        given = None if self._wrong_option else self._options.flops_per_token
        reason, self._is_refused = f"{problem}: set MFU_AGENT_FLOPS_PER_TOKEN.", True
        self.rule = FlopsRule((given, 0.0)) if given else FlopsRule(reason=reason)

    def set_layout(self, layout: Layout, world_size: int) -> None:
        self._replicas, self._repeat = world_size / layout.model_parallel_size, None
        if self.counter is not None:
            self.counter.layout, self.counter.world_size = layout, world_size
            self.counter.watcher.observer.needs_whole_steps = layout.own_stages > 1

    def reread_if_frozen(self) -> bool:
        """Whether weights have been frozen or thawed under a formula that has no hooks."""
        if self._trained is None or self._trained_then == (trained := self._trained.read()):
            return False
        self._trained_then = trained
        self.formula.follow(self._models.get(), self._source)
        return True

    def pause(self) -> None:
        """What runs inside a phase is not a step's work."""
        if self._watcher is not None:
            self._watcher.pause()

    def resume(self) -> None:
        if self._watcher is not None:
            self._watcher.resume()

    def cancel_observation(self) -> None:
        if self._watcher is not None:
            self._watcher.observer.cancel()

    def begin_step(self) -> None:
        if self._repeat is not None:
            return
        if self.counter is not None:
            self.counter.begin_step()
        else:
            self._hook_for_observation()
        if self._watcher is not None and self._wants_observation():
            self._watcher.observer.start(is_from_start=True)

    def end_step(self, now: float, dt: Any) -> StepReading | None:
        """`dt` is as the user gave it. It never raises."""
        try:
            began_at = now - dt * _DT_MARGIN if type(dt) is float else None
            follower = self.counter or self._watcher
            reading = follower.end_step(began_at) if follower else None
            observation = reading[0].observation if reading else None
            if self._observed and self._observed.end_step(observation):
                self.has_changed = True
            return reading if self.counter else None
        except Exception as error:
            swallow(error, "observing a step")
            return None

    def linear_flops_per_token(self) -> float | None:
        """It is 0 while an observation is awaited, and None if none will tell."""
        counter = self.counter
        if self._source.own_shape() is not None and self.rule.per_token:
            return self.rule.per_token[0]
        if counter is None or not counter.is_wanted or counter.status.reason:
            return None
        return counter.linear_flops_per_token

    def size_of(self, reading: StepReading | None) -> int:
        """The tokens, or else the samples, that went into the model."""
        outline, _ = reading or (None, None)
        if outline is None or not outline.calls:
            self._missed_steps += not self._has_seen_calls
            return 0
        # The first step is missed where it takes that step to find the module to hook.
        steps, self._missed_steps = 1 + (self._missed_steps == 1), 0
        self._has_seen_calls = True
        return steps * (outline.tokens or outline.samples)

    def count(
        self,
        tokens: float,
        seconds: float,
        lengths: list[int] | None,
        squares: float | None,
        flops: float | None,
        reading: StepReading | None,
    ) -> StepCount:
        if reading is not None and self.counter is not None:
            outline, documents = reading
            inputs, repeat = (tokens, lengths, squares, flops, outline), self._repeat
            if repeat and repeat.inputs == inputs and (count := repeat.count(documents, seconds)):
                return count
            # The user may have let go of the model before reporting its last step.
            if self.token_scale and self._models.get():
                return self._count_in_full(self.counter, inputs, documents, seconds)
        self._repeat = None
        padding = self._find_padding(tokens, lengths) if lengths else 0.0
        return self._by_rule(tokens, seconds, lengths, squares, flops, padding)

    def describe(self, workload: Workload) -> Workload:
        """Adds what counting has found to what the inspection has."""
        self.has_changed, self._repeat = False, None
        counter, found = self.counter, dict(self._description)
        if self._observed is not None:
            is_bound = bool(found.get("uncounted"))
            found["precision"] = self._observed.precision(workload.precision, is_bound)
            if self._source.own_shape() is not None:
                ratios = self._observed.recomputed_ratios
                found["recomputed_linear_ratio"], found["recomputed_score_ratio"] = ratios
        if counter is None or not counter.is_wanted or not workload.token_scale or self._is_refused:
            source = found.get("flops_source") or ("" if workload.reason else self.formula.source)
            notes = workload.notes if source == "formula" else []
            found.update(flops_source=source, notes=notes, reason=workload.reason, uncounted="")
            return workload._replace(**found)
        linear_ratio, score_ratio = counter.recomputed_ratios
        return workload._replace(
            **{"reason": "", **found},
            model=workload.model or counter.model_name,
            recomputed_linear_ratio=linear_ratio,
            recomputed_score_ratio=score_ratio,
            is_count_pending=not found.get("reason"),
        )

    def close(self) -> None:
        watcher, self._watcher = self._watcher, None
        self.counter = self._trained = self._observed = self._described_status = None
        self._models, self._description, self._repeat = WeakModules(), {}, None
        if watcher is not None:
            watcher.close()

    def _wants_observation(self) -> bool:
        return self._observed is not None and self._observed.wants_observation

    def _hook_for_observation(self) -> None:
        """Models that counting does not hook have hooks only while an observation is wanted."""
        if self._watcher is None and self._wants_observation():
            from mfu_agent.trainer.work.watching.watcher import ModelWatcher

            self._watcher = ModelWatcher(self._models.get(), False, lambda _: False)
        elif self._watcher and self.counter is None and not self._wants_observation():
            watcher, self._watcher = self._watcher, None
            watcher.close()

    @property
    def _is_stated(self) -> bool:
        """The user has said what to count: the FLOPs of a token, or a config."""
        return bool(self._options.flops_per_token) or self.formula.has_config

    def _count_in_full(
        self, counter: WatchedCounter, inputs: StepInputs, documents: Documents, seconds: float
    ) -> StepCount:
        """Also keeps what is needed to count the next step quickly, should it be like this one."""
        tokens, lengths, squares, flops, outline = inputs
        watched, self._repeat = outline.with_documents(documents), None
        count = self._count_watched(counter, watched, tokens, seconds, lengths, squares, flops)
        linear, scores, counted_seconds, _ = count
        if counted_seconds != seconds:  # It is not counted yet, or is counted with earlier steps.
            return count
        self.latest_flops = linear + scores
        if counter.would_repeat and not self._wants_observation():
            is_whole = tokens * self.token_scale == watched.tokens * self._replicas
            rates = counter.find_rates(watched) if documents and is_whole and not lengths else None
            self._repeat = Repeat(inputs, None if documents else count, rates, self._replicas)
        return count

    def _count_watched(
        self,
        counter: WatchedCounter,
        watched: WatchedStep,
        tokens: float,
        seconds: float,
        lengths: list[int] | None,
        squares: float | None,
        flops: float | None,
    ) -> StepCount:
        scale = self.token_scale
        own_tokens = tokens * scale / self._replicas  # This replica's.
        is_whole, padding = own_tokens == watched.tokens, 0.0
        unit = self._find_unit(watched, own_tokens)
        if watched.calls and unit != self._description.get("unit"):
            self._describe(sees_padding=True, unit=unit)
        if lengths:
            padding = self._find_padding(tokens, lengths)
        elif watched.tokens and own_tokens != (real_tokens := watched.count_real_tokens()):
            padding = tokens * (1 - real_tokens / watched.tokens)
        # The user's own figures, or lengths and a formula that fits, count the step if they can.
        has_lengths = lengths is not None and self.formula.fits(self._models.get())
        is_told = flops is not None or has_lengths or self._is_stated
        counter.is_wanted = not (is_told or self._is_refused)
        if counter.is_wanted:
            watched = watched.with_lengths(lengths) if lengths and is_whole else watched
            return self._by_counter(counter, watched, own_tokens, seconds, padding * scale)
        lengths = lengths or (watched.lengths() if is_whole else None)
        return self._by_rule(tokens, seconds, lengths, squares, flops, padding)

    def _by_rule(
        self,
        tokens: float,
        seconds: float,
        lengths: list[int] | None,
        squares: float | None,
        flops: float | None,
        padding: float,
    ) -> StepCount:
        counted = self.rule.count_step(tokens, lengths or None, squares, flops)
        scale = self.token_scale
        if counted is None or not scale:
            return 0.0, 0.0, 0.0, padding * scale
        source = self.formula.source if flops is None else "given"
        if source != self._description.get("flops_source"):
            self._describe(flops_source=source)
        return counted[0] * scale, counted[1] * scale, seconds, padding * scale

    def _by_counter(
        self,
        counter: WatchedCounter,
        watched: WatchedStep,
        own_tokens: float,
        seconds: float,
        padding: float,
    ) -> StepCount:
        linear = scores = counted_seconds = 0.0
        try:
            linear, scores, counted_seconds = counter.count(watched, own_tokens, seconds)
            status = counter.status
        except Exception as error:
            problem = swallow(error, "counting a step's FLOPs")
            status = counter.status._replace(reason=f"{problem}: set MFU_AGENT_FLOPS_PER_TOKEN.")
        if status is not self._described_status:
            self._describe(**status._asdict() | {"notes": list(status.notes)})
            self._described_status = status
        return linear * self._replicas, scores * self._replicas, counted_seconds, padding

    def _find_padding(self, tokens: float, lengths: list[int]) -> float:
        self._describe(sees_padding=True)
        return tokens - sum(lengths)

    def _find_unit(self, watched: WatchedStep, own_tokens: float) -> str:
        """A user may report an image's patches as tokens, or a text's rows as samples."""
        if watched.tokens:
            return "samples" if watched.tokens != own_tokens == watched.samples else "tokens"
        is_known = self._description.get("unit") == "samples" or self._source.reported_scope
        return "samples" if is_known or own_tokens == watched.samples else "tokens"

    def _describe(self, **fields: Any) -> None:
        if not fields.items() <= self._description.items():
            self._description, self.has_changed = {**self._description, **fields}, True
            self._described_status = None
