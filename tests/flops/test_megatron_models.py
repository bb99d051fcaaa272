"""Real Megatron Core models on the CPU, against FlopCounterMode, recomputation included."""

from pathlib import Path

import pytest

from tests.megatron.harness import wheels
from tests.megatron.harness.fixtures import jobs  # noqa: F401

MOE = {"num_moe_experts": 4, "moe_ffn_hidden_size": 48, "gated_linear_unit": True}
SHARED = {**MOE, "moe_shared_expert_intermediate_size": 80, "moe_layer_freq": [0, 1, 1]}
MLA = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_head_dim": 16, "qk_pos_emb_head_dim": 8}
MLA |= {"v_head_dim": 12, "rope_type": "rope", "normalization": "LayerNorm"}
FULL = {"recompute_granularity": "full", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective"}
CASES = {
    "plain": {},
    "gated": {"num_query_groups": 2, "kv_channels": 32, "attention_output_gate": True},
    "shared": {**SHARED, "moe_shared_expert_gate": True},
    "latent-experts": {**MOE, "moe_latent_size": 32, "moe_router_topk": 3},
    "latent-attention": MLA,
    "mtp": {**SHARED, "mtp_num_layers": 2},
    "detached-mtp": {"mtp_num_layers": 1, "mtp_detach_heads": True},
    "lora": {},
    "uniform": {**FULL, "recompute_method": "uniform"},
    "uniform-mtp": {**FULL, "recompute_method": "uniform", "mtp_num_layers": 1},
    "block": {**FULL, "recompute_method": "block"},
    "core-attention": SELECTIVE,
    "modules": {**SHARED, **MLA, **SELECTIVE, "recompute_modules": ["mlp", "moe", "mla_up_proj"]},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_core_model_costs_what_torch_counts(jobs, name):  # noqa: F811
    def run(folder):
        script = Path(__file__).with_name("megatron_models.py")
        return jobs.machine(wheels.CURRENT).run([script], folder, ranks=1, env={}).result(0)

    result = jobs.once("flops-of-core-models", run)[name]
    assert result["counted"] == pytest.approx(result["measured"], rel=0.002)
