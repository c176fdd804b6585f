"""An OpenAI-compatible server whose answers a test writes piece by piece, to stand behind a real `baton route`."""

import contextlib
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODELS = [
    {"id": "embedder", "task": "embed"},
    {"id": "first", "max_model_len": 100},
    {"id": "reranker", "task": "rerank"},
    {"id": "second", "task": "generate"},
]


class Exchange:
    def __init__(self, body):
        self.body, self.pieces = body, queue.Queue()
        self.contents = [message["content"] for message in body["messages"]]

    def say(self, content="", **delta):
        self.pieces.put({"choices": [{"delta": {"content": content, **delta}}]})

    def finish(self, content="", reason="stop", total_tokens=10):
        self.say(content)
        usage = {"completion_tokens": 7, "total_tokens": total_tokens}
        self.pieces.put({"choices": [{"delta": {}, "finish_reason": reason}], "usage": usage})
        self.hang_up()

    def hang_up(self):
        self.pieces.put(None)

    def refuse(self, status):
        self.pieces.put(status)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.begin(200, "application/json")
        self.wfile.write(json.dumps({"data": MODELS}).encode())

    def do_POST(self):
        exchange = Exchange(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.server.exchanges.append(exchange)
        self.server.waiting.put(exchange)
        piece = exchange.pieces.get()
        with contextlib.suppress(ConnectionError):
            if isinstance(piece, int):
                self.send_error(piece)  # a page of HTML, as proxies send
                return
            self.begin(200, "text/event-stream")
            while piece:
                self.wfile.write(f"data: {json.dumps(piece)}\n\n".encode())
                piece = exchange.pieces.get()

    def begin(self, status, media_type):
        self.send_response(status)
        self.send_header("content-type", media_type)
        self.end_headers()

    def log_message(self, *_):
        pass


class ScriptedUpstream(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.exchanges, self.waiting = [], queue.Queue()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def asked(self):
        """The next request, which waits for its answer."""
        return self.waiting.get(timeout=60)

    def reset(self):
        for exchange in self.exchanges:
            exchange.hang_up()
        self.exchanges, self.waiting = [], queue.Queue()
