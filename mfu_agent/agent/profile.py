"""Works out, from the trainer's plan and the GPU, how steps are priced and why some are not."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from mfu_agent.agent.accounting.ledger import Ledger
from mfu_agent.agent.accounting.peak_model import Tariff
from mfu_agent.agent.gpu.backend import GpuInfo
from mfu_agent.agent.host.job import clean
from mfu_agent.devices import Catalogue, Device
from mfu_agent.wire import pb


def make_tariff(plan: Mapping[str, Any], gpu: GpuInfo | None, catalogue: Catalogue) -> Tariff:
    return Tariff(
        device=_find_device(plan, gpu, catalogue),
        peak_flops_per_second=plan["peak_tflops"] and plan["peak_tflops"] * 1e12,
        linear_shares=plan["linear_shares"],
        score_shares=plan["score_shares"],
        precision_known=plan["precision_source"] != "unknown",
        recomputed=plan["recomputed"],
    )


def make_profile(plan: Mapping[str, Any], gpu: GpuInfo | None, tariff: Tariff) -> pb.Profile:
    device = tariff.device
    return pb.Profile(
        model=clean(plan["model"]),
        attention=plan["attention"] or "mask",
        layout=plan["layout"],
        model_parallel_size=plan["model_parallel_size"],
        pipeline_stage=plan["stage"],
        replica=plan["replica"],
        global_scope=plan["token_scope"] == "global",
        tokens_unknown=not plan["scale"],
        peak_given=bool(tariff.peak_flops_per_second),
        stage_weighted=plan["stage_weighted"] and not tariff.peak_flops_per_second,
        precision_source=plan["precision_source"],
        requested_precision=clean(plan["requested_precision"]),
        recipe=clean(plan["recipe"]),
        quantized_weight_ratio=plan["quantized_weight_ratio"],
        gpu_uuid=clean(gpu.uuid if gpu else plan["cuda"].get("uuid", "")),
        gpu_name=clean(_gpu_name(plan, gpu)),
        gpu_provisional=bool(gpu and gpu.provisional),
        boost_hertz=device.boost_hz if device else 0.0,
        tensor_cap_hertz=device.rates[device.sixteen_bit].cap_hz if device else None,
        owner=clean(plan["owner"] or ""),
        labels={name: clean(text) for name, text in (plan["labels"] or {}).items()},
    )


def explain_absence(
    plan: Mapping[str, Any], gpu: GpuInfo | None, gpu_problem: str, tariff: Tariff, ledger: Ledger
) -> str:
    """Why the newest steps have no `mfu_ratio`, and what to do. Empty if they have one."""
    if ledger.overclaim:
        claimed, passed = ledger.overclaim
        return (
            f"dt adds up to {claimed:.4g} s while {passed:.3g} s passed: give report_step the "
            "step's length in seconds, not milliseconds."
        )
    if not ledger.counted:
        return plan["reason"] or "The step's FLOPs can't be counted: pass flops to report_step."
    if tariff.peak_flops_per_second:
        return ""
    name = _gpu_name(plan, gpu)
    if _drives_several_gpus(plan):
        return (
            "One process drives several GPUs: start one for each, or give the sum of their "
            "peaks as MFU_AGENT_PEAK_TFLOPS."
        )
    if tariff.device is None:
        if not name:
            return f"{gpu_problem or 'No GPU was found'}: set MFU_AGENT_PEAK_TFLOPS for an MFU."
        if gpu and gpu.sliced and not plan["cuda"]:
            return f"The size of this MIG slice of {name!r} is unknown: set MFU_AGENT_PEAK_TFLOPS."
        return f"No peak is known for {name!r}: set MFU_AGENT_PEAK_TFLOPS or MFU_AGENT_DEVICES."
    if plan["precision_pending"]:
        return ""
    if not tariff.precision_known:
        why = plan["precision_reason"] or "The precision can't be seen: set MFU_AGENT_PRECISION."
        return f"{why} Only mfu_bf16_ratio is given."
    if unrated := tariff.unrated_precisions:
        return (
            f"{name!r} has no {' or '.join(unrated)} peak, so only mfu_bf16_ratio is given: "
            "check the precision, or set MFU_AGENT_PEAK_TFLOPS."
        )
    if not ledger.clocked and gpu_problem:
        return f"{gpu_problem}, so MFU is given at the boost clock only: run `mfu-agent doctor`."
    return ""


def _gpu_name(plan: Mapping[str, Any], gpu: GpuInfo | None) -> str:
    return gpu.name if gpu else str(plan["cuda"].get("name", "")).partition(" MIG ")[0]


def _drives_several_gpus(plan: Mapping[str, Any]) -> bool:
    return bool(plan["placement"][1] == 1 and plan["cuda"].get("in_use", 0) > 1)


def _find_device(
    plan: Mapping[str, Any], gpu: GpuInfo | None, catalogue: Catalogue
) -> Device | None:
    if _drives_several_gpus(plan):
        return None
    device = catalogue.find(_gpu_name(plan, gpu))
    # NVML has no SM count. CUDA's is right for MIG slices and for a part's variants.
    sm_count = plan["cuda"].get("sm_count")
    if device and sm_count:
        return dataclasses.replace(device, sm_count=sm_count)
    return None if gpu and gpu.sliced else device
