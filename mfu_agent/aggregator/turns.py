"""Lets a long piece of work share the event loop with the agents' reports."""

import asyncio
import time
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")
_TURN_SECONDS = 0.015


async def collect_in_turns(work: Iterable[T]) -> list[T]:
    results, turn_began = [], time.monotonic()
    for result in work:
        results.append(result)
        if time.monotonic() - turn_began > _TURN_SECONDS:
            await asyncio.sleep(0.001)
            turn_began = time.monotonic()
    return results
