"""Scans a model's modules, and weights what each ran in by its FLOPs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic, thread_time
from typing import Any

from mfu_agent.flops import ModelShape
from mfu_agent.trainer.frameworks import megatron
from mfu_agent.trainer.inspection.precision import engine
from mfu_agent.trainer.inspection.precision.autocast import (
    AutocastReader,
    NotSeenYetError,
    fp32_or_tf32,
)
from mfu_agent.trainer.inspection.precision.budget import Budget, from_sizes, one_stage, whole_model
from mfu_agent.trainer.inspection.precision.inventory import Inventory, Site
from mfu_agent.trainer.inspection.precision.products import (
    FLOAT32,
    NO_AUTOCAST,
    Products,
    UnknownPrecisionError,
)
from mfu_agent.trainer.inspection.precision.weight_sums import LAYERS, Tally

# Waits are multiples of what the last look cost, so any model spends under 0.01% of its time here.
_SCAN_WAIT_FACTOR = 25_000
_INVENTORY_WAIT_FACTOR = 50_000
_MIN_INVENTORY_WAIT_SECONDS = 60.0
_SPOT_CHECKS = 3  # Modules read between scans, which catch a change to the whole model at once.
_UNREADABLE = (AttributeError, LookupError, TypeError, ValueError)
_NEGLIGIBLE = 0.02  # Of a model's weights: adapters, routers and unused poolers.


@dataclass
class Mix:
    """Shares of the FLOPs by precision, or the reason why they are not known."""

    linear: dict[str, float] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    stage_weighted: bool = False
    recipe: str = ""
    quantized_weight_ratio: float | None = None
    reason: str = ""
    pending: bool = False  # The next step will tell.


@dataclass(frozen=True)
class Sizing:
    """What is known of the model's FLOPs, and of how it is split."""

    shape: ModelShape | None = None
    flops_per_token: float | None = None  # Used when there is no shape.
    attention: str = "mask"
    tensor_parallel_size: int = 1
    stages: int = 1


