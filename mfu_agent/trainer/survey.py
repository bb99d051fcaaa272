"""Turns the user's options, and what can be seen of the job, into a Plan."""

from __future__ import annotations

from mfu_agent.trainer.plan import Plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mfu_agent.flops import StepCounter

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
        self._options = {name: value for name, value in options.items() if name != "model"}
        self._problems = problems
        self._counter: StepCounter | None = None
        self._model_name = ""
        self._seq_len: int | None = options.get("seq_len")
        self._model_reason = problems.get(
            "model",
            "The model is not known: pass model and seq_len, or flops_per_token, to "
            "mfu_agent.init, or set MFU_AGENT_MODEL and MFU_AGENT_SEQ_LEN.",
        )
        if "model" in options:
            self._read_model(options["model"])

    def plan(self, world_size: int, tokens: float | None, token_scope: str | None) -> Plan:
        """Runs on the training thread at the end of a step, at most every few seconds.

        `tokens` is what that step reported, or None when `init` asks before any step.
        `token_scope` is set when an integration reports, and overrides the user's.
        """
        plan = Plan()
        plan.model = self._model_name
        self._count_flops(plan)
        self._scope_tokens(plan, world_size, token_scope)
        precision = self._options.get("precision")
        if precision:
            plan.linear_shares = plan.score_shares = {precision: 1.0}
            plan.precision_source, plan.requested_precision = "argument", precision
        return plan

    def timings(self) -> list[tuple[float, float]]:
        """New (seconds, work) samples of the straggler timer. Asked for after each `plan`."""
        return []

    def close(self) -> None:
        """Takes back whatever was attached to the user's model."""

    def _read_model(self, model: Any) -> None:
        from mfu_agent import flops

        try:
            shape = flops.read_model(model)
        except flops.UnsupportedModelError as error:
            self._model_reason = str(error)
            return
        attention = self._options.get("attention", "mask")
        self._counter = flops.StepCounter(shape, attention, flops.read_recompute(model))
        self._model_name = shape.name
        self._seq_len = self._seq_len or shape.seq_len

    def _count_flops(self, plan: Plan) -> None:
        given = self._options.get("flops_per_token")
        wrong = [self._problems[name] for name in _DECISIVE if name in self._problems]
        if wrong:
            plan.reason = wrong[0]
        elif given:
            plan.per_token = (given, 0.0)
        elif self._counter is None:
            plan.reason = self._model_reason
        elif self._seq_len is None:
            plan.counter = self._counter
            plan.reason = (
                "The sequence length is not known: pass seq_len to mfu_agent.init, or set "
                "MFU_AGENT_SEQ_LEN."
            )
        else:
            plan.counter = self._counter
            linear, scores, more_linear, more_scores = self._counter.per_token(self._seq_len)
            plan.per_token = (linear, scores)
            plan.recomputed = (more_linear / linear, more_scores / scores if scores else 0.0)

    def _scope_tokens(self, plan: Plan, world_size: int, token_scope: str | None) -> None:
        wrong = [self._problems[name] for name in _SCOPING if name in self._problems]
        plan.token_scope = token_scope or self._options.get("token_scope", "replica")
        plan.model_parallel_size = size = self._options.get("model_parallel_size", 1)
        if wrong and token_scope is None:
            plan.scale, plan.reason = 0.0, wrong[0]
        elif plan.token_scope == "replica":
            plan.scale = world_size / size
            if world_size > 1 and world_size % size:
                plan.scale = 0.0
                plan.reason = (
                    f"model_parallel_size={size} does not divide the world size, {world_size}: "
                    "give TP x PP x CP."
                )
