"""An OpenAI-compatible server that is not Baton, whose streams a test scripts."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

DONE = b"data: [DONE]\r\n\r\n"


class Refuse(Exception):
    """Raised by a script before its first event, with a status and an error code."""


def event(value: Any) -> bytes:
    return b"data:%b\r\n\r\n" % json.dumps(value, ensure_ascii=False).encode()


def delta(finish_reason: str | None = None, **fields: str) -> bytes:
    return event({"choices": [{"delta": fields, "finish_reason": finish_reason}]})


@contextlib.contextmanager
def foreign_server(script: Callable[[dict], Iterable[bytes]]) -> Iterator[tuple[str, list[dict]]]:
    """Gives its URL, and the list of the request bodies that it has had."""
    bodies: list[dict] = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._send(200, json.dumps({"data": [{"id": "foreign"}]}).encode())

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            bodies.append(body)
            try:
                pieces = iter(script(body))
                self._send(200, next(pieces))
            except Refuse as refusal:
                status, code = refusal.args
                return self._send(status, json.dumps({"error": {"message": f"No: {code}", "code": code}}).encode())
            with contextlib.suppress(ConnectionError):
                for piece in pieces:
                    self.wfile.write(piece)
            return None

        def _send(self, status: int, data: bytes) -> None:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *arguments: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()
