"""Judges, from how its ranks left, whether an attempt finished, was terminated or failed."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from mfu_agent.aggregator.state.rank import VANISHED, Departure, Rank
from mfu_agent.wire import pb

_EXITED, _EXCEPTION = pb.ENDING_KIND_EXITED, pb.ENDING_KIND_EXCEPTION
_SIGNALLED, _KILLED = pb.ENDING_KIND_SIGNALLED, pb.ENDING_KIND_KILLED
_SETTLE_SECONDS = 3.0  # For the news of all ranks to arrive.
_COLLATERAL_SECONDS = 5.0  # A signal reaches the ranks of a job within this time.
# A death is noticed after the peers have seen its sockets close, and a launcher's signal comes
# after the failure that it answers.
_BIAS_SECONDS = {_KILLED: -0.5, VANISHED: -0.5, _SIGNALLED: 2.0}


@dataclass(frozen=True)
class Verdict:
    state: str
    first: tuple[Rank, Departure] | None = None  # Who left first, if the attempt failed.


def judge(
    ranks: Collection[Rank], silent: Collection[Rank], stepped_at: float, now: float
) -> Verdict | None:
    """None while the attempt goes on. `stepped_at` is about when its last steps ended."""
    left = [(rank, rank.departure) for rank in ranks if rank.departure]
    for rank in silent:
        if rank.activity.HasField("signal_age_seconds"):
            when = rank.heard_at - rank.activity.signal_age_seconds
            left.append((rank, Departure(_SIGNALLED, "", when)))
    if not left:
        return None
    named = {rank.number for rank, _ in left}
    unheard = [rank for rank in silent if rank.number not in named]
    all_gone = len(left) + len(unheard) == len(ranks)
    if all(departure.kind == _EXITED for _, departure in left):
        if not all_gone:
            return None
        # A rank that never stepped only called `init`.
        if len({r.sums.steps + r.sums.dropped_steps for r, _ in left} - {0}) <= 1:
            return Verdict("finished")
        stepped = [pair for pair in left if pair[0].sums.steps]
        return Verdict("failed", min(stepped or left, key=lambda p: (p[0].sums.steps, p[1].time)))

    # An agent that was lost while the steps went on says nothing of its trainer.
    times = ((rank, rank.closed_at or rank.heard_at) for rank in unheard)
    left += [(rank, Departure(VANISHED, "", time)) for rank, time in times if time >= stepped_at]
    signal = min((d.time for _, d in left if d.kind == _SIGNALLED), default=math.inf)
    own_fault = [d for _, d in left if not _follows_signal(d, signal)]
    if all(_is_signalled_alone(d) for _, d in left):
        own_fault = []  # Each trainer was signalled by its pid, not through its group.
    if not own_fault:
        return Verdict("terminated") if all_gone else None
    crashed = any(d.kind != _EXITED and now - d.time > _SETTLE_SECONDS for d in own_fault)
    # A closed stream may yet prove to be the first to have left.
    in_doubt = any(r.closed_at and not r.departure and r not in silent for r in ranks)
    if not all_gone and (in_doubt or not crashed):
        return None
    return Verdict("failed", min(left, key=lambda pair: _likely_time(pair[1])))


def _is_signalled_alone(departure: Departure) -> bool:
    return departure.kind == _KILLED and departure.detail in ("SIGTERM", "SIGINT")


def _likely_time(departure: Departure) -> float:
    if _is_signalled_alone(departure):  # Perhaps by a launcher that signals pids, as mp.spawn does.
        return departure.time - 0.05
    return departure.time + _BIAS_SECONDS.get(departure.kind, 0.0)


def _follows_signal(departure: Departure, signal: float) -> bool:
    if departure.kind == VANISHED:
        return departure.time > signal + 0.1
    if departure.kind in (_EXCEPTION, _EXITED):
        return signal < departure.time <= signal + _COLLATERAL_SECONDS
    return departure.kind == _SIGNALLED


def describe_departure(departure: Departure) -> str:
    detail = departure.detail
    return {
        _EXITED: "left through its exit hooks, as by sys.exit",
        _EXCEPTION: f"raised {detail or 'an exception'}",
        _SIGNALLED: f"was sent {detail or 'a signal'}",
        _KILLED: f"died without its exit hooks ({detail or 'SIGKILL, a crash or os._exit'})",
        VANISHED: "vanished together with its agent (a lost node, or SIGKILL to its group)",
    }.get(departure.kind, "ended")
