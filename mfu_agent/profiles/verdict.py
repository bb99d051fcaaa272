"""Prices each loss of a job's account, and says what was seen of it and what to change."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from statistics import mean
from typing import NamedTuple

from mfu_agent.profiles.account.idle import Causes
from mfu_agent.profiles.account.kernel_names import COMPUTE
from mfu_agent.profiles.account.parts import ACCOUNT
from mfu_agent.profiles.advice import LOSSES, advise
from mfu_agent.profiles.communication import Traffic
from mfu_agent.profiles.job import JobAccount
from mfu_agent.wording.numbers import abbreviate, count, duration, name_ranks

_MOST_ITEMS, _LEAST_COST = 5, 0.02
_MANY_CALLS = 100  # In one step.
_SMALL_BYTES, _SHORT_MICROSECONDS = 4 * 2**20, 500.0
_TENSOR_PARALLEL = re.compile(r"tensor_model|(^|_)tp($|_)", re.IGNORECASE)
_GRADIENTS = ("all-reduce", "all-gather", "reduce-scatter")
# Only a part of these can be saved, and the trace does not tell how much.
_BOUNDS = ("memory_bound", "fused", "optimizer", "fp32_matmuls", "small", "launches", "queued")
_PLAIN = ("input_wait", "allocation", "checkpoint", "warm_up", "pipeline_bubble", "copies")


class Loss(NamedTuple):
    name: str
    label: str
    cost: float  # The share of the period that removing it would save.
    advice: str
    ranks: tuple[int, ...] = ()


def price_losses(job: JobAccount) -> list[Loss]:
    """All of them, the costliest first."""
    has_bf16 = "bf16" in job.device.rates if job.device else not 0 < job.gpu.generation < 8
    losses = []
    for name, time, seen in (*_idle(job), *_communication(job), *_kernels(job), *_products(job)):
        label = LOSSES[name][0]
        if name == "fp32_matmuls":
            label = f"Computing in {' and '.join(_wide_precisions(job))}"
        losses.append(
            Loss(
                name,
                label + (", at most" if name in _BOUNDS else ""),
                time / job.time,
                f"{seen} {advise(name, job.frameworks, has_bf16)}".strip(),
                tuple(job.late_ranks) if name == "late_rank" else (),
            )
        )
    return sorted((loss for loss in losses if loss.cost > 0), key=lambda loss: -loss.cost)


def reach_verdict(job: JobAccount, losses: list[Loss]) -> list[Loss]:
    """Wide products are named even while other losses hide them, as they then come next."""
    largest = [loss for loss in losses if loss.cost >= _LEAST_COST][:_MOST_ITEMS]
    products = job.rates.products
    wide = sum(one.time for key, one in products.items() if key.precision in ("fp32", "tf32"))
    is_mostly_wide = wide > 0.25 * sum(one.time for one in products.values())
    named = ("late_rank", *(["fp32_matmuls"] if is_mostly_wide else []))
    return [loss for loss in losses if loss in largest or loss.name in named]


Seen = Iterator[tuple[str, float, str]]  # A loss's name, its time, and what was seen of it.


def _idle(job: JobAccount) -> Seen:
    yield from ((name, job.parts[name], "") for name in _PLAIN)
    yield "queued", job.parts["queued"], "Kernels were launched in time, and still started late."
    yield "launches", job.parts["launches"], "The profiler slows the host, so check the usual step."
    for cause, words in (("sync", "The longest waits follow"), ("host_code", "The most is in")):
        place = largest_place(job.idle, cause)
        yield cause, job.parts[cause], place and f"{words} {place}."


def largest_place(idle: Causes, cause: str) -> str:
    return next((where for name, where in idle if name == cause and where), "")


def _communication(job: JobAccount) -> Seen:
    if job.late_ranks:
        others = [one for one in job.ranks if one.file.rank not in job.late_ranks]
        waited = sum(job.by_rank[one.file.rank]["waiting"] for one in others)
        share = waited / sum(one.period.end - one.period.start for one in others)
        seen = f"The others wait for {name_ranks(job.late_ranks)}. {describe_lateness(job)}"
        if any(one.period.has_first_step for one in job.ranks):
            seen += " So short a trace can't show whether that recurs."
        yield "late_rank", share * job.time, seen
    by_loss = defaultdict(list)
    for (group, kind), traffic in job.communication.traffic.items():
        if not traffic.is_bubble:
            by_loss[_name_traffic(job, group, kind, traffic)].append((kind, traffic))
    for name, own in by_loss.items():
        kind, most = max(own, key=lambda pair: pair[1].exposed)
        # Waits with no one rank to blame come from the ranks' own jitter, which overlap hides too.
        time = sum(one.exposed - (one.waiting if job.late_ranks else 0.0) for _, one in own)
        yield name, time, _describe_traffic(job, kind, most)


def _name_traffic(job: JobAccount, group: str, kind: str, traffic: Traffic) -> str:
    if _TENSOR_PARALLEL.search(group):
        return "tensor_parallel"
    is_small = traffic.shortest_time < _SHORT_MICROSECONDS * traffic.calls
    if traffic.sized_calls:
        is_small = traffic.sized_bytes < _SMALL_BYTES * traffic.sized_calls
    if kind == "all-reduce" and is_small and (job.per_step(traffic.calls) or 0) >= _MANY_CALLS:
        return "small_all_reduces"
    if "all-to-all" in kind:
        return "all_to_all"
    return "gradient_sync" if kind in _GRADIENTS else "communication"


def _describe_traffic(job: JobAccount, kind: str, traffic: Traffic) -> str:
    calls = job.per_step(traffic.calls)
    facts = [f"The most is {kind}", calls and f"{count(max(round(calls), 1), 'call')} a step"]
    if traffic.sized_calls:
        facts.append(f"{abbreviate(traffic.sized_bytes / traffic.sized_calls)}B each")
    if traffic.bus_time:
        bound = " or more" if traffic.unsplit > traffic.moving else ""
        facts.append(f"at {traffic.bus_bytes / traffic.bus_time / 1000:.3g} GB/s{bound}")
    doubt = ""
    if traffic.unsplit > traffic.exposed / 2:
        doubt = " A part of it may be a wait for other ranks."
    return f"{', '.join(fact for fact in facts if fact)}.{doubt}"


def describe_lateness(job: JobAccount) -> str:
    """What the latest rank has more of than the others."""
    rank = job.late_ranks[0]
    shares = {}
    for one in job.ranks:
        time, own = one.period.end - one.period.start, job.by_rank[one.file.rank]
        idle = {name: own[name] / time for name, group, _ in ACCOUNT if group == "idle"}
        shares[one.file.rank] = {**idle, "": sum(one.parts[part] for part in COMPUTE) / time}
    late = shares.pop(rank)
    excess = {
        name: share - mean(one[name] for one in shares.values()) for name, share in late.items()
    }
    compute = excess.pop("")
    if compute > sum(excess.values()):
        what = f"Rank {rank} computes for {compute:.0%} more of the time"
        return f"{what}: it has more work, or a slower GPU."
    cause = max(excess, key=excess.__getitem__)
    account = next(one for one in job.ranks if one.file.rank == rank)
    label = next(label for name, _, label in ACCOUNT if name == cause)
    place = largest_place(account.idle, cause)
    what = f"The GPU of rank {rank} idles for {sum(excess.values()):.0%} more of the time"
    return f"{what} ({label}{f': {place}' if place else ''})."


def _kernels(job: JobAccount) -> Seen:
    for name in ("memory_bound", "fused", "layout", "optimizer"):
        own = {key: one.time for key, one in job.work.items() if (key.style or key.part) == name}
        if named := [key for key in own if key.name]:
            largest = max(named, key=own.__getitem__)
            share = own[largest] / job.time
            yield name, sum(own.values()), f"The largest is {largest.name}, with {share:.1%}."


def _products(job: JobAccount) -> Seen:
    products = job.rates.products
    if time := sum(job.rates.wide_loss(*pair) for pair in products.items()):
        own = sum(one.time for key, one in products.items() if key.precision in ("fp32", "tf32"))
        step = job.per_step(own / 1e6)
        yield "fp32_matmuls", time, f"Those products take {duration(step)} a step." if step else ""
    shapes = job.rates.slow_shapes()
    for cause in ("unaligned", "padded", "small"):
        if found := [shape for shape in shapes if shape.cause == cause]:
            worst = next((shape for shape in found if shape.work.sizes), None)
            seen = f"The worst is {word_sizes(worst.work.sizes)}: {worst.reason}." if worst else ""
            yield cause, sum(shape.lost for shape in found), seen


def _wide_precisions(job: JobAccount) -> list[str]:
    times = defaultdict[str, float](float)
    for key, amount in job.rates.products.items():
        times[key.precision] += amount.time if key.precision in ("fp32", "tf32") else 0.0
    return [name.upper() for name in sorted(times) if times[name] > 0.1 * sum(times.values())]


def word_sizes(sizes: tuple[int, ...]) -> str:
    batch, rows, columns, inner = sizes
    return (f"{batch} x " if batch > 1 else "") + f"M={rows} N={columns} K={inner}"
