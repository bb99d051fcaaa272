"""`mfu-agent flops` on Megatron's logs, and on the arguments of its forks."""

import json

import pytest
from click.testing import CliRunner

from mfu_agent.cli import main

ARGUMENTS = {
    "adam_beta1": 0.9,
    "data_path": ["1.0", "/data/a ... b"],
    "ffn_hidden_size": 96,
    "group_query_attention": True,
    "hidden_size": 64,
    "kv_channels": 16,
    "make_vocab_size_divisible_by": 128,
    "micro_batch_size": 1,
    "moe_layer_freq": [0, 1],
    "moe_router_topk": 2,
    "num_attention_heads": 4,
    "num_experts": 8,
    "num_layers": 2,
    "num_query_groups": 2,
    "seq_length": 32,
    "swiglu": True,
    "tensor_model_parallel_size": 2,
    "vocab_size": None,
    "wandb_project": "",
}
PADDED = " > padded vocab (size: 1000) with 24 dummy tokens (new size: 1024)"
DENSE = {**ARGUMENTS, "num_experts": None, "vocab_size": 1000}


def by_hand(vocabulary=1024, kv_heads=2, experts=True):
    attention = 2 * 64 * 64 + 2 * 64 * 16 * kv_heads
    mlps = 3 * 64 * 96 * (1 + 2) + 64 * 8 if experts else 2 * 3 * 64 * 96
    return 6 * (2 * attention + mlps + 64 * vocabulary) + 2 * 12 * 64 * 33 / 2


def megatron_log(arguments=ARGUMENTS, prefix="", last=PADDED):
    lines = [
        "using world size: 2, data-parallel size: 1",
        f"{'-' * 24} arguments {'-' * 24}",
        *(f"  {name} {'.' * (48 - len(name))} {value}" for name, value in arguments.items()),
        f"{'-' * 20} end of arguments {'-' * 21}",
        last,
        "    forward-backward ...............................: (10.1, 10.2)",
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)


def primus_log(arguments):
    rows = (f"  {name:<40}: {value} ({type(value).__name__})" for name, value in arguments.items())
    return "".join(f"[rank-0/8][INFO] [utils.py:227] : {line}\n" for line in (*rows, PADDED))


@pytest.fixture
def flops(tmp_path):
    def run(content, *options, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "job.log").write_bytes(text.encode(encoding))
        result = CliRunner().invoke(main, ["flops", str(tmp_path / "job.log"), "--json", *options])
        return json.loads(result.output) if result.exit_code == 0 else result.output

    return run


@pytest.mark.parametrize(
    "log",
    [
        megatron_log(),
        megatron_log(prefix=" 0: "),
        megatron_log(prefix="[default0]:"),
        megatron_log(prefix="[\x1b[32m10:29:09\x1b[0m][rank-0/8] [---arguments.py:1198] : \x1b[1m"),
        megatron_log().replace("\n", "\r\n"),
        megatron_log() * 2,  # A restart.
        primus_log({**ARGUMENTS, "model_type": "gpt"}),
    ],
    ids=["plain", "srun", "torchrun", "logger", "crlf", "restart", "primus"],
)
def test_a_log_gives_the_model_its_length_and_its_vocabulary(flops, log):
    assert flops(log)["flops_per_token"] == by_hand()


def test_a_log_may_be_long_or_saved_by_powershell(flops):
    assert flops(megatron_log() + ("x" * 999 + "\n") * 17_000)["flops_per_token"] == by_hand()
    assert flops(megatron_log(), encoding="utf-16")["flops_per_token"] == by_hand()


def test_the_flag_gives_the_vocabulary_which_is_padded_for_tensor_parallelism(flops):
    assert "--vocab-size N" in flops(megatron_log(last=""))
    for content in (megatron_log(last=""), megatron_log(), ARGUMENTS):
        assert flops(content, "--vocab-size", "300")["flops_per_token"] == by_hand(512)
    assert "Megatron's arguments alone" in flops({"model_type": "gpt2"}, "--vocab-size", "300")


@pytest.mark.parametrize(
    ("keys", "kv_heads"),
    [
        ({"model_type": "gpt"}, 2),
        ({"swiglu": None, "glu_activation": "geglu"}, 2),
        ({"num_query_groups": None, "num_key_value_heads": 2, "num_experts": [1]}, 2),
        ({"num_query_groups": None, "attention_head_type": "multiquery"}, 1),
    ],
)
def test_a_forks_own_keys_are_read(flops, keys, kv_heads):
    for content in ({**DENSE, **keys}, megatron_log({**DENSE, **keys})):
        assert flops(content)["flops_per_token"] == by_hand(kv_heads=kv_heads, experts=False)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({**DENSE, "model_type": "deepseek_v4"}, "'deepseek_v4' are not modelled"),
        (primus_log({**DENSE, "model_type": "deepseek_v4"}), "'deepseek_v4' are not modelled"),
        (megatron_log({**DENSE, "compress_ratios": [0, 4]}), "compress_ratios are not modelled"),
        (megatron_log({**DENSE, "num_experts": [8]}), "DeepSpeed's experts are not modelled"),
        (megatron_log().partition("  swiglu")[0], "cut off"),
        (megatron_log() + megatron_log({**DENSE, "num_layers": 4}), "num_layers 2 and 4"),
        ("iteration 1/10 | lm loss: 9.1\n", "nor a log with Megatron's arguments"),
    ],
    ids=["v4", "v4 log", "v4 unnamed", "experts", "cut", "two jobs", "no arguments"],
)
def test_what_would_be_miscounted_is_refused_with_its_cause(flops, content, message):
    assert message in flops(content)


def test_a_note_says_how_much_more_older_forks_count(flops):
    more = 2 * 12 * 64 * (32 - 33 / 2)
    (note,) = flops(megatron_log())["notes"]
    assert f"full attention in the TFLOP/s that they log, which is +{more / by_hand():.1%}" in note
    full = flops(megatron_log(), "--attention", "full")
    assert (full["flops_per_token"], full["notes"]) == (by_hand() + more, [])


def test_a_note_says_how_much_less_a_log_without_multi_token_prediction_counts(flops):
    report = flops(megatron_log({**ARGUMENTS, "mtp_num_layers": 1}))
    less = by_hand() / report["flops_per_token"] - 1
    assert f"leave out multi-token prediction, which is {less:+.1%}" in report["notes"][1]
