"""The official SDK against the real default model."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.models import SMOLLM
from tests.support.openai_server import client_of, smollm_server

SPEC = Path(__file__).parents[3] / "shared/data/openai-responses.schema.json"
TOPICS = ["tides", "glass", "bees", "trains", "salt", "maps", "owls", "rivers"]


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]
    large: bool


@pytest.fixture(scope="module")
def client():
    with client_of(smollm_server()) as client:
        yield client


def ask(text, **fields):
    return {"model": SMOLLM, "messages": [{"role": "user", "content": text}], "temperature": 0} | fields


def test_it_answers_and_stops_by_itself(client):
    reply = client.chat.completions.create(**ask("What is the capital of France?", max_completion_tokens=60))
    (choice,) = reply.choices
    assert "Paris" in choice.message.content and "<|im_end|>" not in choice.message.content
    assert choice.finish_reason == "stop" and reply.system_fingerprint and reply._request_id


def test_sixteen_streams_at_once_equal_each_alone(client):
    def request(index):
        fields = {"temperature": index % 2, "seed": index, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
        return ask(f"Write {'a long ' * index}story about {TOPICS[index % 8]}.", **fields)

    def outcome(reply):
        return reply.choices[0].message.content, reply.choices[0].logprobs.content, reply.usage.completion_tokens

    def streamed(index):
        with client.chat.completions.stream(**request(index), stream_options={"include_usage": True}) as stream:
            return outcome(stream.until_done().current_completion_snapshot)

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(streamed, range(16)))
    assert together == [outcome(client.chat.completions.create(**request(index))) for index in range(16)]
    assert len({text for text, _, _ in together}) >= 8


def test_parse_and_stream_helpers_give_the_same_object(client):
    request = ask("Describe the capital of France.", response_format=Capital, max_tokens=60)
    parsed = client.chat.completions.parse(**request).choices[0].message.parsed
    with client.chat.completions.stream(**request) as stream:
        assert isinstance(parsed, Capital) and stream.get_final_completion().choices[0].message.parsed == parsed
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**request | {"max_tokens": 2})


def test_spellings_of_one_conversation_give_one_prompt(client):
    def prompt_ids(*messages):
        request = ask("", messages=messages, max_tokens=1, extra_body={"return_token_ids": True})
        return client.chat.completions.create(**request).prompt_token_ids

    reply = client.chat.completions.create(**ask("Hi", max_tokens=3)).choices[0].message
    parts = [{"type": "text", "text": "Be brief."}, {"type": "text", "text": "Be kind."}]
    plain = [{"role": "system", "content": "Be brief.\nBe kind."}, {"role": "assistant", "content": reply.content}]
    assert prompt_ids({"role": "developer", "content": parts}, reply.model_dump()) == prompt_ids(*plain)


def test_errors_are_the_sdks_own(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**ask("word " * 3000), stream=True)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")
    with pytest.raises(openai.NotFoundError, match=SMOLLM):
        client.chat.completions.create(**ask("Hi", model="gpt-4o"))


@pytest.mark.skipif(not SPEC.exists(), reason="OpenAI's reply schemas are not at hand")
def test_replies_match_openais_schemas():
    server, spec = smollm_server(), json.loads(SPEC.read_text())

    def check(value, name):
        jsonschema.Draft202012Validator({**spec, "$ref": f"#/$defs/{name}"}).validate(value)

    check(server.call("/v1/models")[1], "ListModelsResponse")
    check(server.call("/v1/completions", b"{")[1], "ErrorResponse")
    check(server.call("/v1/completions", {"prompt": "a", "logprobs": 2})[1], "CreateCompletionResponse")
    call = {"tools": [{"type": "function", "function": {"name": "now"}}], "tool_choice": "required"}
    for fields in ({"max_tokens": 4, "n": 2}, call | {"max_tokens": 30}):
        chat = ask("Hi", logprobs=True, top_logprobs=2, **fields)
        check(server.call("/v1/chat/completions", chat)[1], "CreateChatCompletionResponse")
        _, stream = server.call(
            "/v1/chat/completions", chat | {"stream": True, "stream_options": {"include_usage": True}}
        )
        for event in stream.split("\n\n")[:-2]:
            check(json.loads(event[6:]), "CreateChatCompletionStreamResponse")


def test_the_manuals_example_runs(capsys):
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    code = page.split("```python\n")[1].split("```")[0]
    exec(code.replace("http://127.0.0.1:8000", smollm_server().url), {})
    assert len(capsys.readouterr().out.split()) >= 3
