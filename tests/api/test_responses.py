"""/v1/responses under OpenAI's SDK, which checks every reply and event against its types."""

import asyncio
import json
import shutil

import openai
import psutil
import pydantic
import pytest

from baton.api import dialect
from baton.api.openai.responses import store
from baton.api.openai.responses.store import ResponseStore
from baton.request.errors import EngineLost, Overloaded
from baton.request.events import Tokens
from baton.request.generation import GuideSource
from tests.api.harness import says, spelled, started

WEATHER = {"type": "function", "name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
FILES = {"type": "namespace", "name": "mcp__fs", "description": "", "tools": [{"type": "function", "name": "read"}]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {"type": "string"}}}}
TOOLS = [WEATHER, {"type": "web_search"}, FILES]


@pytest.fixture(scope="module")
def client(site):
    with site.client(strict=True) as client:
        yield client


def events_of(client, **fields):
    events = list(client.responses.create(model="a", stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def plain(response):
    return [item.model_dump(exclude={"id", "call_id"}, exclude_none=True) for item in response.output]


@pytest.mark.parametrize("seed", range(3))
def test_reasoning_text_and_calls_are_the_same_streamed_or_not(router, client, seed):
    calls = spelled(("weather", '{"city": "}🦩"}'), ("mcp__fs__read", "{}"))
    router.script = says(f"<think>\nHm, 鱻.\n</think>\n\nLet me see.\n{calls}", seed)
    whole = client.responses.create(model="a", input="Hi", tools=TOOLS)
    thought, message, weather, read = whole.output
    assert (thought.content[0].text, whole.output_text, whole.status) == ("Hm, 鱻.", "Let me see.", "completed")
    assert (weather.name, weather.arguments, read.namespace, read.name) == (
        "weather",
        '{"city": "}🦩"}',
        "mcp__fs",
        "read",
    )
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < 30
    assert "web_search" not in router.last_prompt() and message.role == "assistant"

    events = events_of(client, input="Hi", tools=TOOLS)
    final = events[-1].response
    assert plain(final) == plain(whole) and final.usage == whole.usage
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    pieces = [[e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id] for item in final.output]
    assert list(map("".join, pieces)) == ["Hm, 鱻.", "Let me see.", weather.arguments, "{}"]
    with client.responses.stream(model="a", input="Hi", tools=[WEATHER, FILES]) as stream:
        assert stream.get_final_response().output_text == "Let me see."


def test_a_history_is_the_same_sent_whole_by_reference_or_by_the_previous_id(router, client):
    router.script = says(f"<think>\nHm.\n</think>\n\nWait.\n{spelled(('mcp__fs__read', '{}'))}")
    question = {"role": "user", "content": "Hi"}
    first = client.responses.create(model="a", input=[question], tools=TOOLS, instructions="Only now.")
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "sunny"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    prompts = []
    for fields in (
        {"input": [question, *first.output, result]},
        {"input": [question, *references, result]},
        {"input": [result], "previous_response_id": first.id},
    ):
        second = client.responses.create(model="a", tools=TOOLS, **fields)
        prompts.append(router.last_prompt())
    assert len(set(prompts)) == 1 and "Only now" not in prompts[0]
    assert f"Wait.\n{spelled(('mcp__fs__read', '{}'))}<|im_end|>" in prompts[0] and "sunny" in prompts[0]
    client.responses.delete(first.id)
    client.responses.create(model="a", tools=TOOLS, input="More", previous_response_id=second.id)
    assert router.last_prompt().startswith(prompts[0])


def test_a_stored_response_belongs_to_its_key(router, site, client):
    router.script = says("Hello")
    response = events_of(client, input="Hi", metadata={"a": "b"})[-1].response
    other = site.client("other")
    for attempt in (other.responses.retrieve, other.responses.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(response.id)
    with pytest.raises(openai.NotFoundError):
        other.responses.create(model="a", input=[{"id": response.output[0].id}])
    with pytest.raises(openai.BadRequestError) as caught:
        other.responses.create(model="a", input="x", previous_response_id=response.id)
    assert caught.value.code == "previous_response_not_found"
    assert client.responses.retrieve(response.id) == response
    client.responses.delete(response.id)
    for name in (response.id, client.responses.create(model="a", input="Hi", store=False).id):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(name)


def test_api_workers_share_the_store(tiny):
    names = []
    for frozen in ("api-0", "api-1"):  # so that the other one answers
        (worker := tiny.workers()[frozen]).suspend()
        try:
            tiny.wait_until(lambda worker=worker: worker.status() == psutil.STATUS_STOPPED)
            body = {"input": "Hi", "max_output_tokens": 2, "previous_response_id": names[0] if names else None}
            status, reply = tiny.call("/v1/responses", body)
            assert status == 200
            names.append(reply["id"])
        finally:
            worker.resume()


async def test_the_store_is_bounded_at_the_cost_of_whoever_holds_most(monkeypatch):
    monkeypatch.setattr(store, "MAX_RESPONSES", 5)
    monkeypatch.setattr(store, "MAX_BYTES", 4000)
    responses = ResponseStore(None)

    async def kept(client, count, size):
        for number in range(count):
            await responses.put(client, [{"text": "x" * size}], {"id": f"{client}{number}", "output": []})
        return [number for number in range(count) if await responses.response(client, f"{client}{number}")]

    assert await kept("quiet", 1, 10) == [0]
    assert await kept("large", 9, 900) == [5, 6, 7, 8]
    assert await kept("huge", 1, 1001) == []
    assert await kept("many", 9, 10) == [6, 7, 8]
    assert await responses.history("quiet", "quiet0") == [{"text": "x" * 10}]


async def test_without_its_folder_the_store_loses_no_reply_and_comes_back(tmp_path):
    first, second, response = ResponseStore(tmp_path), ResponseStore(tmp_path), {"id": "a", "output": []}
    assert await first.put("", [], response)
    shutil.rmtree(tmp_path)
    assert not await first.put("", [], response)
    tmp_path.mkdir()
    assert await second.put("", [], response) and json.loads(await first.response("", "a")) == response


def test_a_client_side_tool_search_adds_tools(router, client):
    router.script = says(spelled(("tool_search", '{"query": "files"}')))
    (call,) = events_of(client, input="Hi", tools=[SEARCH])[-1].response.output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "files"})
    router.script = says(spelled(("mcp__fs__read", "{}")))
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [FILES]}
    history = [{"role": "user", "content": "Hi"}, call, found]
    assert client.responses.create(model="a", input=history, tools=[SEARCH]).output[0].name == "read"


