"""The official SDK over the real front end, with engines' events in orders that real ones give only by chance."""

import asyncio
import json
import threading

import openai
import pytest

from baton.api.openai import llm_endpoints
from baton.frontend import Frontends, parse_defaults
from baton.request.errors import EngineLost, Overloaded, SetupError
from baton.request.events import Tokens
from baton.request.generation import GuideSource, Sampling
from baton.text.tokenizer import Tokenizer
from tests.api.harness import ScriptedRouter, says, serving, started
from tests.support.models import EOS_ID, tiny_llama

HELLO = {"model": "a", "messages": [{"role": "user", "content": "Hello"}]}
TOOLS = [{"type": "function", "function": {"name": name, "strict": True}} for name in ("first", "second")]
tokenizer = Tokenizer.load(tiny_llama())


@pytest.fixture(scope="module")
def router():
    router = ScriptedRouter("a", "org/b")
    files = router.models["a"].files
    files["chat_template.jinja"] = "{# knows <think> #}" + files["chat_template.jinja"]
    return router


@pytest.fixture(scope="module")
def frontends(router):
    return Frontends(router, parse_defaults('{"temperature": 0.5, "top_k": 7, "max_tokens": 1000}'))


@pytest.fixture(scope="module")
def site(frontends):
    with serving(llm_endpoints(frontends)) as site:
        yield site


@pytest.fixture(scope="module")
def client(site):
    with site.client() as client:
        yield client


def streamed(client, **fields):
    with client.chat.completions.stream(**HELLO, stream_options={"include_usage": True}, **fields) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("seed", range(4))
