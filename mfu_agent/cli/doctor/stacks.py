"""Checks that an agent here could read its trainer's stack, as it does when steps stop."""

from __future__ import annotations

import os
from collections.abc import Iterator

from mfu_agent.agent.stacks.py_spy import StackError, find_py_spy, read_threads
from mfu_agent.cli.doctor.check import Check, ok, warn
from mfu_agent.settings.table import STACKS
from mfu_agent.trainer.link.yama import allow_reader

_TRIES = 3
_LOSS = "so a hang's line can't be named."


def check_stacks() -> Iterator[Check]:
    """This process stands for the trainer: a descendant reads it, with its leave."""
    if not STACKS.read():
        yield ok(f"{STACKS} turns stacks and exception messages off")
        return
    if find_py_spy() is None:
        yield warn(f"py-spy is not installed, {_LOSS}", "pip install py-spy")
        return
    allow_reader(os.getpid())
    problem = ""
    for _ in range(_TRIES):
        try:
            read_threads(os.getpid())
        except StackError as error:
            problem = str(error)
        else:
            yield ok("py-spy can read a trainer's stack")
            return
    yield warn(
        f"No stack can be read ({problem}), {_LOSS}",
        "Keep kernel.yama.ptrace_scope at 0 or 1, allow process_vm_readv in the container's "
        "seccomp profile, and upgrade py-spy if it is older than this Python.",
    )
