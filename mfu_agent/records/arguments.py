"""Splits recorded commands into their arguments, to show how runs differ."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence

_WORD = re.compile(r"""(?:[^ '"]|'[^']*'|"[^"]*")+""")
# A flag, or a setting such as Hydra's `lr=0.1`, begins an argument. Other words are its values.
_BEGINNING = r"'?(?:--?[A-Za-z]|[\w.+~/@]+=)"
_BEFORE_ARGUMENT = re.compile(rf" (?={_BEGINNING})")


def differing_arguments(commands: Sequence[str]) -> list[str]:
    """Of each command, the arguments that not all runs of its script have.

    The script is shown too, where there are several.
    """
    split = {command: _split(command) for command in dict.fromkeys(commands) if command}
    shared: dict[str, set[str]] = {}
    for script, *arguments in split.values():
        shared.setdefault(script, set(arguments)).intersection_update(arguments)
    differing = {
        command: ([script] if len(shared) > 1 else [])
        + [a for a in arguments if a not in shared[script]]
        for command, (script, *arguments) in split.items()
    }
    return [" ".join(differing.get(command, ())) for command in commands]


def read_arguments(command: str) -> dict[str, str]:
    """Each argument's value, by its flag. A switch has the value "yes"."""
    script, *arguments = _split(command)
    values: dict[str, list[str]] = defaultdict(list, script=[script])
    for argument in arguments:
        first, *rest = _unquote(argument)
        name, equals, value = first.partition("=")
        if not re.match(_BEGINNING, first):
            values["arguments"].append(argument)
        else:
            label = name if name.startswith("-") else f"{name}="
            values[label].append(" ".join(([value] if equals else []) + rest) or "yes")
    return {name: " ".join(words) for name, words in values.items()}


def _split(command: str) -> list[str]:
    """The script, and then each flag with its values. `shlex` is too slow for 10,000 runs."""
    if "'" not in command:
        script, _, rest = command.partition(" ")
        return [script, *filter(None, _BEFORE_ARGUMENT.split(rest))]
    script, *words = _WORD.findall(command) or [command]
    arguments: list[str] = []
    for word in words:
        if arguments and not re.match(_BEGINNING, word):
            arguments[-1] += f" {word}"
        else:
            arguments.append(word)
    return [script, *arguments]


def _unquote(argument: str) -> list[str]:
    try:
        return shlex.split(argument) or [""]
    except ValueError:  # A long command was cut inside its quotes.
        return [argument]
