"""Names and columns as terminal text."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from mfu_agent.text import printable
from mfu_agent.wording.verdict import word_cost

LEVELS = "▁▂▃▄▅▆▇"  # A full block would run into the line above.
_TO_ASCII = str.maketrans(f"{LEVELS}█░·…°", "_.:-=+*#.|~ ")


def open_console() -> Console:
    """Standard output, on which no name can fail to print."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    return Console(highlight=False, markup=False, emoji=False)


def is_interactive(console: Console) -> bool:
    return sys.stdout.isatty() and not console.is_dumb_terminal


def for_console(line: Text, console: Console) -> Text:
    """`line` within the characters that the console has."""
    if console.options.ascii_only:
        return Text(line.plain.translate(_TO_ASCII), line.style, spans=line.spans)
    return line


def print_lines(console: Console, lines: Sequence[Text]) -> None:
    """In a pipe, long lines stay whole, for grep."""
    for line in lines:
        line.rstrip()
        console.print(for_console(line, console), soft_wrap=not is_interactive(console))


def name(text: str, style: str = "", width: int | None = None) -> Text:
    """Someone else's text, which can hold neither markup nor an escape code."""
    cell = Text(printable(text), style)
    if width is not None:
        cell.truncate(width, overflow="ellipsis")
    return cell


def columns(rows: Sequence[Sequence[Text | str]], right: Collection[int] = ()) -> list[Text]:
    """Lines up the rows. The columns in `right` are aligned to the right."""
    cells = [[Text.assemble(cell) for cell in row] for row in rows]
    for index, column in enumerate(zip(*cells, strict=True)):
        width = max(cell.cell_len for cell in column)
        for cell in column:
            (cell.pad_left if index in right else cell.pad_right)(width - cell.cell_len)
    lines = [Text("  ").join(row) for row in cells]
    for line in lines:
        line.rstrip()
    return lines


def flow(items: Sequence[Text], width: int, gap: str = "  ") -> list[Text]:
    """As many items to a line as fit."""
    lines: list[Text] = []
    for item in items:
        if lines and lines[-1].cell_len + len(gap) + item.cell_len <= width:
            lines[-1] = Text.assemble(lines[-1], gap, item)
        else:
            lines.append(item)
    return lines


def verdict_line(place: int, item: Mapping[str, Any]) -> Text:
    heading = name(f"{place}. {' costs '.join(word_cost(item))}", "bold")
    return Text.assemble(heading, ": ", name(item["advice"]))


def section(heading: str, lines: Sequence[Text]) -> list[Text]:
    return [Text(), Text(heading, "bold"), *(Text("  ") + line for line in lines)] if lines else []
