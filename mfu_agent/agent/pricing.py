"""Turns one step's FLOPs and clocks into used and available FLOPs, in 16-bit equivalents."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from mfu_agent.agent.clocks import Span
from mfu_agent.devices import Device


@dataclass(frozen=True)
class Tariff:
    """All that is known of how a rank's steps run, but for their clocks."""

    device: Device | None = None
    peak_flops_per_second: float | None = None  # The user's, which is taken as it is.
    linear_shares: Mapping[str, float] = field(default_factory=dict)
    score_shares: Mapping[str, float] = field(default_factory=dict)
    precision_known: bool = True
    recomputed: tuple[float, float] = (0.0, 0.0)

    def by_precision(self, linear: float, scores: float) -> dict[str, float]:
        """Splits FLOPs by precision. With no shares they are 16-bit."""
        if not self.precision_known:
            return {}
        assumed = {self.device.sixteen_bit if self.device else "bf16": 1.0}
        linear_shares = self.linear_shares or assumed
        split = {name: linear * share for name, share in linear_shares.items()}
        for name, share in (self.score_shares or linear_shares).items():
            split[name] = split.get(name, 0.0) + scores * share
        if "tf32" in split and self.device and "tf32" not in self.device.rates:
            split["fp32"] = split.get("fp32", 0.0) + split.pop("tf32")  # The flag does nothing.
        return {name: flops for name, flops in split.items() if flops}

    def unrated_precisions(self) -> list[str]:
        """Those in use that the device has no peak for."""
        if self.device is None or self.peak_flops_per_second:
            return []
        return sorted(self.by_precision(1.0, 1.0).keys() - self.device.rates.keys())


def price(
    tariff: Tariff, linear: float, scores: float, seconds: float, spans: list[Span]
) -> dict[str, float]:
    """What one step adds to each field of Totals. A basis that is not known adds nothing."""
    flops, split = linear + scores, tariff.by_precision(linear, scores)
    again = tariff.by_precision(linear * tariff.recomputed[0], scores * tariff.recomputed[1])
    added = {f"{name}_flops": value for name, value in split.items()}
    if tariff.peak_flops_per_second:
        available = tariff.peak_flops_per_second * seconds
        for basis in ("clock", "datasheet", "bf16"):
            added[f"used_{basis}_flops"], added[f"available_{basis}_flops"] = flops, available
        recomputed = linear * tariff.recomputed[0] + scores * tariff.recomputed[1]
        return {**added, "ceiling_flops": available, "recomputed_flops": recomputed}

    device = tariff.device
    if device is None:
        return added
    rated = _peak(device, device.sixteen_bit, None)
    added.update(used_bf16_flops=flops, available_bf16_flops=rated * seconds)
    if not tariff.precision_known or not split.keys() <= device.rates.keys():
        return added
    measured = _peak(device, device.sixteen_bit, spans) if spans else rated
    added.update(
        used_datasheet_flops=_equivalent(device, split, None),
        available_datasheet_flops=rated * seconds,
        recomputed_flops=_equivalent(device, again, None),
        ceiling_flops=max(rated, measured) * seconds,
        slow_clock_flops=max(rated - measured, 0.0) * seconds,
    )
    if spans:
        added.update(
            used_clock_flops=_equivalent(device, split, spans),
            available_clock_flops=measured * seconds,
        )
    return added


def _equivalent(device: Device, split: Mapping[str, float], spans: list[Span] | None) -> float:
    """used = sum over p of (FLOPs run at p) x peak_16bit / peak_p"""
    base = device.sixteen_bit
    return sum(
        flops if name == base else flops * _peak(device, base, spans) / _peak(device, name, spans)
        for name, flops in split.items()
    )


def _peak(device: Device, precision: str, spans: list[Span] | None) -> float:
    """The time-weighted mean peak. Each sample is capped before the mean is taken."""
    peak = device.peak_flops_per_second
    if spans is None:
        return peak(precision) or 0.0
    return sum(share * (peak(precision, clock_hz) or 0.0) for share, clock_hz, _ in spans)
