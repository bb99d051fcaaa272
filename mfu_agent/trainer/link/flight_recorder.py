"""Gives NCCL's flight recorder a pipe, and tells the agent where that and the dumps are."""

from __future__ import annotations

import atexit
import os
from contextlib import suppress

from mfu_agent.channel.messages import FlightRecorder
from mfu_agent.limits import OWN_PIPE_STEM
from mfu_agent.settings.table import STACKS
from mfu_agent.torch_access.distributed import collective_timeout_seconds, process_group

_PIPE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
_DYNAMIC_NAME = "TORCH_FR_DUMP_DYNAMIC_FILE_NAME"  # Where the next dump goes is then not known.
_DUMP_STEMS = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")


def offer_pipe() -> None:
    """Called before the default group is made. torch ends a job whose pipe it can't make."""
    is_users = not os.environ.get(_PIPE, OWN_PIPE_STEM).startswith(OWN_PIPE_STEM)
    if is_users or not STACKS.read() or process_group() is not None:
        return
    stem = f"{OWN_PIPE_STEM}{os.urandom(8).hex()}-"
    with suppress(OSError):
        os.mkfifo(stem)
        os.unlink(stem)
        os.environ[_PIPE] = stem
        atexit.register(_remove_pipe, stem, os.getpid())


def _remove_pipe(stem: str, pid: int) -> None:
    folder, start = os.path.split(stem)
    with suppress(OSError):
        for name in os.listdir(folder) if pid == os.getpid() else ():
            if name.startswith(start):
                os.unlink(f"{folder}/{name}")


def locate(rank: int) -> FlightRecorder:
    if process_group() is None:
        return FlightRecorder()
    environ, timeout_seconds = os.environ, collective_timeout_seconds()
    has_dynamic_name = environ.get(_DYNAMIC_NAME, "").lower() in ("1", "y", "yes", "t", "true")
    if has_dynamic_name or not STACKS.read():
        return FlightRecorder(timeout_seconds)
    cache = environ.get("XDG_CACHE_HOME") or f"{environ.get('HOME', '/tmp')}/.cache"
    # Without a variable, the place depends on torch's release.
    defaults = [f"{cache}/torch/comm_lib_trace_rank_", "/tmp/nccl_trace_rank_"]
    stems = [environ[name] for name in _DUMP_STEMS if environ.get(name)][:1] or defaults
    pipe = f"{environ[_PIPE]}{rank}.pipe" if environ.get(_PIPE) else ""
    return FlightRecorder(timeout_seconds, pipe, [f"{stem}{rank}" for stem in stems])
