"""One GPU model, and its dense peak: SMs x FLOPs per clock per SM x clock."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "fp8", "fp4")
# A clock outside this range was probably given in GHz or Hz.
MIN_CLOCK_MHZ, MAX_CLOCK_MHZ = 100, 10_000


@dataclass(frozen=True)
class Rate:
    """How fast a device runs one precision."""

    flops_per_clock_per_sm: float
    boost_hz: float
    # Hopper's cap is an assumption. Nsight Compute has read 1440 MHz on an H100 set to 1590, and
    # 1780 on others at 1980 (smallscientist1/cutlass-kernels, src/fmha-pipeline/myrun.md), which
    # favours a ratio. That is one kernel on one machine, and not under a power cap.
    cap_hz: float | None  # Above this clock, the tensor cores get no faster.
    datasheet_tflops: float | None
    source: str
    clock_ratio: float = 1.0  # The tensor cores' clock over the SM clock, before any cap.


@dataclass(frozen=True)
class Device:
    id: str
    names: tuple[str, ...]
    aliases: tuple[str, ...]
    sm_count: int
    rates: Mapping[str, Rate]
    note: str = ""
    mxfp8: Rate | None = None  # Where FP8 with block scales is faster than plain FP8.
    architecture: str = ""  # AMD's name for it, such as gfx942.

    def under_recipe(self, recipe: str) -> Device:
        """The device as a run with this FP8 recipe uses it."""
        if self.mxfp8 and "mxfp8" in recipe.lower():
            return replace(self, rates={**self.rates, "fp8": self.mxfp8})
        return self

    @property
    def sixteen_bit(self) -> str:
        """The precision that FLOPs of different precisions are converted to, to be summed."""
        return "bf16" if "bf16" in self.rates else "fp16"

    @property
    def boost_hz(self) -> float:
        """The clock that the 16-bit datasheet peak is rated at."""
        return self.rates[self.sixteen_bit].boost_hz

    def peak_flops_per_second(
        self, precision: str = "bf16", clock_hz: float | None = None
    ) -> float | None:
        """The peak at an SM clock, or at boost. None if the device lacks the precision."""
        rate = self.rates.get(precision)
        if rate is None:
            return None
        if clock_hz is None:
            clock_hz = rate.boost_hz
        else:
            clock_hz = min(clock_hz * rate.clock_ratio, rate.cap_hz or math.inf)
        return self.sm_count * rate.flops_per_clock_per_sm * clock_hz
