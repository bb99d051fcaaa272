"""Sets up logging in our own processes. Control characters in messages are escaped."""

from __future__ import annotations

import logging

from mfu_agent.text import printable


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def log_to_stderr(line_format: str, level: int) -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(line_format))
    logger = logging.getLogger("mfu_agent")
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False
    logging.raiseExceptions = False  # The job's stderr may close before this process ends.
    return handler
