"""Prepares a process to hold many connections."""

from __future__ import annotations

import asyncio
import gc
import resource
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
SPARE_FILES = 128  # Kept back from agents' connections, for HTTP clients and the process itself.


def raise_file_limit() -> int:
    """Raises the limit on open files as far as it may go, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 1 << 20 if hard == resource.RLIM_INFINITY else hard
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    except (OSError, ValueError):
        return soft
    return max(soft, wanted)


def collect_garbage_seldom() -> None:
    """Each connection holds dozens of long-lived objects, which frequent collections would walk."""
    gc.set_threshold(50_000, 20, 100)


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    """Runs `main`, on uvloop where that is installed."""
    collect_garbage_seldom()
    try:
        import uvloop
    except ImportError:
        return asyncio.run(main)
    return uvloop.run(main)
