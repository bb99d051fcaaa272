"""Reads Megatron's arguments, and the vocabulary that it pads later, from a job's log."""

from __future__ import annotations

import ast
import re
from typing import Any

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# A launcher or a logger may put a rank and a time in front of each line.
_MEGATRON_LINE = re.compile(r"(?<!\S)([a-z]\w*) \.+(?: (.*)|$)")  # hidden_size ..... 4096
_PRIMUS_LINE = re.compile(r"(?<=  )([a-z]\w*) *: (.*) \(\w+\)$")  # hidden_size  : 4096 (int)
_PADDED_VOCABULARY = re.compile(r"padded vocab \(size: \d+\).*\(new size: (\d+)\)")
_OPENING, _CLOSING = "--- arguments ---", "--- end of arguments ---"
_IDENTIFYING = ("num_layers", "hidden_size", "num_attention_heads", "seq_length")
_MAX_LINE_LENGTH = 50_000


def read_logged_arguments(text: str) -> dict[str, Any] | None:
    """None if `text` has no such arguments. Raises ValueError if they can't be trusted."""
    arguments: dict[str, Any] = {}
    padded_vocabulary = None
    for line in _COLOUR.sub("", text).splitlines():
        line = line[:_MAX_LINE_LENGTH].replace("\xa0", " ").rstrip()
        if padded := _PADDED_VOCABULARY.search(line):
            padded_vocabulary = padded[1]
        elif found := _MEGATRON_LINE.search(line) or _PRIMUS_LINE.search(line):
            name, value = found[1], _parse_value((found[2] or "").strip())
            earlier = arguments.get(name)
            if name in _IDENTIFYING and None not in (earlier, value) and earlier != value:
                raise ValueError(
                    f"it holds several jobs, with {name} {earlier} and {value}: "
                    "give one job's part of it"
                )
            arguments[name] = value
    if (_OPENING in text) != (_CLOSING in text):
        # A flag that is missing, such as swiglu, would be taken as off.
        raise ValueError("its list of arguments is cut off: give the whole list")
    if not {"hidden_size", "num_attention_heads"} <= arguments.keys():
        return None
    arguments["padded_vocab_size"] = padded_vocabulary or arguments.get("padded_vocab_size")
    return arguments


def _parse_value(text: str) -> Any:
    """Numbers and flags stay text, which `Keys` reads."""
    if text.startswith(("[", "(", "{")):
        try:
            return ast.literal_eval(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return text
    return None if text == "None" else text
