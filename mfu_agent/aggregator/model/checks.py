"""Refuses reports that can't be true. Nothing of a refused report is kept."""

from __future__ import annotations

import re
from collections.abc import Sequence
from operator import attrgetter, lt

from mfu_agent.limits import MAX_LABELS, MAX_NOTES, MAX_PHASES
from mfu_agent.wire import pb
from mfu_agent.wire import vocabulary as limits

REFUSAL_REASONS = ("unauthenticated", "invalid", "limit", "other_job", "superseded", "unreadable")
IMPOSSIBLE_TOTAL = "a total is negative, not finite, or smaller than before"
_LARGEST = 1e40
_LONGEST_LIST = 64
_LABEL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_LAYOUT_KEYS = ("tp", "pp", "cp", "ep", "dp")
_identity_names = attrgetter(
    "run", "attempt", "incarnation", "hostname", "job_id", "namespace", "user", "agent_version"
)
_profile_names = attrgetter(
    "model",
    "attention",
    "precision_source",
    "requested_precision",
    "recipe",
    "gpu_uuid",
    "gpu_name",
    "owner",
    "flops_source",
    "uncounted",
    "activity_problem",
    "board_uuid",
)
_activity_numbers = attrgetter(
    "step_age_seconds",
    "quiet_seconds",
    "longest_quiet_seconds",
    "signal_age_seconds",
    "timer_seconds_per_work",
    "milestone_tokens",
)


class RefusedError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def check_numbers(numbers: Sequence[float], problem: str) -> None:
    # min() can miss a NaN, but sum() can't.
    if numbers and not (sum(numbers) < _LARGEST and min(numbers) >= 0):
        raise RefusedError("invalid", problem)


def check_identity(identity: pb.Identity) -> None:
    if not (identity.run and identity.incarnation):
        raise RefusedError(
            "invalid", "a stream's first report must identify its run and its process"
        )
    check_names((*_identity_names(identity), identity.master, identity.experiment))
    if len(identity.command) > limits.MAX_COMMAND_LENGTH:
        raise RefusedError("invalid", f"a command is over {limits.MAX_COMMAND_LENGTH} characters")
    if not identity.rank < identity.world_size <= limits.MAX_WORLD_SIZE:
        raise RefusedError(
            "invalid",
            f"rank {identity.rank} of {identity.world_size} is impossible (the largest world "
            f"is {limits.MAX_WORLD_SIZE})",
        )
    check_numbers([identity.process_age_seconds], "the process's age is negative or not finite")


def check_profile(profile: pb.Profile) -> None:
    waits = profile.waits
    check_names((waits.input_phase, waits.recompile_reason, waits.parts_problem))
    check_names((waits.host_line, waits.host_line_problem))
    del waits.debug_switches[MAX_NOTES:]
    if profile.HasField("capture"):
        _check_capture(profile.capture)
    stage_flops = (profile.pipeline.layer_flops, profile.pipeline.other_flops)
    check_numbers(stage_flops, "a pipeline stage's FLOPs are negative or not finite")
    del profile.notes[MAX_NOTES:]
    check_names([*_profile_names(profile), *profile.labels.values(), *profile.notes])
    if len(profile.unavailable_reason) > limits.MAX_REASON_LENGTH:
        raise RefusedError("invalid", f"a reason is over {limits.MAX_REASON_LENGTH} characters")
    if len(profile.labels) > MAX_LABELS:
        raise RefusedError("limit", f"a run may have {MAX_LABELS} labels")
    if not all(_LABEL_NAME.fullmatch(name) for name in profile.labels):
        raise RefusedError("invalid", "a label's name must be letters, digits and underscores")
    for name in set(profile.layout) - set(_LAYOUT_KEYS):
        del profile.layout[name]  # A newer agent may know more kinds of parallelism.
    clocks = [profile.boost_hertz, profile.tensor_cap_hertz]
    recomputed = profile.recomputed_linear_ratio, profile.recomputed_score_ratio
    check_numbers(
        [*clocks, *recomputed, profile.quantized_weight_ratio], "a clock or share is impossible"
    )
    if any(0 < clock < 1e6 for clock in clocks):
        raise RefusedError("invalid", "a rated clock is under 1 MHz")


def _check_capture(capture: pb.Capture) -> None:
    del capture.verdict[MAX_NOTES:]
    check_names([capture.folder, *(text for i in capture.verdict for text in (i.name, i.label))])
    costs = [capture.cost_seconds, capture.slowdown_ratio, *(i.cost for i in capture.verdict)]
    check_numbers([*costs, *capture.account.values()], "a capture's figure is impossible")
    for item in capture.verdict:
        item.advice = item.advice[: limits.MAX_REASON_LENGTH]


def check_state(report: pb.ReportRequest) -> None:
    activity, ending = report.activity, report.ending
    numbers = (*_activity_numbers(activity), ending.age_seconds)
    check_numbers(numbers, "a timing or an age is negative or not finite")
    if activity.phase or ending.detail:
        check_names((activity.phase, ending.detail))


def check_throttles(now: list[float], before: list[float]) -> None:
    check_numbers(now, IMPOSSIBLE_TOTAL)
    if not len(before) <= len(now) <= _LONGEST_LIST or any(map(lt, now, before)):
        raise RefusedError("invalid", IMPOSSIBLE_TOTAL)


def check_lists(totals: pb.Totals, before: pb.Totals) -> None:
    """Checks the length of the step counts, and that no phase's time has shrunk."""
    phases = totals.phase_seconds
    if len(totals.step_counts) > _LONGEST_LIST:
        raise RefusedError("invalid", f"a list of totals is over {_LONGEST_LIST} long")
    if phases or before.phase_seconds:
        if len(phases) > MAX_PHASES:
            raise RefusedError("limit", f"a rank may name {MAX_PHASES} phases")
        seconds = dict(phases)
        check_names(list(seconds))
        grown = [seconds.get(name, 0.0) - old for name, old in before.phase_seconds.items()]
        check_numbers([*seconds.values(), *grown], IMPOSSIBLE_TOTAL)


def check_names(names: Sequence[str]) -> None:
    if max(map(len, names), default=0) > limits.MAX_NAME_LENGTH:
        raise RefusedError("invalid", f"a name is over {limits.MAX_NAME_LENGTH} characters")
