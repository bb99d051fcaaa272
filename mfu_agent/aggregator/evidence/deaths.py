"""Says why the first rank to fail died, and whether the job or the node is to blame."""

from __future__ import annotations

from dataclasses import replace

from mfu_agent.aggregator.model import hardware
from mfu_agent.aggregator.model.endings import GPU_SYMPTOMS, describe_departure, find_reason
from mfu_agent.aggregator.model.finding import Blame, Finding, finding_for_ranks
from mfu_agent.aggregator.model.rank import VANISHED, Departure, Rank
from mfu_agent.aggregator.model.symptoms import DeathReport, HardwareEvent

_VERDICTS: dict[str, tuple[Blame, str]] = {
    "gpu_oom": (
        "code",
        "Lower the microbatch or the sequence length, recompute activations, or shard more.",
    ),
    "host_oom": (
        "code",
        "Ask for more memory, or use fewer loader workers.",
    ),
    "gpu_fault": ("node", "Drain the node, and restart from the last checkpoint on other nodes."),
    "cuda_error": (
        "code",
        "Run again with CUDA_LAUNCH_BLOCKING=1 to find the kernel, and check indexes such as "
        "token ids. If only this GPU ever fails, test it.",
    ),
    "storage": ("unknown", "Check the free space, the quota and the mount that the job writes to."),
    "collective": (
        "unknown",
        "This rank is a victim: a peer or the network kept it waiting. Look for a rank that hung "
        "or never joined, and then at the network.",
    ),
    "killed": (
        "unknown",
        "Read the launcher's log and the node's `dmesg`. SIGABRT is often NCCL's watchdog, which "
        "ends a rank that has waited too long for another.",
    ),
    "exception": ("code", "Fix the error. Other nodes would most likely fail in the same way."),
    "": ("unknown", "Find why this rank left its loop before the others."),
}
LEAK_ADVICE = (
    "Find what each step keeps, such as a loss or a metric that is stored with its graph, or a "
    "cache with no bound."
)
_MEMORY_SYMPTOMS = ("gpu_oom", "host_oom", "killed", "exception")
_INIT_ADVICE = (
    "Read the container's exit code and log: 137 is a kill or an OOM kill, and 139 a segfault. "
    "Run the trainer under an init, as `docker run --init` does, so that its agent can tell."
)


def explain_death(rank: Rank, departure: Departure) -> Finding:
    reason, failure = find_reason(rank, departure), departure.failure
    blame, advice = _VERDICTS[reason]
    events = []
    if reason in ("gpu_fault", *GPU_SYMPTOMS) and not rank.gpu_lost:
        events = hardware.suspects(rank.hardware_events, departure.time)
    if events:
        fault = hardware.classify(hardware.gravest(events))
        # Where CUDA itself has named a hardware fault, no doubtful or lesser Xid overrules it.
        if failure.cause != "gpu_fault" or fault.blame == "node":
            blame, advice = fault.blame or blame, fault.advice or advice
    how = describe_departure(departure)
    if departure.kind == VANISHED and rank.identity.is_init:
        how, advice = "was its container's PID 1, and is gone with no exception", _INIT_ADVICE
    growth = rank.memory_growth if reason in _MEMORY_SYMPTOMS else None
    is_leak = growth and reason in ("killed", "gpu_oom" if growth.pool == "gpu" else "host_oom")
    if is_leak:
        advice = f"{LEAK_ADVICE} {advice if reason == 'killed' else ''}".strip()
    if place := failure.stack.describe():
        how += f" at {place}"
    if failure.message:
        how += f": {failure.message.rstrip('.')}"
    sentences = [
        f"{rank.describe()}: left first, after step {rank.sums.steps}.",
        f"It {how}.",
        _describe_evidence(reason, rank, failure, events),
        growth and f"{growth.describe('had been growing')}.",
        "Read that rank's log first.",
    ]
    message = " ".join(filter(None, sentences))
    finding = finding_for_ranks("rank_lost", "critical", message, [rank], reason)
    return replace(finding, blame=blame, advice=advice)


def _describe_evidence(
    reason: str, rank: Rank, failure: DeathReport, events: list[HardwareEvent]
) -> str:
    if reason == "gpu_oom" and failure.gpu_memory_bytes:
        used = _of_limit(failure.gpu_memory_bytes, failure.gpu_memory_limit_bytes)
        return f"Its GPU had {used} in use just before."
    if reason == "host_oom" and failure.host_memory_bytes:
        used = _of_limit(failure.host_memory_bytes, failure.host_memory_limit_bytes)
        return f"The host's memory ran out, when the trainer held {used}."
    if reason == "gpu_fault" and rank.gpu_lost:
        return "NVML says that its GPU is lost."
    return f"Its GPU reported: {hardware.describe_events(events)}." if events else ""


def _of_limit(used_bytes: float, limit_bytes: float) -> str:
    limit = f" of {limit_bytes / 2**30:.1f}" if limit_bytes else ""
    return f"{used_bytes / 2**30:.1f}{limit} GiB"
