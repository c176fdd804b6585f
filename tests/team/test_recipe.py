"""The recipe of docs/team.md, with the real models."""

import json
import re
import shlex
import subprocess
from pathlib import Path

from tests.support.servers import running

PAGE = (Path(__file__).parents[2] / "docs/team.md").read_text("utf-8")


def test_two_models_and_two_keys(tmp_path):
    (config := tmp_path / "team.toml").write_text(re.search(r"```toml\n(.*?)```", PAGE, re.S)[1])
    commands = re.findall(r"^curl .*", PAGE.replace("\\\n", ""), re.M)[:2]
    with running("serve", "--config", config, ready=lambda server: "is ready" in server.log) as server:

        def run(command):
            words = shlex.split(command.replace("http://127.0.0.1:8000", server.url))
            return json.loads(subprocess.run([*words, "--noproxy", "*"], capture_output=True, check=True).stdout)

        chat, embedding = map(run, commands)
        assert chat["model"] == "chat" and chat["choices"][0]["message"]["content"]
        assert len(embedding["data"][0]["embedding"]) == 384
        assert run(commands[0].replace("alice", "indexer"))["error"]["code"] == "permission_denied"
        line = server.wait_until(lambda: re.search(r"id=.* key=alice .*", server.log))[0]
        documented = re.search(r"^id=.*", PAGE, re.M)[0]
        assert re.findall(r"(\w+)=", line) == re.findall(r"(\w+)=", documented)
