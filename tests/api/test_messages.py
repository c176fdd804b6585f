"""/v1/messages under Anthropic's SDK, which checks every reply and event against its types."""

import asyncio
import json

import anthropic
import pytest

from baton.api import dialect
from baton.request.errors import EngineLost
from baton.request.events import Tokens
from tests.api.harness import says, spelled, started

HI = [{"role": "user", "content": "Hi"}]
ASK = {"model": "a", "max_tokens": 500, "messages": HI}
WEATHER = {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [WEATHER, {"type": "web_search_20250305", "name": "web_search"}]


@pytest.fixture(scope="module")
def client(site):
    with site.anthropic() as client:
        yield client


def both_ways(client, **fields):
    yield client.messages.create(**ASK | fields)
    with client.messages.stream(**ASK | fields) as stream:
        yield stream.get_final_message()


@pytest.mark.parametrize("seed", range(3))
def test_thinking_text_and_calls_are_the_same_streamed_or_not(router, client, seed):
    calls = spelled(("weather", '{"city": "}🦩"}'), ("weather", "{}"))
    router.script = says(f"<think>\nHm, 鱻.\n</think>\n\nLet me see.\n{calls}", seed)
    for reply in both_ways(client, tools=TOOLS, thinking={"type": "adaptive"}):
        thought, text, first, second = reply.content
        assert (thought.thinking, text.text, reply.stop_reason) == ("Hm, 鱻.", "Let me see.", "tool_use")
        assert (first.name, first.input, second.input) == ("weather", {"city": "}🦩"}, {}) and thought.signature
        assert reply.usage.input_tokens == len(router.generations[-1].requests[0].prompt)
    assert "web_search" not in router.last_prompt()


def test_each_end_has_its_reason(router, client):
    router.script = says("one, two, three")
    for reply in both_ways(client, stop_sequences=["x", ", th"]):
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one, two", "stop_sequence", ", th")
    router.script = says("")
    for reply in both_ways(client):
        assert (reply.content[0].text, reply.stop_reason, reply.usage.output_tokens) == ("", "end_turn", 1)
    router.script = says(spelled(("weather", '{"city": "Par'))[:-14], finish="length")
    for reply in both_ways(client, tools=TOOLS):
        assert (reply.content[0].input, reply.stop_reason) == ({}, "max_tokens")


def test_max_tokens_is_a_ceiling_and_a_long_prompt_is_counted_but_refused(router, client):
    router.script = says("Hello")
    client.messages.create(**ASK | {"max_tokens": 20_000})
    (request,) = router.generations[-1].requests
    assert request.max_tokens == 4096 - len(request.prompt)
    assert client.messages.count_tokens(model="a", messages=HI).input_tokens == len(request.prompt)
    long = [{"role": "user", "content": "x" * 5000}]
    count = client.messages.count_tokens(model="a", messages=long).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 4096 maximum"):
        client.messages.create(**ASK | {"messages": long})


def test_an_agents_next_turn_begins_with_its_last(router, client):
    """In the shapes that Claude Code sends."""

    def ask(messages, billing):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: {billing}"}, {"type": "text", "text": "Act."}]
        more = {"context_management": {"edits": []}, "output_config": {"effort": "high"}, "not_yet_invented": [1]}
        return client.beta.messages.create(**ASK | {"messages": messages}, system=system, tools=TOOLS, extra_body=more)

    said = f"Wait.\n{spelled(('weather', '{}'))}"
    router.script = says(said)
    history = [*HI, {"role": "system", "content": [{"type": "text", "text": "It is Monday."}]}]
    first, before = ask(history, "one"), router.last_prompt()
    result = {"type": "tool_result", "tool_use_id": first.content[1].id, "content": [{"type": "text", "text": "Sun"}]}
    history += [
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, *first.content]},
        {"role": "user", "content": [result, {"type": "text", "text": "And?", "cache_control": {"type": "ephemeral"}}]},
        {"role": "system", "content": "It is Tuesday."},
    ]
    ask(history, "two")
    after = router.last_prompt()
    assert after.startswith(before + said) and "billing" not in after
    assert after.index("Sun") < after.index("And?") < after.index("Tuesday")


def test_a_deferred_tool_is_offered_once_it_is_referred_to(router, client):
    router.script = says("Hello")
    tools = [WEATHER, WEATHER | {"name": "secret_sauce", "description": "Deferred.", "defer_loading": True}]
    client.messages.create(**ASK, tools=tools)
    assert "secret_sauce" not in router.last_prompt()
    found = [{"type": "tool_reference", "tool_name": "secret_sauce"}]
    history = [
        *HI,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": found}]},
    ]
    client.messages.create(**ASK | {"messages": history}, tools=tools)
    assert "Deferred." in router.last_prompt()


def test_a_last_assistant_message_is_continued(router, client):
    router.script = says("Hello")
    for prefill, end in (("Well,", "assistant\nWell,"), ("", "Hi<|im_end|>\n<|im_start|>assistant\n")):
        client.messages.create(**ASK | {"messages": [*HI, {"role": "assistant", "content": prefill}]})
        assert router.last_prompt().endswith(end)


def test_pings_come_while_the_prompt_is_read_and_a_late_error_is_raised(router, site, client, monkeypatch):
    monkeypatch.setattr(dialect, "PING_SECONDS", 0.01)

    async def script(requests):
        await asyncio.sleep(0.1)
        yield [started(requests[0]), Tokens(requests[0].id, [100])]
        raise EngineLost("engine-0 died")

    router.script = script
    lines = site.send("POST", "/v1/messages", ASK | {"stream": True}, x_api_key="none").data.decode().splitlines()
    kinds = [line[7:] for line in lines if line.startswith("event: ")]
    assert kinds[:2] == ["message_start", "ping"] and kinds[-1] == "error"
    assert kinds == [json.loads(line[6:])["type"] for line in lines if line.startswith("data: ")]
    with pytest.raises(anthropic.APIStatusError, match="engine-0 died"):
        list(client.messages.create(**ASK, stream=True))


@pytest.mark.parametrize(
    ("key", "fields", "kind", "words"),
    [
        ("wrong", {}, "authentication_error", "key is wrong"),
        ("none", {"model": "b"}, "not_found_error", "`a`"),
        ("none", {"messages": []}, "invalid_request_error", "at least one"),
        ("none", {"tools": [{"input_schema": {}}]}, "invalid_request_error", "`tools[0].name`"),
        ("none", {"system": [{"type": "image"}]}, "invalid_request_error", "`system[0]` has the type 'image'"),
        ("none", {"system": [{"type": "text"}]}, "invalid_request_error", "a string in `text`"),
    ],
)
def test_errors_have_anthropics_shape(site, key, fields, kind, words):
    with pytest.raises(anthropic.APIStatusError) as caught:
        site.anthropic(key).messages.create(**ASK | fields)
    body = caught.value.body
    assert (body["type"], body["error"]["type"]) == ("error", kind) and words in body["error"]["message"]
