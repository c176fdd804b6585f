"""Codex and Claude Code finish a turn with a tool call. All is real but the engine, which says what it is told to.

It still compiles each request's guide, and fails unless that allows the reply.
"""

import contextlib
import json
import os
import secrets
import subprocess
import tempfile
from pathlib import Path

from msgspec.structs import replace

from baton.api.openai import llm_endpoints
from baton.checkpoints import read_text_files
from baton.frontend import Frontends
from baton.guides import Guide
from baton.request.events import Tokens
from baton.text.tokenizer import Tokenizer
from tests.api.harness import ScriptedRouter, serving, spelled, started
from tests.support.models import SMOLLM

MODEL = "scripted"
# Codex picks its tools by the model's name: these get `apply_patch` and `exec`, each a custom tool with a grammar.
PATCHING_MODEL, SCRIPTING_MODEL = "gpt-5.5", "gpt-6-sol"
ANSWER = "All is done."
CONTEXT = 65536


class Stage:
    def __init__(self) -> None:
        self.url, self.lines, self.prompts = "", [], []
        self.tokenizer, files = Tokenizer.load(SMOLLM), read_text_files(SMOLLM)
        self.router = ScriptedRouter(MODEL, PATCHING_MODEL, SCRIPTING_MODEL)
        self.router.script = self._script
        sizes = {"context": CONTEXT, "kv_tokens": CONTEXT, "vocab_size": self.tokenizer.vocab_size}
        self.router.models = {name: replace(info, files=files, **sizes) for name, info in self.router.models.items()}

    async def _script(self, requests):
        (request,) = requests
        line = self.lines[len(self.prompts)] if request.guide else "A title"
        token_ids = [*self.tokenizer.encode(line), self.tokenizer.eos_ids[0]]
        if request.guide:  # a request without tools is a side errand, such as naming the conversation
            self.prompts.append(self.tokenizer.decode(request.prompt, skip_special=False))
            guide = Guide(request.guide, SMOLLM)
            for token_id in token_ids:
                guide.advance(token_id)
        yield [started(request)]
        for token_id in token_ids[:-1]:
            yield [Tokens(request.id, [token_id])]
        yield [Tokens(request.id, token_ids[-1:], None, "stop")]

    def play(self, command: list[str], env: dict[str, str], home: Path, *calls: tuple[str, object]) -> str:
        """The model makes each call in a turn of its own, and then answers."""
        self.lines, self.prompts = [*(spelled((name, json.dumps(value))) for name, value in calls), ANSWER], []
        env = {"PATH": os.environ["PATH"], "HOME": str(home), **env}
        result = subprocess.run(
            command,
            env=env,
            cwd=home / "project",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert result.returncode == 0 and ANSWER in result.stdout, (result.stdout + result.stderr)[-3000:]
        first, second = self.prompts[0] + self.lines[0], self.prompts[1]
        differs = next((at for at, pair in enumerate(zip(first, second, strict=False)) if len(set(pair)) > 1), None)
        assert second.startswith(first), [text[max((differs or 0) - 100, 0) :][:400] for text in (first, second)]
        return f"a prompt of {len(self.tokenizer.encode(self.prompts[0]))} tokens, which the next turn begins with"


@contextlib.contextmanager
def server():
    stage = Stage()
    with serving(llm_endpoints(Frontends(stage.router)), api_key="k") as site:
        stage.url = f"http://127.0.0.1:{site.port}"
        yield stage


@contextlib.contextmanager
def new_home():
    """With a project that has one file. Also gives its text, which only a tool can bring into a prompt."""
    (cache := Path.home() / ".cache").mkdir(exist_ok=True)  # Codex makes no helper programs under /tmp
    with tempfile.TemporaryDirectory(dir=cache, ignore_cleanup_errors=True) as name:
        home, word = Path(name), secrets.token_hex(8)
        (home / "project").mkdir()
        (home / "project/word.txt").write_text(word)
        yield home, word


def codex(stage: Stage, home: Path, model: str, *calls: tuple[str, object]) -> str:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
        model = "{model}"
        model_provider = "baton"
        model_context_window = {CONTEXT}
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        model_providers.baton = {{ name = "Baton", base_url = "{stage.url}/v1", env_key = "BATON_API_KEY" }}
    """)
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Do the task."]
    return stage.play(command, {"BATON_API_KEY": "k"}, home, *calls)


def claude_code(stage: Stage, home: Path, *calls: tuple[str, object]) -> str:
    env = {
        "ANTHROPIC_BASE_URL": stage.url,
        "ANTHROPIC_AUTH_TOKEN": "k",
        "ANTHROPIC_MODEL": MODEL,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return stage.play(["claude", "--print", "Do the task."], env, home, *calls)


def case_codex_runs_a_command(stage):
    with new_home() as (home, word):
        outcome = codex(stage, home, MODEL, ("exec_command", {"cmd": "cat word.txt"}), ("goals__get_goal", {}))
    assert word in stage.prompts[1], stage.prompts[1][-1000:]
    assert "unsupported call" not in stage.prompts[2][len(stage.prompts[1]) :], stage.prompts[2][-1000:]
    return outcome


def case_codex_applies_a_patch(stage):
    with new_home() as (home, word):
        patch = f"*** Begin Patch\n*** Add File: new.txt\n+{word}\n*** End Patch\n"
        outcome = codex(stage, home, PATCHING_MODEL, ("apply_patch", {"input": patch}))
        assert (home / "project/new.txt").exists(), stage.prompts[1][-1000:]
        assert (home / "project/new.txt").read_text() == f"{word}\n"
    return outcome


def case_codex_runs_a_script(stage):
    with new_home() as (home, _):
        outcome = codex(stage, home, SCRIPTING_MODEL, ("exec", {"input": "text(1234 * 5678)"}))
    assert str(1234 * 5678) in stage.prompts[1], stage.prompts[1][-1000:]
    return outcome


def case_claude_code_reads_a_file(stage):
    with new_home() as (home, word):
        outcome = claude_code(stage, home, ("Read", {"file_path": str(home / "project/word.txt")}))
    assert word in stage.prompts[1], stage.prompts[1][-1000:]
    return outcome
