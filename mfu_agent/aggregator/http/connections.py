"""Accepts HTTP connections, and bounds how many there are and how long each may do nothing.

aiohttp's own listener takes every connection, so idle clients could use up the file descriptors
that agents need, and it never closes a client that stops reading.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable

from aiohttp import web

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64  # Half of the files that the daemon keeps back from agents.
FIRST_REQUEST_SECONDS = 10.0
NEXT_REQUEST_SECONDS = 40.0  # To read an answer and send another request.


class HttpConnections:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._clients: dict[int, socket.socket] = {}  # By file descriptor, as the timers are.
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._handshakes: set[asyncio.Task[None]] = set()

    async def serve(
        self,
        listener: socket.socket,
        http: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
    ) -> None:
        async def attach(client: socket.socket) -> None:
            with contextlib.suppress(OSError):  # The client left, or does not speak TLS.
                await self._loop.connect_accepted_socket(http, client, ssl=tls)

        listener.setblocking(False)
        warned = False
        while True:
            try:
                client, _ = await self._loop.sock_accept(listener)
            except OSError as error:
                if not warned:
                    log.warning("HTTP connections must wait (this is logged once): %s", error)
                warned = True
                await asyncio.sleep(0.1)
                continue
            self._admit(client)
            handshake = asyncio.create_task(attach(client))
            self._handshakes.add(handshake)
            handshake.add_done_callback(self._handshakes.discard)
            await asyncio.sleep(0.001)  # A connection that was just cut gives back its descriptor.

    async def renew(self, request: web.Request, _response: web.StreamResponse) -> None:
        """Gives more time to the connection of a request that is being answered."""
        client = request.get_extra_info("socket")
        if client is not None and (number := client.fileno()) in self._timers:
            self._timers[number].cancel()
            self._timers[number] = self._loop.call_later(NEXT_REQUEST_SECONDS, self._cut, number)

    def _admit(self, client: socket.socket) -> None:
        for number in [n for n, known in self._clients.items() if known.fileno() < 0]:
            self._cut(number)  # It is closed already.
        if len(self._clients) >= MAX_CONNECTIONS:
            self._cut(min(self._timers, key=lambda number: self._timers[number].when()))
        number = client.fileno()
        self._clients[number] = client
        self._timers[number] = self._loop.call_later(FIRST_REQUEST_SECONDS, self._cut, number)

    def _cut(self, number: int) -> None:
        """The transport then fails to read or write, and closes the socket itself."""
        self._timers.pop(number).cancel()
        with contextlib.suppress(OSError):
            self._clients.pop(number).shutdown(socket.SHUT_RDWR)
