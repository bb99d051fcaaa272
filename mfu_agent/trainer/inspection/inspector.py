"""Turns the user's options, and what can be seen of the job, into a Plan."""

from __future__ import annotations

import sys

from mfu_agent.trainer.frameworks import megatron
from mfu_agent.trainer.frameworks.token_scope import decide_scope
from mfu_agent.trainer.inspection.model_flops import Counting
from mfu_agent.trainer.inspection.modules import Chunks, Offer
from mfu_agent.trainer.inspection.flops_rule import Plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mfu_agent.trainer.inspection.precision.observer import Observer
    from mfu_agent.trainer.inspection.straggler_timer import Probe

# With a wrong value for one of these, a default would give a plausible wrong MFU.
_DECISIVE = ("flops_per_token", "seq_len", "peak_tflops", "precision", "attention")
_SCOPING = ("token_scope", "model_parallel_size")


class Survey:
    """Lives as long as one set of options: `init` makes a new one."""

    def __init__(self, options: dict[str, Any], problems: dict[str, str]) -> None:
        """`problems` are the wrong environment variables, by option.

        Raises ValueError if `options["model"]` is wrong. A model that is merely not supported
        gives a Plan with a reason.
        """
        self.unsettled = False  # The next step should be surveyed too, however soon it comes.
        self._options = {name: value for name, value in options.items() if name != "model"}
        self._problems = problems
        self._counting = Counting(options, problems.get("model", ""))
        self._given = Chunks(options.get("model"))
        self._model: Chunks | None = None  # The one followed: given, offered or found.
        self._arguments: Any = None  # Megatron's, which a restart replaces.
        self._layout: megatron.Layout | None = None
        self._scope: tuple[str | None, str] | None = None
        self._observer: Observer | None = None
        self._probe: Probe | None = None
        self._model_parallel_size = 1

    def plan(self, world_size: int, tokens: float | None, token_scope: str | None) -> Plan:
        """Runs on the training thread at the end of a step, at most every few seconds.

        `tokens` is what that step reported, or None when `init` asks before any step.
        `token_scope` is set when an integration reports, and overrides the user's.
        """
        plan = Plan()
        chunks = [] if tokens is None else self._follow_model(world_size)
        packed = None
        if token_scope is None and tokens is not None and megatron.is_packing():
            packed = megatron.find_packed_sums() or (0.0, 0.0)
        self._counting.fill(plan, packed)
        wrong = [self._problems[name] for name in _DECISIVE if name in self._problems]
        if wrong or Offer.problem:
            plan.counter = plan.per_token = None
            plan.reason = wrong[0] if wrong else Offer.problem
        self._place(plan)
        self._scope_tokens(plan, world_size, tokens, token_scope, packed and packed[0])
        self._find_precision(plan, chunks, tokens is not None)
        return plan

    def timings(self) -> list[tuple[float, float]]:
        """New (seconds, work) samples of the straggler timer. Asked for after each `plan`."""
        if self._probe is None and self._model is not None and self._options.get("straggler"):
            from mfu_agent.trainer.inspection.straggler_timer import Probe

            self._probe = Probe(self._model.get(), self._model_parallel_size)
        return self._probe.timings() if self._probe else []

    def close(self) -> None:
        """Takes back whatever was attached to the user's model."""
        for attached in (self._observer, self._probe):
            if attached is not None:
                attached.close()
        self._observer = self._probe = None

    def _follow_model(self, world_size: int) -> list[Any]:
        """The modules being trained. An in-process restart brings new ones, and a new layout."""
        chunks, arguments = self._given.get() or Offer.model.get(), megatron.arguments()
        restarted, self._arguments = arguments is not self._arguments, arguments
        if not chunks and arguments is not None:
            known = [] if restarted or self._model is None else self._model.get()
            chunks = known or megatron.find_model()
        if self._model is None or restarted or not self._model.holds(chunks):
            self.close()
            self._model, self._layout = Chunks(chunks), None
            self._counting.follow(chunks)
        if self._layout is None and megatron.is_training(chunks):
            self._layout = megatron.find_layout(chunks, world_size)
        return chunks

    def _place(self, plan: Plan) -> None:
        size = Offer.model_parallel_size or 1
        if self._layout is not None:
            plan.layout, plan.replica = self._layout.sizes, self._layout.replica
            plan.stage, size = self._layout.stage or 0, self._layout.replica_size
        size = self._options.get("model_parallel_size", size)
        plan.model_parallel_size = self._model_parallel_size = size

    def _scope_tokens(
        self,
        plan: Plan,
        world_size: int,
        tokens: float | None,
        token_scope: str | None,
        packed_tokens: float | None,
    ) -> None:
        wrong = [self._problems[name] for name in _SCOPING if name in self._problems]
        scope = token_scope or self._options.get("token_scope")
        in_megatron = self._model is not None and megatron.is_training(self._model.get())
        if scope is None and in_megatron:
            if self._scope is None and tokens:
                seq_len, batch = self._counting.seq_len, megatron.batch_sequences()
                self._scope = decide_scope(tokens, batch, seq_len, packed_tokens)
            scope, why = self._scope or ("replica", "")
            if scope is None:
                wrong.append(why)
            else:
                plan.note = f"{plan.note} {why}".strip()
        self.unsettled = in_megatron and not tokens and self._scope is None and not token_scope
        plan.token_scope = scope or "replica"
        size = plan.model_parallel_size
        size_is_known = self._layout or not in_megatron or "model_parallel_size" in self._options
        if plan.token_scope == "replica" and world_size > 1:
            if not size_is_known:
                wrong.append(
                    f"The parallel layout of Megatron {megatron.version()} can't be read: set "
                    "MFU_AGENT_MODEL_PARALLEL_SIZE to TP x PP x CP."
                )
            elif world_size % size:
                plan.scale, plan.reason = (
                    0.0,
                    (
                        f"model_parallel_size={size} does not divide the world size, {world_size}: "
                        "give TP x PP x CP."
                    ),
                )
                return
        if wrong and token_scope is None:
            plan.scale, plan.reason = 0.0, wrong[0]
        elif plan.token_scope == "replica":
            plan.scale = world_size / size

    def _find_precision(self, plan: Plan, chunks: list[Any], has_run: bool) -> None:
        config = megatron.settings(chunks)
        given = self._options.get("precision")
        plan.requested_precision = (
            given or megatron.requested_precision(config) or Offer.requested_precision
        )
        why = ""
        if given:
            plan.linear_shares = plan.score_shares = {given: 1.0}
            plan.precision_source = "argument"
        elif chunks:
            why = self._observe(plan, chunks)
        elif has_run and (megatron.may_quantize(config) or _engine_autocast_was_used(config)):
            why = "FP8 or FP4 may be on, and mfu_agent.init was not given the model's modules"
        elif plan.requested_precision in ("fp16", "bf16"):
            plan.linear_shares = plan.score_shares = {plan.requested_precision: 1.0}
        elif config is not None and has_run:
            why = "Megatron is set to FP32, and mfu_agent.init was not given the model's modules"
        if why:
            plan.precision_source = "unknown"
            plan.precision_reason = (
                f"The precision is unknown: {why}. MFU_AGENT_PRECISION states it."
            )

    def _observe(self, plan: Plan, chunks: list[Any]) -> str:
        """Why the precision is unknown, or "" if the plan now has it."""
        if self._observer is None:
            from mfu_agent.trainer.inspection.precision.observer import Observer, Sizing

            counting, sizes = self._counting, plan.layout
            tp, pp = sizes.get("tp", 1), sizes.get("pp", 1)
            sizing = Sizing(counting.shape, counting.flops_per_token, counting.attention, tp, pp)
            self._observer = Observer(sizing)
        mix = self._observer.observe(chunks)
        self.unsettled |= self._observer.changed
        plan.recipe, plan.quantized_weight_ratio = mix.recipe, mix.quantized_weight_ratio
        plan.precision_pending = mix.pending
        if mix.linear:
            plan.linear_shares, plan.stage_weighted = mix.linear, mix.stage_weighted
            plan.score_shares = mix.scores or dict.fromkeys(mix.linear, 0.0)
            plan.precision_source = "observed"
        return mix.reason


def _engine_autocast_was_used(config: Any) -> bool:
    if config is not None or "transformer_engine" not in sys.modules:
        return False
    from mfu_agent.trainer.inspection.precision import engine

    return engine.autocast_was_used()
