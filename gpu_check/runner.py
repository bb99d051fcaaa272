"""Runs a part in a process of its own, under a time limit. It uses the standard library only."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from gpu_check import ROOT
from gpu_check.figure import Figure, MissingError
from gpu_check.plan import Part

_LEAST_SECONDS = 5.0  # No part can do anything in less.
_REHEARSAL_SLOWNESS = 5  # A rehearsal may share its CPUs, and has no GPU to hand back.
_LOG_CHARACTERS = 20_000
_STACK_SECONDS = 3.0


@dataclass
class Outcome:
    part: str
    status: str  # "passed", "failed", "skipped", or in a rehearsal "rehearsed" for "passed".
    reason: str = ""
    seconds: float = 0.0
    figures: list[Figure] = field(default_factory=list)
    log: str = ""  # The end of what the part's processes printed.


class Runner:
    def __init__(self, scratch: Path, output: Path, is_rehearsal: bool) -> None:
        """Raises MissingError if a rehearsal can't be set up."""
        self._scratch, self._output, self._is_rehearsal = scratch, output, is_rehearsal
        given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        self._environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(ROOT), *map(os.path.abspath, filter(None, given))]),
            "PYTHONUNBUFFERED": "1",
            "MFU_AGENT_DEBUG": "1",  # An internal error is raised, and so fails the part.
            "XDG_STATE_HOME": str(scratch),  # These runs stay out of the user's records.
            **(_stand_in_driver(scratch) if is_rehearsal else {}),
        }

    def run(self, part: Part, seconds_left: float) -> Outcome:
        if missing := part.missing_packages():
            return Outcome(part.name, "skipped", f"{sys.executable} lacks {', '.join(missing)}")
        limit = min(part.limit_seconds, seconds_left)
        if self._is_rehearsal:
            limit = part.limit_seconds * _REHEARSAL_SLOWNESS
        elif seconds_left < _LEAST_SECONDS:
            return Outcome(part.name, "skipped", "the parts before it used up the time")
        began, results = time.monotonic(), self._scratch / f"{part.name}.jsonl"
        results.touch()
        command = [sys.executable, "-m", "gpu_check.worker", f"{part.package}.{part.name}"]
        command += [str(results), str(self._output), *["--rehearse"] * self._is_rehearsal]
        status, log = self._execute(command, limit)
        outcome = Outcome(part.name, "failed", seconds=time.monotonic() - began, log=log)
        ending = {}
        for line in results.read_text().split("\n")[:-1]:  # A kill may have cut the last one short.
            record = json.loads(line)
            if "figure" in record:
                outcome.figures.append(Figure(**record["figure"]))
            else:
                ending = record
        missed = [figure.name for figure in outcome.figures if figure.ok is False]
        if status is None:
            outcome.reason = f"it was stopped after {limit:.0f} s"
        elif status or "error" in ending:
            outcome.reason = ending.get("error", f"its process ended with status {status}")
        elif missed:
            outcome.reason = f"{len(missed)} of its figures missed what was expected"
        elif "missing" in ending:
            outcome.status, outcome.reason = "skipped", ending["missing"]
        else:
            outcome.status = "rehearsed" if self._is_rehearsal else "passed"
        return outcome

    def _execute(self, command: list[str], limit_seconds: float) -> tuple[int | None, str]:
        """The exit status, or None at the limit, and the output. No process is left on the GPU."""
        log, status = self._scratch / "log", None
        log.unlink(missing_ok=True)
        with log.open("wb") as file:
            process = subprocess.Popen(
                command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            status = process.wait(limit_seconds)
        except subprocess.TimeoutExpired:
            _have_stacks_logged(process, log)
        finally:
            # torchrun and the tests give their children process groups of their own.
            for pid in (*(_descendants(process.pid) if status is None else ()), -process.pid):
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)  # A process that is stuck in the driver does not die.
        return status, log.read_text(errors="replace")[-_LOG_CHARACTERS:]


def _have_stacks_logged(process: subprocess.Popen[bytes], log: Path) -> None:
    process.send_signal(signal.SIGUSR1)
    deadline = time.monotonic() + _STACK_SECONDS
    while time.monotonic() < deadline and b"in _run_module_as_main" not in log.read_bytes()[-200:]:
        time.sleep(0.05)


def _descendants(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = int((path / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.name))
    found = [pid]
    for member in found:
        found += children.pop(member, [])
    return found[1:]


def _stand_in_driver(scratch: Path) -> dict[str, str]:
    """The variables under which pynvml sees a made-up H100, and CUDA sees no GPU at all."""
    if missing := Part("rehearsal", 0, ("pytest",)).missing_packages():
        raise MissingError(f"A rehearsal needs {', '.join(missing)}.")
    import pytest

    from tests.support.nvml import GPM, Nvml, build_library

    try:
        driver = Nvml(build_library(scratch), scratch / "nvml").add(1, **GPM)
    except (pytest.skip.Exception, pytest.fail.Exception):
        raise MissingError("A rehearsal needs a C compiler, cc.") from None
    return {**driver.env, "CUDA_VISIBLE_DEVICES": driver.uuids[0], "OMP_NUM_THREADS": "1"}
