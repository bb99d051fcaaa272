"""Runs the tests that are marked `gpu`, and reports each one as it ends."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator

from gpu_check import ROOT
from gpu_check.figure import Figure, MissingError
from gpu_check.rig import Rig

_RESULT = re.compile(r"^tests/\S+::test_(\S+) (PASSED|FAILED|ERROR|SKIPPED)")


def run(rig: Rig) -> Iterator[Figure]:
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-v", "--color=no", "--tb=short"]
    command += ["-p", "no:cacheprovider", "tests/gpu"]
    results = []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as pytest:
        for line in pytest.stdout or ():
            print(line, end="")
            if found := _RESULT.match(line):
                name, result = found[1].replace("_", " "), found[2].lower()
                results.append(result)
                if result == "skipped":
                    yield Figure(name, None, reason="the test was skipped")
                else:
                    yield Figure(name, result, expected="passed", ok=result == "passed")
    if pytest.returncode not in (0, 1) or not results:
        raise RuntimeError(f"pytest ended with status {pytest.returncode}.")
    if "skipped" in results and not rig.is_rehearsal:
        raise MissingError(f"{results.count('skipped')} tests were skipped, and the log says why")
