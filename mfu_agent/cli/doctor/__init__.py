"""`mfu-agent doctor`: says what would keep a job on this host from getting its MFU."""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn
from rich.text import Text

from mfu_agent.address import split_addresses
from mfu_agent.cli.doctor.check import Check, fail, ok
from mfu_agent.cli.terminal import cells
from mfu_agent.devices import load_catalogue
from mfu_agent.settings.table import DEVICES, GRPC_VERBOSITY, JOB_OPTIONS
from mfu_agent.settings.variable import read_variables
from mfu_agent.wording.numbers import amount, count, percent

if TYPE_CHECKING:
    from mfu_agent.cli.doctor.measure import MeasuredRate

_STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}
_INDENT = 8
_SECONDS = click.FloatRange(0, 3600, min_open=True)


@click.command("doctor")
@click.option("--address", metavar="HOST:PORT", help="Check this in place of MFU_AGENT_ADDRESS.")
@click.option(
    "--timeout",
    type=_SECONDS,
    default=10.0,
    show_default=True,
    help="Seconds to wait for the driver, and for an aggregator. "
    "The driver gets six times as long to open the GPUs.",
)
@click.option("--measure", is_flag=True, help="Also run matrix products. It needs PyTorch.")
@click.option("--device", help="What to measure: cpu or cuda:N.  [default: cuda:0, or cpu]")
@click.option(
    "--seconds", type=_SECONDS, default=5.0, show_default=True, help="Time for each precision."
)
@click.option("--json", "as_json", is_flag=True, help="Print the checks as JSON.")
def command(
    address: str | None,
    timeout: float,
    measure: bool,
    device: str | None,
    seconds: float,
    as_json: bool,
) -> None:
    """Check the GPUs, libraries, variables and aggregator that a job here would use.

    Run it where the job runs, with the job's variables. The exit status is 1 if a check fails,
    and 0 if there are only warnings.

    With --measure it loads one device with matrix products of known FLOPs, reports them as a
    job would, and fails if MFU passes 100%. Where no peak is known, it suggests one.

    \b
    Example:
      MFU_AGENT_ADDRESS=mfu.example.org:9470 mfu-agent doctor --measure
    """
    try:
        addresses = split_addresses(address) if address else []
    except ValueError as error:
        raise click.BadParameter(f"{address!r} {error}", param_hint="--address") from None
    if device and not measure:
        raise click.UsageError("--device needs --measure.")
    # The checks report every problem, so logs are silenced. gRPC reads its variable on import.
    logging.getLogger("mfu_agent").addHandler(logging.NullHandler())
    os.environ["GRPC_VERBOSITY"] = GRPC_VERBOSITY.read()
    from mfu_agent.cli.doctor.aggregators import check_aggregators
    from mfu_agent.cli.doctor.gpus import check_gpus
    from mfu_agent.cli.doctor.software import check_software, list_wrapped
    from mfu_agent.cli.doctor.stacks import check_stacks
    from mfu_agent.cli.doctor.variables import check_variables

    report = _Report(as_json)
    options, _ = read_variables(JOB_OPTIONS)
    report.add("software", check_software())
    report.add("software", list_wrapped())
    report.add("software", check_stacks())
    report.add("variables", check_variables())
    try:
        catalogue = load_catalogue()
    except ValueError:  # check_variables has reported the file. Use the packaged devices.
        del os.environ[DEVICES.name]
        catalogue = load_catalogue()
    report.add("gpus", check_gpus(os.environ, catalogue, "peak_tflops" in options, timeout))
    report.add("aggregator", check_aggregators(addresses, timeout))
    if measure:
        report.add("measurement", _measure(report, device, seconds, options))
    sys.exit(report.finish())


