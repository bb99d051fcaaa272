"""`mfu-agent flops`."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from mfu_agent.cli import main

from .rows import LLAMA, LLAMA_FLOPS, MEGATRON, TINY_LLAMA, TRANSFORMERS

JOB = "--seq-len 8192 --device h100 --gpus 8 --tokens-per-second 64000"


@pytest.fixture
def flops(tmp_path):
    def run(arguments, config=LLAMA):
        (tmp_path / "config.json").write_text(json.dumps(config))
        words = [str(tmp_path) if word == "MODEL" else word for word in arguments.split()]
        return CliRunner().invoke(main, ["flops", *words], catch_exceptions=False)

    return run


def test_the_breakdown_stands_beside_the_rule_of_thumb(flops):
    lines = {
        line[:26].strip(): line[26:].split() for line in flops(f"MODEL {JOB}").output.split("\n")
    }
    assert lines["mlp"][0] == f"{6 * 32 * 3 * 4096 * 14336 / 1e9:.3f}"
    assert lines["Model FLOPs"] == ["51.471", "100.0%"]
    assert lines["6·N·D rule of thumb"][0] == "45.028"
    assert f"flops_per_token={LLAMA_FLOPS // 8192}"[:26] in lines


def test_json_gives_mfu_and_hfu_at_a_clock(flops):
    report = json.loads(flops(f"MODEL {JOB} --clock-mhz 1500 --recompute full --json").output)
    mfu = LLAMA_FLOPS / 8192 * 8000 / (132 * 4096 * 1500e6)
    in_layers = 1 - TRANSFORMERS["llama-3-8b"]["breakdown"]["logits"] / LLAMA_FLOPS
    assert report["flops_per_token"] == sum(report["breakdown"].values()) == LLAMA_FLOPS / 8192
    assert (report["mfu"], report["hfu"]) == pytest.approx((mfu, mfu * (1 + in_layers / 3)))
    assert "MFU 41.6%, HFU 41.6%" in flops(f"MODEL {JOB}").output


def test_an_impossible_mfu_is_flagged(flops):
    assert "over 100% is impossible" in flops(f"MODEL {JOB} --gpus 1").output


def test_megatrons_args_bring_their_length_and_recomputation(flops):
    args = {**MEGATRON["llama-3-8b"]["args"], "recompute_granularity": "selective"}
    report = json.loads(flops("MODEL --json", args).output)
    assert (report["flops_per_sequence"], report["recompute"]) == (LLAMA_FLOPS, "selective")


def test_a_gemm_is_shown_theoretical_against_padded(flops):
    text = flops("--gemm 8 6912 5120 --precision fp8").output
    assert "566,231,040" in text and "4,529,848,320" in text
    assert "M=8 is not a multiple of 16" in text
    assert json.loads(flops("--gemm 8 6912 5120 --json").output)["padded_operations"] == 4529848320


def test_a_models_badly_shaped_dimensions_are_named(flops):
    config = TRANSFORMERS["llama-2-7b"]["config"]
    text = flops("MODEL --seq-len 4096 --tp 16 --micro-batch 2 --precision mxfp8", config).output
    assert "K=688 is not a multiple of 32, which breaks MXFP8 alignment" in text


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ("", LLAMA, "either MODEL or --gemm"),
        ("MODEL", LLAMA, "Give --seq-len"),
        ("MODEL --seq-len 0", LLAMA, "--seq-len"),
        ("MODEL --seq-len 8 --device h100", LLAMA, "also needs --gpus, --tokens-per-second"),
        (f"MODEL {JOB} --device abacus", LLAMA, "No peak is known for 'abacus'"),
        (f"MODEL {JOB} --device a100 --precision fp8", LLAMA, "No fp8 peak"),
        (f"MODEL {JOB} --tokens-per-second nan", LLAMA, "not a positive number"),
        ("MODEL --seq-len 8", {**LLAMA, "vocab_size": -1}, "vocab_size must be at least 1"),
        ("MODEL --seq-len 8", {"model_type": "\x1b[2J"}, "\\x1b[2J"),
    ],
)
def test_bad_input_fails_with_its_cause(flops, arguments, config, message):
    result = flops(arguments, config)
    assert result.exit_code != 0 and message in result.output


@pytest.mark.parametrize(
    ("config", "expected"),
    [(LLAMA, "flops_per_token="), ({**TINY_LLAMA, "model_type": "diffllama"}, "torch is missing")],
)
def test_only_a_trace_needs_torch(tmp_path, config, expected):
    (tmp_path / "config.json").write_text(json.dumps(config))
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'grpc']));"
        "from mfu_agent.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "flops", tmp_path, "--seq-len", "8"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert expected in done.stdout + done.stderr and "Traceback" not in done.stderr
