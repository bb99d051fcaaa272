"""Runs on two ranks of the harness: surveys Megatron models whose kernels have no stand-in."""

import json
import os
import weakref
from pathlib import Path
from unittest import mock

import megatron.core
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.transformer_config import TransformerConfig

from mfu_agent.trainer.frameworks.megatron import find_model, find_packed_sums
from mfu_agent.trainer.inspection.inspector import Survey

SETTINGS = {
    "plain": {},
    "sequence_parallel": {"sequence_parallel": True},
    "context_parallel": {"context_parallel_size": 2},
    "window": {"window_size": (4, 0)},
    "sequence_and_context_parallel": {"sequence_parallel": True, "context_parallel_size": 2},
    "cuda_graphs": {"cuda_graph_impl": "local"},
}
PACKING = PackedSeqParams(qkv_format="thd", cu_seqlens_q=torch.tensor([0, 3, 8]))


def build(**sizes):
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=64,
        num_attention_heads=4,
        params_dtype=torch.bfloat16,
        use_cpu_initialization=True,
        **sizes,
    )
    return GPTModel(config, get_gpt_layer_with_transformer_engine_spec(), 128, 8)


def survey(model):
    started = Survey({"model": model, "seq_len": 8, "straggler": True}, {})
    plan = started.plan(2, 8, None)
    started.timings()
    return started, plan.describe()


def timed(model):
    return [name.split(".")[-1] for name, module in model.named_modules() if module._forward_hooks]


def with_master_weights():
    """Between steps, Megatron-FSDP 2 gives each module FP32 shards in place of its weights."""
    model = build()
    model.output_layer.float()
    with mock.patch("mfu_agent.trainer.frameworks.megatron.arguments", return_value=object()):
        return survey(model)[1]


def loop(model, look):
    """Whether what a loop lets go of is freed, after its variables have been looked through."""
    total_real_tokens_in_batch, seqlen_squared_sum_in_batch = 8, 34
    logits = torch.ones(8)
    reference = weakref.ref(logits)
    assert look() in ([model], (total_real_tokens_in_batch, seqlen_squared_sum_in_batch))
    del logits
    return reference() is None


def main():
    torch.distributed.init_process_group("gloo")
    result = {
        "timed": {},
        "work": {},
        "context_parallel": survey(build(context_parallel_size=2))[1],
    }
    with mock.patch.object(megatron.core, "__version__", "7.0.0"):
        result["unknown_version"] = survey(build(tensor_model_parallel_size=2))[1]
    result["master_weights"] = with_master_weights()
    model = build()
    result["freed"] = [loop(model, look) for look in (find_model, find_packed_sums)]
    for name, settings in SETTINGS.items():
        with mock.patch.dict(vars(model.config), settings):
            started = survey(model)[0]
            result["timed"][name] = timed(model)
            started.close()

    attention = model.decoder.layers[0].self_attention.core_attention
    attention.forward = lambda query, **_: query
    with mock.patch.object(model.config, "sequence_parallel", True):
        started = survey(model)[0]
    attention(torch.ones(8, 1, 4, 16))
    result["work"]["8"] = started.timings()[0][1]
    attention(torch.ones(8, 4, 16), packed_seq_params=PACKING)
    result["work"]["3+5"] = started.timings()[0][1]
    started.close()

    started = survey(model)[0]
    attention(torch.ones(8, 4, 16), packed_seq_params=PACKING)
    started.timings()
    result["timed"]["packed"] = timed(model)
    Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
