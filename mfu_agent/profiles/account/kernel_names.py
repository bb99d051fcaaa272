"""What a kernel's name, and its operator's, tell of its work. The first row that matches counts."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache

PRODUCTS = ("matmul", "attention", "convolution")
# Where kernels overlap, the instant goes to the first of these.
COMPUTE = (*PRODUCTS, "optimizer", "memory_bound", "other_kernels")
PARTS = (*COMPUTE, "communication", "copies")

Rows = Sequence[tuple[str, str]]
_STYLES = ("fused", "layout", "lookups")  # These are memory-bound too, but need other advice.
_KERNELS: Rows = (
    ("communication", r"nccl|rccl|multimem_|(one|two)_shot_all_reduce|cross_device_reduce"),
    (
        "communication",
        r"userbuffers_|deep_ep::|inter(node)?(_ll)?::(dispatch|combine|notify|cached)",
    ),
    ("communication", r"intranode::|nvshmem|^gloo:"),
    ("fused", r"^triton_(poi|red|per|for)?_|^compiled graph"),
    ("attention", r"flash::|flash_(fwd|bwd)|fmha|attn_(fwd|bwd)|_attn_|sdpa|flex_attention"),
    ("attention", r"flashattn|flash_attn|bwd_kernel_d[kq]|attention_?kernel"),
    ("lookups", r"split_embedding|fbgemm|permute_pooled|bounds_check"),
    ("layout", r"nchwtonhwc|nhwctonchw|batched_transpose|tensortransform"),
    ("convolution", r"fprop|dgrad|wgrad|implicit_(gemm|convolve)|winograd|igemm_|scudnn"),
    ("convolution", r"miopen.*conv|naive_conv|conv_depthwise|conv2d|grouped_conv|im2col|col2im"),
    ("matmul", r"nvjet_|(?<!fb)gemm|gemv|cijk_|splitkreduce|^bmm_|^triton_tem_|xmma_|matmul"),
    ("optimizer", r"multi_tensor_apply_kernel|adam|lamb_"),
    ("memory_bound", r"elementwise|reduce_kernel|catarray|norm|bn_(fw|bw)|softmax|dropout|pool"),
    ("memory_bound", r"embedding|index|gather|scatter|nll_loss|cross_entropy|cub::|sort|topk"),
    ("memory_bound", r"cast_transpose|quantize|ln_(fwd|bwd)|permute|rope|rotary|gelu|swiglu|silu"),
    ("memory_bound", r"subtensorop|gammabeta|at::native::|transpose|copy|fill"),
    ("memory_bound", r"^aten::(?!\w*(mm$|_attention|convolution))"),  # On a CPU.
)
_OPERATORS: Rows = (
    ("matmul", r"^aten::(_scaled_|_int_|_grouped_|_scaled_grouped_|add|b|baddb)?mm(_v2)?$"),
    ("attention", r"_attention(_for_cpu)?(_forward|_backward)?$|flash_?attn|fusedattn"),
    ("convolution", r"^aten::convolution(_backward)?$|^aten::(cudnn|miopen)_convolution_backward"),
    ("optimizer", r"^optimizer\.step#"),
    ("communication", r"^(nccl|gloo):|^record_param_comms$"),
)
# An `f32` after the inputs' types is the accumulator's, so the narrowest type comes first.
_PRECISIONS: Rows = (
    ("fp4", r"e2m1|fp4"),
    ("fp8", r"nvjet_(sm\d+_)?[qr][qr]|fp8|e4m3|e5m2|cijk_\w+?_[fb]8"),
    ("bf16", r"nvjet_(sm\d+_)?ts|bf16|bfloat16|cijk_\w+?_bbs_"),
    ("fp16", r"nvjet_(sm\d+_)?h[sh]|f16|fp16|half|_h\d+gemm|hgemm|cijk_\w+?_hhs_"),
    ("tf32", r"tf32|nvjet_(sm\d+_)?sss|s1688(gemm|fprop|dgrad|wgrad)"),
    ("fp32", r"sgemm|scudnn|f32f32|<float|fp32|cijk_\w+?_sb?_"),
)
_TYPES = {"c10::BFloat16": "bf16", "c10::Half": "fp16", "c10::Float8": "fp8", "c10::Float4": "fp4"}


def _first(rows: Rows, name: str) -> str:
    name = name.lower()
    return next((value for value, pattern in rows if re.search(pattern, name)), "")


@cache
def kind_of_operator(name: str) -> str:
    return _first(_OPERATORS, name)


@cache
def classify(kernel: str, operator_kind: str) -> tuple[str, str]:
    """Its part, and its style if it has one."""
    named = _first(_KERNELS, kernel)
    if named in _STYLES:
        return "memory_bound", named
    if operator_kind in PRODUCTS and named in (*PRODUCTS, ""):
        return operator_kind, ""  # cuDNN runs plain matmuls too.
    if operator_kind == "optimizer" and named in ("memory_bound", ""):
        return "optimizer", ""
    return named or "other_kernels", ""


@cache
def find_precision(kernel: str, operand_type: str) -> str:
    """The operator says `float` for FP32 and for TF32. cuDNN's names say `f16` for BF16 too."""
    typed = next((value for start, value in _TYPES.items() if operand_type.startswith(start)), "")
    return typed or _first(_PRECISIONS, kernel)


@cache
def is_unaligned(kernel: str) -> bool:
    return bool(re.search(r"align[12](?!\d)", kernel))


@cache
def shorten(kernel: str) -> str:
    """Without its return type, its parameters, and the namespaces that most have."""
    name = re.sub(
        r"^void |^std::enable_if<.*?>::type |at::native::|\(anonymous namespace\)::", "", kernel
    )
    name = name.partition("(")[0] or name
    return name if len(name) <= 80 else name[:79] + "…"
