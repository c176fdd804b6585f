"""Downloads, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from baton.checkpoints import open_checkpoint
from tests.checkpoints.gguf_files import write_gguf
from tests.support.models import tiny_llama, tiny_llama_arrays, write_shards, write_tiny_llama

COMMIT = "a" * 40
OPEN_ALL = """
import sys
from baton.checkpoints import open_checkpoint
from baton.request.errors import SetupError
for model in sys.argv[1:]:
    try:
        checkpoint = open_checkpoint(model)
        print(checkpoint.content_hash, checkpoint.eos_ids)
    except SetupError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    """Has one repository, org/tiny."""

    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        self.server.asked.append(path)
        if "/org/tiny/" not in path:
            self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif "/revision/" in path:
            listing = {"id": "org/tiny", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.reply(200, json.dumps(listing).encode())
        elif "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": oid(data)} for name, data in files.items()]
            self.reply(200, json.dumps(tree).encode())
        elif data := files.get(Path(path).name):
            self.reply(200, data, {"ETag": oid(data)})
        else:
            self.reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def oid(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path):
    folder = Path(write_tiny_llama(tmp_path / "repo"))
    write_gguf(folder, folder / "tiny.gguf")
    write_shards(folder, tiny_llama_arrays())
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.asked = {path.name: path.read_bytes() for path in folder.iterdir()}, []
        server.files["pytorch_model.bin"] = b"not wanted"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_model_is_downloaded_once_and_then_opens_without_the_hub(hub, tmp_path):
    def open_all(*models):
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", OPEN_ALL, *models]
        return subprocess.check_output(command, env=os.environ | settings, text=True).splitlines()

    *opened, no_repo, no_file = open_all("org/tiny", "org/tiny:tiny.gguf", "org/other", "org/tiny:other.gguf")
    originals = (tiny_llama(), str(tmp_path / "repo/tiny.gguf"))
    assert opened == [f"{open_checkpoint(model).content_hash} [2]" for model in originals]
    assert "unknown model 'org/other'" in no_repo
    assert "has no file other.gguf" in no_file
    assert not any(path.endswith(".bin") for path in hub.asked)

    hub.asked.clear()
    assert open_all("org/tiny", "org/tiny:tiny.gguf") == opened
    assert hub.asked == []
