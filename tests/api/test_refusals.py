"""Bad input gets a 400 that names the field and the limit, before any stream byte, and disturbs nobody."""

import json
import random

import pytest

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
GOOD = {CHAT: {"messages": [{"role": "user", "content": "Hello"}]}, TEXT: {"prompt": "Hello"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def user(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


def called(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": value}}}


EITHER = [
    ({"temperature": -0.1}, "temperature", "from 0 to 2, not -0.1"),
    ({"temperature": "nan"}, "temperature", "from 0 to 2"),
    ({"temperature": "hot"}, "temperature", "float"),
    ({"top_p": 1.5}, "top_p", "from 0 to 1"),
    ({"top_k": -2}, "top_k", "from -1"),
    ({"top_k": 10**30}, "top_k", "2147483647"),
    ({"min_p": 2}, "min_p", "from 0 to 1"),
    ({"presence_penalty": 3}, "presence_penalty", "from -2 to 2"),
    ({"frequency_penalty": -3}, "frequency_penalty", "from -2 to 2"),
    ({"repetition_penalty": 0}, "repetition_penalty", "from 0.01"),
    ({"seed": 2**64}, "seed", str(2**64 - 1)),
    ({"n": 0}, "n", "from 1 to 128"),
    ({"n": 10**9}, "n", "from 1 to 128"),
    ({"max_tokens": -2}, "max_tokens", "from -1"),
    ({"max_tokens": 2048}, "max_tokens", "maximum context length is 2048"),
    ({"max_completion_tokens": -2}, "max_completion_tokens", "from -1"),
    ({"stop": ["a"] * 33}, "stop", "limit is 32"),
    ({"stop": "a" * 257}, "stop", "limit is 256"),
    ({"stop": [1]}, "stop[0]", "str"),
    ({"stop_token_ids": [500]}, "stop_token_ids", "from 0 to 499"),
    ({"logit_bias": {"505": 1}}, "logit_bias", "505"),  # in the padded output layer, but not in the tokenizer
    ({"logit_bias": {"-1": 1}}, "logit_bias", "-1"),
    ({"logit_bias": {"a": 1}}, "logit_bias", "int"),
    ({"logit_bias": {"5": 101}}, "logit_bias", "from -100 to 100"),
    ({"response_format": {"type": "xml"}}, "response_format.type", "xml"),
    ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "required"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "only one"),
    ({"structured_outputs": {"regex": "a", "structural_tag": "{}"}}, "structural_tag", "not supported"),
    ({"best_of": 3}, "best_of", "not supported"),
    ({"min_tokens": 3}, "min_tokens", "not supported"),
    ({"mirostat": 2}, "mirostat", "not supported"),
    ({"prompt_logprobs": 21}, "prompt_logprobs", "from 0 to 20"),
    ({"priority": 2**31}, "priority", "2147483647"),
    ({"cache_salt": 1}, "cache_salt", "str"),
    ({"modalities": ["text", "audio"]}, "modalities", "text only"),
    (schema({"type": "string", "pattern": "(ab"}), "", "(ab"),
]
CASES = [(path, *case) for case in EITHER for path in GOOD] + [
    (CHAT, {"messages": None}, "messages", "required"),
    (CHAT, {"messages": []}, "messages", "at least one"),
    (CHAT, {"messages": ["Hello"]}, "messages[0]", "object"),
    (CHAT, user("a", role="robot"), "messages[0].role", "assistant"),
    (CHAT, user(None), "messages[0].content", "required"),
    (CHAT, user(7), "messages[0].content", "string"),
    (CHAT, user(["a", IMAGE]), "messages[0].content[1]", "images"),
    (CHAT, user([{"type": "text"}]), "messages[0].content[0]", "text"),
    (CHAT, user("x" * 3000), "messages", "2048"),
    (CHAT, user("x" * 3_000_000), "messages", "2048"),
    (CHAT, {"messages": [called("[]" * 500_001)] * 2}, "messages", "limit is 2000000"),
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs", "from 0 to 20"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "`logprobs`"),
    (CHAT, {"functions": [{"name": "f"}]}, "functions", "`tools`"),
    (CHAT, {"tool_choice": "required"}, "tool_choice", "no tools"),
    (TEXT, {"prompt": None}, "prompt", "required"),
    (TEXT, {"prompt": ""}, "prompt", "empty"),
    (TEXT, {"prompt": []}, "prompt", "empty"),
    (TEXT, {"prompt": [[5], []]}, "prompt", "empty"),
    (TEXT, {"prompt": [5, "a"]}, "prompt", "mixes"),
    (TEXT, {"prompt": [5, 2**70]}, "prompt", "from 0 to 499"),
    (TEXT, {"prompt": [[5], [-1]]}, "prompt", "from 0 to 499"),
    (TEXT, {"prompt": [[5], [5] * 2049]}, "prompt", "2049 tokens"),
    (TEXT, {"prompt": ["a"] * 1025}, "prompt", "limit is 1024"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, "n", "limit is 1024"),
    (TEXT, {"prompt": [[5] * 2000] * 2, "n": 128, "echo": True, "logprobs": 20}, "prompt", "limit is 8000000"),
    (TEXT, {"logprobs": 21}, "logprobs", "from 0 to 20"),
    (TEXT, {"suffix": "}"}, "suffix", "not supported"),
]


@pytest.mark.parametrize(("path", "fields", "field", "words"), CASES, ids=lambda value: str(value)[-28:])
def test_a_refusal_names_the_field_and_the_limit(tiny, path, fields, field, words):
    for stream in (False, True):
        status, reply = tiny.call(path, GOOD[path] | fields | {"stream": stream})
        assert status == 400 and field in reply["error"]["message"] and words in reply["error"]["message"]


@pytest.mark.parametrize("path", GOOD)
def test_what_asks_for_nothing_is_accepted(tiny, path):
    body = GOOD[path] | {"temperature": 0, "max_tokens": 6}
    _, spec = tiny.call("/openapi.json")
    fields = spec["components"]["schemas"]["ChatBody" if path == CHAT else "CompletionBody"]["properties"]
    empty = {"stop": [], "tools": [], "suffix": "", "best_of": 1, "min_tokens": 0, "logit_bias": {}, "model": ""}
    unknown = {"user": "u", "store": False, "metadata": {"a": "b"}, "service_tier": "auto", "frobnicate": 1}
    replies = [tiny.call(path, extra | body) for extra in ({}, dict.fromkeys(fields), empty, unknown)]
    assert [(status, reply["choices"]) for status, reply in replies] == [(200, replies[0][1]["choices"])] * 4


def test_no_mutation_of_a_body_is_a_server_error_or_disturbs_a_stream(tiny):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    rich = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "b"},
            {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "c"},
            {"role": "tool", "tool_call_id": "1", "content": "d"},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {"properties": {}, "required": []}}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "chat_template_kwargs": {"messages": 1},
        "prompt": [[5, 6], "a"],
        "tokens": [5],
        "structured_outputs": {"choice": ["a"]},
        "stream_options": {"include_usage": True},
        "logit_bias": {"5": 1},
        "stop": ["a"],
        "best_of": 1,
        "modalities": ["text"],
        "logprobs": True,
        "seed": 1,
        "top_p": 0.5,
        "top_k": 5,
        "temperature": 1,
        "continue_final_message": False,
        "stream": False,
    }
    odd = [None, True, -1, 0, 1e-300, 1e300, 2**64, "", "\0", "\ud800", [], [None], [[]], {}, {"type": []}, {"": 0}]
    draw = random.Random(0)
    witness = GOOD[TEXT] | {"seed": 1, "max_tokens": 1000, "ignore_eos": True}
    with tiny.open(TEXT, witness | {"stream": True}) as stream:
        for _ in range(400):
            body = node = json.loads(json.dumps(rich))
            path = draw.choice([CHAT, CHAT, TEXT, "/tokenize", "/detokenize"])
            for unused in {TEXT: ["tools"], "/tokenize": ["prompt"]}.get(path, []):
                del body[unused]
            while True:
                key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
                if not (node[key] and isinstance(node[key], dict | list)) or draw.random() < 0.2:
                    break
                node = node[key]
            node[key] = draw.choice(odd)
            status, reply = tiny.call(path, body | {"max_tokens": 2})
            assert status in (200, 400), (path, body, reply)
        events = [json.loads(line[6:]) for line in stream if line.startswith(b"data: {")]
    assert "".join(event["choices"][0]["text"] for event in events) == tiny.call(TEXT, witness)[1]["choices"][0]["text"]
