"""The HTTP routes. They only read the cluster, as its last review left it."""

from __future__ import annotations

import asyncio
import gzip
import re
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from mfu_agent.aggregator import metrics
from mfu_agent.aggregator.http import views
from mfu_agent.aggregator.http.farewell import Farewell
from mfu_agent.aggregator.http.recorded import RecordedRuns
from mfu_agent.aggregator.http.saved_page import PAGE
from mfu_agent.aggregator.ingest.service import has_token
from mfu_agent.aggregator.outputs import Outputs
from mfu_agent.aggregator.state.cluster import Cluster
from mfu_agent.aggregator.turns import collect_in_turns

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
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
_JSON = "application/json"
_WORTH_COMPRESSING_BYTES = 16 * 1024


def make_app(
    cluster: Cluster,
    token: str,
    stopping: asyncio.Event,
    review_died: asyncio.Event,
    outputs: Outputs,
    farewell: Farewell,
) -> web.Application:
    """With a token, only the probes and the page's own files, which hold no data, are open."""

    def with_token(handler: _Handler) -> _Handler:
        async def check(request: web.Request) -> web.StreamResponse:
            if not has_token(request.headers.get("Authorization", ""), token):
                raise web.HTTPUnauthorized(
                    text="Send MFU_AGENT_HTTP_TOKEN as 'Authorization: Bearer TOKEN'.\n",
                    headers={"WWW-Authenticate": "Bearer"},
                )
            return await handler(request)

        return check

    async def scrape(request: web.Request) -> web.Response:
        parts = await collect_in_turns(metrics.render(cluster, outputs.samples()))
        return await _respond(request, b"".join(parts), "text/plain; version=0.0.4")

    async def runs(request: web.Request) -> web.Response:
        return await _respond(request, views.encode_cluster(cluster).encode(), _JSON)

    async def run(request: web.Request) -> web.Response:
        found = cluster.runs.get(request.query.get("name", ""))
        if found is None:
            return _error(404, "No run has that name. Ask for /api/v1/run?name=RUN.")
        body = None
        with cluster.guard.around("api", found.name):
            body = views.encode(views.describe_run_in_detail(found, cluster.clock())).encode()
        if body is None:
            return _error(500, "This run met an internal error. See the aggregator's log.")
        return await _respond(request, body, _JSON)

    async def final(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={**_HEADERS, "Content-Type": _JSON})
        await farewell.answer(request, response)
        return response

    recorded = RecordedRuns(outputs.folder)

    async def records(request: web.Request) -> web.Response:
        limit = request.query.get("limit", "")
        if not re.fullmatch("[0-9]{0,9}", limit):
            return _error(400, "The limit must be a whole number.")
        return await _respond_with_record(request, recorded.listing(int(limit) if limit else None))

    async def record(request: web.Request) -> web.Response:
        return await _respond_with_record(request, recorded.find(request.query.get("name", "")))

    app = web.Application()
    app.router.add_get("/metrics", with_token(scrape))
    app.router.add_get("/api/v1/runs", with_token(runs))
    app.router.add_get("/api/v1/run", with_token(run))
    app.router.add_get("/api/v1/records", with_token(records))
    app.router.add_get("/api/v1/record", with_token(record))
    if cluster.is_embedded:
        app.router.add_get("/api/v1/final", with_token(final))
    app.router.add_get("/healthz", _probe(review_died, "the figures are no longer updated"))
    app.router.add_get("/readyz", _probe(stopping, "stopping"))
    app.router.add_get("/", _serve(PAGE / "index.html"))
    for file in PAGE.iterdir():
        if file.suffix in _PAGE_TYPES:
            app.router.add_get(f"/page/{file.name}", _serve(file))
    return app


def _serve(file: Path) -> _Handler:
    async def handler(request: web.Request) -> web.Response:
        return await _respond(request, file.read_bytes(), _PAGE_TYPES[file.suffix])

    return handler


def _probe(failed: asyncio.Event, problem: str) -> _Handler:
    async def handler(request: web.Request) -> web.Response:
        status, text = (503, problem) if failed.is_set() else (200, "ok")
        return web.Response(status=status, text=f"{text}\n")

    return handler


def _error(status: int, text: str) -> web.Response:
    return web.json_response({"error": text}, status=status, headers=_HEADERS)


async def _respond_with_record(
    request: web.Request, reading: Awaitable[bytes | None]
) -> web.Response:
    try:
        body = await reading
    except OSError as error:
        return _error(503, f"The folder of records can't be read: {error.strerror or error}.")
    if body is None:
        return _error(404, "No record has that name. Ask for /api/v1/record?name=RUN.")
    return await _respond(request, body, _JSON)


async def _respond(request: web.Request, body: bytes, content_type: str) -> web.Response:
    headers = {**_HEADERS, "Content-Type": f"{content_type}; charset=utf-8"}
    accepts_gzip = "gzip" in request.headers.get("Accept-Encoding", "")
    if accepts_gzip and len(body) > _WORTH_COMPRESSING_BYTES:
        body = await asyncio.to_thread(gzip.compress, body, 1)
        headers["Content-Encoding"] = "gzip"
    return web.Response(body=body, headers=headers)
