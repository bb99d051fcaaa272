"""Ways for one rank to hang. The comment on a line names the kind that must be found there."""

import contextlib
import ctypes
import itertools
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

_COLLECTIVES = {name: getattr(dist, name) for name in ("all_reduce", "all_gather", "broadcast")}


class ReleasedError(Exception):
    """SIGCONT ends any hang but that of a wrong collective."""


class NeverReady(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        time.sleep(3600)  # loader


def _release(*_):
    raise ReleasedError


def _is_ready(values): return sum(map(_square, values)) < 0  # fmt: skip  # loop


def _square(value): return value * value  # fmt: skip  # loop


def hang(kind):
    secret = "hunter2"  # No report may hold a variable's value.
    if kind == "loader":
        loader = torch.utils.data.DataLoader(NeverReady(), num_workers=1)
        next(iter(loader))
    elif kind == "mismatch":
        dist.broadcast_object_list([secret])  # mismatch
    elif kind == "lock":
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()  # lock
    elif kind == "gil":
        ctypes.PyDLL(None).sleep(3600)  # gil
    elif kind == "io":
        os.read(os.pipe()[0], 1)  # io
    elif kind == "loop":
        while not _is_ready(range(50)): pass  # fmt: skip  # noqa: E701  # loop
    elif kind == "stopped":
        os.kill(os.getpid(), signal.SIGSTOP)  # stopped


def arm(kind, moment, note):
    """Strikes at this rank's collective number `moment` from now, and notes the truth in a file.

    The note has this process's id, the lines at which it may stand, and any line that it skipped.
    """
    calls = itertools.count()

    def strike(name, *args, **options):
        if dist.get_world_size(options.get("group")) > 1 and next(calls) == moment:
            vars(dist).update(_COLLECTIVES)
            if kind == "skipped":
                skipped = _place(sys._getframe(2))
                return threading.Thread(target=_follow, args=(note, skipped), daemon=True).start()
            lines = Path(__file__).read_text().splitlines()
            marked = [n for n, text in enumerate(lines, 1) if text.endswith(f"# {kind}")]
            # A stopped process goes on by itself, and might run a handler only after this block.
            signal.signal(signal.SIGCONT, signal.SIG_DFL if kind == "stopped" else _release)
            with contextlib.suppress(ReleasedError):
                _write(note, "|".join(f"faults.py:{number}" for number in marked))
                hang(kind)
        return _COLLECTIVES[name](*args, **options)

    for name in _COLLECTIVES:
        setattr(dist, name, lambda *args, _name=name, **options: strike(_name, *args, **options))


def _follow(note, skipped):
    while True:
        frame = sys._current_frames()[threading.main_thread().ident]
        while re.search(r"/torch/|/contextlib", frame.f_code.co_filename):
            frame = frame.f_back
        _write(note, _place(frame), skipped)
        time.sleep(0.5)


def _place(frame):
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _write(note, *places):
    Path(f"{note}.new").write_text(" ".join([str(os.getpid()), *places]))
    os.replace(f"{note}.new", note)