class Observer:
    """Follows one model, which it does not keep alive."""

    def __init__(self, sizing: Sizing, clock: Callable[[], float] = monotonic) -> None:
        self.changed = False  # The last scan differed from the one before: worth another look.
        self._sizing, self._clock = sizing, clock
        self._autocast = AutocastReader()
        self._inventory: Inventory | None = None
        self._budgets: dict[bool, Budget] = {}
        self._mix: Mix | None = None
        self._samples: list[Site] = []
        self._readings: list[Products | None] = []
        self._scan_due = self._inventory_due = self._began = 0.0
        self._has_seen_quantized = False

    def observe(self, chunks: list[Any]) -> Mix:
        """The mix of the step that has just ended. It scans only when it can afford to."""
        is_due = self.changed or self._clock() >= self._scan_due
        if self._mix is not None and not is_due and _spot_check(self._samples) == self._readings:
            return self._mix
        mix, self._began = Mix(), thread_time()
        try:
            self._scan(chunks, mix)
        except UnknownPrecisionError as error:
            mix.reason, mix.pending = str(error), isinstance(error, NotSeenYetError)
            mix.recipe = "custom" if isinstance(error, engine.CustomRecipeError) else mix.recipe
        except _UNREADABLE as error:
            mix.reason = f"a library keeps its state in an unknown way ({error!r:.100})"
        if mix.reason:
            mix.linear, mix.scores, mix.stage_weighted = {}, {}, False
        sites = self._inventory.sites if self._inventory else []
        self._samples = sites[len(sites) // 8 :: len(sites) // _SPOT_CHECKS + 1]
        self._readings = _spot_check(self._samples)
        self._scan_due = self._clock() + (thread_time() - self._began) * _SCAN_WAIT_FACTOR
        # One more look, in case this one followed an evaluation; never two in a row.
        differs = self._mix is not None and mix != self._mix
        self.changed, self._mix = mix.pending or (differs and not self.changed), mix
        return mix

    def close(self) -> None:
        self._autocast.close()

    def _scan(self, chunks: list[Any], mix: Mix) -> None:
        inventory = self._current_inventory(chunks)
        mix.quantized_weight_ratio = inventory.quantized_weight_ratio
        if not inventory.is_real:
            return
        if inventory.uses_engine:
            engine.check_readable()
        config = getattr(megatron.core_model(chunks), "config", None)
        if config is not None and not megatron.is_known_version():
            raise UnknownPrecisionError(f"Megatron {megatron.version()} is not a known release")
        tally = _tally(inventory)
        if tally is None:
            self._inventory = None
            return self._scan(chunks, mix)
        attention = [engine.read_attention(module()) for module in inventory.attention]
        mix.recipe = "+".join(tally.recipes())
        quantized = bool(mix.recipe) or any(attention)
        self._has_seen_quantized |= quantized
        if config is None and inventory.uses_engine and not self._has_seen_quantized:
            _refuse_hidden_forward(inventory)
        signs = quantized or megatron.may_quantize(config)
        if signs and tally.unseen_ratio() > _NEGLIGIBLE:
            raise UnknownPrecisionError("some Transformer Engine layers run out of sight")
        if any(attention) and self._sizing.shape is None:
            raise UnknownPrecisionError("FP8 attention's share of the FLOPs is not known")
        mix.stage_weighted = signs and self._sizing.stages > 1
        shares = self._budget(chunks, tally, mix.stage_weighted, quantized)
        meanings = self._meanings(inventory, tally)
        mix.linear = tally.spread(shares.linear, meanings)
        scores = Tally((LAYERS, products, True, 1) for products in attention)
        mix.scores = scores.spread({LAYERS: shares.scores}, meanings, skip_unseen=False)

    def _current_inventory(self, chunks: list[Any]) -> Inventory:
        if self._inventory is None or self._clock() >= self._inventory_due:
            self._inventory = Inventory(chunks, self._sizing.tensor_parallel_size)
            cost, self._began = thread_time() - self._began, thread_time()
            wait = max(cost * _INVENTORY_WAIT_FACTOR, _MIN_INVENTORY_WAIT_SECONDS)
            self._inventory_due = self._clock() + wait
        return self._inventory

    def _meanings(self, inventory: Inventory, tally: Tally) -> dict[str, str]:
        """Precisions for the readers' open answers. "" is that of FLOPs which no module covers."""
        ratios = tally.surroundings() or {inventory.precision: 1.0}
        if ratios.get("", 0) > _NEGLIGIBLE:
            raise UnknownPrecisionError("the weights' dtype does not tell what is computed in")
        meanings = {NO_AUTOCAST: fp32_or_tf32()} if NO_AUTOCAST in ratios else {}
        if ratios.get(FLOAT32, 0) > _NEGLIGIBLE:
            witness = tuple(inventory.witness.get())
            if not witness:
                raise UnknownPrecisionError("no layer of the model has been seen to run")
            meanings[FLOAT32] = self._autocast.precision(witness)
        usual = max(ratios, key=ratios.__getitem__)
        usual = meanings.get(usual, usual)
        return {"": usual, FLOAT32: usual, **meanings}

    def _budget(self, chunks: list[Any], tally: Tally, by_stage: bool, quantized: bool) -> Budget:
        shape, stages = self._sizing.shape, self._sizing.stages
        if shape is None:
            if by_stage:
                raise UnknownPrecisionError("this stage's share of the FLOPs is not known")
            return from_sizes(tally, self._sizing.flops_per_token, quantized)
        if by_stage not in self._budgets:
            self._budgets[by_stage] = (
                one_stage(shape, megatron.stage_contents(chunks), stages, self._sizing.attention)
                if by_stage
                else whole_model(shape)
            )
        return self._budgets[by_stage]


def _spot_check(sites: list[Site]) -> list[Products | None]:
    try:
        return [site.read(site.module()) for site in sites]
    except (UnknownPrecisionError, *_UNREADABLE):  # A scan will say what is wrong.
        return []


def _tally(inventory: Inventory) -> Tally | None:
    """None if a module has been replaced since the inventory was taken."""
    rows = []
    for reference, read, group, size, trained in inventory.sites:
        module = reference()
        if module is None:
            return None
        rows.append((group, read(module), trained, size))
    return Tally(rows)


def _refuse_hidden_forward(inventory: Inventory) -> None:
    """A backward pass that repeats the forward one outside autocast wipes the FP8 flags."""
    linears = (site.module() for site in inventory.sites if site.read is engine.read_linear)
    if any(map(engine.ran_quantized_unseen, linears)):
        raise UnknownPrecisionError(
            "FP8 has run, but never as a step's last pass (torch.utils.checkpoint repeats a layer "
            "without it; Transformer Engine's own checkpoint does not)"
        )
