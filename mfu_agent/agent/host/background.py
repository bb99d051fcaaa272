"""Runs a reading that may block for ever away from the agent's main loop."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)


class Background:
    """It holds one thread at most, and none between readings."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._thread: threading.Thread | None = None
        self._has_failed = False

    def start(self, read: Callable[[], None], wait_seconds: float = 0.0) -> None:
        """Does nothing while the reading before is still at work."""
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, args=(read,), daemon=True)
            self._thread.start()
            self._thread.join(wait_seconds)

    def _run(self, read: Callable[[], None]) -> None:
        try:
            read()
        except Exception as error:  # Steps and tokens must go on.
            if not self._has_failed:
                self._has_failed = True
                log.warning("Reading %s met an internal error: %r", self._subject, error)
