"""`mfu-agent run`: runs an unchanged PyTorch script with reporting on."""

from __future__ import annotations

import os
import sys

import click


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is a module, as for `python -m`.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGS]...")
def command(script: str, arguments: tuple[str, ...], is_module: bool = False) -> None:
    """Run an unchanged PyTorch script with reporting on.

    SCRIPT runs in this process, with its own arguments and exit status. It may use Megatron,
    transformers' Trainer, Lightning, torchtitan, or any loop with a torch optimizer.
    MFU_AGENT_* variables set the options.

    \b
    Examples:
      mfu-agent run train.py --epochs 3
      torchrun --nproc-per-node 8 -m mfu_agent run pretrain_gpt.py --num-layers 32 ...
      torchrun --nproc-per-node 8 -m mfu_agent run -m torchtitan.train ...
      accelerate launch -m mfu_agent run train.py ...
    """
    if script.startswith("-"):
        if is_module:
            raise click.UsageError(f"{script!r} is not the name of a module.")
        script = os.path.join(os.curdir, script)
    target = ["-m", script] if is_module else [script]
    # Start afresh: click would turn some of the script's exceptions into exits of its own.
    os.execv(sys.executable, [sys.executable, "-m", "mfu_agent", "run", *target, *arguments])
