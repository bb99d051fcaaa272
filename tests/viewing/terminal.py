"""Runs mfu-agent on a pseudo-terminal, and reads the screen through a terminal emulator."""

import contextlib
import os
import select
import subprocess
import sys
import termios

import pyte

from tests.support.processes import clean_environment, default_signals, wait_for

# Opening its terminal makes that the new session's own, so that Ctrl-C is a signal.
_BOOT = (
    "import os; os.close(os.open(os.ttyname(0), os.O_RDWR)); import mfu_agent.cli as c; c.main()"
)


class Terminal:
    def __init__(self, arguments, rows=24, columns=80):
        self._master, self._slave = os.openpty()
        self._slave_settings = termios.tcgetattr(self._slave)
        subprocess.run(["stty", "rows", str(rows), "cols", str(columns)], stdin=self._slave)
        self._screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self._screen)
        self.written = b""
        with default_signals():
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *map(str, arguments)],
                env=clean_environment(TERM="xterm", PYTHONUTF8=1, COLUMNS=None, LINES=None),
                **dict.fromkeys(("stdin", "stdout", "stderr"), self._slave),
                start_new_session=True,
            )

    @property
    def text(self):
        while select.select([self._master], [], [], 0.05)[0]:
            data = os.read(self._master, 65536)
            self.written += data
            self._stream.feed(data)
        return "\n".join(line.rstrip() for line in self._screen.display)

    def wait_for(self, *parts, without=()):
        """The screen, once it shows all of `parts` and none of `without`."""

        def check():
            text = self.text
            return all(p in text for p in parts) and not any(p in text for p in without) and text

        return wait_for(check, what=lambda: f"{parts} in:\n{self.text}")

    def press(self, keys):
        os.write(self._master, keys.encode())

    def finish(self):
        """Waits for it to end well, and to leave the terminal as it found it."""
        wait_for(lambda: self.text is not None and self._process.poll() is not None)
        text = self.text
        assert self._process.returncode == 0, text
        assert termios.tcgetattr(self._slave) == self._slave_settings
        assert self.written.count(b"\x1b[?1049h") == self.written.count(b"\x1b[?1049l")
        assert not self._screen.cursor.hidden

    def end(self):
        with contextlib.suppress(OSError):
            self._process.kill()
        self._process.wait()
        os.close(self._master)
        os.close(self._slave)
