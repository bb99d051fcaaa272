"""The `mfu-agent` command, which loads only the subcommand that is asked for."""

from __future__ import annotations

import importlib

import click

from mfu_agent.version import __version__

COMMANDS = (
    *("aggregator", "compare", "demo", "devices", "doctor", "explain", "flops"),
    *("profile", "report", "run", "runs", "simulate", "top"),
)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group("mfu-agent", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="mfu-agent")
def main() -> None:
    """Live, clock-adjusted Model FLOPs Utilization for distributed training.

    \b
    Example:
      mfu-agent demo
    """
