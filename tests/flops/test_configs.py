"""Configs as people save them, damaged ones, and ones that must get no answer."""

import copy
import json
from argparse import Namespace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfu_agent.flops import (
    Recompute,
    StepCounter,
    UnsupportedModelError,
    breakdown,
    read_model,
    read_recompute,
)

from .rows import LLAMA, MEGATRON, TRANSFORMERS, per_token, without

CONFIGS = [row["config"] for row in TRANSFORMERS.values()] + [r["args"] for r in MEGATRON.values()]
ARGS = MEGATRON["llama-3-8b"]["args"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_with_a_bom_and_crlf_reads_from_its_path_or_folder(tmp_path, encoding):
    text = json.dumps(LLAMA, indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert read_model(tmp_path) == read_model(str(tmp_path / "config.json")) == read_model(LLAMA)


def test_numbers_and_flags_as_strings_read_the_same():
    def quoted(value):
        if isinstance(value, list):
            return [quoted(item) for item in value]
        return str(value) if isinstance(value, (int, float)) else value

    for config in CONFIGS:
        assert read_model({key: quoted(x) for key, x in config.items()}) == read_model(config)


def test_nulls_for_optional_keys_read_the_same():
    nulls = dict.fromkeys(("head_dim", "layer_types", "rope_scaling", "architectures", "is_causal"))
    nulls |= dict.fromkeys(("text_config", "num_experts", "max_position_embeddings"))
    assert read_model({**LLAMA, **nulls}).layers == read_model(LLAMA).layers
    moe = TRANSFORMERS["qwen3-30b-a3b"]["config"]
    nulled = {**moe, "decoder_sparse_step": None, "mlp_only_layers": None}
    assert read_model(nulled).layers == read_model(moe).layers


def test_a_null_head_size_is_the_familys_own_where_null_has_no_meaning():
    qwen = TRANSFORMERS["qwen3-0.6b"]["config"]  # 16 heads of 128 on a hidden size of 1024
    assert read_model({**qwen, "head_dim": None}).layers == read_model(qwen).layers


def test_a_null_window_is_off_and_a_missing_one_is_the_default_with_a_note():
    mistral = TRANSFORMERS["mistral-7b-v0.1"]["config"]
    defaulted = without(mistral, "sliding_window")
    assert per_token(defaulted, 8192) == per_token(mistral, 8192)
    assert read_model(defaulted).notes == ("transformers' defaults taken for sliding_window=4096",)
    assert per_token({**mistral, "sliding_window": None}, 8192) > per_token(mistral, 8192)


@pytest.mark.parametrize(
    "key",
    ["hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size"],
)
def test_a_missing_or_impossible_size_is_named(key):
    damaged = [{**LLAMA, key: value} for value in (None, -4, 0, 2.5, "many", [1], True, 1e30)]
    for config in [without(LLAMA, key), *damaged]:
        with pytest.raises(ValueError, match=key) as raised:
            read_model(config)
        assert not isinstance(raised.value, UnsupportedModelError)


def test_a_missing_key_is_named_as_its_family_spells_it():
    with pytest.raises(ValueError, match="no n_embd"):
        read_model(without(TRANSFORMERS["gpt2"]["config"], "n_embd"))


@given(st.data())
def test_any_damage_gives_a_count_or_a_value_error(data):
    config = dict(data.draw(st.sampled_from(CONFIGS)))
    scalars = st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.text("M*/1a")
    extra = ["layer_types", "text_config", "per_layer_config", "mlp_layer_types", "window_size"]
    key = data.draw(st.sampled_from([*config, *extra]))
    config[key] = data.draw(scalars | st.lists(scalars) | st.dictionaries(st.text("a"), scalars))
    try:
        assert per_token(config, 128) > 0
    except ValueError as error:
        assert str(error).isprintable()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"{", "not valid JSON"), (b"", "not valid JSON"), (b"[1]", "no JSON object")],
)
def test_a_file_that_is_no_config_says_why(tmp_path, content, cause):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_model(tmp_path)