def test_reasoning_text_and_calls_are_the_same_streamed_or_not(router, client, seed):
    calls = [("first", '{"q": "}🦩"}'), ("second", "{}")]
    spelled = "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {text}}}\n</tool_call>' for name, text in calls)
    router.script = says(f"<think>\nHm, 鱻.\n</think>\n\nLet me see.\n{spelled}", seed)
    for reply in (client.chat.completions.create(**HELLO, tools=TOOLS, n=3), streamed(client, tools=TOOLS, n=3)):
        assert [choice.index for choice in reply.choices] == [0, 1, 2]
        for choice in reply.choices:
            message = choice.message
            assert (message.reasoning, message.reasoning_content) == ("Hm, 鱻.", "Hm, 鱻.")
            assert (message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
            assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == calls
        assert len({call.id for choice in reply.choices for call in choice.message.tool_calls}) == 6


@pytest.mark.parametrize("seed", range(4))
def test_a_stop_string_cuts_everything_at_its_token_and_cancels_the_rest(router, client, seed):
    text = "one, two, three, four, five and so on. " * 9
    ids = tokenizer.encode(text)
    kept = next(count for count in range(len(ids)) if "ee, fo" in tokenizer.decode(ids[:count]))
    router.script = says(text, seed)
    fields = {"stop": ["ee, fo", "never", ""], "logprobs": True, "extra_body": {"return_token_ids": True}}
    for ask in (lambda: client.chat.completions.create(**HELLO, **fields), lambda: streamed(client, **fields)):
        reply = ask()
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == ("one, two, thr", "stop")
        assert len(choice.logprobs.content) == reply.usage.completion_tokens == kept
        assert router.generations[-1].closed
    assert client.chat.completions.create(**HELLO, **fields).choices[0].token_ids == ids[:kept]


def test_a_stop_string_in_one_choice_frees_it_while_the_others_go_on(router, client):
    async def script(requests):
        yield [*map(started, requests), Tokens(requests[0].id, tokenizer.encode("a."))]
        assert router.generations[-1].cancelled == [requests[0].id]
        yield [Tokens(requests[0].id, tokenizer.encode("late")), Tokens(requests[1].id, [EOS_ID], None, "stop")]

    router.script = script
    reply = client.completions.create(model="a", prompt="x", n=2, stop=".")
    assert [choice.text for choice in reply.choices] == ["a", ""]


def test_logprob_bytes_spell_the_text_when_tokens_split_characters(router, client):
    router.script = says("🦩 鱻", finish="length")
    entries = client.chat.completions.create(**HELLO, logprobs=True).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "🦩 鱻"
    assert entries[0].token.startswith("bytes:\\xf0")


def test_no_character_that_ends_a_line_somewhere_is_sent_raw(router, site):
    text = "a\u2028b\u2029c\x85d\re\n\nf\x0b\x0c\x1cg"
    router.script = says(text)
    lines = site.send("POST", "/v1/completions", {"model": "a", "prompt": "x", "stream": True}).data.decode()
    *events, done = filter(None, lines.splitlines())
    assert "".join(json.loads(event[6:])["choices"][0]["text"] for event in events) == text and done == "data: [DONE]"


def test_an_error_in_mid_stream_makes_the_sdk_raise(router, client):
    async def script(requests):
        yield [started(requests[0]), Tokens(requests[0].id, tokenizer.encode("Hello"))]
        raise EngineLost("engine-0 died")

    router.script = script
    text = ""
    with pytest.raises(openai.APIError, match="engine-0 died"):
        for chunk in client.chat.completions.create(**HELLO, stream=True):
            text += chunk.choices[0].delta.content
    assert text == "Hello"
    with pytest.raises(openai.InternalServerError, match="engine-0 died"):
        client.chat.completions.create(**HELLO)


def test_a_full_queue_is_a_429_also_for_a_stream(router, client):
    async def script(requests):
        raise Overloaded("the queue is full")
        yield

    router.script = script
    with pytest.raises(openai.RateLimitError) as caught:
        client.chat.completions.create(**HELLO, stream=True)
    assert caught.value.response.headers["retry-after"] == "1"


def test_a_move_shows_only_in_the_fingerprint_and_the_engines(router, client):
    async def script(requests):
        (request,) = requests
        yield [started(request, "old"), Tokens(request.id, tokenizer.encode("Hello"))]
        router.generations[-1].engines.append("engine-1")
        yield [started(request, "new"), Tokens(request.id, tokenizer.encode(" world"), None, "length")]

    router.script = script
    stream = client.completions.create(model="a", prompt="Say: ", echo=True, stream=True)
    chunks = list(stream)
    told = [(chunk.choices[0].text, chunk.system_fingerprint) for chunk in chunks]
    assert told == [("Say: ", "old"), ("Hello", "old"), (" world", "new")]
    assert (stream.response.headers["x-baton-engine"], chunks[-1].engines) == ("engine-0", ["engine-0", "engine-1"])


def test_requests_go_by_model_name(router, client, site):
    router.script = says("")
    assert [model.id for model in client.models.list()] == ["a", "org/b"]
    assert client.models.retrieve("org/b").id == "org/b"
    assert site.send("POST", "/v1/engines/org/b/completions", {"prompt": "x"}).json["model"] == "org/b"
    assert router.generations[-1].requests[0].model == "org/b"
    assert site.send("POST", "/v1/completions", {"prompt": "x"}).error["param"] == "model"
    with pytest.raises(openai.NotFoundError, match="`a`, `org/b`"):
        client.completions.create(model="c", prompt="x")


def test_server_defaults_fill_only_what_is_absent(router, client):
    router.script = says("")
    client.completions.create(model="a", prompt=[5] * 100, seed=-2, temperature=None, top_p=0.25)
    (request,) = router.generations[-1].requests
    assert request.sampling == Sampling(seed=2**63 - 2, temperature=0.5, top_k=7, top_p=0.25)
    assert request.max_tokens == 924  # a default gives way to the context
    client.completions.create(model="a", prompt="x", seed=0, temperature=0, max_tokens=3, extra_body={"top_k": -1})
    (request,) = router.generations[-1].requests
    assert (request.sampling, request.max_tokens) == (Sampling(temperature=0), 3)


@pytest.mark.parametrize("text", ["{temperature: 1}", "[]", '{"temprature": 1}', '{"top_p": 2}', '{"top_k": "a"}'])
def test_bad_server_defaults_stop_the_command(text):
    with pytest.raises(SetupError, match="--sampling-defaults"):
        parse_defaults(text)


SCHEMA = {"type": "object", "properties": {"z": {}, "a": {}}}


@pytest.mark.parametrize(
    ("fields", "kind", "text"),
    [
        ({"response_format": {"type": "json_object"}}, "json_schema", '{"type": "object"}'),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "json_schema", json.dumps(SCHEMA)),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {}}}}, "json_schema", "{}"),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, "json_schema", json.dumps(SCHEMA)),
        ({"structured_outputs": {"json_object": True}}, "json_schema", '{"type": "object"}'),
        ({"structured_outputs": {"regex": "a+"}, "response_format": {"type": "text"}}, "regex", "a+"),
        ({"structured_outputs": {"choice": ["1", "é"]}}, "choice", '["1", "é"]'),
        ({"structured_outputs": {"grammar": "start: /a/"}}, "grammar", "start: /a/"),
        ({"guided_json": json.dumps(SCHEMA)}, "json_schema", json.dumps(SCHEMA)),
        ({"guided_regex": "null"}, "regex", "null"),
        ({"guided_choice": ["a"]}, "choice", '["a"]'),
        ({"guided_grammar": "start: /a/"}, "grammar", "start: /a/"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "grammar", 'root ::= "a"'),
        ({"json_schema": SCHEMA, "grammar": ""}, "json_schema", json.dumps(SCHEMA)),
    ],
)
def test_every_spelling_of_a_guide_reaches_the_engine(router, site, fields, kind, text):
    router.script = says("")
    for path, body in (("/v1/completions", {"prompt": "x"}), ("/v1/chat/completions", HELLO)):
        assert site.send("POST", path, body | fields | {"model": "org/b"}).status == 200
        assert router.generations[-1].requests[0].guide == GuideSource(kind, text)


def test_a_long_prompt_does_not_hold_up_other_requests(router, frontends, client, monkeypatch):
    """Its tokenizing is made to last until another request has been answered."""
    router.script = says("Hello")
    client.chat.completions.create(**HELLO)
    frontend, entered, answered = asyncio.run(frontends.get("a")), threading.Event(), threading.Event()
    encode = frontend.tokenizer.encode

    def slow_encode(text, add_special_tokens):
        if len(text) > 2000:
            entered.set()
            assert answered.wait(60)
        return encode(text, add_special_tokens)

    monkeypatch.setattr(frontend.tokenizer, "encode", slow_encode)
    long_chat = {"model": "a", "messages": [{"role": "user", "content": " assistant" * 300}]}
    (thread := threading.Thread(target=client.chat.completions.create, kwargs=long_chat)).start()
    assert entered.wait(60)
    assert client.chat.completions.create(**HELLO, timeout=30).choices[0].message.content == "Hello"
    answered.set()
    thread.join()
