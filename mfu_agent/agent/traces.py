"""Gathers a node's traces in one private folder, and has another process explain them."""

from __future__ import annotations

import json
import os
import re
import stat
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from mfu_agent.limits import EXPLANATION_FILE
from mfu_agent.settings.table import ATTACH

_PATIENCE_SECONDS = 60.0  # For the next of the node's ranks to write its trace.
_QUIET_SECONDS = 5.0  # The same, where it is not known how many there are.


def file_away(trace: str, run: str, step: int, rank: int) -> str:
    """Moves the trace beside those of its peers, and returns their folder. Raises OSError."""
    home = Path(trace).parents[1] / f"mfu-agent-{os.getuid()}"
    home.mkdir(0o700, exist_ok=True)
    found = home.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise OSError(f"{home} is not a private folder of yours, so the trace stays in {trace}")
    os.chmod(trace, 0o600)
    name = re.sub(r"[^\w.-]", "_", run, flags=re.ASCII)[:100].lstrip(".")
    for launch in count(1):  # An earlier launch's traces are kept.
        folder = home / f"{name}-step{step}{f'-{launch}' if launch > 1 else ''}"
        folder.mkdir(0o700, exist_ok=True)
        with suppress(FileExistsError):
            if not (folder / EXPLANATION_FILE).exists():
                os.link(trace, folder / f"rank{rank}.json")
                break
    os.unlink(trace)
    os.rmdir(os.path.dirname(trace))
    return str(folder)


def explain(folder: str, ranks: int) -> dict[str, Any]:
    """Waits for the traces of that many ranks, if it is not 0. Raises OSError or ValueError."""
    seen, seen_at = 0, time.monotonic()
    while time.monotonic() < seen_at + (_PATIENCE_SECONDS if ranks else _QUIET_SECONDS):
        if (written := len(os.listdir(folder))) > seen:
            seen, seen_at = written, time.monotonic()
        if seen >= ranks > 0:
            break
        time.sleep(0.05)
    environ = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))}
    process = subprocess.Popen(
        [sys.executable, "-m", "mfu_agent", "explain", "--json", folder],
        cwd=folder,
        env={**environ, ATTACH.name: "0"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    with suppress(OSError):  # It must give way to the job, for CPUs and for memory.
        os.setpriority(os.PRIO_PROCESS, process.pid, 10)
        Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
    output, errors = process.communicate()
    if process.returncode:
        raise ValueError(errors.decode(errors="replace").strip().rpartition("\n")[2])
    Path(folder, EXPLANATION_FILE).touch(0o600)
    Path(folder, EXPLANATION_FILE).write_bytes(output)
    found: dict[str, Any] = json.loads(output)
    return found