def test_structured_output(router, client):
    class City(pydantic.BaseModel):
        name: str

    router.script = says('{"name": "Paris"}')
    response = client.responses.parse(model="a", input="Hi", text_format=City, reasoning={"effort": "low"})
    (part,) = router.generations[-1].requests[0].guide.parts
    assert response.output_parsed == City(name="Paris") and json.loads(part.text)["required"] == ["name"]
    client.responses.create(model="a", input="Hi", text={"format": {"type": "json_object"}})
    assert router.generations[-1].requests[0].guide.parts == (GuideSource("json_schema", '{"type": "object"}'),)


@pytest.mark.parametrize("seed", range(3))
def test_logprobs_are_those_of_the_texts_tokens(router, client, seed):
    router.script = says(f"<think>\nthink 🦩\n</think>\n\nthink 🦩 鱻\n{spelled(('weather', '{}'))}", seed)
    fields = {"input": "Hi", "tools": [WEATHER], "include": ["message.output_text.logprobs"], "top_logprobs": 1}
    scores = client.responses.create(model="a", **fields).output[1].content[0].logprobs
    assert b"".join(bytes(score.bytes) for score in scores).decode() == "think 🦩 鱻"
    deltas = [event for event in events_of(client, **fields) if event.type == "response.output_text.delta"]
    assert [score.token for event in deltas for score in event.logprobs] == [score.token for score in scores]


def test_a_cut_reply_is_incomplete(router, client):
    router.script = says(spelled(("weather", '{"city": "Par'))[:-14], finish="length")
    last = events_of(client, input="Hi", tools=[WEATHER], max_output_tokens=10**6)[-1]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert [item.status for item in last.response.output] == ["incomplete"]


def test_a_slow_prompt_shows_signs_of_life_and_a_late_error_is_raised(router, site, client, monkeypatch):
    monkeypatch.setattr(dialect, "PING_SECONDS", 0.01)

    async def script(requests):
        await asyncio.sleep(0.1)
        yield [started(requests[0]), Tokens(requests[0].id, [100])]
        raise EngineLost("engine-0 died")

    router.script = script
    kinds = []
    with pytest.raises(openai.APIError, match="engine-0 died"):
        for event in client.responses.create(model="a", input="Hi", stream=True):
            kinds.append(event.type)
    assert kinds[:3] == ["response.created", "response.in_progress", "response.in_progress"]
    data = site.send("POST", "/v1/responses", {"input": "Hi", "stream": True}, x_api_key="none").data
    assert json.loads(data.rpartition(b"data: ")[2])["response"]["status"] == "failed"
    assert router.generations[-1].closed


def test_a_full_queue_is_a_429_also_for_a_stream(router, client):
    async def script(requests):
        raise Overloaded("the queue is full")
        yield

    router.script = script
    with pytest.raises(openai.RateLimitError):
        client.responses.create(model="a", input="Hi", stream=True)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": []}, "input", "at least one"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input[0]", "`role`"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]", "images"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0]", "`call_id`"),
        ({"input": [{"type": "compaction"}]}, "input[0]", "not supported"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0]", '"name"'),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "required"),
        ({"background": True}, "background", "`stream`"),
        ({"tool_choice": "always"}, "tool_choice", "required"),
    ],
)
def test_a_refusal_names_the_field(site, fields, param, words):
    reply = site.send("POST", "/v1/responses", {"input": "Hi"} | fields, x_api_key="none")
    assert (reply.status, reply.error["param"]) == (400, param) and words in reply.error["message"]
