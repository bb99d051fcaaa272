"""Cuts a stack down to what is sent, and tells whether it waits in a collective."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from itertools import islice, takewhile

from mfu_agent.agent.host.background import Background
from mfu_agent.agent.host.job import clean
from mfu_agent.agent.stacks.py_spy import RawFrame, ThreadStack
from mfu_agent.limits import MAX_FRAME_TEXT_LENGTH, MAX_FRAMES
from mfu_agent.wire import pb

_OUTER_USER_FRAMES = 8  # Kept of a deep stack, beside its innermost frames.
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.+)")
_RUNTIME_PACKAGE = re.compile(r"(?:.*/)?((?:torch|mfu_agent)/.+)")
_SCAFFOLDING = re.compile(r"mfu_agent/|_mfu_agent_hook\.py|runpy\.py|<frozen runpy>")
_STANDARD_LIBRARY = re.compile(r".*/lib(?:64)?/python3\.\d+t?/(.+)|(<frozen .+)")
_COLLECTIVE_FILES = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/_functional_collectives.py",
    "torch/distributed/c10d_logger.py",
)
# DistributedDataParallel waits for its all-reduces in native code, below these functions.
_WAITING_FUNCTIONS = {
    ("torch/autograd/graph.py", "_engine_run_backward"): "backward",
    ("torch/autograd/__init__.py", "backward"): "backward",
    ("torch/nn/parallel/distributed.py", "_distributed_broadcast_coalesced"): "broadcast",
    ("torch/nn/parallel/distributed.py", "_pre_forward"): "DistributedDataParallel",
}
_PROMPTS = (
    ("interaction", "pdb.py"),
    ("interaction", "debugger.py"),
    ("do_wait_suspend", "pydevd.py"),
)
_COMPILER_FILES = (
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/compile_fx.py",
    "torch/_inductor/async_compile.py",
    "torch/utils/cpp_extension.py",
    "triton/compiler/",
    "triton/runtime/autotuner.py",
)
_SOURCE_SECONDS = 0.5


def make_stack(frames: Sequence[RawFrame]) -> pb.Stack:
    whole = _without_scaffolding([_make_frame(frame) for frame in frames])
    inner = MAX_FRAMES - _OUTER_USER_FRAMES
    outer = [frame for frame in whole[inner:] if frame.origin == pb.FRAME_ORIGIN_USER]
    kept = whole if len(whole) <= MAX_FRAMES else whole[:inner] + outer[:_OUTER_USER_FRAMES]
    return pb.Stack(frames=kept, collective=_find_collective(whole))


def follow_into_backward(thread: ThreadStack, others: Sequence[ThreadStack]) -> ThreadStack:
    """On a GPU the training thread only waits, while one of autograd's own runs the hooks."""
    if make_stack(thread.frames[:1]).collective == "backward":
        for other in others:
            is_pythons = other.is_main or other.frames[-1].path.endswith("/threading.py")
            if not is_pythons and other is not thread:
                return other._replace(frames=other.frames + thread.frames)
    return thread


def is_compiling(frames: Sequence[RawFrame]) -> bool:
    return any(name in frame.path for frame in frames for name in _COMPILER_FILES)


def is_at_prompt(frames: Sequence[RawFrame]) -> bool:
    """Of pdb, of a debugger built on it, or of an IDE's."""
    return any(
        (frame.function.rpartition(".")[2], os.path.basename(frame.path)) in _PROMPTS
        for frame in frames
    )


def is_in_loader(frames: Sequence[RawFrame]) -> bool:
    return any(frame.path.endswith("torch/utils/data/dataloader.py") for frame in frames)


def is_making_batch(frames: Sequence[RawFrame]) -> bool:
    return any(frame.path.endswith("torch/utils/data/_utils/fetch.py") for frame in frames)


class NativeWaits:
    """Recognises `work.wait()`, which has no Python frame of its own, by its line of source."""

    def __init__(self) -> None:
        self._found: RawFrame | None = None
        self._reader = Background("a line of source")  # The file may be on the mount that hangs.

    def is_waiting(self, innermost: RawFrame) -> bool:
        if self._found != innermost:
            self._reader.start(lambda: self._read(innermost), _SOURCE_SECONDS)
        return self._found == innermost

    def _read(self, frame: RawFrame) -> None:
        if frame.line < 1 or not os.path.isfile(frame.path):
            return
        try:
            with open(frame.path, errors="replace") as file:
                text = next(islice(file, frame.line - 1, None), "")
        except OSError:
            return
        if re.search(r"(?<!\bos)\.wait\(\)", text.partition("#")[0]):
            self._found = frame


def _make_frame(frame: RawFrame) -> pb.Frame:
    """The folders above a package, which may name a user or a project, are left out."""
    origin, file = pb.FRAME_ORIGIN_USER, os.path.basename(frame.path)
    if installed := _INSTALLED.match(frame.path):
        file = installed[1]
        is_runtime = file.startswith(("torch/", "mfu_agent/"))
        origin = pb.FRAME_ORIGIN_RUNTIME if is_runtime else pb.FRAME_ORIGIN_LIBRARY
    elif runtime := _STANDARD_LIBRARY.match(frame.path) or _RUNTIME_PACKAGE.match(frame.path):
        origin, file = pb.FRAME_ORIGIN_RUNTIME, runtime[runtime.lastindex or 1]
    return pb.Frame(
        file=clean(file[-MAX_FRAME_TEXT_LENGTH:]),
        function=clean(frame.function.rpartition(".")[2], MAX_FRAME_TEXT_LENGTH),
        line=min(max(frame.line, 0), 2**31),
        origin=origin,
    )


def _without_scaffolding(frames: list[pb.Frame]) -> list[pb.Frame]:
    """What started the script, and our wrappers, are left out. The innermost frame never is."""
    script = takewhile(lambda frame: frame.file != "mfu_agent/launch/script.py", frames[1:])
    return frames[:1] + [frame for frame in script if not _SCAFFOLDING.match(frame.file)]


def _find_collective(frames: Sequence[pb.Frame]) -> str:
    inside = list(takewhile(lambda frame: frame.file in _COLLECTIVE_FILES, frames))
    if named := [frame.function for frame in inside if frame.function != "wrapper"]:
        return named[-1]
    return _WAITING_FUNCTIONS.get((frames[0].file, frames[0].function), "") if frames else ""
