"""Finds out how to count this rank's steps. Each part of an inspection fails alone."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from mfu_agent.channel.messages import Layout, PipelineStage, Precision, Workload
from mfu_agent.safety.guard import contained
from mfu_agent.safety.patches import TOKENS
from mfu_agent.torch_access.modules import WeakModules
from mfu_agent.trainer.job.framework import Framework, TokenScope, surroundings
from mfu_agent.trainer.job.libraries import TORCH
from mfu_agent.trainer.job.options import Options
from mfu_agent.trainer.work.chooser import FlopsChooser

if TYPE_CHECKING:
    from mfu_agent.trainer.precision.scanner import PrecisionScanner
    from mfu_agent.trainer.timing.straggler_timer import StragglerTimer, Timing

# With a wrong value for one of these options, its default would give plausible wrong tokens.
_TOKEN_OPTIONS = ("token_scope", "model_parallel_size")
_NO_MODULES = "mfu_agent.init was not given the model's modules"


class JobInspector:
    """Lives as long as one set of options: each call of `init` makes a new one."""

    def __init__(self, options: Options, problems: dict[str, str]) -> None:
        """`problems` are the wrong variables, by option. Raises ValueError for a wrong model."""
        self.options, self.problems = options._replace(model=None), problems
        self.is_unsettled = False  # The next step should be inspected too, however soon it comes.
        self.work = FlopsChooser(options, problems)
        self._given_model = WeakModules(options.model)
        self.found_model = WeakModules()  # By a source that the user's own calls have displaced.
        self.framework = Framework()
        self._model: WeakModules | None = None  # The given model, or else the framework's.
        self._model_config: Any = None
        self._layout: Layout | None = Layout()
        self._scope: TokenScope | None = None
        self._stage: PipelineStage | None = None
        self._scanner: PrecisionScanner | None = None
        self._timer: StragglerTimer | None = None

    def watch(self, world_size: int, source: Framework | None) -> None:
        """Hooks the models before their first step, where counting needs that. It never raises."""
        with contained("hooking the model"):
            if source is None or source.model_config() is None:
                chunks = self._known_model() or (source.find_model() if source else [])
                layout = source.layout(chunks, world_size) if source else None
                self._watch(chunks, world_size, source, layout)

    def inspect(
        self, world_size: int, tokens: float | None, source: Framework | None = None
    ) -> Workload:
        """Runs on the training thread at the end of a step, every few seconds. It never raises.

        `tokens` is what that step reported, or None before any step. `source` is the
        integration that reported it.
        """
        chunks: list[Any] = []
        self.is_unsettled = False
        with contained("finding the model and its layout") as finding:
            if tokens is not None:
                chunks = self._follow_model(world_size, source)
        layout = self._layout or Layout()
        size = self.options.model_parallel_size or layout.model_parallel_size
        with contained("counting FLOPs") as counting:
            if tokens is not None:
                self._watch(chunks, world_size, source, layout)
            self.work.choose_rule(self.framework)
        with contained("finding the token scope") as scoping:
            scope = self._find_scope(tokens, world_size, size)
        with contained("observing the precision") as observing:
            precision = self._find_precision(chunks, layout, has_stepped=tokens is not None)
        if problem := finding.problem or counting.problem:
            self.work.fall_back(problem)
        if scoping.problem:
            scope = TokenScope(None, f"{scoping.problem}: set MFU_AGENT_TOKEN_SCOPE.")
        if observing.problem or (finding.problem and not self.options.precision):
            precision = _unknown_precision(observing.problem or finding.problem)

        flops, notes = self.work.rule, [scope.explanation] if scope.name else []
        shape = flops.counter.shape if flops.counter else None
        is_watched = self.work.counter is not None and self.work.counter.is_wanted
        if shape and "text part only" in shape.notes and not is_watched:
            notes.insert(0, "Only the FLOPs of the model's text part are counted.")
        linear_ratio, score_ratio = flops.recomputed_ratios
        workload = Workload(
            model=self.work.formula.model_name,
            token_scope=scope.name or "replica",
            token_scale={
                "replica": world_size / self._ranks_that_share_work(layout),
                "global": 1.0,
                None: 0.0,
            }[scope.name],
            layout=layout._replace(model_parallel_size=size),
            pipeline=self._find_stage(chunks, layout),
            precision=precision,
            recomputed_linear_ratio=linear_ratio,
            recomputed_score_ratio=score_ratio,
            reason=flops.reason if scope.name else scope.explanation,
            note=" ".join(notes).strip(),
            notes=list(shape.notes) if shape else [],
        )
        self.work.token_scale = workload.token_scale
        return workload

    def models(self) -> list[Any]:
        """The modules being trained, as of the latest inspection."""
        return self._model.get() if self._model else []

    def take_timing(self) -> Timing | None:
        """A new sample of the straggler timer. It is asked for after each inspection."""
        if self._timer is None and self._model is not None and self.options.straggler:
            from mfu_agent.trainer.timing.straggler_timer import StragglerTimer

            size = (
                self.options.model_parallel_size or (self._layout or Layout()).model_parallel_size
            )
            self._timer = StragglerTimer(self._model.get(), self.framework, size)
        return self._timer.take_timing() if self._timer else None

    def close(self) -> None:
        """Removes our hooks from the user's model."""
        with contained("removing a hook"):
            self.work.close()
        self._remove_hooks()

    def _known_model(self) -> list[Any]:
        return self._given_model.get() or self.found_model.get()

    def _watch(
        self, chunks: list[Any], world_size: int, source: Framework | None, layout: Layout | None
    ) -> None:
        layout = layout or Layout()
        self.work.follow(chunks, source, layout)
        size = self._ranks_that_share_work(layout)
        self.work.set_layout(layout._replace(model_parallel_size=size), world_size)

    def _ranks_that_share_work(self, layout: Layout) -> int:
        """Stages that each count their own part add up as replicas do."""
        size = self.options.model_parallel_size or layout.model_parallel_size
        return max(size // layout.own_stages, 1)

    def _remove_hooks(self) -> None:
        for hooked in (self._scanner, self._timer):
            with contained("removing a hook"):
                if hooked is not None:
                    hooked.close()
        self._scanner = self._timer = self._stage = None

    def _follow_model(self, world_size: int, source: Framework | None) -> list[Any]:
        """The modules being trained. An in-process restart brings new ones, and a new layout."""
        before, chunks, layout = self.framework, self._known_model(), self._layout
        self._layout = None  # It stays unknown if anything here fails.
        if source is not None:
            self.framework = source
        elif type(before) is not (recognised := surroundings().recognise(chunks)):
            self.framework = recognised()
        framework = self.framework
        chunks, config = chunks or framework.find_model(), framework.model_config()
        is_same_job = framework is before and config is self._model_config
        is_same_model = is_same_job and self._model is not None and self._model.holds(chunks)
        self._layout = (layout if is_same_model else None) or framework.layout(chunks, world_size)
        if not is_same_model:
            for library in (TORCH, framework.library):
                library.warn_if_old()
            self._remove_hooks()
            self.work.formula.follow(chunks, framework)
            self._model, self._model_config = WeakModules(chunks), config
        return chunks

    def _find_stage(self, chunks: list[Any], layout: Layout) -> PipelineStage:
        if layout.own_stages > 1:
            own = float(f"{self.work.latest_flops:.2g}")  # Uneven batches must not make news.
            return PipelineStage(self.framework.microbatches(), len(chunks), 1, own, 0.0, True)
        if chunks and layout.sizes.get("pp", 1) > 1:
            with contained("reading the pipeline stage"):
                from mfu_agent.trainer.work.stage import describe_stage

                flops, framework = self.work.formula, self.framework
                if self._stage is None:
                    self._stage = describe_stage(framework, chunks, flops.shape, flops.seq_len)
                return self._stage._replace(microbatches=framework.microbatches())
        return PipelineStage()

    def _find_scope(self, tokens: float | None, world_size: int, size: int) -> TokenScope:
        framework = self.framework
        scope = TokenScope(framework.reported_scope or self.options.token_scope)
        wrong = () if framework.reported_scope else map(self.problems.get, _TOKEN_OPTIONS)
        if problem := next(filter(None, wrong), framework.explain_absence(TOKENS)):
            return TokenScope(None, problem)
        if scope.name is None:
            # A step with no tokens says nothing about their scope.
            if self._scope is None and tokens:
                self._scope = framework.token_scope(tokens, self.work.formula.seq_len)
            self.is_unsettled = self._scope is None and tokens is not None
            scope = self._scope or TokenScope("replica")
        if scope.name == "replica":
            if world_size > 1 and self._layout is None and not self.options.model_parallel_size:
                remedy = "set MFU_AGENT_MODEL_PARALLEL_SIZE to TP x PP x CP"
                message = f"The parallel layout of {framework.name} can't be read: {remedy}."
                return TokenScope(None, message)
            if world_size % size:
                problem = f"model_parallel_size={size} does not divide the world size, {world_size}"
                return TokenScope(None, f"{problem}: give TP x PP x CP.")
        return scope

    def _find_precision(self, chunks: list[Any], layout: Layout, has_stepped: bool) -> Precision:
        framework, given = self.framework, self.options.precision
        requested = given or framework.requested_precision(chunks)
        shares = {requested: 1.0}
        if given:
            precision = Precision("argument", shares, shares)
        elif chunks:
            precision = self._scan_precision(chunks, layout)
        elif has_stepped and _may_quantize_unseen(framework):
            precision = _unknown_precision(f"FP8 or FP4 may be on, and {_NO_MODULES}")
        elif requested in ("fp16", "bf16"):
            precision = Precision("assumed", shares, shares)
        elif requested == "fp32":
            precision = _unknown_precision(f"{framework.name} is set to FP32, and {_NO_MODULES}")
        else:
            precision = Precision()
        return precision._replace(requested=requested)

    def _scan_precision(self, chunks: list[Any], layout: Layout) -> Precision:
        if self._scanner is None:
            from mfu_agent.trainer.precision.scanner import PrecisionScanner

            shape = self.work.formula.shape
            self._scanner = PrecisionScanner(self.framework, shape, self.options, layout)
        self._scanner.observed_flops_per_token = self.work.linear_flops_per_token()
        mix = self._scanner.read(chunks)
        self.is_unsettled |= self._scanner.changed
        precision = _unknown_precision(mix.reason) if mix.reason else Precision()
        if mix.linear:
            scores = mix.scores or dict.fromkeys(mix.linear, 0.0)
            precision = Precision("observed", mix.linear, scores, mix.stage_weighted)
        return precision._replace(
            pending=mix.pending,
            recipe=mix.recipe,
            quantized_weight_ratio=mix.quantized_weight_ratio,
        )


def _unknown_precision(why: str) -> Precision:
    reason = f"The precision is unknown: {why}. MFU_AGENT_PRECISION states it."
    return Precision("unknown", reason=reason)


def _may_quantize_unseen(framework: Framework) -> bool:
    decided = framework.may_quantize([])
    if decided is not None or "transformer_engine" not in sys.modules:
        return bool(decided)
    from mfu_agent.trainer.precision import transformer_engine

    return transformer_engine.autocast_was_used()
