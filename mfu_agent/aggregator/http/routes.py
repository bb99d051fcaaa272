"""The HTTP routes. They only read the cluster, as its last review left it."""

from __future__ import annotations

import asyncio
import gzip
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from mfu_agent.aggregator import metrics
from mfu_agent.aggregator.http import views
from mfu_agent.aggregator.ingest.service import has_token
from mfu_agent.aggregator.state.cluster import Cluster
from mfu_agent.aggregator.turns import collect_in_turns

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
_JSON = "application/json"
_WORTH_COMPRESSING_BYTES = 16 * 1024


def make_app(
    cluster: Cluster, token: str, stopping: asyncio.Event, review_died: asyncio.Event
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
        parts = await collect_in_turns(metrics.render(cluster))
        return await _respond(request, b"".join(parts), "text/plain; version=0.0.4")

    async def runs(request: web.Request) -> web.Response:
        return await _respond(request, views.encode_cluster(cluster).encode(), _JSON)

    async def run(request: web.Request) -> web.Response:
        found = cluster.runs.get(request.query.get("name", ""))
        if found is None:
            error = {"error": "No run has that name. Ask for /api/v1/run?name=RUN."}
            return web.json_response(error, status=404, headers=_HEADERS)
        body = None
        with cluster.guard.around("api", found.name):
            body = views.encode(views.describe_run_in_detail(found, cluster.clock())).encode()
        if body is None:
            error = {"error": "This run met an internal error. See the aggregator's log."}
            return web.json_response(error, status=500, headers=_HEADERS)
        return await _respond(request, body, _JSON)

    app = web.Application()
    app.router.add_get("/metrics", with_token(scrape))
    app.router.add_get("/api/v1/runs", with_token(runs))
    app.router.add_get("/api/v1/run", with_token(run))
    app.router.add_get("/healthz", _probe(review_died, "runs are not being reviewed"))
    app.router.add_get("/readyz", _probe(stopping, "stopping"))
    app.router.add_get("/", _serve(_PAGE / "index.html"))
    for file in _PAGE.iterdir():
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


async def _respond(request: web.Request, body: bytes, content_type: str) -> web.Response:
    headers = {**_HEADERS, "Content-Type": f"{content_type}; charset=utf-8"}
    accepts_gzip = "gzip" in request.headers.get("Accept-Encoding", "")
    if accepts_gzip and len(body) > _WORTH_COMPRESSING_BYTES:
        body = await asyncio.to_thread(gzip.compress, body, 1)
        headers["Content-Encoding"] = "gzip"
    return web.Response(body=body, headers=headers)
