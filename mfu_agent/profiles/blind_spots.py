"""Says what a capture can't tell, and how to record one that can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from mfu_agent.profiles.advice import how_to_record_shapes
from mfu_agent.profiles.job import JobAccount
from mfu_agent.profiles.reading.trace import CPU

_LEAST_SHARE = 0.02


def find_blind_spots(job: JobAccount) -> Iterator[str]:
    yield from _of_products(job)
    yield from _of_ranks(job)
    if not all(one.has_operators for one in job.ranks):
        yield (
            "The trace has none of the host's operators, so little is known of idle time: record "
            "with ProfilerActivity.CPU too."
        )
    elif job.parts["host_code"] > _LEAST_SHARE * job.time and not job.ranks[0].has_stacks:
        yield "To see the functions of the host's own code, record with with_stack=True."
    if any(one.period.has_first_step for one in job.ranks):
        yield (
            "The trace has no two whole steps, so all of it is judged, with what starting the "
            "profiler cost: record three steps after a warm-up, and call the profiler's step()."
        )
    if (count := max(one.device_count for one in job.ranks)) > 1:
        yield f"A file has events of {count} GPUs. Only the busiest is accounted for."


def _of_products(job: JobAccount) -> Iterator[str]:
    times = defaultdict[str, float](float)
    has_shapes = any(not key.blind for key in job.rates.products)
    for key, amount in job.rates.products.items():
        times["kernel" if key.blind == "shapes" and has_shapes else key.blind] += amount.time
    reasons = {
        "shapes": f"have no shapes: {how_to_record_shapes(job.frameworks)}",
        "kernel": "ran under operators whose recorded shapes don't tell their FLOPs",
        "graph": "ran in CUDA graphs, which have no shapes: record a few steps without graphs",
        "unlaunched": "were launched before the trace began: record more steps",
    }
    for name, reason in reasons.items():
        if (share := times[name] / (sum(times.values()) or 1)) >= _LEAST_SHARE:
            yield f"No rate is known for {share:.0%} of the products' time. They {reason}."
    if job.gpu.name == CPU:
        yield "The job runs on CPUs, so its operators stand in for kernels, and there is no peak."
    elif job.device is None and has_shapes:
        gpu = repr(job.gpu.name) if job.gpu.name else "a GPU that the trace does not name"
        yield f"No peak is known for {gpu}: add the device to a file, and set MFU_AGENT_DEVICES."


def _of_ranks(job: JobAccount) -> Iterator[str]:
    world_size = job.ranks[0].file.world_size or 0
    if not job.communication.traffic:
        return
    if len(job.ranks) == 1 and world_size != 1:
        yield (
            f"This is one rank of {world_size or 'several'}, in which a slow network and a late "
            "peer look the same: record all ranks, and give their folder."
        )
    elif len(job.ranks) < world_size:
        yield f"These are {len(job.ranks)} ranks of {world_size}, and a later one may be missing."
    if job.communication.has_unmatched_peers:
        yield (
            "Some collectives do not line up between the ranks, so their waits are not known: "
            "record the same steps on all ranks."
        )
