"""What an observed step tells beside its FLOPs: the precision, and how much is recomputed."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from mfu_agent.channel.messages import Precision
from mfu_agent.torch_access.modules import WeakModules
from mfu_agent.trainer.work.observing.observer import Observation
from mfu_agent.trainer.work.observing.roles import Ran
from mfu_agent.trainer.work.observing.unseen import find_unseen
from mfu_agent.trainer.work.observing.weights import WeightShapes

_SCORES = ("attention", "batched")
_NEGLIGIBLE = 0.001  # Of the FLOPs, as a rotary embedding's product is.
_MAX_UNKNOWN = 0.02
_TRIES = 4  # Steps to wait for an observation, before the modules' own answer is taken.


class ObservedPrecision:
    """Any observation will do. It asks for one if the modules may not tell these things."""

    def __init__(self, models: list[Any], may_observe: bool, is_needed: bool) -> None:
        self.recomputed_ratios = 0.0, 0.0
        self._models, self._is_needed = WeakModules(models), is_needed
        self._most_tries = _TRIES if may_observe else 0
        self._tries = self._most_tries if is_needed else 0
        self._observation: Observation | None = None  # Its lengths are on their way to the host.
        self._linear: dict[str, float] = {}
        self._scores: dict[str, float] = {}
        self._is_whole = False
        self._of_modules: dict[str, float] = {}

    @property
    def wants_observation(self) -> bool:
        return self._tries > 0 and self._observation is None

    def end_step(self, observation: Observation | None) -> bool:
        """Whether there is something new to say."""
        if not (observation or self._tries or self._observation):
            return False
        self._observation = observation or self._observation
        if self._observation is None or not self._observation.has_arrived():
            had_tries, self._tries = self._tries, max(self._tries - 1, 0)
            return had_tries == 1
        observation, self._observation, self._tries = self._observation, None, 0
        unseen = find_unseen(observation, WeightShapes(self._models.get()))
        scores = [ran for ran in observation.products if ran.product.kind in _SCORES]
        others = [ran for ran in observation.products if ran.product.kind not in _SCORES]
        self.recomputed_ratios = _recomputed_ratio(others), _recomputed_ratio(scores)
        linear = _shares(others)
        # Kernels for attention that are out of sight compute in 16 bits.
        hidden = {"fp16" if "fp16" in linear else "bf16": 1.0} if unseen.scores else {}
        self._linear, self._scores = linear, _shares(scores) or hidden
        self._is_whole = not unseen.linear
        return True

    def precision(self, of_modules: Precision, is_bound: bool) -> Precision:
        """A lower bound has only the products that were observed, whatever else ran."""
        if of_modules.source == "argument":
            return of_modules
        if of_modules.linear_shares:
            if self._of_modules and self._of_modules != of_modules.linear_shares:
                self._linear, self._tries = (
                    {},
                    self._most_tries if self._is_needed else 0,
                )  # The job has changed.
            self._of_modules = of_modules.linear_shares
        elif of_modules.reason and not (of_modules.pending or self._is_needed):
            self._is_needed, self._tries = True, self._most_tries  # The modules have no answer.
        if self._linear and (self._is_whole or is_bound):
            found = Precision("observed", self._linear, self._scores)
        elif self._tries:
            found = Precision("unknown", pending=True)
        else:
            return of_modules
        return found._replace(
            requested=of_modules.requested,
            recipe=of_modules.recipe,
            quantized_weight_ratio=of_modules.quantized_weight_ratio,
        )


def _shares(products: list[Ran]) -> dict[str, float]:
    """Empty if the operands of many products don't tell, as Transformer Engine's don't."""
    flops: dict[str, float] = defaultdict(float)
    for ran in products:
        flops[ran.precision] += 0.0 if ran.role == "recomputed" else ran.flops
    total = sum(flops.values())
    if flops.pop("", 0.0) > _MAX_UNKNOWN * total:
        return {}
    kept = {name: part for name, part in flops.items() if part > _NEGLIGIBLE * total}
    return {name: round(part / sum(kept.values()), 4) for name, part in kept.items()}


def _recomputed_ratio(products: list[Ran]) -> float:
    repeated = sum(ran.flops for ran in products if ran.role == "recomputed")
    return round(repeated / (sum(ran.flops for ran in products) - repeated or 1), 3)
