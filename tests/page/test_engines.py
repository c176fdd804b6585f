"""The page of a `baton serve` with two real engines and a key."""

import json
from pathlib import Path

import psutil
import pytest

from tests.support.models import CHAT_TEMPLATE, write_tiny_llama
from tests.support.servers import running

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
CONTEXT = 16384
# The model starts by reasoning when the question asks for it.
TEMPLATE = CHAT_TEMPLATE + "{% if messages[-1]['content'] == 'Think' %}<think>{% else %}<think></think>{% endif %}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_tiny_llama(tmp_path_factory.mktemp("page") / "model", max_position_embeddings=CONTEXT)
    settings = Path(model, "tokenizer_config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": TEMPLATE}))
    flags = ["--engines", 2, "--threads", 1, "--served-model-name", MARKUP, "--api-key", "k"]
    with running("serve", model, *flags, "--kv-tokens", CONTEXT, "--context", CONTEXT) as server:
        yield server


@pytest.fixture
def tab(new_tab, server):
    tab = new_tab(server.url)
    tab.type("#key", "k", enter=True)
    tab.shows(".summary", "2 of 2 up")
    tab.click("#settings-toggle")
    tab.type("#temperature", "0")
    return tab


def test_the_key_is_asked_for_remembered_and_forgotten(tab):
    tab.open()
    tab.shows("#model", MARKUP)
    tab.click("#forget-key")
    tab.type("#key", "wrong", enter=True)
    tab.shows("#key-problem", "wrong")
    assert not tab.texts(".engine")


def test_a_schema_is_checked_and_followed(tab):
    tab.click("#use-schema")
    tab.type("#schema", "{")
    tab.type("#prompt", "Go", enter=True)
    tab.shows(".problem", "not JSON")
    for schema, part, words in (({"type": "nonsense"}, ".detail", "nonsense"), ({"const": MARKUP}, "pre", MARKUP)):
        tab.type("#schema", json.dumps(schema))
        tab.click(".regenerate")
        tab.shows(f"[aria-busy=false] {part}", words)
    assert tab.texts(".engine.served .name") == tab.texts(".route .tag") != []
    assert not tab.run("document.querySelector('main img, b')")


def test_a_model_s_reasoning_is_folded(tab):
    tab.type("#max-tokens", "8")
    tab.type("#prompt", "Think", enter=True)
    tab.shows(".ending", "token limit")
    assert not tab.texts(".reasoning, .assistant .text")
    tab.click(".thought-title")
    assert tab.texts(".reasoning")[0].strip()


def test_a_full_chat_goes_on_without_its_oldest_messages(tab):
    tab.type("#max-tokens", str(CONTEXT))
    tab.type("#prompt", "Hello", enter=True)
    tab.shows(".problem", "Lower it in Settings")
    tab.type("#max-tokens", "2")
    tab.type("#prompt", "~" * CONTEXT, enter=True)
    tab.shows(".problem", "This message is too long")
    for count in (3, 4):
        tab.type("#prompt", "Shorter", enter=True)
        tab.shows(f".assistant:nth-child({2 * count}) .figures", "2 tokens")
    assert ["first 2 questions" in text for text in tab.texts(".omitted")] == [True, True]


def test_a_dead_engine_loses_the_credit_and_a_dead_server_is_not_called_up(tab, server, upstream):
    """It ends the server, so it comes last."""
    tab.click("#use-schema")
    tab.type("#schema", json.dumps({"type": "string", "minLength": 4 * CONTEXT}))
    tab.type("#prompt", "Go on and on", enter=True)
    tab.shows(".route .tag")
    [name] = tab.texts(".route .tag")
    supervisor = psutil.Process(server.process.pid)
    supervisor.suspend()  # or the engine could be back between two polls
    server.workers()[name].kill()
    tab.shows(".route .lost", name)
    tab.shows(".engine .explanation")
    assert not tab.texts(".engine.served") and "cluster key" not in tab.run("document.body.innerText")
    tab.press("Escape")

    for process in [*supervisor.children(), supervisor]:
        process.kill()
    tab.shows("#offline", "cannot be reached")
    assert not tab.texts(".engine") and "up" not in tab.texts(".summary")[0]
    tab.type("#prompt", "Anyone?", enter=True)
    tab.shows(".problem", "could not be reached")
    with running("route", "--upstream", upstream.url, port=server.port):
        tab.shows("#model", "first")
        assert not tab.texts("#offline") and tab.texts(".summary")[0].startswith("1 of 1 up")
