"""Runs the benchmarks, and prints each figure beside its target."""

import argparse
import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

from tests.support.processes import Processes

NAMES = (
    "hot_path",
    "start_up",
    "training",
    "inspection",
    "counting",
    "causes",
    "causes_megatron",
    "costs",
    "step_causes",
    "agent",
    "report_cost",
    "fleet",
    "findings",
    "hangs",
    "hung_fleet",
    "records",
    "replay",
    "explain",
)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; all by default")
    parser.add_argument("--recordings", type=Path, metavar="DIR", help="the folder for replay")
    parser.add_argument("--traces", type=Path, metavar="DIR", help="the folder for explain")
    arguments = parser.parse_args()
    names = arguments.names or NAMES
    folders = {"replay": arguments.recordings, "explain": arguments.traces}
    for given in folders.values():
        if given and not given.is_dir():
            parser.error(f"{given} is not a folder")
    if unknown := set(names) - set(NAMES):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    print(f"Python {platform.python_version()}, {os.cpu_count()} {platform.machine()} cores")
    missed = 0
    for name in names:
        print(f"\n{name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            processes = Processes(Path(folder))
            try:
                given = folders.get(name, processes)
                for what, figure, met in importlib.import_module(f"benchmarks.{name}").run(given):
                    missed += met is False
                    mark = {True: "met", False: "MISSED", None: ""}[met]
                    print(f"  {mark:7}{what}: {figure}", flush=True)
            finally:
                processes.end_all()
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
