"""An engine that shows a test each request, byte for byte, and sends exactly what the test tells it to."""

import contextlib
import json
import queue
import socket
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import PATIENCE, VLLM_GENERATE

STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@dataclass
class Call:
    target: str
    headers: dict
    body: bytes
    socket: socket.socket
    done: threading.Event
    keep: bool = True

    @property
    def json(self):
        return json.loads(self.body)

    def reply(self, body=b"{}", status=200, headers=b""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\n" % (status, len(body))
        self.finish(head + headers + b"\r\n" + body)

    def finish(self, data=b"", close=False):
        self.socket.sendall(data)
        self.keep = not close
        self.done.set()


class ScriptedEngine:
    """`pages` answers the other routes: a path maps to a JSON value, to bytes, to a status, or to None for silence."""

    def __init__(self, lab, owned_by=None, pages=None, host="127.0.0.1"):
        self.calls, self.posts, self.unfinished = queue.Queue(), [], []
        self.pages = {"/health": {}, "/v1/models": {"data": [{"id": "m", "owned_by": owned_by, "max_model_len": 4096}]}}
        self.pages |= pages or {}
        self.seen_headers = []
        engine = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                headers = {name.lower(): value for name, value in self.headers.items()}
                call = Call(self.path, headers, body, self.connection, threading.Event())
                engine.answer(self.command, call)
                self.close_connection = not (call.done.wait(2 * PATIENCE) and call.keep)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        class Listener(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
            request_queue_size = 128

            def handle_error(self, *_):
                pass

        self.server = Listener((host, 0), Handler)
        self.port = self.server.server_address[1]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        lab.cleanups.append(self.close)

    def answer(self, method, call):
        path = call.target.partition("?")[0]
        self.seen_headers.append(call.headers)
        if path.endswith((VLLM_GENERATE, "/generate", "/completions", "/completion")):
            self.unfinished.append(call)
            return self.calls.put(call)
        if method == "POST":
            self.posts.append((call.target, call.body))
        page = self.pages.get(path, 404)
        if page is None:
            return self.unfinished.append(call)
        return call.reply(status=page) if isinstance(page, int) else call.reply(page)

    def next_call(self):
        return self.calls.get(timeout=PATIENCE)

    def close(self):
        for call in self.unfinished:
            with contextlib.suppress(OSError):
                call.done.is_set() or call.finish(close=True)
        self.server.shutdown()
        self.server.server_close()
