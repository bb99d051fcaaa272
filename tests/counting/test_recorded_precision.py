"""The precision comes from the operands that were multiplied, where modules would mislead."""

import pytest
import torch
from torch import nn
from torchao.float8 import convert_to_float8_training

import mfu_agent
from tests.counting.loops import Decoder, cnn, decoder_flops, ids, train
from tests.counting.stand_ins import Fp8Linear

GIVEN = pytest.mark.parametrize("given", [{}, {"flops_per_token": 1e6}], ids=["counted", "given"])


@pytest.fixture(autouse=True)
def usual_flags():
    yield
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False


@GIVEN
def test_a_layer_that_keeps_16_bit_weights_and_multiplies_in_fp8(reported, given):
    model = nn.Sequential(nn.Linear(32, 48), Fp8Linear(48, 32), Fp8Linear(32, 64)).bfloat16()
    mfu_agent.init(model, **given)
    for _ in range(4):
        model(torch.randn(16, 32).bfloat16()).float().sum().backward()
        mfu_agent.report_step(16, 1.0)
        in_fp8 = 3 * (48 + 64) / (2 * 48 + 3 * (48 + 64))
        shares = reported.workload.precision.linear_shares
        assert shares == pytest.approx({"fp8": in_fp8, "bf16": 1 - in_fp8}, abs=1e-3)
    assert len(model._forward_pre_hooks) == 1  # Reading its calls and timing them share one.


@GIVEN
@pytest.mark.parametrize("allows_tf32", [True, False])
def test_fp32_convolutions_follow_cudnns_own_flag(reported, given, allows_tf32):
    torch.backends.cudnn.allow_tf32 = allows_tf32
    model = cnn()
    mfu_agent.init(model, **given)
    for _ in range(3):
        model(torch.randn(4, 3, 16, 16)).sum().backward()
        mfu_agent.report_step(4, 1.0)
    convolutions, linear = 64 * (2 * 8 * 27 + 3 * 8 * 24), 3 * 240
    share = convolutions / (convolutions + linear) if allows_tf32 else 0
    assert reported.workload.precision.linear_shares.get("tf32", 0) == pytest.approx(
        share, abs=1e-3
    )


def test_with_no_recording_the_precision_of_fp32_convolutions_is_withheld(reported):
    model = cnn()
    mfu_agent.init(model, flops_per_token=1e6, observe=False)
    for _ in range(3):
        model(torch.randn(4, 3, 16, 16)).sum().backward()
        mfu_agent.report_step(4, 1.0)
    assert "cuDNN runs in TF32" in reported.workload.precision.reason


def test_autocast_inside_compiled_code_is_seen(reported):
    class Casts(Decoder):
        def forward(self, tokens):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(tokens).float()

    model = torch.compile(Casts(), backend="aot_eager")
    mfu_agent.init(model)
    train(model, [ids(2, 20)] * 3)
    assert reported.workload.precision.linear_shares == {"bf16": 1}


@pytest.mark.parametrize("given", ["wrapper", "original"])
@pytest.mark.parametrize(("is_cast", "name"), [(False, "fp32"), (True, "bf16")])
def test_a_compiled_model_is_read_without_compiling_it_again(reported, given, is_cast, name):
    torch.compiler.reset()
    model, graphs = Decoder(), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    mfu_agent.init(compiled if given == "wrapper" else model, flops_per_token=1e6)
    for _ in range(4):
        with torch.autocast("cpu", enabled=is_cast):
            loss = compiled(ids(2, 20)).sum()
        loss.backward()
        mfu_agent.report_step(40, 1.0)
    assert (reported.workload.precision.linear_shares, len(graphs)) == ({name: 1}, 1)


def test_a_flag_that_changes_after_the_recordings_is_followed(reported, monkeypatch):
    monkeypatch.setattr("mfu_agent.trainer.steps.step_queue.INSPECTION_SECONDS", 0)
    monkeypatch.setattr("mfu_agent.trainer.precision.scanner._SCAN_WAIT_FACTOR", 0)
    model = Decoder()
    mfu_agent.init(model)
    train(model, [ids(2, 20)] * 6)
    assert reported.workload.precision.linear_shares == {"fp32": 1}
    torch.backends.cuda.matmul.allow_tf32 = True
    train(model, [ids(2, 20)] * 2)
    assert reported.workload.precision.linear_shares == {"tf32": 1}


@pytest.mark.parametrize(("dtype", "name"), [(torch.float32, "fp32"), (torch.float16, "fp16")])
def test_a_job_that_gives_no_modules_is_watched_for_one_backward_pass(reported, dtype, name):
    model, depths = nn.Linear(8, 8, dtype=dtype), []
    mfu_agent.init(flops_per_token=1e6)
    for _ in range(3):
        for _ in range(2):
            depths.append(torch._C._len_torch_dispatch_stack())
            model(torch.ones(4, 8, dtype=dtype)).sum().backward()
        mfu_agent.report_step(8, 1.0)
    assert reported.workload.precision.linear_shares == {name: 1}
    assert depths == [0, 0, 1, 0, 0, 0]


def test_torchaos_float8_layers_need_no_formula(reported):
    model = Decoder().bfloat16()
    convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "head")
    mfu_agent.init(model, attention="mask")
    train(model, [ids(2, 16)] * 3)
    precision, layers = reported.workload.precision, 2 * (4 * 32 * 32 + 2 * 32 * 80)
    assert reported.flops == pytest.approx(decoder_flops([16] * 6))
    assert precision.linear_shares["fp8"] == pytest.approx(layers / (layers + 32 * 96), abs=1e-3)
    assert (precision.score_shares, precision.recipe) == ({"bf16": 1}, "current")
