"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # repository -> commit or "main" -> (commit, file -> bytes)
        self.gated = set()
        self.takes_ranges = True
        self.lists_commits = True
        self.is_down = False
        self.asked = []
        self.sent = {}  # file -> bytes of it
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, repository, files):
        commit = _oid(repr(sorted((name, _oid(data)) for name, data in files.items())).encode())
        self.commits.setdefault(repository, {}).update(dict.fromkeys((commit, "main"), (commit, files)))

    def handle_error(self, *_):
        """A client that has read enough hangs up."""


def files_of(folder):
    paths = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.asked.append(path)
        api, file = _API.fullmatch(path), _FILE.fullmatch(path)
        if hub.is_down:
            return self.reply(403, b"{}")
        if not (api or file) or (repository := (api or file)[1]) not in hub.commits:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if (revision := (api[3] or "main") if api else file[2]) not in hub.commits[repository]:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        commit, files = hub.commits[repository][revision]
        if api and api[2] == "tree":
            if revision != "main" and not hub.lists_commits:
                return self.reply(404, b"{}")
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _oid(data)} for name, data in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if api:
            listing = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(listing).encode())
        if repository in hub.gated:
            return self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        if (data := files.get(file[3])) is None:
            return self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        status, headers = 200, {"ETag": _oid(data), "X-Repo-Commit": commit}
        if hub.takes_ranges and (wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", ""))):
            status, data = 206, data[: int(wanted[1]) + 1]
        hub.sent[file[3]] = hub.sent.get(file[3], 0) + len(data) * (self.command == "GET")
        return self.reply(status, data, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()
