"""Gets a dump of NCCL's flight recorder from outside, and cuts it down to what a report holds."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mfu_agent.channel.messages import FlightRecorder
from mfu_agent.limits import MAX_GROUP_MEMBERS, MAX_GROUPS, MAX_PENDING_OPERATIONS, OWN_PIPE_STEM
from mfu_agent.profiles.dumps.files import DumpError, read_dump
from mfu_agent.profiles.dumps.progress import Progress
from mfu_agent.wire import pb

_ANSWER_SECONDS = 8.0  # torch reads its pipe once a second, and a large recorder takes a while.
_TEXT_LENGTH = 60


def to_unix(monotonic_time: float) -> float:
    return monotonic_time + time.time() - time.monotonic()


def read_newer(recorder: FlightRecorder, since: float) -> Progress | None:
    """A dump from after that monotonic time, such as the one that NCCL's watchdog leaves."""
    written_after = to_unix(since)
    for path in map(Path, recorder.dumps):
        with suppress(OSError, DumpError):
            status = path.stat()
            if status.st_mtime >= written_after and status.st_uid == os.getuid():
                return read_dump(path)
    return None


def ask_for_dump(recorder: FlightRecorder) -> Progress | None:
    """None if torch has no pipe, or does not answer. The files are left as they were found."""
    with ExitStack() as stack, suppress(OSError):
        pipe = os.open(recorder.pipe, os.O_WRONLY | os.O_NONBLOCK)
        stack.callback(os.close, pipe)
        if not stat.S_ISFIFO(os.fstat(pipe).st_mode):
            return None
        paths = stack.enter_context(_set_aside(recorder.dumps))
        os.write(pipe, b"1")
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.2)
            for path in paths:
                with suppress(DumpError):  # It is not there, or not whole, until torch is done.
                    progress = read_dump(path)
                    path.unlink()
                    return progress
    return None


def remove_own_pipe(recorder: FlightRecorder) -> None:
    """For a trainer that has died without its exit hooks."""
    if recorder.pipe.startswith(OWN_PIPE_STEM):
        with suppress(OSError):
            os.unlink(recorder.pipe)


@contextmanager
def _set_aside(paths: Sequence[str]) -> Iterator[list[Path]]:
    """torch would write over an earlier time-out's dump. Yields the paths that are now free."""
    aside = {Path(path): Path(f"{path}.before-{os.getpid()}") for path in paths}
    for path, earlier in aside.items():
        with suppress(OSError):
            path.rename(earlier)
    try:
        yield [path for path in aside if not path.exists()]
    finally:
        for path, earlier in aside.items():
            with suppress(OSError):
                if not path.exists():
                    earlier.rename(path)


def pack(progress: Progress) -> pb.Collectives:
    pending = progress.pending[:MAX_PENDING_OPERATIONS]
    in_use = {operation.group for operation in pending}
    groups = [group for group in progress.groups.values() if group.size != 1]
    groups.sort(key=lambda group: (group.key not in in_use, -group.finished, group.key))
    packed = pb.Collectives(pending=[pb.PendingOperation(**one._asdict()) for one in pending])
    for group in groups[:MAX_GROUPS]:
        # The members that have a dump name the group themselves.
        has_members = group.key in in_use and group.size <= MAX_GROUP_MEMBERS
        fields = group._replace(title=group.title[:_TEXT_LENGTH])._asdict()
        packed.groups.add(**{**fields, "members": group.members if has_members else ()})
    return packed
