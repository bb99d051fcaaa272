"""Reads records for the HTTP routes, without letting a hung folder reach the event loop."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from mfu_agent.aggregator.views.api import encode
from mfu_agent.records.folder import Folder
from mfu_agent.records.format import as_of
from mfu_agent.wording.page import as_row, in_detail

T = TypeVar("T")
_MAX_READERS = 4
_PATIENCE_SECONDS = 8.0  # Clients give up after 10.


class RecordReader:
    """Its coroutines return JSON, and raise OSError."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder
        self._readers = asyncio.Semaphore(_MAX_READERS)

    async def listing(self, limit: int | None) -> bytes:
        def read() -> bytes:
            heads, skipped = self._folder.listing(limit or 0) if self._folder else ([], [])
            runs = [as_row(as_of(head, time.time())) for head in heads[:limit]]
            about = {"recording": bool(self._folder), "total": len(heads), "skipped": skipped}
            return encode({**about, "runs": runs}).encode()

        return await self._off_the_loop(read)

    async def find(self, name: str) -> bytes | None:
        def read() -> bytes | None:
            if self._folder is None:
                return None
            record, skipped = self._folder.find(name)
            own = str(self._folder.file_of(name).with_suffix(""))
            if problem := next((one for one in skipped if not record and own in one), None):
                raise OSError(problem)
            return encode(in_detail(as_of(record, time.time()))).encode() if record else None

        return await self._off_the_loop(read)

    async def _off_the_loop(self, read: Callable[[], T]) -> T:
        """On a daemon thread, because the process joins an executor's threads as it exits."""
        outcome: Future[T] = Future()

        def work() -> None:
            try:
                outcome.set_result(read())
            except Exception as error:
                outcome.set_exception(error)

        def release(done: asyncio.Future[T]) -> None:
            self._readers.release()
            done.exception()  # Nobody may be waiting any more, and asyncio would log it.

        async def wait() -> T:
            await self._readers.acquire()
            threading.Thread(target=work, name="reading records", daemon=True).start()
            reading = asyncio.wrap_future(outcome)
            reading.add_done_callback(release)
            return await asyncio.shield(reading)

        try:
            return await asyncio.wait_for(wait(), _PATIENCE_SECONDS)
        except asyncio.TimeoutError:
            raise OSError("it does not answer") from None
