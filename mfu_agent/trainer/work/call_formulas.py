"""Counts a step's calls by each model's formula, and checks the formulas against an observation."""

from __future__ import annotations

from typing import Any

from mfu_agent import flops
from mfu_agent.flops import Matmul, ModelShape, Recompute, StepFlops
from mfu_agent.flops.calls import CallCounter, forward_only, has_decoder, with_parts
from mfu_agent.flops.modules.mismatch import weight_ratio
from mfu_agent.flops.shape import TEXT_ONLY_NOTE, Part
from mfu_agent.flops.sources import unwrap_model
from mfu_agent.safety.guard import contained
from mfu_agent.safety.interruptions import pass_on_interruption
from mfu_agent.trainer.work.inputs.calls import Call
from mfu_agent.trainer.work.observing.roles import Ran
from mfu_agent.trainer.work.repeats import Rates

_TOLERANCE = 0.005
_HEAD_TOLERANCE = 0.002


class Formula:
    """One model's formula, for the weights that are trained at present."""

    def __init__(self, model: Any, attention: str) -> None:
        """Raises ValueError if the model has none."""
        self.shape = flops.read_model(model)
        settings = getattr(getattr(unwrap_model(model), "config", None), "__dict__", {})
        if any(value for name, value in settings.items() if name.endswith("layerdrop")):
            raise ValueError("the model drops layers at random")
        self.weight_ratio = weight_ratio(self.shape, model)
        self._has_decoder = has_decoder(self.shape)
        self._attention, self._recompute = attention, flops.read_recompute(model)
        self._counters: dict[tuple[bool, str], CallCounter] = {}
        self._rates: dict[bool, Rates | None] = {}  # With gradients, and without.

    def fits(self, call: Call) -> bool:
        is_text = call.tokens is not None and not call.has_other_inputs
        return is_text and self._has_decoder == (call.targets is not None)

    def count(self, call: Call, by_labels: bool, parts: str) -> StepFlops:
        """`parts` is "all", or only the "matrices", or only the "dense" ones, without experts."""
        counter = self._counter(call.has_gradients, parts)
        assert call.tokens is not None
        lengths = call.tokens.lengths()
        head_tokens = call.labelled_tokens() if by_labels else None
        if head_tokens is None and call.kept_logits:
            head_tokens = min(call.kept_logits * call.tokens.rows, sum(lengths))
        return counter.count(lengths, call.targets.lengths() if call.targets else (), head_tokens)

    def find_rates(self, has_gradients: bool) -> Rates | None:
        if has_gradients not in self._rates:
            counter = self._counter(has_gradients, "all")
            one, two = counter.count([1]), counter.count([2])
            squared_scores = two.scores / 2 - one.scores
            rates = Rates(one.linear, one.scores - squared_scores, squared_scores)
            self._rates[has_gradients] = None if counter.has_windows else rates
        return self._rates[has_gradients]

    def _counter(self, has_gradients: bool, parts: str) -> CallCounter:
        def keep(part: Part) -> Part | None:
            is_left_out = parts == "dense" and part.component == "routed_experts"
            return part if isinstance(part, Matmul) and not is_left_out else None

        if (has_gradients, parts) not in self._counters:
            shape = self.shape if has_gradients else forward_only(self.shape)
            shape = shape if parts == "all" else with_parts(shape, keep)
            recompute = self._recompute if has_gradients else Recompute()
            self._counters[has_gradients, parts] = CallCounter(shape, self._attention, recompute)
        return self._counters[has_gradients, parts]


class Formulas:
    def __init__(self, models: list[Any], attention: str) -> None:
        self._formulas = [_read_formula(model, attention) for model in models]
        self.is_right: bool | None = None  # None until that is checked, or taken on trust.
        self._by_labels: bool | None = False  # The head takes labelled tokens only. None: unsure.
        # A shape's notes on lengths and towers are about a count that has not seen the inputs.
        notes = self.shape.notes if self.shape else ()
        self.notes = tuple(one for one in notes if one != TEXT_ONLY_NOTE and "seq_len" not in one)

    @property
    def shape(self) -> ModelShape | None:
        """Of the first model."""
        return self._formulas[0].shape if self._formulas[0] else None

    @property
    def is_settled(self) -> bool:
        """No observation could change how the formulas count."""
        return bool(self.is_right) and self._by_labels is not None

    @property
    def needs_labels(self) -> bool:
        return not self.is_right or self._by_labels is not False

    def fit_weights(self, models: set[int], is_split: bool) -> bool:
        """Whether these models have the weights that their formulas expect, or shards of them."""
        called = (self._formulas[number] for number in models)
        ratios = [formula.weight_ratio if formula else 2.0 for formula in called]
        return all(ratio == 1 or (is_split and ratio < 1) for ratio in ratios)

    def apply_to(self, calls: list[Call]) -> bool:
        for call in calls:
            if not ((formula := self._formulas[call.model]) and formula.fits(call)):
                return False
        return self.is_right is not False and bool(calls)

    def count(self, calls: list[Call]) -> StepFlops | None:
        """None while an observation must first show whether, or how, the formulas are right."""
        counted = self._count(calls, bool(self._by_labels)) if self.is_right else None
        if counted and self._by_labels is None:
            other = self._count(calls, True)
            return counted if _agree(other.linear, counted.linear, 2 * _TOLERANCE) else None
        return counted

    def find_rates(self, calls: list[Call]) -> Rates | None:
        """For calls of one kind. None if lengths count in another way, as under a window."""
        first, formula = calls[0], self._formulas[calls[0].model]
        if formula is None or any(call.targets or call.kept_logits for call in calls):
            return None
        return formula.find_rates(first.has_gradients)

    def check(self, calls: list[Call], products: list[Ran], is_complete: bool) -> None:
        """Compares the products with weights. Attention's kernels are often out of sight."""
        padded = [call.as_padded() for call in calls]
        seen = sum(
            p.flops for p in products if p.product.kind == "matrix" and p.role != "recomputed"
        )
        # Experts that run as batched products are not among those that were summed.
        for parts in ("matrices", "dense"):
            whole, labelled = (self._count(padded, by, parts) for by in (False, True))
            nearest = min(whole.linear, labelled.linear, key=lambda one: abs(one - seen))
            if _agree(seen, nearest, _TOLERANCE):
                is_unsure = _agree(whole.linear, labelled.linear, _HEAD_TOLERANCE)
                self._by_labels = None if is_unsure else nearest != whole.linear
                self.is_right = True
                return
        most = self._count(padded, False, "matrices")
        fit = self.fit_weights({call.model for call in calls}, is_split=False)
        self.is_right = not is_complete and seen < most.linear and fit
        self._by_labels = False

    def trust(self) -> None:
        self.is_right, self._by_labels = True, bool(self._by_labels)

    def _count(self, calls: list[Call], by_labels: bool, parts: str = "all") -> StepFlops:
        counts = [
            formula.count(call, by_labels, parts)
            for call in calls
            if (formula := self._formulas[call.model])
        ]
        return counts[0] if len(counts) == 1 else StepFlops(*map(sum, zip(*counts, strict=True)))


def _read_formula(model: Any, attention: str) -> Formula | None:
    with contained("reading the model"):
        try:
            return Formula(model, attention)
        except ValueError as error:
            pass_on_interruption(error)
    return None


def _agree(one: float, other: float, tolerance: float) -> bool:
    return abs(one - other) <= tolerance * other
