"""Works out a token's FLOPs, from the user's options or from the model that is being trained."""

from __future__ import annotations

from mfu_agent.trainer.frameworks import megatron
from mfu_agent.trainer.inspection.modules import Chunks, Offer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mfu_agent.flops import ModelShape, StepCounter, StepFlops
    from mfu_agent.trainer.inspection.flops_rule import Plan

_NO_MODEL = (
    "The model is not known: pass model and seq_len, or flops_per_token, to mfu_agent.init, or "
    "set MFU_AGENT_MODEL and MFU_AGENT_SEQ_LEN."
)
_NO_LENGTH = (
    "The sequence length is not known: pass seq_len to mfu_agent.init, or set MFU_AGENT_SEQ_LEN."
)
_NO_DOCUMENTS = (
    "Sequences are packed, and their lengths can't be seen from here: pass seq_lens to "
    "report_step, or start the script with `mfu-agent run`."
)
_WINDOWS = (
    "Megatron keeps only sums of packed lengths, which don't tell a sliding window's FLOPs: set "
    "MFU_AGENT_ATTENTION=half to count them as Megatron does."
)


class Counting:
    def __init__(self, options: dict[str, Any], model_problem: str) -> None:
        """Raises ValueError if `options["model"]` is wrong."""
        self.flops_per_token: float | None = options.get("flops_per_token")
        self.attention: str = options.get("attention", "mask")
        self.seq_len: int | None = options.get("seq_len")
        self._given_seq_len = self.seq_len
        self._counter: StepCounter | None = None
        self._reason = model_problem or _NO_MODEL
        self._per_token: tuple[float | None, StepFlops] | None = None  # At that length.
        model = options.get("model")
        is_module = bool(Chunks(model).get())
        self._is_described = bool(model_problem) or (model is not None and not is_module)
        try:
            if model is not None:
                self._read(model)
        except ValueError:
            if not (is_module and self.flops_per_token):  # Then it is there to be observed.
                raise

    @property
    def shape(self) -> ModelShape | None:
        """None too where it can't divide the user's own figure into its parts."""
        if self._counter is None or (self.flops_per_token and self.seq_len is None):
            return None
        return self._counter.shape

    def follow(self, chunks: list[Any]) -> None:
        """Reads the model as it is at its first step. A config that the user gave comes first."""
        source = chunks or megatron.arguments()
        if source is not None and not self._is_described:
            try:
                self._read(source)
            except ValueError as error:
                self._counter = None
                self._reason = f"The model can't be read ({error}): set MFU_AGENT_FLOPS_PER_TOKEN."
        self.seq_len = self._given_seq_len or megatron.sequence_length(chunks) or self.seq_len

    def fill(self, plan: Plan, packed: tuple[float, float] | None) -> None:
        """`packed` is a recent batch's tokens and squared lengths; zeros if they can't be seen."""
        counter, given = self._counter, self.flops_per_token
        plan.model = counter.shape.name if counter else ""
        plan.counter = None if given else counter
        if plan.counter and "text part only" in plan.counter.shape.notes:
            plan.note = "Only the FLOPs of the model's text part are counted."
        # Documents whose lengths have these sums cost what sequences of this length do.
        length = packed[1] / packed[0] if packed and packed[0] else self.seq_len
        if counter is None or (given and length is None):
            plan.per_token, plan.reason = ((given, 0.0), "") if given else (None, self._reason)
            return
        if self._per_token is None or self._per_token[0] != length:
            self._per_token = (length, counter.per_token(length or 1))
        linear, scores, more_linear, more_scores = self._per_token[1]
        plan.recomputed = (more_linear / linear, more_scores / scores if scores else 0.0)
        if length is None:
            plan.reason = _NO_LENGTH  # Steps that bring `seq_lens` are counted all the same.
            return
        scale = given / (linear + scores) if given else 1.0
        plan.per_token = (linear * scale, scores * scale)
        if (packed or Offer.only_length_sums) and not given:
            if packed and not packed[0]:
                plan.per_token, plan.reason = None, _NO_DOCUMENTS
            elif counter.packed_sums(1, 1) is None:
                plan.per_token, plan.reason = None, _WINDOWS

    def _read(self, model: Any) -> None:
        from mfu_agent import flops

        self._per_token = None
        try:
            shape = flops.read_model(model)
        except flops.UnsupportedModelError as error:
            self._counter, self._reason = None, str(error)
            return
        self._counter = flops.StepCounter(shape, self.attention, flops.read_recompute(model))
        self.seq_len = self._given_seq_len or shape.seq_len
