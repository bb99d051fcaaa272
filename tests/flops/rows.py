"""Reference figures, each row with its source, and a few configs that many tests use."""

import json
from pathlib import Path

from mfu_agent.flops import StepCounter, read_model


def _load(name):
    rows = json.loads((Path(__file__).with_name("data") / f"{name}.json").read_text())
    return {row["name"]: row for row in rows}


TRANSFORMERS, MEGATRON, PUBLISHED = _load("transformers"), _load("megatron"), _load("published")
LLAMA = TRANSFORMERS["llama-3-8b"]["config"]
LLAMA_FLOPS = TRANSFORMERS["llama-3-8b"]["flops"]["mask"]  # one sequence of 8192
TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "vocab_size": 80,
}


def per_token(source, seq_len, attention="mask"):
    return StepCounter(read_model(source), attention).per_token(seq_len).model


def without(config, key):
    return {name: value for name, value in config.items() if name != key}
