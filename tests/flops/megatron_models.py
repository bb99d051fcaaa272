"""Runs one step of small real Megatron Core models, and leaves FlopCounterMode's count and ours."""

import json
import sys
from pathlib import Path

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from mfu_agent.flops import StepCounter, read_model, read_recompute
from tests.flops.test_megatron_models import CASES

SEQ_LEN = 32
sys.modules["triton.runtime.jit"] = None  # the counter must not take the stand-in for Triton
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402


class Lora(torch.nn.Module):
    """Laid out as Megatron-Bridge's LoRALinear is."""

    def __init__(self, wrapped):
        super().__init__()
        outputs, inputs = wrapped.weight.shape
        self.to_wrap, self.adapter = wrapped, torch.nn.Sequential()
        self.adapter.linear_in = torch.nn.Linear(inputs, 8, bias=False)
        self.adapter.linear_out = torch.nn.Linear(8, outputs, bias=False)

    def forward(self, hidden):
        output, bias = self.to_wrap(hidden)
        return output + self.adapter(hidden), bias


def build(options):
    config_class = MLATransformerConfig if "kv_lora_rank" in options else TransformerConfig
    config = config_class(
        num_layers=3,
        hidden_size=64,
        num_attention_heads=4,
        ffn_hidden_size=96,
        add_bias_linear=False,
        use_cpu_initialization=True,
        attention_backend=AttnBackend.unfused,
        **options,
    )
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(config, use_transformer_engine=True)
    mtp = None
    if config.mtp_num_layers:
        mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, use_transformer_engine=True)
    return GPTModel(config, spec, vocab_size=160, max_sequence_length=SEQ_LEN, mtp_block_spec=mtp)


def compare(name, options):
    model = build(options)
    if name == "lora":
        model.requires_grad_(False)
        for layer in model.decoder.layers:
            layer.self_attention.linear_proj = Lora(layer.self_attention.linear_proj)
            layer.mlp.linear_fc2 = Lora(layer.mlp.linear_fc2)
    tokens = torch.arange(SEQ_LEN)[None]
    future = torch.ones(1, 1, SEQ_LEN, SEQ_LEN).triu(1).bool()
    with FlopCounterMode(display=False) as counter:
        model(tokens, tokens, future, labels=tokens).sum().backward()
    ours = StepCounter(read_model([model]), "full", read_recompute([model])).packed([SEQ_LEN])
    return {"measured": counter.get_total_flops(), "counted": ours.hardware}


def main():
    torch.distributed.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    model_parallel_cuda_manual_seed(0)
    results = {name: compare(name, options) for name, options in CASES.items()}
    Path("rank0.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
