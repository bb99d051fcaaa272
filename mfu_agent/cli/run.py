"""`mfu-agent run`: runs an unchanged command with reporting on."""

from __future__ import annotations

import os
import sys

import click

from mfu_agent.settings.table import PROFILE


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="COMMAND is a module, as for `python -m`.")
@click.option(
    "--profile",
    metavar="STEP",
    type=click.IntRange(min=1),
    help="Record four steps from this one on with torch.profiler, on all ranks, and explain them.",
)
@click.argument("program", metavar="COMMAND")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def command(
    program: str, arguments: tuple[str, ...], is_module: bool = False, profile: int | None = None
) -> None:
    """Run any command, and measure the PyTorch training that it starts.

    COMMAND may be a launcher, a console script, a shell script or a Python script. It keeps its
    signals, its terminal, its output and its exit status. MFU_AGENT_* variables set the options.

    \b
    Examples:
      mfu-agent run torchrun --nproc-per-node 8 train.py --epochs 3
      mfu-agent run deepspeed train.py --deepspeed_config ds.json
      mfu-agent run srun bash train.sh
      mfu-agent run --profile 20 train.py
    """
    if program.startswith("-"):
        if is_module:
            raise click.UsageError(f"{program!r} is not the name of a module.")
        program = os.path.join(os.curdir, program)
    if profile is not None:
        os.environ[PROFILE.name] = str(profile)
    # Start afresh: click would turn some of a script's exceptions into exits of its own.
    words = ["-m", "mfu_agent", "run", *(["-m"] if is_module else []), program, *arguments]
    os.execv(sys.executable, [sys.executable, *words])
