"""Takes over the terminal to show frames and read keys, and gives it back as it was."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator, Sequence

from rich.console import Console, Group, ScreenContext
from rich.text import Text

from mfu_agent.cli.terminal.cells import for_console

_KEYS = {b"q": "quit", b"Q": "quit", b"j": "down", b"k": "up"}
_KEYS |= {b"\x1b[B": "down", b"\x1bOB": "down", b"\x1b[A": "up", b"\x1bOA": "up"}


class Screen:
    def __init__(self, console: Console, context: ScreenContext, keyboard: int | None) -> None:
        self.console, self._context, self._keyboard = console, context, keyboard
        self._typed = b""

    def show(self, lines: Sequence[Text], footer: Text) -> None:
        """Wraps the lines, and drops those that don't fit above the footer."""
        width, height = self.console.size
        rows = [row for line in lines for row in line.wrap(self.console, width)]
        if len(rows) >= height:
            rows[max(height - 2, 0) :] = [Text("… a taller window shows more", "dim")]
        rows += [Text()] * (height - 1 - len(rows))
        footer.truncate(width, overflow="ellipsis")
        self._context.update(Group(*(for_console(row, self.console) for row in (*rows, footer))))

    def wait_for_key(self, seconds: float) -> str:
        """The key "quit", "up" or "down", or "" if none was pressed in time."""
        deadline = time.monotonic() + seconds
        while True:
            while self._typed:
                key = self._typed[: 3 if self._typed[0] == 0x1B else 1]
                self._typed = self._typed[len(key) :]
                if key in _KEYS:
                    return _KEYS[key]
            watched = [] if self._keyboard is None else [self._keyboard]
            if not select.select(watched, [], [], max(deadline - time.monotonic(), 0))[0]:
                return ""
            self._typed = os.read(watched[0], 1024)
            if not self._typed:  # The terminal has closed.
                return "quit"


@contextlib.contextmanager
def open_screen(console: Console) -> Iterator[Screen]:
    with _keyboard() as keyboard, console.screen() as context:
        yield Screen(console, context, keyboard)


@contextlib.contextmanager
def _keyboard() -> Iterator[int | None]:
    """Reads standard input key by key, with no echo. None if this process may not read it."""
    try:
        fd = sys.stdin.fileno()
        saved = termios.tcgetattr(fd) if os.tcgetpgrp(fd) == os.getpgrp() else None
    except (AttributeError, OSError, termios.error):
        saved = None
    if saved is None:
        yield None
        return
    tty.setcbreak(fd)
    # After Ctrl-Z the shell puts its own settings back.
    before = signal.signal(signal.SIGCONT, lambda *_: tty.setcbreak(fd))
    try:
        yield fd
    finally:
        signal.signal(signal.SIGCONT, before)
        with contextlib.suppress(termios.error):
            termios.tcsetattr(fd, termios.TCSADRAIN, saved)
