"""Judges, from how its ranks left, whether an attempt finished, was terminated or failed."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from mfu_agent.aggregator.model import hardware
from mfu_agent.aggregator.model.rank import VANISHED, Departure, Rank
from mfu_agent.records.run_states import FAILED, FINISHED, TERMINATED
from mfu_agent.wire import pb

_EXITED, _EXCEPTION = pb.ENDING_KIND_EXITED, pb.ENDING_KIND_EXCEPTION
_SIGNALLED, _KILLED = pb.ENDING_KIND_SIGNALLED, pb.ENDING_KIND_KILLED
_SETTLE_SECONDS = 3.0  # For the news of all ranks to arrive.
_TOGETHER_SECONDS = 2.0  # Whoever kills all ranks of a job does so within this time.
_COLLATERAL_SECONDS = 5.0  # A signal reaches the ranks of a job within this time.
# Corrects the order of departures. An agent notices a death after the peers have seen the sockets
# close, and a launcher sends its signal only after a rank has failed.
_BIAS_SECONDS = {_KILLED: -0.5, VANISHED: -0.5, _SIGNALLED: 2.0}
# A rank's exit hooks can run this long after its peers have seen their collective fail.
_VICTIM_SECONDS = 10.0
# A stream that closes may only be a proxy's restart. An agent that lives is back by this time.
_INIT_SECONDS = 30.0
_CAUSES = ("gpu_oom", "host_oom", "gpu_fault", "cuda_error", "collective", "storage")
_SYMPTOMS = ("collective", "killed", "")  # The reasons that another rank's fault can give.
# A GPU's fault shows as one of these. It never explains the user's own exception.
GPU_SYMPTOMS = ("cuda_error", "collective", "killed")


class RankDeparture(NamedTuple):
    rank: Rank
    departure: Departure


@dataclass(frozen=True)
class Outcome:
    state: str
    first_to_leave: RankDeparture | None = None  # Only for an attempt that failed.
    is_known: bool = True  # False if the ranks may have finished as well as failed.


def judge_attempt(
    ranks: Collection[Rank], silent: list[Rank], stepped_at: float, patience: float, now: float
) -> Outcome | None:
    """None while the attempt goes on. `stepped_at` is about when its last steps ended.

    An attempt whose ranks have all been silent for `patience` seconds has failed.
    """
    if _were_killed_together(ranks, silent):
        return Outcome(TERMINATED, is_known=False)
    outcome = _judge_departures(ranks, set(silent), stepped_at, now)
    if outcome is None and len(silent) == len(ranks):
        return Outcome(FAILED) if now - max(rank.heard_at for rank in ranks) > patience else None
    return outcome


def _were_killed_together(ranks: Collection[Rank], silent: list[Rank]) -> bool:
    """Whether no rank left first, or showed a fault: Ray ends its workers so when they are done.

    An agent that died too did not report the last steps, so only the others' steps are compared.
    """
    times = [r.closed_at for r in silent if r.closed_at and not _was_signalled(r)]
    steps = set()
    for rank in ranks:
        left = rank.departure
        if left and left.kind == _KILLED and left.detail in ("SIGKILL", ""):
            if find_reason(rank, left) != "killed":
                return False
            times.append(left.time)
            steps |= {rank.sums.steps + rank.sums.dropped_steps} if _is_in_step(rank) else set()
    are_all = len(times) == len(ranks) > 1
    return are_all and len(steps) <= 1 and max(times) - min(times) <= _TOGETHER_SECONDS


def _was_signalled(rank: Rank) -> bool:
    return rank.activity.HasField("signal_age_seconds")


def _is_in_step(rank: Rank) -> bool:
    """Whether its steps must equal its peers'. A rank with none only called `init`."""
    return bool(rank.sums.steps + rank.sums.dropped_steps) and not rank.has_restarted


def _judge_departures(
    ranks: Collection[Rank], silent: Collection[Rank], stepped_at: float, now: float
) -> Outcome | None:
    left = [RankDeparture(rank, rank.departure) for rank in ranks if rank.departure]
    for rank in silent:
        if _was_signalled(rank):
            when = rank.heard_at - rank.activity.signal_age_seconds
            left.append(RankDeparture(rank, Departure(_SIGNALLED, "", when)))
        elif rank.identity.is_init and rank.closed_at and now - rank.closed_at > _INIT_SECONDS:
            left.append(RankDeparture(rank, Departure(VANISHED, "", rank.closed_at)))
    if not left:
        return None
    named = {rank.number for rank, _ in left}
    unheard = [rank for rank in silent if rank.number not in named]
    all_gone = len(left) + len(unheard) == len(ranks)
    if all(departure.kind == _EXITED for _, departure in left):
        return Outcome(FINISHED) if all_gone else None  # Uneven inputs end at different steps.

    # An agent that was lost while the steps went on says nothing of its trainer.
    for rank in unheard:
        if (lost_at := rank.closed_at or rank.heard_at) >= stepped_at:
            left.append(RankDeparture(rank, Departure(VANISHED, "", lost_at)))
    signal = min((d.time for _, d in left if d.kind == _SIGNALLED), default=math.inf)
    own_fault = [d for _, d in left if not _follows_signal(d, signal)]
    if all(_is_signalled_alone(d) for _, d in left):
        own_fault = []  # Each trainer was signalled by its pid, not through its group.
    if not own_fault:
        return Outcome(TERMINATED) if all_gone else None
    crashed = any(d.kind != _EXITED and now - d.time > _SETTLE_SECONDS for d in own_fault)
    # A rank whose stream has just closed may yet prove to have left first.
    in_doubt = any(r.closed_at and not r.departure and r not in silent for r in ranks)
    if not all_gone and (in_doubt or not crashed):
        return None
    return Outcome(FAILED, _first_to_fail(left))


def _first_to_fail(left: list[RankDeparture]) -> RankDeparture:
    """A rank whose collective failed is a victim, if another rank has a fault of its own."""
    first = min(left, key=lambda each: _likely_time(each.departure))
    reason = find_reason(*first)
    if reason != "collective" and first.departure.detail != "SIGABRT":
        return first
    latest = first.departure.time + _VICTIM_SECONDS
    causes = [e for e in left if e.departure.time < latest and find_reason(*e) not in _SYMPTOMS]
    return min(causes, key=lambda each: _likely_time(each.departure), default=first)


def find_reason(rank: Rank, departure: Departure) -> str:
    """Why a rank of a failed attempt died. Empty for one that exited as if it had finished."""
    if departure.kind == _EXITED:
        return ""
    cause = departure.failure.cause if departure.failure.cause in _CAUSES else ""
    reason = cause or ("exception" if departure.kind == _EXCEPTION else "killed")
    if reason in GPU_SYMPTOMS:
        if rank.gpu_lost:
            return "gpu_fault"
        if events := hardware.suspects(rank.hardware_events, departure.time):
            return hardware.classify(hardware.gravest(events)).death_reason or reason
    return reason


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
        _EXITED: "exited as if it had finished",
        _EXCEPTION: f"raised {detail or 'an exception'}",
        _SIGNALLED: f"was sent {detail or 'a signal'}",
        _KILLED: f"died without its exit hooks ({detail or 'SIGKILL, a crash or os._exit'})",
        VANISHED: "vanished together with its agent (a lost node, or SIGKILL to its group)",
    }.get(departure.kind, "ended")
