"""Works out a rank's peak and profile from its set-up and its GPU, and why an MFU is absent."""

from __future__ import annotations

import dataclasses

from mfu_agent.agent.accounting.ledger import Ledger
from mfu_agent.agent.accounting.peak_model import PeakModel
from mfu_agent.agent.gpu.backend import GpuInfo
from mfu_agent.agent.host.job import clean
from mfu_agent.channel.messages import RankSetup
from mfu_agent.devices import Catalogue, Device
from mfu_agent.limits import MAX_NOTES
from mfu_agent.masking import mask_text, mask_value
from mfu_agent.wire import pb
from mfu_agent.wire.vocabulary import explain_bound


def make_peak_model(setup: RankSetup, gpu: GpuInfo | None, catalogue: Catalogue) -> PeakModel:
    workload, precision = setup.workload, setup.workload.precision
    return PeakModel(
        device=_find_device(setup, gpu, catalogue),
        peak_flops_per_second=setup.peak_tflops and setup.peak_tflops * 1e12,
        linear_shares=precision.linear_shares,
        score_shares=precision.score_shares,
        precision_known=precision.source != "unknown",
        recomputed_linear_ratio=workload.recomputed_linear_ratio,
        recomputed_score_ratio=workload.recomputed_score_ratio,
        is_lower_bound=bool(workload.uncounted),
    )


def make_profile(setup: RankSetup, gpu: GpuInfo | None, peaks: PeakModel) -> pb.Profile:
    device, workload = peaks.device, setup.workload
    layout, precision = workload.layout, workload.precision
    rate = device.rates[device.sixteen_bit] if device else None
    is_counted = workload.flops_source not in ("", "given")
    return pb.Profile(
        model=clean(workload.model),
        attention=setup.attention,
        layout=layout.sizes,
        model_parallel_size=layout.model_parallel_size,
        pipeline_stage=layout.stage,
        replica=layout.replica,
        global_scope=workload.token_scope == "global",
        tokens_unknown=not workload.token_scale,
        peak_given=bool(peaks.peak_flops_per_second),
        stage_weighted=precision.stage_weighted and not peaks.peak_flops_per_second,
        counts_samples=workload.unit == "samples",
        flops_source=workload.flops_source,
        uncounted=clean(workload.uncounted),
        recomputed_linear_ratio=workload.recomputed_linear_ratio if is_counted else None,
        recomputed_score_ratio=workload.recomputed_score_ratio if is_counted else None,
        notes=[clean(note) for note in workload.notes[:MAX_NOTES]],
        sees_padding=workload.sees_padding,
        precision_source=precision.source,
        requested_precision=clean(precision.requested),
        recipe=clean(precision.recipe),
        quantized_weight_ratio=precision.quantized_weight_ratio,
        gpu_uuid=clean(gpu.uuid if gpu else setup.cuda.uuid),
        gpu_name=clean(_gpu_name(setup, gpu)),
        gpu_provisional=bool(gpu and gpu.provisional),
        board_uuid=clean(gpu.board_uuid if gpu else ""),
        hides_set_clock=bool(gpu and gpu.hides_set_clock),
        activity_problem="",
        # The aggregator compares both with the SM clock.
        boost_hertz=rate.boost_hz / rate.clock_ratio if rate else 0.0,
        tensor_cap_hertz=rate.cap_hz / rate.clock_ratio if rate and rate.cap_hz else None,
        owner=clean(setup.owner),
        pipeline=pb.PipelineStage(**workload.pipeline._asdict()),
        waits=pb.WaitNotes(
            uses_megatron=setup.waits.uses_megatron,
            waits_at_epoch_start=setup.waits.waits_at_epoch_start,
            has_persistent_workers=setup.waits.has_persistent_workers,
            uses_gpu=setup.waits.uses_gpu,
            loader_workers=setup.waits.loader_workers,
            input_phase=clean(setup.waits.input_phase),
            recompile_reason=clean(mask_text(setup.waits.recompile_reason)),
            parts_problem=setup.waits.parts_problem,
            debug_switches=setup.waits.debug_switches,
        ),
        labels={name: clean(mask_value(name, text)) for name, text in setup.labels.items()},
    )


def explain_absence(
    setup: RankSetup, gpu: GpuInfo | None, gpu_problem: str, peaks: PeakModel, ledger: Ledger
) -> str:
    """Why the newest steps have no `mfu_ratio`, and what to do. Empty if they have one."""
    workload, precision = setup.workload, setup.workload.precision
    if ledger.overclaim:
        claimed, passed = ledger.overclaim
        return (
            f"dt adds up to {claimed:.4g} s while {passed:.3g} s passed: give report_step the "
            "step's length in seconds, not milliseconds."
        )
    if not ledger.counted and workload.is_count_pending:
        return ""
    if not ledger.counted:
        return workload.reason or "The step's FLOPs can't be counted: pass flops to report_step."
    if workload.uncounted and (peaks.device or peaks.peak_flops_per_second):
        return explain_bound(workload.uncounted)
    if peaks.peak_flops_per_second:
        return ""
    name = _gpu_name(setup, gpu)
    if _drives_several_gpus(setup):
        return (
            "One process drives several GPUs: start one for each, or give the sum of their "
            "peaks as MFU_AGENT_PEAK_TFLOPS."
        )
    if peaks.device is None:
        if not name:
            return f"{gpu_problem or 'No GPU was found'}: set MFU_AGENT_PEAK_TFLOPS for an MFU."
        if gpu and gpu.sliced and not setup.cuda.sm_count:
            return f"The size of this MIG slice of {name!r} is unknown: set MFU_AGENT_PEAK_TFLOPS."
        return f"No peak is known for {name!r}: set MFU_AGENT_PEAK_TFLOPS or MFU_AGENT_DEVICES."
    if precision.pending:
        return ""
    if not peaks.precision_known:
        why = precision.reason or "The precision can't be seen: set MFU_AGENT_PRECISION."
        return f"{why} Only mfu_bf16_ratio is given."
    if unrated := peaks.unrated_precisions:
        return (
            f"{name!r} has no {' or '.join(unrated)} peak, so only mfu_bf16_ratio is given: "
            "check the precision, or set MFU_AGENT_PEAK_TFLOPS."
        )
    if not ledger.clocked and name.startswith("AMD"):
        return "The clocks of AMD's GPUs are not read, so MFU is given at the boost clock only."
    if not ledger.clocked and gpu_problem:
        return f"{gpu_problem}, so MFU is given at the boost clock only: run `mfu-agent doctor`."
    return ""


def _gpu_name(setup: RankSetup, gpu: GpuInfo | None) -> str:
    return gpu.name if gpu else setup.cuda.name.partition(" MIG ")[0]


def _drives_several_gpus(setup: RankSetup) -> bool:
    return setup.placement.world_size == 1 and setup.cuda.devices_in_use > 1


def _find_device(setup: RankSetup, gpu: GpuInfo | None, catalogue: Catalogue) -> Device | None:
    if _drives_several_gpus(setup):
        return None
    device = catalogue.find(_gpu_name(setup, gpu), setup.cuda.architecture, setup.cuda.sm_count)
    device = device and device.under_recipe(setup.workload.precision.recipe)
    # NVML has no SM count. CUDA's is right for MIG slices and for a part's variants.
    sm_count = setup.cuda.sm_count
    if device and sm_count:
        return dataclasses.replace(device, sm_count=sm_count)
    return None if gpu and gpu.sliced else device
