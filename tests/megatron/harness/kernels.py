"""Stand-ins for Transformer Engine's kernels, which note the operand type of every product.

Quantized tensors are Transformer Engine's own objects. Per-tensor FP8 ones hold real values at a
scale of 1; the block formats hold zeros. So this shows control flow, and not numerics.
"""

import collections

import torch
import torch.nn.functional as F

# FLOPs by (product, precision): the truth that the precision detector is held to.
GEMM_FLOPS = collections.Counter()

DTYPES = {4: torch.float32, 5: torch.float16, 6: torch.bfloat16}
FP8_DTYPES = {7: torch.float8_e4m3fn, 8: torch.float8_e5m2}
PRODUCTS = {(True, False): "forward", (False, False): "dgrad", (False, True): "wgrad"}


def precision_of(tensor):
    name = type(tensor).__name__
    return "fp4" if "NVFP4" in name else "fp8" if "Float8" in name or "FP8" in name else "high"


def _values(tensor):
    if precision_of(tensor) == "high":
        return tensor.float()
    if getattr(tensor, "_data", None) is None:
        return torch.zeros(tuple(tensor.size()))
    return tensor._data.view(FP8_DTYPES[int(tensor._fp8_dtype)]).float()


def create_empty_quantized_tensor(quantizer, shape, dtype, *_):
    from transformer_engine.pytorch.tensor.float8_tensor import Float8Tensor

    if type(quantizer).__name__ in ("Float8Quantizer", "Float8CurrentScalingQuantizer"):
        return Float8Tensor(
            shape=shape,
            dtype=dtype,
            data=torch.zeros(shape, dtype=torch.uint8),
            fp8_scale_inv=torch.ones(1),
            fp8_dtype=quantizer.dtype,
            quantizer=quantizer,
        )
    if not hasattr(quantizer, "alloc_tensors"):
        return quantizer.make_empty(shape, dtype=dtype, device="cpu")
    metadata = quantizer.create_metadata(shape, dtype=dtype)
    parts = {k: v.zero_() for k, v in quantizer.alloc_tensors(shape, device="cpu").items()}
    return metadata["cls"].__tensor_unflatten__(parts, metadata, shape, None)


def quantize(tensor, quantizer, out=None, *_):
    if quantizer is None:
        return tensor
    if out is None:
        out = create_empty_quantized_tensor(quantizer, tensor.shape, tensor.dtype)
    if hasattr(out, "_transpose"):
        fp8 = FP8_DTYPES[int(quantizer.dtype)]
        limit = torch.finfo(fp8).max
        out._data = tensor.detach().float().clamp(-limit, limit).to(fp8).view(torch.uint8)
        out._transpose, out._transpose_invalid = fp8_transpose(out._data), False
    return out


def split_quantize(tensor, sizes, quantizers, **_):
    return [quantize(part, q) for part, q in zip(tensor.split(sizes), quantizers, strict=True)]


def dequantize(tensor, dtype):
    return _values(tensor).to(DTYPES[int(dtype)])


def fp8_transpose(data, *_, **__):
    return data.flatten(0, -2).t().contiguous()


def bgrad_quantize(gradient, quantizer):
    return gradient.flatten(0, -2).sum(0), quantize(gradient, quantizer)


def _multiply(a, transpose_a, b, transpose_b):
    """cuBLAS is column-major, so in torch's terms the result is b @ a."""
    assert precision_of(a) == precision_of(b)
    left, right = _values(b).flatten(0, -2), _values(a).flatten(0, -2)
    left, right = left.t() if transpose_b else left, right.t() if transpose_a else right
    GEMM_FLOPS[PRODUCTS[transpose_a, transpose_b], precision_of(a)] += (
        2 * left.numel() * right.shape[1]
    )
    result = left @ right
    return result if transpose_b else result.reshape(*b.size()[:-1], right.shape[1])


def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, *rest, **_):
    is_backward, accumulate = rest[3], rest[6]
    result, bias_gradient = _multiply(a, transpose_a, b, transpose_b), None
    if bias is not None and bias.numel():
        if is_backward:
            bias_gradient = _values(b).flatten(0, -2).sum(0).to(bias.dtype)
        else:
            result = result + bias
    if out is None:
        out = result.to(a.dtype if dtype is None else DTYPES[int(dtype)])
    else:
        out.copy_(result + out if accumulate else result)
    return out, bias_gradient, None, None


def te_general_grouped_gemm(a, transpose_a, b, transpose_b, out, dtype, sizes, bias, *rest):
    outs = out[0].split(sizes) if rest[1] else out
    for one_a, one_b, one_out in zip(a, b, outs, strict=True):
        one_out.copy_(_multiply(one_a, transpose_a, one_b, transpose_b))
    return bias


def fused_multi_row_padding(source, target, source_rows, target_rows):
    target.zero_()
    for old, new in zip(source.split(source_rows), target.split(target_rows), strict=True):
        new[: len(old)] = old[: len(new)]


fused_multi_row_unpadding = fused_multi_row_padding


def layernorm_fwd(x, weight, bias, eps, out, quantizer, *_):
    y, mean, rstd = torch.native_layer_norm(
        x.float(), weight.shape, weight.float(), bias.float(), eps
    )
    return quantize(y.to(x.dtype), quantizer), mean, rstd


def layernorm_bwd(gradient, x, mean, rstd, weight, *_):
    scale = weight.float()
    gradients = torch.ops.aten.native_layer_norm_backward(
        gradient.float().view_as(x), x.float(), scale.shape, mean, rstd, scale, scale, [True] * 3
    )
    return [one.to(x.dtype) for one in gradients]


def gelu(x, quantizer):
    return quantize(F.gelu(x), quantizer)


def dgelu(gradient, x, quantizer):
    return quantize(torch.ops.aten.gelu_backward(gradient, x), quantizer)


def dbias_dgelu(gradient, x, quantizer):
    return bgrad_quantize(torch.ops.aten.gelu_backward(gradient, x), quantizer)


def fused_amax_and_scale_update_after_reduction(*_, **__):
    pass


def multi_tensor_l2norm(chunk_size, flag, lists, per_tensor=False):
    norms = torch.stack([tensor.float().norm() for tensor in lists[0]])
    return norms.norm().view(1), norms


def multi_tensor_scale(chunk_size, flag, lists, scale):
    for source, target in zip(*lists, strict=True):
        target.copy_(source * scale)


multi_tensor_scale_tensor = multi_tensor_scale


def multi_tensor_adam(chunk_size, flag, lists, lr, beta1, beta2, eps, step, mode, unbias, decay):
    for gradient, weight, mean, square in zip(*lists[:4], strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        update = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
        weight.sub_(lr * (update + decay * weight))


def get_cudnn_version():
    return 91500


def get_cublasLt_version():
    return 130000


def get_num_cublas_streams():
    return 4


def get_fused_attn_backend(*_):
    import transformer_engine_torch

    return transformer_engine_torch.NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen, ""
