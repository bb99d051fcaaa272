"""The HTTP routes."""

from __future__ import annotations

import asyncio
import gzip
import json
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from mfu_agent.aggregator import metrics
from mfu_agent.aggregator.http import views
from mfu_agent.aggregator.ingest.service import has_token
from mfu_agent.aggregator.state.cluster import Cluster

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_PAGE = Path(__file__).with_name("page")
_PAGE_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'",
    "X-Content-Type-Options": "nosniff",
}
_TURN_SECONDS = 0.01
_WORTH_COMPRESSING_BYTES = 16 * 1024


def make_app(cluster: Cluster, token: str, stopping: asyncio.Event) -> web.Application:
    """With a token, only the probes and the page's own files, which hold no data, are open."""

    def guarded(handler: _Handler) -> _Handler:
        async def check(request: web.Request) -> web.StreamResponse:
            if not has_token(request.headers.get("Authorization", ""), token):
                raise web.HTTPUnauthorized(
                    text="Send MFU_AGENT_HTTP_TOKEN as 'Authorization: Bearer TOKEN'.\n",
                    headers={"WWW-Authenticate": "Bearer"},
                )
            cluster.refresh()
            return await handler(request)

        return check

    async def scrape(request: web.Request) -> web.Response:
        parts, turn_began = [], time.monotonic()
        for part in metrics.render(cluster):
            parts.append(part)
            if time.monotonic() - turn_began > _TURN_SECONDS:
                await asyncio.sleep(0.001)
                turn_began = time.monotonic()
        return await _respond(request, b"".join(parts), "text/plain; version=0.0.4")

    async def runs(request: web.Request) -> web.Response:
        return await _respond_json(request, views.describe_cluster(cluster))

    async def run(request: web.Request) -> web.Response:
        found = cluster.runs.get(request.query.get("name", ""))
        if found is None:
            error = {"error": "No run has that name. Ask for /api/v1/run?name=RUN."}
            return web.json_response(error, status=404, headers=_HEADERS)
        return await _respond_json(request, views.describe_run_in_detail(found, cluster.clock()))

    async def healthy(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def ready(request: web.Request) -> web.Response:
        if stopping.is_set():
            return web.Response(status=503, text="stopping\n")
        return web.Response(text="ok\n")

    app = web.Application()
    app.router.add_get("/metrics", guarded(scrape))
    app.router.add_get("/api/v1/runs", guarded(runs))
    app.router.add_get("/api/v1/run", guarded(run))
    app.router.add_get("/healthz", healthy)
    app.router.add_get("/readyz", ready)
    app.router.add_get("/", _serve(_PAGE / "index.html"))
    for file in _PAGE.iterdir():
        if file.suffix in _PAGE_TYPES:
            app.router.add_get(f"/page/{file.name}", _serve(file))
    return app


def _serve(file: Path) -> _Handler:
    async def handler(request: web.Request) -> web.Response:
        return await _respond(request, file.read_bytes(), _PAGE_TYPES[file.suffix])

    return handler


async def _respond_json(request: web.Request, document: object) -> web.Response:
    body = json.dumps(document, allow_nan=False, separators=(",", ":")).encode()
    return await _respond(request, body, "application/json")


async def _respond(request: web.Request, body: bytes, content_type: str) -> web.Response:
    headers = {**_HEADERS, "Content-Type": f"{content_type}; charset=utf-8"}
    if len(body) > _WORTH_COMPRESSING_BYTES and "gzip" in request.headers.get(
        "Accept-Encoding", ""
    ):
        body = await asyncio.to_thread(gzip.compress, body, 1)
        headers["Content-Encoding"] = "gzip"
    return web.Response(body=body, headers=headers)