def test_a_huge_or_absent_file_is_refused(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(16 * 2**20 + 1)
    with pytest.raises(ValueError, match="over 16 MB"):
        read_model(tmp_path / "weights")
    with pytest.raises(ValueError, match=r"config\.json.*No such file"):
        read_model(tmp_path)


def test_gpt2s_names_are_understood_and_left_alone():
    gpt2 = TRANSFORMERS["gpt2"]["config"]
    config = SimpleNamespace(**without(gpt2, "model_type"))
    before = copy.deepcopy(config)
    assert per_token(config, 1024) * 2048 == TRANSFORMERS["gpt2"]["flops"]["mask"]
    assert read_model(config).max_seq_len == 1024
    assert config == before


def test_a_multimodal_config_gives_its_text_part_and_says_so():
    text = without(TRANSFORMERS["gemma-3-1b"]["config"], "model_type")
    shape = read_model({"model_type": "gemma3", "text_config": text, "vision_config": {}})
    assert shape.layers == read_model(TRANSFORMERS["gemma-3-1b"]["config"]).layers
    assert "text part only" in shape.notes


def test_a_limit_on_length_is_the_configs_own_or_none():
    assert read_model({**LLAMA, "max_position_embeddings": 8192}).max_seq_len == 8192
    assert read_model(LLAMA).max_seq_len is None


def test_a_classifiers_config_has_no_logits():
    shape = read_model({**LLAMA, "architectures": ["LlamaForSequenceClassification"]})
    assert "logits" not in breakdown(shape, 128)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({**LLAMA, "model_type": "novel"}, "'novel'"),
        (without(LLAMA, "model_type"), "no model_type"),
        ({"model_type": "novel_vl", "text_config": {"hidden_size": 8}}, "'novel_vl'"),
        ({**LLAMA, "num_local_experts": 8}, "num_local_experts"),
        ({**LLAMA, "is_causal": False}, "is_causal"),
        ({**TRANSFORMERS["gpt2"]["config"], "add_cross_attention": True}, "add_cross_attention"),
        ({**TRANSFORMERS["qwen3-0.6b"]["config"], "layer_types": ["odd"] * 28}, "'odd'"),
        ({**TRANSFORMERS["deepseek-v3"]["config"], "moe_layer_freq": 2}, "moe_layer_freq"),
        (Namespace(**ARGS, enable_mhc_connections=True), "enable_mhc_connections"),
        (Namespace(**ARGS, freeze_all_layers=True), "freeze_all_layers"),
        (Namespace(**ARGS, hybrid_attention_layers_include_mlp=True), "include_mlp"),
        (Namespace(**ARGS, mhc_gated_residual_rank=8), "mhc_gated_residual_rank"),
        (Namespace(**{**ARGS, "experimental_attention_variant": "dsa"}), "'dsa'"),
        (Namespace(**{**ARGS, "hybrid_layer_pattern": "M*K-"}), "'K'"),
    ],
)
def test_what_is_not_modelled_is_refused_with_the_way_out(source, cause):
    with pytest.raises(UnsupportedModelError, match=f"{cause}.*flops_per_token"):
        read_model(source)


def test_the_way_out_is_a_command_for_that_file(tmp_path):
    path = tmp_path / "my model.json"
    path.write_text('{"model_type": "novel"}')
    with pytest.raises(UnsupportedModelError, match=f"`mfu-agent flops '{path}' --seq-len N`"):
        read_model(path)


def test_megatrons_vocabulary_is_padded_as_megatron_pads_it():
    args = {**without(ARGS, "padded_vocab_size"), "vocab_size": 50257}
    shape = read_model(Namespace(**args, tensor_model_parallel_size=8))
    assert breakdown(shape, 8)["logits"] == 6 * 4096 * 51200
    with pytest.raises(ValueError, match="vocab_size"):
        read_model(Namespace(**without(args, "vocab_size")))


def test_megatrons_t5_counts_its_shorter_decoder_per_encoder_token():
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "ffn_hidden_size": 32}
    lengths = {"encoder_seq_length": 20, "decoder_seq_length": 5, "padded_vocab_size": 100}
    args = Namespace(**sizes, **lengths, encoder_num_layers=3, decoder_num_layers=2)
    encoder = 20 * 12 * 8 * 8 + 2 * 20 * 20 * 8
    decoder = 5 * 14 * 8 * 8 + 20 * 2 * 8 * 8 + 2 * 5 * 5 * 8 + 2 * 5 * 20 * 8
    expected = 6 * (3 * encoder + 2 * decoder + 5 * 8 * 100)
    assert StepCounter(read_model(args), "full").packed([20]).model == pytest.approx(expected)


def test_bridges_gemma3_has_its_windows_and_its_other_own_layers_are_refused():
    def provider(name, module):
        sizes = {"num_layers": 26, "hidden_size": 1152, "ffn_hidden_size": 6912, "kv_channels": 256}
        sizes |= {"num_attention_heads": 4, "num_query_groups": 1, "vocab_size": 262144}
        sizes |= {"window_size": 512, "interleaved_attn_pattern": (5, 1), "gated_linear_unit": True}
        return type(name, (), {**sizes, "__module__": f"megatron.bridge.models.gemma.{module}"})()

    flops = per_token(provider("Gemma3ModelProvider", "gemma3_provider"), 8192) * 8192
    assert flops == TRANSFORMERS["gemma-3-1b"]["flops"]["mask"]
    with pytest.raises(UnsupportedModelError, match="Gemma4ModelProvider"):
        read_model(provider("Gemma4ModelProvider", "gemma4_provider"))


def test_recomputation_is_read_from_megatrons_args():
    def read(**flags):
        return read_recompute(Namespace(**ARGS, **flags))

    assert read() == read(recompute_modules=["core_attn"]) == read_recompute(LLAMA) == Recompute()
    assert read(recompute_activations=True) == Recompute("selective")
    assert read(moe_layer_recompute=True) == Recompute("selective", modules=("moe",))
    block = {"recompute_method": "block", "recompute_num_layers": 2}
    stages = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 3}
    expected = Recompute("full", "block", 2, stages=6)
    assert read(recompute_granularity="full", **block, **stages) == expected
