"""Ways for one rank to hang. The comment on a line names the kind that must be found there."""

import ctypes
import os
import re
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

KINDS = ("loader", "skipped", "mismatch", "lock", "gil", "io", "loop", "stopped")


def place_of(kind):
    """As a finding must give it."""
    lines = Path(__file__).read_text().splitlines()
    [number] = [n for n, line in enumerate(lines, 1) if re.search(rf"# {kind}$", line)]
    return f"faults.py:{number} "


class NeverReady(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        time.sleep(3600)  # loader


def hang(kind):
    secret = "hunter2"  # No report may hold a variable's value.
    if kind == "loader":
        next(iter(torch.utils.data.DataLoader(NeverReady(), num_workers=1)))
    elif kind == "skipped":  # It has left out a collective, and has gone on to the next one.
        dist.barrier()  # skipped
    elif kind == "mismatch":
        dist.all_gather_object([None] * dist.get_world_size(), secret)  # mismatch
    elif kind == "lock":
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()  # lock
    elif kind == "gil":
        ctypes.PyDLL(None).sleep(3600)  # gil
    elif kind == "io":
        os.read(os.pipe()[0], 1)  # io
    elif kind == "loop":
        os.nice(19)
        for _ in iter(int, 1): pass  # fmt: skip  # noqa: E701  # loop
    elif kind == "stopped":
        os.kill(os.getpid(), signal.SIGSTOP)  # stopped
