"""`mfu-agent run`: runs an unchanged Megatron script with reporting on."""

from __future__ import annotations

import os
import sys

import click


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def command(script: str, arguments: tuple[str, ...]) -> None:
    """Run an unchanged Megatron script with reporting on.

    SCRIPT runs in this process, with its own arguments and exit status. Its training loop must
    be Megatron-LM's or Megatron-Bridge's. MFU_AGENT_* variables set the options.

    \b
    Example:
      torchrun --nproc-per-node 8 -m mfu_agent run pretrain_gpt.py --num-layers 32 ...
    """
    # Start afresh: click would turn some of the script's exceptions into exits of its own.
    path = os.path.join(os.curdir, script) if script.startswith("-") else script
    os.execv(sys.executable, [sys.executable, "-m", "mfu_agent", "run", path, *arguments])
