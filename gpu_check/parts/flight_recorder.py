"""Asks NCCL's flight recorder for a dump, as the agent does, while a collective can't finish."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from gpu_check.figure import Figure, check
from gpu_check.rig import Rig
from mfu_agent.agent.stacks.flight_recorder import ask_for_dump
from mfu_agent.channel.messages import FlightRecorder
from mfu_agent.trainer.link.flight_recorder import locate, offer_pipe

_KERNEL_SECONDS = 10.0  # Longer than torch takes to answer.
_TIMEOUT_SECONDS, _FINISHED = 100, 3


def run(rig: Rig) -> Iterator[Figure]:
    torch, dist = rig.torch, rig.torch.distributed
    offer_pipe()
    backend, timeout = "gloo" if rig.is_rehearsal else "nccl", timedelta(seconds=_TIMEOUT_SECONDS)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    recorder, tensor = locate(0), torch.ones(8, device=rig.device)
    yield check("the time-out is read", recorder.timeout_seconds == _TIMEOUT_SECONDS)
    if rig.is_rehearsal:
        _stand_in_for_the_monitor(torch, recorder)
    for _ in range(_FINISHED):
        dist.all_reduce(tensor)
    rig.stream.wait()
    rig.stream.keep_busy(_KERNEL_SECONDS)
    dist.all_reduce(tensor, async_op=True)  # It is queued behind that kernel.
    files, began = list(map(os.path.exists, recorder.dumps)), time.monotonic()
    progress = ask_for_dump(recorder)
    yield check("torch answers on the pipe", progress is not None)
    yield Figure("the answer took", time.monotonic() - began, "s")
    yield check("no file is left behind", files == list(map(os.path.exists, recorder.dumps)))
    found = ", ".join(f"{one.name} {one.number}" for one in progress.pending) if progress else ""
    expected = f"all_reduce {_FINISHED + 1}"
    yield Figure("what is unfinished", found, "", expected, found == expected)
    rig.stream.wait()
    dist.destroy_process_group()


def _stand_in_for_the_monitor(torch: Any, recorder: FlightRecorder) -> None:
    def answer() -> None:
        os.read(pipe, 1)
        Path(recorder.dumps[0]).parent.mkdir(parents=True, exist_ok=True)
        Path(recorder.dumps[0]).write_bytes(torch._C._distributed_c10d._dump_fr_trace())

    os.mkfifo(recorder.pipe)
    pipe = os.open(recorder.pipe, os.O_RDWR)
    threading.Thread(target=answer, daemon=True).start()