def _measure(
    report: _Report, device: str | None, seconds: float, options: Mapping[str, Any]
) -> list[Check]:
    """Adds the measurements to the report, and returns the checks that follow from them."""
    from mfu_agent.cli.doctor.matmuls import Matmuls
    from mfu_agent.cli.doctor.measure import MeasureError, isolate_environment, measure
    from mfu_agent.cli.doctor.verdict import judge, round_peak, suggest_peak

    isolate_environment()
    warnings.simplefilter("ignore")  # torch warns of unrelated things, such as a missing NumPy.
    try:
        import torch
    except (ImportError, OSError) as error:
        return [fail(f"PyTorch can't be imported: {error}.", "pip install torch")]
    try:
        matmuls = Matmuls(torch, device)
    except (ValueError, RuntimeError) as error:
        return [fail(f"{device or 'cuda:0'} can't be used: {error}.", "Choose with --device.")]
    why = "" if matmuls.on_gpu or device else f", since PyTorch {torch.__version__} sees no GPU"
    report.add("measurement", [ok(f"Running on {matmuls.name}{why}")])

    columns = ("{task.description}", BarColumn(), TaskProgressColumn())
    try:
        # auto_refresh would start a thread, which would take time from the measured steps.
        with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as bar:
            task = bar.add_task("", total=1.0)

            def show(precision: str, done: float) -> None:
                text = f"{' ' * _INDENT}{precision.upper():4}"
                bar.update(task, description=text, completed=done, refresh=True)

            results = measure(matmuls, seconds, options.get("peak_tflops"), show)
            show("all", 1.0)
    except MeasureError as error:
        return [fail(f"{error}.", "Run a job here, whose log will give the agent's own reason.")]
    except RuntimeError as error:
        return [fail(f"The device failed under load: {error}", "Look for Xid errors in `dmesg`.")]
    best = suggest_peak(results, options)
    report.add_measurements(results, round_peak(best) if best else None)
    return list(judge(results, options))


class _Report:
    """Prints each check as it comes, or all of them as JSON at the end."""

    def __init__(self, as_json: bool) -> None:
        self._as_json, self._console = as_json, cells.open_console()
        self._checks: list[dict[str, str]] = []
        self._measured: dict[str, Any] = {}

    def add(self, section: str, checks: Iterable[Check]) -> None:
        if not self._checks or self._checks[-1]["section"] != section:
            self._print(Text("GPUs" if section == "gpus" else section.capitalize(), "bold"))
        for check in checks:
            self._checks.append({"section": section, **dataclasses.asdict(check)})
            status = "FAIL" if check.status == "fail" else check.status
            self._print(cells.name(check.message), Text(f"  {status}", _STYLES[check.status]))
            if check.remedy:
                self._print(Text.assemble(("Remedy: ", "bold"), cells.name(check.remedy)), Text())

    def add_measurements(self, results: Sequence[MeasuredRate], suggested: float | None) -> None:
        self._measured = {
            "measurements": [dataclasses.asdict(result) for result in results],
            "suggested_peak_tflops": suggested,
        }
        rows = [["", "Size", "TFLOP/s", "Clock MHz", "Boost", "Watts", "MFU", "Datasheet"]]
        for result in results:
            readings = (result.clock_mhz, result.boost_mhz, result.power_watts)
            rows.append(
                [
                    result.precision.upper(),
                    str(result.size or "-"),
                    amount(result.tflops),
                    *(str(reading or "-") for reading in readings),
                    *map(percent, (result.mfu, result.mfu_datasheet)),
                ]
            )
        for line in cells.columns(rows, right=range(1, len(rows[0]))):
            self._print(line, Text())

    def finish(self) -> int:
        """Prints the summary, and returns the exit status."""
        statuses = [check["status"] for check in self._checks]
        failures, warning_count = statuses.count("fail"), statuses.count("warn")
        if self._as_json:
            document = {"ok": not failures, "checks": self._checks, **self._measured}
            click.echo(json.dumps(document, indent=2))
        summary = f"{count(failures, 'problem')}, {count(warning_count, 'warning')}."
        self._print(Text())
        worst = "fail" if failures else "warn" if warning_count else "ok"
        self._print(Text(summary, _STYLES[worst]))
        return int(failures > 0)

    def _print(self, text: Text, margin: Text | None = None) -> None:
        """With a `margin`, the text is indented, and in a terminal it wraps within that."""
        if self._as_json:
            return
        lines = [text]
        if margin is not None:
            if cells.is_interactive(self._console):
                lines = list(text.wrap(self._console, max(self._console.width - _INDENT, 20)))
            margin.pad_right(_INDENT - len(margin))
            lines = [Text.assemble(" " * _INDENT if i else margin, t) for i, t in enumerate(lines)]
        cells.print_lines(self._console, lines)
