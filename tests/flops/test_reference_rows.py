"""Our counts against FlopCounterMode's at full size, Megatron's own, and published figures."""

from argparse import Namespace

import pytest

from mfu_agent.flops import ATTENTION_CONVENTIONS, StepCounter, breakdown, read_model

from .rows import LLAMA, MEGATRON, PUBLISHED, TRANSFORMERS, per_token

SCANS = ("ssm_scan", "convolution")  # which the transformers rows leave out
# Megatron's function, at the rows' commit, misses the 2h x h projection of a hybrid's MTP depths.
MISSED_BY_MEGATRON = {"nemotron-3-super-mtp2": 2 * 6 * 2 * 4096 * 4096}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_rows_match_in_total_and_by_component(name):
    row = TRANSFORMERS[name]
    shape, tokens = read_model(row["config"]), row["batch"] * row["seq_len"]
    components = breakdown(shape, row["seq_len"], "full")
    scans = sum(components.pop(component, 0) for component in SCANS)
    assert {key: flops * tokens for key, flops in components.items()} == row["breakdown"]
    for attention in ATTENTION_CONVENTIONS:
        counted = StepCounter(shape, attention).packed([row["seq_len"]] * row["batch"]).model
        assert counted == pytest.approx(row["flops"][attention], rel=0.03 if scans else 1e-12)


@pytest.mark.parametrize("name", [name for name, row in MEGATRON.items() if not row["is_wrong"]])
def test_megatron_rows_match_under_half(name):
    row = MEGATRON[name]
    counter = StepCounter(read_model(Namespace(**row["args"])), "half")
    if row["packed"]:
        tokens = row["packed"]["total_real_tokens_in_batch"]
        counted = counter.packed_sums(tokens, row["packed"]["seqlen_squared_sum_in_batch"])
    else:
        tokens = row["batch"] * counter.shape.seq_len
        counted = counter.packed([counter.shape.seq_len] * row["batch"])
    expected = row["flops"] + tokens * MISSED_BY_MEGATRON.get(name, 0)
    assert counted.model == pytest.approx(expected, rel=0.005)


@pytest.mark.parametrize("name", [name for name, row in MEGATRON.items() if row["is_wrong"]])
def test_rows_that_megatron_gets_wrong_have_the_true_value(name):
    row, truth = MEGATRON[name], TRANSFORMERS[MEGATRON[name]["same_as"]]
    shape = read_model(Namespace(**row["args"]))
    for attention in ATTENTION_CONVENTIONS:
        components = breakdown(shape, truth["seq_len"], attention)
        counted = sum(flops for key, flops in components.items() if key not in SCANS)
        assert counted * truth["seq_len"] == pytest.approx(truth["flops"][attention])


def test_palm_has_its_published_mfu():
    # arXiv:2204.02311: 238.3K tokens/s on 6144 TPU v4 of 275 TFLOP/s is 46.2%.
    palm = {
        **LLAMA,
        "num_hidden_layers": 118,
        "hidden_size": 18432,
        "num_attention_heads": 48,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "intermediate_size": 4 * 18432,
        "vocab_size": 256_000,
    }
    mfu = 100 * per_token(palm, 2048, "full") * 238_300 / (6144 * 275e12)
    assert mfu == pytest.approx(46.2, abs=0.3)


@pytest.mark.parametrize("name", [name for name, row in PUBLISHED.items() if "model" in row])
def test_korthikanti_and_megascales_baseline_have_their_published_mfu(name):
    row, model = PUBLISHED[name], PUBLISHED[name]["model"]
    args = Namespace(
        num_layers=model["layers"],
        hidden_size=model["hidden"],
        num_attention_heads=model["heads"],
        ffn_hidden_size=model["ffn"],
        padded_vocab_size=model["vocab"],
    )
    achieved = per_token(args, model["seq_len"], "full") * row["tokens_per_s"]
    mfu = 100 * achieved / (row["gpus"] * row["peak_tflops"] * 1e12)
    assert mfu == pytest.approx(row["published_mfu_pct"], abs=0.3)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, row in PUBLISHED.items()
        if "model" not in row and not MEGATRON[row["megatron_truth_name"]]["is_wrong"]
    ],
)
def test_nvidias_tables_have_their_published_tflops(name):
    row = PUBLISHED[name]
    model = row["megatron_truth_name"]
    attention = "mask" if "gpt-oss" in name else "half"  # Bridge counts its window
    flops = per_token(MEGATRON[model]["args"], row["seq_len"], attention)
    tflops = (flops - MISSED_BY_MEGATRON.get(model, 0)) * row["tokens_per_s_per_gpu"] / 1e12
    assert tflops == pytest.approx(row["published_tflops_per_gpu"], rel=0.005)


def test_a_pack_is_not_taken_as_one_sequence():
    flops = StepCounter(read_model(LLAMA)).packed([4096, 2048, 1024, 1024]).model
    assert round(flops / 1e12, 1) == 387.0


def test_a_sliding_window_is_not_ignored():
    assert round(per_token(TRANSFORMERS["gemma-3-1b"]["config"], 8192) * 8192 / 1e12, 2) == 51.89


def test_experts_are_not_given_the_dense_width():
    components = breakdown(read_model(TRANSFORMERS["qwen3-30b-a3b"]["config"]), 4096)
    assert round(components["routed_experts"] / 1e9, 2) == 10.87


def test_head_dim_is_not_taken_as_hidden_over_heads():
    components = breakdown(read_model(TRANSFORMERS["gpt-oss-120b"]["config"]), 4096, "full")
    assert components["attention_scores"] == 36 * 12 * 4096 * 64 * 64
