"""Describes what the trainer is doing, and how it ended."""

from __future__ import annotations

import signal
from statistics import median_low

from mfu_agent.agent.accounting.ledger import Ledger
from mfu_agent.agent.host.job import clean
from mfu_agent.agent.host.trainer_process import Trainer
from mfu_agent.channel.messages import TrainerStatus
from mfu_agent.wire import pb

_MILESTONE_STRIDE = 256
_KINDS = {
    "exited": pb.ENDING_KIND_EXITED,
    "exception": pb.ENDING_KIND_EXCEPTION,
    "signalled": pb.ENDING_KIND_SIGNALLED,
}


def milestone(step: int) -> int:
    """The last step, up to `step`, that is a power of two or a multiple of 256."""
    return step - step % _MILESTONE_STRIDE or 1 << step.bit_length() >> 1


def describe_activity(
    status: TrainerStatus, ledger: Ledger, trainer: Trainer, now: float
) -> pb.Activity:
    last_step, signalled = ledger.last_step.ended_at, trainer.signalled()
    quiet = max(now - max(last_step, status.phase_since), 0.0)
    return pb.Activity(
        step_age_seconds=max(now - last_step, 0.0),
        quiet_seconds=quiet,
        longest_quiet_seconds=ledger.longest_quiet_seconds,
        phase=clean(status.phase),
        names_phases=status.names_phases,
        stopped=quiet > 1 and trainer.is_stopped(),
        signal_age_seconds=max(now - signalled.time, 0.0) if signalled else None,
        timer_seconds_per_work=median_low(status.timer_seconds_per_work or [0.0]),
        timer_samples=status.timer_samples,
    )


def describe_ending(status: TrainerStatus, trainer: Trainer, now: float) -> pb.Ending | None:
    if status.ending:
        name, detail, when = status.ending
        kind = _KINDS[name]
    elif trainer.died:
        when, code = trainer.died
        kind = pb.ENDING_KIND_EXITED if code == 0 else pb.ENDING_KIND_KILLED
        detail = "" if not code else f"status {code}" if code > 0 else _signal_name(-code)
    else:
        return None
    signalled = trainer.signalled()
    # The agent may notice a signal just after the death that it caused.
    if signalled and (signalled.time <= when or kind == pb.ENDING_KIND_KILLED):
        # SIGUSR1 warns of a time limit. A loop that lives on after it can still fail by itself.
        warning = signalled.name.startswith("SIGUSR") and when - signalled.time > 1
        if kind == pb.ENDING_KIND_EXITED or not warning:
            kind, (when, detail) = pb.ENDING_KIND_SIGNALLED, signalled
    return pb.Ending(kind=kind, detail=clean(detail), age_seconds=max(now - when, 0.0))


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
