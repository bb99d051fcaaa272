"""Words a hang: who is where, what else was seen, and what to do."""

from __future__ import annotations

from mfu_agent.aggregator.evidence.hangs import Hang, StackGroup
from mfu_agent.aggregator.model.finding import Blame, name_with_hosts
from mfu_agent.aggregator.model.symptoms import Stack
from mfu_agent.profiles.dumps.message import ADVICE, describe_faults
from mfu_agent.wording.numbers import duration, name_ranks

_MAX_GROUPS = 3
_RECENT_SECONDS = 15.0
_STATES = {
    "stopped": "the process is suspended",
    "disk": "the thread is in uninterruptible sleep, as on a dead mount",
    "spinning": "the thread holds the GIL",
}
_WORK = {
    "compile": "it is compiling",
    "io": "it is reading or writing",
    "gpu": "its GPU is at work",
    "cpu": "it is using the CPU",
}


def describe_hang(hang: Hang, opening: str = "") -> str:
    """The text is to follow a colon."""
    sentences = [f"{opening}."] if opening else []
    if hang.faults:
        sentences.append(describe_faults(hang.faults))
    sentences += [_describe_blamed(group, hang) for group in hang.blamed[:_MAX_GROUPS]]
    if rest := [rank for group in hang.blamed[_MAX_GROUPS:] for rank in group.ranks]:
        sentences.append(f"{len(rest):,} more ranks are stuck in other places.")
    if hang.verdict == "tie":
        sentences.append("Nothing shows which of these is in the wrong collective.")
    places: dict[tuple[Stack, bool], StackGroup] = {}  # Stages that are in one place go together.
    for group in hang.others:
        if group.stack.frames:
            key = group.stack, group.is_waiting
            known = places.get(key)
            places[key] = known._replace(ranks=known.ranks + group.ranks) if known else group
    seen = list(places.values())
    for group in seen[:_MAX_GROUPS]:
        count = len(group.ranks)
        subject = name_ranks(rank.number for rank in group.ranks).capitalize()
        if len(seen) == 1 < count == sum(len(other.ranks) for other in hang.others):
            subject = f"The other {count:,}" if hang.blamed else f"All {count:,} ranks"
        sentences.append(f"{subject} {_locate(group)}.")
    if hidden := sum(len(group.ranks) for group in seen[_MAX_GROUPS:]):
        sentences.append(f"{hidden:,} more ranks are in other places.")
    unread: dict[str, list[int]] = {}
    for group in (*hang.blamed, *hang.others):
        if not group.stack.frames:
            unread.setdefault(group.stack.problem, []).extend(rank.number for rank in group.ranks)
    for problem, numbers in list(unread.items())[:_MAX_GROUPS]:
        sentences.append(f"No stack from {name_ranks(numbers)}: {problem or 'none was sent'}.")
    return " ".join(sentences[:1] + [one[0].upper() + one[1:] for one in sentences[1:]])


def advise(hang: Hang) -> tuple[Blame, str]:
    first = hang.blamed[0] if hang.blamed else None
    if hang.verdict != "stuck":
        return "code", ADVICE["mismatch"]
    if hang.faults and hang.faults[0].kind in ("stuck", "together"):
        return "unknown", ADVICE[hang.faults[0].kind]
    if first is None:
        if any(not group.stack.frames for group in hang.others):
            return "unknown", "Run `mfu-agent doctor` where the job runs, to see why."
        if len({group.stack for group in hang.others}) > 1:
            return "unknown", "No rank stands apart: check whether these lines belong together."
        if all(group.is_waiting for group in hang.others):
            return "unknown", "No rank stands apart: check the network and NCCL's log."
        return "unknown", "No rank stands apart: check what they all use, such as the storage."
    if first.state == "stopped":
        return "unknown", "Find the debugger or the SIGSTOP, and continue the process."
    if first.state == "disk":
        return "unknown", "Check the storage and the driver on that node."
    if first.state == "spinning":
        return (
            "code",
            "Look for an endless loop, or a native call that keeps the GIL, at that line.",
        )
    return "unknown", "Find what that line waits for. If it is slow work, name it as a phase."


def _locate(group: StackGroup) -> str:
    is_one, stack = len(group.ranks) == 1, group.stack
    if group.is_waiting:
        what = f"in {stack.collective}" if stack.collective else "for the GPU"
        what = "for a collective" if stack.collective == "wait" else what
        return f"{'waits' if is_one else 'wait'} {what}, at {stack.describe()}"
    return f"{'is' if is_one else 'are'} at {stack.describe()}"


def _describe_blamed(group: StackGroup, hang: Hang) -> str:
    first, pause, is_one = group.ranks[0], group.pauses[0], len(group.ranks) == 1
    who = f"rank {first.number} on {first.hostname}" if is_one else name_with_hosts(group.ranks)
    seconds = min(each.unmoved_seconds for each in group.pauses)
    if not group.stack.frames:
        text = f"{who} {'keeps' if is_one else 'keep'} the run waiting"
    elif hang.verdict != "stuck":
        text = f"{who} {_locate(group)}, after step {first.sums.steps}"
    else:
        verb = "has" if is_one else "have"
        where = "at or near" if group.state == "spinning" else "at"
        text = f"{who} {verb} been {where} {group.stack.describe()} for {duration(round(seconds))}"
    others_are_busy = any(other.gpu_state in ("waiting", "working") for other in hang.others)
    is_idle_alone = group.gpu_state == "idle" and others_are_busy
    remarks = [
        _STATES.get(group.state, ""),
        _WORK.get(pause.work, "") if pause.idle_seconds < _RECENT_SECONDS else "",
        "its GPU is idle while others are busy" if is_idle_alone else "",
        f"a loader worker is at {place}" if (place := pause.worker_stack.describe()) else "",
        f"{blocked} of its child processes can't run" if (blocked := pause.blocked_workers) else "",
    ]
    seen = ", and ".join(filter(None, remarks))
    return f"{text}: {seen}." if seen else f"{text}."
