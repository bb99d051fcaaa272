"""The HTTP routes. They only read the cluster, as its last review left it."""

from __future__ import annotations

import asyncio
import gzip
import re
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from aiohttp import web

from mfu_agent.aggregator.http.access import Access
from mfu_agent.aggregator.http.final_figures import FinalFigures
from mfu_agent.aggregator.http.record_reader import RecordReader
from mfu_agent.aggregator.http.saved_page import PAGE
from mfu_agent.aggregator.runs.cluster import Cluster
from mfu_agent.aggregator.serving.time_slices import collect_in_slices
from mfu_agent.aggregator.views import api
from mfu_agent.records.folder import Folder
from mfu_agent.wording.page import in_detail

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
    access: Access,
    stopping: asyncio.Event,
    review_died: asyncio.Event,
    render_metrics: Callable[[], Iterator[bytes]],
    folder: Folder | None,
    final_figures: FinalFigures,
) -> web.Application:
    async def scrape(request: web.Request) -> web.Response:
        parts = await collect_in_slices(render_metrics())
        return await _respond(request, b"".join(parts), "text/plain; version=0.0.4")

    async def runs(request: web.Request) -> web.Response:
        return await _respond(request, api.encode_cluster(cluster).encode(), _JSON)

    async def run(request: web.Request) -> web.Response:
        found = cluster.runs.get(request.query.get("name", ""))
        if found is None:
            return _error(404, "No run has that name. Ask for /api/v1/run?name=RUN.")
        body = None
        with cluster.guard.around("api", found.name):
            described = api.describe_run_in_detail(found, cluster.clock())
            body = api.encode(in_detail(described, cluster.settings.window_seconds)).encode()
        if body is None:
            return _error(500, "This run met an internal error. See the aggregator's log.")
        return await _respond(request, body, _JSON)

    async def final(request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={**_HEADERS, "Content-Type": _JSON})
        await final_figures.answer(request, response)
        return response

    recorded = RecordReader(folder)

    async def records(request: web.Request) -> web.Response:
        limit = request.query.get("limit", "")
        if not re.fullmatch("[0-9]{0,9}", limit):
            return _error(400, "The limit must be a whole number.")
        return await _respond_with_record(request, recorded.listing(int(limit) if limit else None))

    async def record(request: web.Request) -> web.Response:
        return await _respond_with_record(request, recorded.find(request.query.get("name", "")))

    app = web.Application()

    def add(path: str, check: Callable[[web.Request], Awaitable[None]], handler: _Handler) -> None:
        async def checked(request: web.Request) -> web.StreamResponse:
            await check(request)
            return await handler(request)

        app.router.add_get(path, checked)

    add("/metrics", access.for_metrics, scrape)
    add("/api/v1/runs", access.for_runs, runs)
    add("/api/v1/run", access.for_runs, run)
    add("/api/v1/records", access.for_records, records)
    add("/api/v1/record", access.for_records, record)
    if cluster.ends_with_job:
        add("/api/v1/final", access.for_runs, final)
    add("/healthz", access.for_page, _probe(review_died, "the figures are no longer updated"))
    add("/readyz", access.for_page, _probe(stopping, "stopping"))
    add("/", access.for_page, _serve(PAGE / "index.html"))
    for file in PAGE.iterdir():
        if file.suffix in _PAGE_TYPES:
            add(f"/page/{file.name}", access.for_page, _serve(file))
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
