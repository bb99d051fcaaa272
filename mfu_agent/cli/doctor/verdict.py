"""Judges measurements against the peak, and suggests a peak where none is known."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mfu_agent.cli.doctor.check import Check, fail, ok, warn
from mfu_agent.cli.doctor.measure import MeasuredRate

_SIXTEEN_BIT = ("bf16", "fp16")
_QUANTIZED = ("fp8", "fp4")
_LOW_MFU = 0.4
_HEADROOM = 1.1  # So that the next measurement does not pass a suggested peak by chance.


def suggest_peak(
    results: Sequence[MeasuredRate], options: Mapping[str, Any]
) -> MeasuredRate | None:
    """The measurement to base a peak on, or None if a peak is already known."""
    measured = [result for result in results if result.tflops]
    if any(result.mfu_datasheet is not None for result in measured):
        return None
    return max(_comparable(measured, options), key=lambda result: result.tflops or 0, default=None)


def judge(results: Sequence[MeasuredRate], options: Mapping[str, Any]) -> Iterator[Check]:
    measured = [result for result in results if result.tflops]
    for result in results:
        if not result.tflops:
            yield (warn if measured else fail)(
                f"{result.precision.upper()} could not be run: {result.reason}",
                "Free the device's memory, or use a newer PyTorch that is built for this device.",
            )
    if best := suggest_peak(results, options):
        yield warn(
            f"No peak is known for this device. It reached {best.tflops:.3g} TFLOP/s in "
            f"{best.precision.upper()}.",
            f"Set MFU_AGENT_PEAK_TFLOPS={round_peak(best):g}, or call "
            f"mfu_agent.init(peak_tflops={round_peak(best):g}). That is its fastest step plus "
            "10%. Prefer a datasheet's dense peak if there is one: against this, MFU reads higher.",
        )
        return
    # A peak that the user gave applies to some precisions only.
    user_peak = "peak_tflops" in options
    judged = _comparable(measured, options) if user_peak else measured
    found = [check for result in judged for check in _judge_one(result, user_peak)]
    yield from found
    checked = [r.precision.upper() for r in judged if r.mfu is not None]
    if checked and all(check.status != "fail" for check in found):
        yield ok(f"MFU stays within 100% in {', '.join(checked)}")


def round_peak(result: MeasuredRate) -> float:
    return float(f"{(result.fastest_step_tflops or result.tflops or 0) * _HEADROOM:.3g}")


def _comparable(measured: Sequence[MeasuredRate], options: Mapping[str, Any]) -> list[MeasuredRate]:
    """The measurements in the precisions that a user's single peak would apply to."""
    stated = [result for result in measured if result.precision == options.get("precision")]
    return stated or [result for result in measured if result.precision not in _QUANTIZED]


def _judge_one(result: MeasuredRate, user_peak: bool) -> Iterator[Check]:
    name = result.precision.upper()
    if result.mfu is None:
        yield warn(f"{name} has no MFU to check.", result.reason or "Measure for longer.")
    elif result.mfu > 1:
        remedy = (
            f"Raise MFU_AGENT_PEAK_TFLOPS to at least {round_peak(result):g}, or unset it."
            if user_peak
            else "Correct this device's row in a file for MFU_AGENT_DEVICES. If the row is a "
            "packaged one, please report this output."
        )
        yield fail(f"{name} reads an MFU of {result.mfu:.1%}, so the peak is too low.", remedy)
    elif result.mfu < _LOW_MFU and result.precision in _SIXTEEN_BIT and not user_peak:
        yield warn(
            f"{name} reads an MFU of only {result.mfu:.1%}, which is low for bare products.",
            "See that nothing else uses the GPU. Otherwise its row in `mfu-agent devices` may "
            "be too high.",
        )
