"""Words what the flight recorders say of a hang, and what to do about it."""

from __future__ import annotations

from collections.abc import Sequence

from mfu_agent.profiles.dumps.blame import Fault, Kind
from mfu_agent.wording.numbers import name_ranks

_MOST_FAULTS = 4
_SENTENCES: dict[Kind, str] = {
    "stuck": "{ranks} {has} not finished {operation}, which others have: {its} GPU stopped.",
    "absent": "{ranks} never queued {operation}, and the group waits in it: {its} host stopped.",
    "no_dump": "{ranks} left no dump, and {is_} waited for in {operation}.",
    "mismatch": "{ranks} called {operation}, and {its} peers called something else.",
    "together": "{ranks} {is_} in {operation}, to which every rank of it has come.",
    "circle": "{ranks} {is_} in {operation}, in a circle of ranks that wait for each other.",
}
ADVICE: dict[Kind, str] = {
    "stuck": "Read that rank's log for a CUDA error, and its node's `dmesg` for an Xid.",
    "absent": "Find what that rank's Python does. `mfu-agent run` names the line during a hang.",
    "no_dump": "Read that rank's log, and check its node: it may have crashed, or hold the GIL.",
    "mismatch": "Find the branch that makes some ranks skip a collective, or call another.",
    "together": "Nothing tells these ranks apart: check their network, their GPUs and NCCL's log.",
    "circle": "Find the branch that makes ranks call their collectives in different orders.",
}


def describe_faults(faults: Sequence[Fault]) -> str:
    sentences = [_describe(fault) for fault in faults[:_MOST_FAULTS]]
    if rest := [rank for fault in faults[_MOST_FAULTS:] for rank in fault.ranks]:
        sentences.append(f"At fault elsewhere: {name_ranks(rest)}.")
    return " ".join(sentences)


def _describe(fault: Fault) -> str:
    is_one = len(fault.ranks) == 1
    if fault.number:
        operation = f"{fault.name}, collective {fault.number:,} of {fault.group}"
    else:
        operation = f"a send or receive of {fault.group}"
    return _SENTENCES[fault.kind].format(
        ranks=name_ranks(fault.ranks).capitalize(),
        operation=operation,
        has="has" if is_one else "have",
        is_="is" if is_one else "are",
        its="its" if is_one else "each one's" if fault.kind != "mismatch" else "their",
    )
