"""What sets one transformers family apart from another, beyond the sizes in its config."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from mfu_agent.flops.keys import Keys

FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
INDEXED = "indexed_attention"
RECURRENT = "linear_attention"
PARALLEL = "hybrid"  # attention and a recurrent mixer side by side

# Each pattern is called with the keys, a layer's index and the number of layers.
MixerPattern = Callable[[Keys, int, int], str]
SparsePattern = Callable[[Keys, int, int], bool]


@dataclass(frozen=True)
class Family:
    """The defaults describe Llama. Experts, latent attention and windows follow from the keys that
    the family's config class has. The patterns apply where a config lists no layer types.
    """

    layout: Literal["decoder", "encoder", "encoder_decoder", "gemma4"] = "decoder"
    gated: bool = True
    head_dim: bool = True  # whether the model obeys a head_dim that its config class lacks
    output_gate: Literal["channels", "heads"] | None = None
    recurrent: str | None = None
    mixers: MixerPattern | None = None
    sparse: SparsePattern | None = None
    shared_gate: bool = False
    routed_attention: bool = False  # each chosen expert brings its own queries
    head_transform: bool = False  # a dense layer before the logits
    # Sizes that the model works out for itself, by their names in family_keys.SYNONYMS.
    derived: Mapping[str, Callable[[Keys], int | None]] = field(default_factory=dict)
    # Keys that the config class takes without declaring them, with their defaults.
    extra: Mapping[str, Any] = field(default_factory=dict)
    # Keys whose FLOPs are modelled only for the listed values.
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # Keys that the config class declares and the model ignores.
    unused: tuple[str, ...] = ()


def full_every(period: str | int, others: str = SLIDING, *, first: int = 1) -> MixerPattern:
    """Full attention where a layer's number, counted from `first`, is a multiple of `period`."""

    def pattern(keys: Keys, index: int, count: int) -> str:
        step = keys.size(period) if isinstance(period, str) else period
        return FULL if (index + first) % step == 0 else others

    return pattern


def full_where(is_full: SparsePattern, others: str = SLIDING) -> MixerPattern:
    return lambda keys, index, count: FULL if is_full(keys, index, count) else others


def always(kind: str) -> MixerPattern:
    return lambda keys, index, count: kind


def cycle(*kinds: str) -> MixerPattern:
    return lambda keys, index, count: kinds[index % len(kinds)]


def dense_first(layers: str | int) -> SparsePattern:
    def pattern(keys: Keys, index: int, count: int) -> bool:
        return index >= (keys.size(layers, minimum=0) if isinstance(layers, str) else layers)

    return pattern
