"""The process of one part. Each figure is written at once, so a later hang does not lose it."""

from __future__ import annotations

import faulthandler
import importlib
import json
import signal
import sys
import traceback
from dataclasses import asdict
from pathlib import Path

from gpu_check.figure import MissingError
from gpu_check.rig import Rig
from mfu_agent.cli.doctor.measure import isolate_environment


def main(module: str, results: str, output: str, *flags: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    isolate_environment()
    rig = Rig(Path(output), is_rehearsal="--rehearse" in flags)
    with open(results, "a", buffering=1) as file:
        try:
            for figure in importlib.import_module(module).run(rig):
                reported = asdict(figure.as_reported(rig.is_rehearsal))
                print(json.dumps({"figure": reported}), file=file)
        except MissingError as error:
            print(json.dumps({"missing": str(error)}), file=file)
        except Exception as error:
            traceback.print_exc()
            first_line = f"{type(error).__name__}: {error}".splitlines()[0]
            print(json.dumps({"error": first_line[:300]}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
