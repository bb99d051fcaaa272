"""A chat server on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        chat = self.server
        chat.times.append(time.time())
        chat.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        chat.is_answering.wait()
        status, headers = chat.answers.pop(0) if chat.answers else (200, {})
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def chat():
    """It keeps `posts` and their `times`, and gives its `answers` before it answers 200."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.posts, server.times, server.answers = [], [], []
        server.url = f"http://127.0.0.1:{server.server_port}/hooks/secret"
        server.is_answering = threading.Event()
        server.is_answering.set()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.is_answering.set()
        server.shutdown()
