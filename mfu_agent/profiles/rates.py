"""Sets the products' rates against the catalogue's peaks, and finds why some are low."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from mfu_agent.devices import Device
from mfu_agent.flops.tile_padding import ALIGNMENT, Gemm
from mfu_agent.profiles.account.kernel_names import PRODUCTS
from mfu_agent.profiles.account.rank import Amount, Work

# How many times faster 16-bit products are, where the catalogue does not tell: a V100's FP32, and
# the TF32 of every GPU that has it.
_SPEEDUPS = {"fp32": 8.0, "tf32": 2.0}
_UNALIGNED_LOSS = 0.2  # Measured on an A100: 30 against 37 TFLOP/s.
_SMALL_MICROSECONDS = 10.0  # At the peak. A kernel this short is mostly its start and its end.
_TILE_ELEMENTS = 128 * 128  # Of the result. Each tile goes to one SM.
_LEAST_PADDING = 1.1
_LEAST_SHARE = 0.05  # Of a precision's time. A rarer shape's rate is no standard for the others.


class SlowShape(NamedTuple):
    work: Work
    amount: Amount
    cause: str  # "fp32", "unaligned", "padded" or "small". Empty if none is known.
    reason: str
    lost: float  # In microseconds, against the best rate that the job shows.


class Rates:
    def __init__(self, work: Mapping[Work, Amount], device: Device | None) -> None:
        self._device = device
        self.products = {key: amount for key, amount in work.items() if key.part in PRODUCTS}
        times = defaultdict[str, float](float)
        for key, amount in self.products.items():
            times[key.precision] += amount.time if key.sizes else 0.0
        self._best: dict[str, float] = {}  # FLOPs a microsecond, by precision.
        for key, amount in self.products.items():
            if key.sizes and amount.time >= max(_LEAST_SHARE * times[key.precision], 1e-9):
                rate = amount.flops / amount.time
                self._best[key.precision] = max(self._best.get(key.precision, 0.0), rate)

    def peak(self, precision: str) -> float | None:
        """In FLOPs a microsecond, at the boost clock."""
        peak = self._device.peak_flops_per_second(precision) if self._device else None
        return peak and peak / 1e6

    def time_at_peak(self, key: Work, amount: Amount) -> float | None:
        peak = self.peak(key.precision)
        return None if key.blind or not peak else min(amount.flops / peak, amount.time)

    def wide_loss(self, key: Work, amount: Amount) -> float:
        """What 16 bits would save of an FP32 or TF32 product, at the same share of the peak."""
        if key.precision not in _SPEEDUPS:
            return 0.0
        own, narrow = self.peak(key.precision), self._device and self.peak(self._device.sixteen_bit)
        speedup = narrow / own if own and narrow else _SPEEDUPS[key.precision]
        return amount.time * max(1 - 1 / speedup, 0.0)

    def slow_shapes(self) -> list[SlowShape]:
        """The worst first."""
        found = [self._judge(*pair) for pair in self.products.items() if pair[0].part == "matmul"]
        return sorted((one for one in found if one.lost > 0), key=lambda one: -one.lost)

    def _judge(self, key: Work, amount: Amount) -> SlowShape:
        is_unaligned = key.style == "unaligned"
        if not key.sizes:
            return SlowShape(
                key, amount, "unaligned", "", amount.time * _UNALIGNED_LOSS if is_unaligned else 0.0
            )
        if key.precision == "fp32":
            reason = "FP32, which runs outside the tensor cores"
            return SlowShape(key, amount, "fp32", reason, self.wide_loss(key, amount))
        best = self._best.get(key.precision)
        lost = amount.time - amount.flops / best if best else 0.0
        gemm, precision = Gemm(*key.sizes[1:]), key.precision or "bf16"
        problems = gemm.problems(precision)
        # Rows are not the dimension that lies together in memory, so any number of them will do.
        unaligned = [
            one for one in problems if "alignment" in one and (is_unaligned or one[0] != "M")
        ]
        if unaligned or is_unaligned:
            reason = "; ".join(unaligned) or f"an operand is not aligned to {ALIGNMENT[precision]}"
            lost = max(lost, amount.time * _UNALIGNED_LOSS if is_unaligned else 0.0)
            return SlowShape(key, amount, "unaligned", reason, lost)
        peak = self.peak(key.precision) or best
        is_short = peak and key.sizes[0] * gemm.operations / peak < _SMALL_MICROSECONDS
        tiles = key.sizes[0] * gemm.m * gemm.n / _TILE_ELEMENTS
        if is_short or (self._device and tiles < self._device.sm_count):
            return SlowShape(key, amount, "small", "too small to fill the GPU", lost)
        if gemm.padded_operations >= _LEAST_PADDING * gemm.operations:
            padding = amount.time * (1 - gemm.operations / gemm.padded_operations)
            reason = "; ".join(one for one in problems if "padded" in one) or "padded to tiles"
            return SlowShape(key, amount, "padded", reason, padding)
        if key.precision == "tf32":
            return SlowShape(key, amount, "fp32", "TF32", self.wide_loss(key, amount))
        return SlowShape(key, amount, "", "", lost)
