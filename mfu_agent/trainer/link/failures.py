"""Tells what a fatal exception points to, from its type, its text and where it was raised."""

from __future__ import annotations

import errno
import re
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from mfu_agent.channel.messages import FatalException
from mfu_agent.limits import MAX_FRAMES, MAX_MESSAGE_LENGTH
from mfu_agent.masking import mask_text
from mfu_agent.settings.table import STACKS

_SEARCHED_LENGTH = 20_000
_LONGEST_CHAIN = 10
_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.ESTALE, errno.EROFS)
_WRAPPING_TYPES = ("SafetensorError", "CheckpointException")  # They quote an error of the OS.
_COLLECTIVE_TYPES = ("DistBackendError", "DistNetworkError", "DistStoreError")
# How PyTorch, NCCL and Triton introduce CUDA's own words.
_CUDA = r"(CUDA (driver )?error: |Cuda failure (\d+ )?'|Triton Error \[CUDA\]: )"
_TRACEBACK = "Traceback (most recent call last):"
_QUOTED_FRAME = r'(?m)^ +File "(.+)", line (\d+), in (.+)$'
# The first that matches counts. They are compiled only when a process fails.
_PATTERNS = {
    "gpu_fault": _CUDA + "uncorrectable (ECC|NVLink) error",
    "gpu_oom": rf"CUDA out of memory|{_CUDA}(out of memory|CUBLAS_STATUS_ALLOC_FAILED)",
    "host_oom": "DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc",
    "cuda_error": rf"{_CUDA}|cuDNN error: ",
    "storage": "No space left on device|Disk quota exceeded|Stale file handle"
    r"|PytorchStreamWriter failed writing file|inline_container\.cc.*unexpected pos",
    "worker_killed": r"DataLoader worker \(pid.*(killed by signal: Killed|exited unexpectedly)",
    "collective": "gloo/transport/|NCCL (error|communicator was aborted)|monitoredBarrier"
    r"|Watchdog caught collective operation timeout|Timed out waiting \d+ms for (send|recv)",
}


def describe_failure(error: BaseException) -> FatalException:
    """The cause is one word, so it is given even where the user has turned messages off."""
    cause = next(filter(None, map(_cause_of, _chain(error))), "")
    if not STACKS.read():
        return FatalException(cause)
    *_, inner = _chain(error)
    frames: list[list[Any]] = [
        [entry.tb_frame.f_code.co_filename, entry.tb_frame.f_code.co_name, entry.tb_lineno or 0]
        for entry in (_traceback(inner) or _traceback(error))[::-1]
    ]
    name, text = type(inner).__name__, _text(inner)
    if re.search(_QUOTED_FRAME, text):
        name, text, quoted = _read_quotation(text)
        frames = quoted + frames
    message = _first_line(text)
    if name != type(error).__name__:
        message = f"{name}: {message}" if message else name
    outer = _first_line(_text(error)) if error.__cause__ else ""
    if outer and (_first_line(text) or "\0") not in _text(error):
        message += f", which caused: {outer}"
    frames = [[path[-300:], function[:100], line] for path, function, line in frames[:MAX_FRAMES]]
    return FatalException(cause, mask_text(message)[:MAX_MESSAGE_LENGTH], frames)


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error, and those that it wraps. One that was only being handled may be unrelated."""
    for _ in range(_LONGEST_CHAIN):
        yield error
        members = [*error.args[1]] if type(error).__name__.endswith("ExceptionGroup") else []
        # Dynamo's errors hold the compiler's so, and cut the chain.
        held = (error.__cause__, vars(error).get("inner_exception"), *members, *error.args)
        inner = next((one for one in held if isinstance(one, BaseException)), None)
        if inner is None:
            return
        error = inner


def _read_quotation(text: str) -> tuple[str, str, list[list[Any]]]:
    """The class, text and frames of another process's error, such as a loader's worker's."""
    # Python prints a cause before its effect, and an error that was being handled before both.
    last_chain = text.rpartition("During handling of the above exception")[2]
    block = last_chain.split("The above exception was the direct cause")[0].split(_TRACEBACK)[-1]
    found, tail = re.findall(_QUOTED_FRAME, block), re.split(_QUOTED_FRAME, block)[-1]
    ending = re.search(r"(?m)^(?:\w+\.|<locals>\.)*(\w+)(?:: (.*)|$)", tail)
    name, words = ending.groups("") if ending else ("", text)
    return name, words, [[path, function, int(line)] for path, line, function in found[::-1]]


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def first_error(error: BaseException) -> BaseException:
    """A collective that fails during the clean-up after another exception is only its effect."""
    earlier = error.__context__
    return earlier if isinstance(earlier, Exception) and _cause_of(error) == "collective" else error


def _cause_of(error: BaseException) -> str:
    name = type(error).__name__
    if isinstance(error, MemoryError) or (
        isinstance(error, OSError) and error.errno == errno.ENOMEM
    ):
        return "host_oom"
    if isinstance(error, OSError):
        return "storage" if error.errno in _STORAGE_ERRNOS else ""
    if not isinstance(error, RuntimeError) and name not in _WRAPPING_TYPES:
        return ""
    text = _text(error)
    cause = next((cause for cause, pattern in _PATTERNS.items() if re.search(pattern, text)), "")
    if cause == "gpu_fault" and _is_users_own(error):
        return ""
    return cause or ("collective" if name in _COLLECTIVE_TYPES else "")


def _is_users_own(error: BaseException) -> bool:
    """Whether Python code outside PyTorch chose the words. No node is drained on their account."""
    if type(error).__module__.partition(".")[0] == "torch":
        return False
    entries = _traceback(error)
    if not entries:
        return True
    import linecache

    path = entries[-1].tb_frame.f_code.co_filename
    line = linecache.getline(path, entries[-1].tb_lineno or 0)
    is_native = bool(line) and not re.search(r"\braise\b", line)
    # PyTorch's top-level modules raise with the user's words, in `_check` and for loaders' workers.
    return not is_native and not re.search(r"/torch/\w+/", path)


def _traceback(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _text(error: BaseException) -> str:
    try:
        return str(error)[:_SEARCHED_LENGTH].encode(errors="replace").decode()
    except Exception:  # The user's `__str__` is broken.
        return ""
