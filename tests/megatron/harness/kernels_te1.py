"""Stand-ins for the kernels of Transformer Engine 1.x, which takes FP8 operands as raw bytes."""

import torch

from tests.megatron.harness.kernels import FP8_DTYPES, GEMM_FLOPS, PRODUCTS


def te_gemm_ts(*args):
    a, b, out = args[0], args[5], args[10]
    precision = "fp8" if int(args[3]) in FP8_DTYPES else "high"
    # FP8 products all come in one layout, so they cannot be told apart here.
    product = "any" if precision == "fp8" else PRODUCTS[bool(args[4]), bool(args[9])]
    GEMM_FLOPS[product, precision] += 2 * out.numel() * (a.shape[1] if args[4] else a.shape[0])
    assert a.dtype == b.dtype
    return out.zero_()


def cast_to_fp8_ts(tensor, *_):
    return torch.zeros(tensor.shape, dtype=torch.uint8)


def cast_to_fp8_noalloc_ts(*_):
    pass


def fused_cast_transpose_noop(*_, **__):
    pass
