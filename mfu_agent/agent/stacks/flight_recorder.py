"""Gets a dump of NCCL's flight recorder from outside, and cuts it down to what a report holds."""

from __future__ import annotations

import os
import shutil
import stat
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from mfu_agent.channel.messages import FlightRecorder
from mfu_agent.limits import MAX_GROUP_MEMBERS, MAX_GROUPS, MAX_PENDING_OPERATIONS, OWN_PIPE_STEM
from mfu_agent.profiles.dumps.files import KEPT_DUMP_PREFIX, DumpError, read_dump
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
    """None if torch has no pipe, or does not answer in time.

    torch writes over an earlier time-out's dump, and may do so at any time once it has been asked.
    So that dump is copied first, and the copy stays unless an answer comes and can be taken away.
    """
    with ExitStack() as stack, suppress(OSError):
        pipe = os.open(recorder.pipe, os.O_WRONLY | os.O_NONBLOCK)
        stack.callback(os.close, pipe)
        if not stat.S_ISFIFO(os.fstat(pipe).st_mode):
            return None
        paths = [Path(path).resolve() for path in recorder.dumps]
        written = {path: _written_at(path) for path in paths}
        copies = {path: _copy_aside(path) for path in paths if os.access(path, os.W_OK)}
        os.write(pipe, b"1")
        deadline = time.monotonic() + _ANSWER_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.2)
            for path in (one for one in paths if _written_at(one) != written[one]):
                with suppress(DumpError):  # It is not whole until torch is done.
                    progress = read_dump(path)
                    _put_back(path, copies)
                    return progress
    return None


def remove_own_pipe(recorder: FlightRecorder) -> None:
    """For a trainer that has died without its exit hooks."""
    if recorder.pipe.startswith(OWN_PIPE_STEM):
        with suppress(OSError):
            os.unlink(recorder.pipe)


def _written_at(path: Path) -> int | None:
    return path.stat().st_mtime_ns if os.path.exists(path) else None


def _copy_aside(path: Path) -> Path:
    """Tools find a hang's dumps by how their names start, and a rank by how its dump's ends."""
    written = time.strftime("%Y%m%dT%H%M%S", time.localtime(path.stat().st_mtime))
    copy = path.with_name(f"{KEPT_DUMP_PREFIX}{written}-{path.name}")
    copy.unlink(missing_ok=True)
    copy.touch(0o600, exist_ok=False)  # The folder may be /tmp, so no link there is followed.
    return Path(shutil.copy2(path, copy))


def _put_back(answer: Path, copies: dict[Path, Path]) -> None:
    if answer in copies:
        copies.pop(answer).replace(answer)
    else:
        answer.unlink()
    for copy in copies.values():
        copy.unlink()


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
