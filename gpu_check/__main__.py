"""Checks mfu-agent against this machine's GPU, and writes report.json and a table.

It changes no setting of the GPU. The exit status is 1 if a part failed, 2 if the command or the
machine lacks something, and else 0.
"""

from __future__ import annotations

import argparse
import signal
import sys
import tempfile
import time
from pathlib import Path

from gpu_check import ROOT, report
from gpu_check.figure import MissingError
from gpu_check.plan import PARTS, TOTAL_SECONDS
from gpu_check.runner import Outcome, Runner


def main() -> int:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(prog="python -m gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--output", type=Path, default=ROOT / "build/gpu-check", metavar="DIR")
    parser.add_argument("--rehearse", action="store_true", help="use the CPU and stand-ins")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    for number in (signal.SIGTERM, signal.SIGHUP):  # The running part must end with this process.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    output, is_rehearsal = arguments.output.resolve(), arguments.rehearse
    began, outcomes = time.monotonic(), list[Outcome]()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            output.mkdir(parents=True, exist_ok=True)
            report.save(output, outcomes, is_rehearsal, 0.0)
            runner = Runner(Path(scratch), output, is_rehearsal)
        except (OSError, MissingError) as error:
            parser.error(str(error))
        print(report.heading(is_rehearsal), flush=True)
        for part in PARTS:
            if part.name in (arguments.parts or names):
                outcomes.append(runner.run(part, TOTAL_SECONDS - (time.monotonic() - began)))
                # After each part, so that a machine that is taken away leaves what it had done.
                report.save(output, outcomes, is_rehearsal, time.monotonic() - began)
                print(report.table(outcomes[-1]), flush=True)
    print(report.summary(outcomes, output))
    statuses = {outcome.status for outcome in outcomes}
    return 1 if "failed" in statuses else 2 if "skipped" in statuses else 0


if __name__ == "__main__":
    sys.exit(main())
