"""Lets the agent read this process's stack where the kernel's Yama module would deny that."""

from __future__ import annotations

import re

from mfu_agent.channel.process import read_yama_scope
from mfu_agent.settings.table import STACKS

_PR_SET_PTRACER = 0x59616D61  # linux/prctl.h
# A process names one reader at most. As they initialise, MPI, UCX, UCC and PSM name any process,
# so that a node's ranks can copy from each other's memory, and naming the agent after that would
# take the right from the ranks. `import torch` may load MPI and what that links to, and initialises
# nothing. These libraries are loaded only by an initialisation.
_SHARING_LIBRARIES = re.compile(r"/libuct_cma|/libucc_tl_cuda|/libpsm")
_MPI_LIBRARY = re.compile(r"(/.*/libmpi(?:ch|_cray|_gnu\w*)?\.so[.\d]*)$", re.MULTILINE)


def allow_reader(pid: int, proc: str = "/proc") -> bool:
    """Names a process that, with its descendants, may read this one. False if none was named."""
    if not STACKS.read() or read_yama_scope(proc) != 1:
        return False
    try:
        import ctypes

        with open(f"{proc}/self/maps", errors="replace") as file:
            mapped = file.read()
        has_mpi_begun = ctypes.c_int()
        if mpi := _MPI_LIBRARY.search(mapped):
            ctypes.CDLL(mpi[1]).MPI_Initialized(ctypes.byref(has_mpi_begun))
        if has_mpi_begun.value or _SHARING_LIBRARIES.search(mapped):
            return False
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, *map(ctypes.c_ulong, (pid, 0, 0, 0)))
    except (ImportError, AttributeError, OSError):
        return False
    return True
