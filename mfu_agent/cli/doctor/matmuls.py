"""Square matrix products of known FLOPs, in each precision that a device has."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mfu_agent.torch_access.cuda import multiply_scaled
from mfu_agent.wording.numbers import count

# The first compute capability with tensor cores, or at least arithmetic, for each precision.
_MIN_CAPABILITY = {"fp32": (0, 0), "tf32": (8, 0), "fp16": (5, 3), "bf16": (8, 0)}
_MIN_CAPABILITY |= {"fp8": (8, 9), "fp4": (10, 0)}
_CPU_PRECISIONS = ("fp32", "bf16")
_SIZES = (256, 512, 1024, 2048, 4096, 8192)
_LONG_PRODUCT_SECONDS = 0.02
_STEP_SECONDS = 0.25


@dataclass(frozen=True)
class Load:
    """One step's work."""

    size: int
    repeats: int
    product: Callable[[], object]

    @property
    def flops(self) -> int:
        return 2 * self.size**3 * self.repeats


class Matmuls:
    def __init__(self, torch: Any, device: str | None) -> None:
        """The default device is the first GPU, or else the CPU. Raises ValueError."""
        self._torch = torch
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        choices = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
        device = (device or ("cuda" if gpus else "cpu")).strip().lower()
        self.device = {"cuda": "cuda:0"}.get(
            device, f"cuda:{device}" if device.isdigit() else device
        )
        if self.device not in choices:
            raise ValueError(f"PyTorch {torch.__version__} sees only {', '.join(choices)}")
        self.on_gpu = self.device != "cpu"
        if self.on_gpu:
            torch.cuda.set_device(self.device)
            self.name = f"{torch.cuda.get_device_name()} ({self.device})"
            self.precisions = precisions_of(torch.cuda.get_device_capability())
        else:
            threads = torch.get_num_threads()
            self.name = f"the CPU, with {count(threads, 'thread')}"
            self.precisions = list(_CPU_PRECISIONS)

    def prepare(self, precision: str) -> Load:
        """Picks a large but brief product, and repeats it to fill a step. torch may raise."""
        self._torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
        for size in _SIZES:
            load = Load(size, 1, make_product(self._torch, precision, size, self.device))
            seconds = min(self.run(load) for _ in range(3))  # The first run loads the kernel.
            if seconds > _LONG_PRODUCT_SECONDS:
                break
        return Load(size, max(round(_STEP_SECONDS / seconds), 1), load.product)

    def run(self, load: Load) -> float:
        """Returns the seconds that the device took."""
        self._synchronize()
        began = time.perf_counter()
        for _ in range(load.repeats):
            load.product()
        self._synchronize()
        return time.perf_counter() - began

    def _synchronize(self) -> None:
        if self.on_gpu:
            self._torch.cuda.synchronize()


def precisions_of(capability: tuple[int, int]) -> list[str]:
    return [name for name, minimum in _MIN_CAPABILITY.items() if capability >= minimum]


def make_product(torch: Any, precision: str, size: int, device: str) -> Callable[[], object]:
    """The operands are random, since zeros draw less power and so clock higher than real work."""
    if precision == "fp4":  # NVFP4: two values to a byte, and an FP8 scale for each 16.
        packed = torch.randint(256, (2, size, size // 2), dtype=torch.uint8, device=device)
        left, right = (half.view(torch.float4_e2m1fn_x2) for half in packed)
        scale = torch.ones(size * size // 16, device=device).to(torch.float8_e4m3fn)
    else:
        names = {"fp16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"}
        dtype = getattr(torch, names.get(precision, "float32"))
        left, right = (torch.randn(size, size, device=device).to(dtype) for _ in range(2))
        scale = torch.ones((), device=device)
    right = right.t()  # As in a linear layer, and as the scaled kernels require.
    if precision in ("fp8", "fp4"):
        return lambda: multiply_scaled(left, right, scale)
    result = torch.empty_like(left)
    return lambda: torch.mm(left, right, out=result)
