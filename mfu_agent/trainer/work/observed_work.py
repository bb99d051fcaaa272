"""What observations have shown of the models' work, while one set of their weights is trained."""

from __future__ import annotations

from typing import Any

from mfu_agent.channel.messages import Layout
from mfu_agent.flops import StepFlops
from mfu_agent.torch_access.modules import WeakModules
from mfu_agent.trainer.work.call_formulas import Formulas
from mfu_agent.trainer.work.discounter import AmbiguousPaddingError, Discounter
from mfu_agent.trainer.work.inputs.calls import Call
from mfu_agent.trainer.work.observing.observer import Observation
from mfu_agent.trainer.work.observing.tally import Tallier, Tally
from mfu_agent.trainer.work.observing.unseen import find_unseen
from mfu_agent.trainer.work.observing.weights import WeightShapes
from mfu_agent.trainer.work.scaling import Scaling, StepShape

SPLIT = "the model or its sequences are split among ranks by other means than DTensor's TP"
_NO_LAYOUT = "its products run on DTensors, and MFU_AGENT_MODEL_PARALLEL_SIZE does not give TP"
_NO_PRODUCTS = "no matrix product was seen"
_IRREGULAR = "steps of the same shapes do different work, and each is counted as the least"
_PADDING = "sources and targets are padded to one width, so their products can't be told apart"
_UNREAD_MASK_NOTE = "attention under a mask that could not be read counts every query-key pair"
_MAX_PATHS = 4  # More come from loops over chunks or experts, and are no sign of other work.


class ObservedWork:
    def __init__(self, models: list[Any], attention: str) -> None:
        self.formulas, self.scaling = Formulas(models, attention), Scaling()
        self.nodes = 0.0  # Of the latest step that did not compile.
        self._models, self._attention = WeakModules(models), attention
        self._discounter = Discounter(attention, self.formulas.shape)
        self.obstacle = ""  # Why observations can't count these steps. It is empty if they may.
        self._unseen = ""
        self._node_counts: set[float] = set()

    def see_nodes(self, nodes: float) -> bool:
        """Whether a step with these autograd nodes has taken a new path, as with a new loss."""
        self.nodes = nodes
        if nodes in self._node_counts or len(self._node_counts) >= _MAX_PATHS:
            return False
        self._node_counts.add(nodes)
        return len(self._node_counts) > 1

    @property
    def has_one_path(self) -> bool:
        return len(self._node_counts) == 1

    @property
    def uncounted(self) -> str:
        """What a count from the observations leaves out. It is empty if the count is whole."""
        return self._unseen or (_IRREGULAR if self.scaling.is_irregular else "")

    def examine(
        self,
        observation: Observation,
        calls: list[Call],
        is_whole: bool,
        layout: Layout,
        ranks: int,
    ) -> Tally | None:
        """Checks the formulas against an observation, and returns its sums if they can be used."""
        products, size, formulas = observation.products, layout.model_parallel_size, self.formulas
        weights = WeightShapes(self._models.get())
        unseen = find_unseen(observation, weights)
        is_distributed = any(product.is_distributed for product in products)
        if size == 1 < ranks and is_distributed:
            self.obstacle, formulas.is_right = _NO_LAYOUT, False
        elif size > 1 and not (is_distributed and layout.sizes.get("tp", size) == size):
            self.obstacle = SPLIT
        else:
            if is_whole and size == 1 and formulas.apply_to(calls):
                formulas.check(calls, products, is_complete=bool(products) and not unseen.linear)
            if not (formulas.is_right and formulas.apply_to(calls)):
                self.obstacle = "" if products else unseen.linear or _NO_PRODUCTS
                self._unseen = "; ".join(filter(None, unseen)) or self._unseen
        if self.obstacle or not products:
            return None
        tallier = Tallier(observation.log, calls, weights, self._attention)
        return tallier.tally(products, head_shards=size)

    def count(self, step: StepShape) -> tuple[StepFlops | None, tuple[str, ...]]:
        """A step's FLOPs, if the observed steps tell them, and what that count assumes."""
        tally = None if self.obstacle else self.scaling.predict(step)
        if tally is None:
            return None, ()
        try:
            flops = self._discounter.model_flops(tally, step.calls, bool(self.uncounted))
        except AmbiguousPaddingError:
            self.obstacle = _PADDING
            return None, ()
        is_unread = self._attention != "full" and any(term.mask is None for term in tally)
        return flops, (_UNREAD_MASK_NOTE,) if is_unread and not self.uncounted else ()
