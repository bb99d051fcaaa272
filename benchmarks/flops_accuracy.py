"""Measures each family's error against FlopCounterMode.

From the repository's root: python -m benchmarks.flops_accuracy
"""

from __future__ import annotations

import random
import sys
from collections import defaultdict

from mfu_agent.flops.transformers.families import FAMILIES
from mfu_agent.flops.transformers.family_keys import FamilyKeys
from tests.flops.reference import compare

SEEDS = range(5, 11)  # none that the tests use


def kind(model_type: str) -> str:
    family = FAMILIES[model_type]
    keys = FamilyKeys({}, model_type, family, is_nested=True)
    if family.layout in ("encoder", "encoder_decoder"):
        return "Encoders" if family.layout == "encoder" else "Encoder-decoders"
    if family.recurrent:
        return "State-space and hybrid"
    if keys.has("kv_lora_rank"):
        return "Latent attention"
    return "Mixtures of experts" if keys.has("num_experts") else "Dense decoders"


def worst_error(model_type: str) -> float:
    """The largest relative error, in total FLOPs or in any layer's unmasked pairs."""
    worst = 0.0
    for seed in SEEDS:
        config, truth, *counts = compare(model_type, random.Random(f"{model_type}{seed}"))
        for count in counts:
            ours, theirs = [count.flops, *count.mask_pairs], [truth.flops, *truth.mask_pairs]
            error = max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True))
            if error > 1e-9:
                print(f"{error:.2%} off: {count} against {truth} for {config}", file=sys.stderr)
            worst = max(worst, error)
    return worst


def main() -> None:
    errors: dict[str, dict[str, float]] = defaultdict(dict)
    for model_type in FAMILIES:
        errors[kind(model_type)][model_type] = worst_error(model_type)
    print("| Kind | `model_type` | Worst error |\n|---|---|---|")
    for name, families in errors.items():
        listed = ", ".join(sorted(families))
        print(f"| {name} ({len(families)}) | {listed} | {max(families.values()):.2%} |")


if __name__ == "__main__":
    main()
