"""Configs saved from something other than their family's language model."""

import pytest
import transformers

from mfu_agent import AutoMFU
from mfu_agent.flops import UnsupportedModelError, read_model

from .reference import SEQ_LEN, measure
from .rows import LLAMA, TINY_LLAMA

SIZES = {**TINY_LLAMA, "num_hidden_layers": 2, "vocab_size": 3000}
T5 = {"model_type": "t5", "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4}
BART = {"model_type": "bart", "d_model": 64, "encoder_layers": 2, "decoder_layers": 2}
BART |= {"encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
OWN_CODE = {"auto_map": {"AutoModelForMaskedLM": "own.Model", "AutoModelForCausalLM": "own.Model"}}


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("BertModel", {**SIZES, "model_type": "bert"}),
        ("ElectraForPreTraining", {**SIZES, "model_type": "electra", "intermediate_size": 2048}),
        ("DiffLlamaForSequenceClassification", {**SIZES, "model_type": "diffllama"}),
        ("T5EncoderModel", {**T5, "vocab_size": 80}),
        ("BartForCausalLM", {**BART, "vocab_size": 80}),
    ],
)
def test_a_config_is_counted_as_the_class_that_it_was_saved_from(class_name, config):
    made = transformers.AutoConfig.for_model(**config, attn_implementation="eager")
    model = getattr(transformers, class_name)(made).eval()
    saved = {**model.config.to_dict(), "architectures": [class_name]}
    flops = AutoMFU(saved, attention="full").get_flops((1, SEQ_LEN))
    assert flops == pytest.approx(measure(model).flops, rel=0.01)


def test_a_bare_decoder_keeps_its_logits_and_says_so():
    shape = read_model({**LLAMA, "architectures": ["LlamaModel"]})
    assert shape.head == read_model(LLAMA).head
    assert "logits are counted, though architectures names 'LlamaModel'" in shape.notes


KIMI_K3 = {"model_type": "kimi_linear", "routed_expert_hidden_size": 32}


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"model_type": "kimi_k3", "text_config": KIMI_K3}, "routed_expert_hidden_size"),
        ({**SIZES, "draft_vocab_size": 100}, "draft_vocab_size"),
        ({**SIZES, "num_local_experts": 8, **OWN_CODE}, "num_local_experts"),
        ({**SIZES, "model_type": "bert", **OWN_CODE}, "auto_map"),
        ({"model_type": "gpt2", "attention_head_type": "multiquery", **OWN_CODE}, "head_type"),
    ],
)
def test_a_model_that_borrows_a_known_type_is_neither_read_nor_traced_as_that_type(config, key):
    with pytest.raises(UnsupportedModelError, match=f"{key}.*flops_per_token"):
        read_model(config)
    with pytest.warns(UserWarning, match=f"{key}.*own code"):
        assert AutoMFU(config).get_flops((1, 8)) is None


def test_own_code_that_shows_no_other_architecture_gets_a_note():
    shape = read_model({**LLAMA, **OWN_CODE})
    assert shape.layers == read_model(LLAMA).layers
    assert "counted as transformers' llama: the model's own code is not read" in shape.notes
