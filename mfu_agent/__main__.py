"""The entry of `mfu-agent`, and of `python -m mfu_agent`."""

from __future__ import annotations

import sys
from itertools import takewhile


def main() -> None:
    words = sys.argv[1:]
    # DeepSpeed and torch.distributed.launch put this flag first. It is meant for the script.
    flags = list(takewhile(lambda word: word.startswith(("--local_rank=", "--local-rank=")), words))
    command = words[len(flags) + 1 :]
    length = 2 if command[:1] == ["-m"] else 1
    names_program = len(command) >= length and not command[length - 1].startswith("-")
    if words[len(flags) : len(flags) + 1] == ["run"] and names_program:
        # A job starts with the standard library alone, whatever else is broken.
        from mfu_agent.launch.command import run_command

        run_command([*command[:length], *flags, *command[length:]])
    else:
        from mfu_agent import cli

        # `run` hands the flags on to the script, once it has taken its own options.
        cli.main([*words[len(flags) :], *flags] if "--profile" in command[:1] else None)


if __name__ == "__main__":
    main()
