"""What holds across the dialects, on a real server."""

import copy
import json
import random
import re

import pytest

from tests.api.harness import says
from tests.support.openai_server import client_of

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
ARGUMENTS = '{"city": "Zürich"}'
FUNCTION = {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}
ONE_CONVERSATION = {
    CHAT: {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
            {
                "role": "assistant",
                "content": "Wait.",
                "reasoning_content": "Hm.",
                "tool_calls": [
                    {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
                ],
            },
            {"role": "tool", "tool_call_id": "1", "content": "Sun"},
            {"role": "user", "content": "And?"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "max_tokens": 24,
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "1", "name": "weather", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "1", "output": "Sun"},
            {"role": "user", "content": "And?"},
        ],
        "tools": [{"type": "function", "strict": False, **FUNCTION}],
        "max_output_tokens": 24,
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": "Hello"},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": ""},
                    {"type": "text", "text": "Wait."},
                    {"type": "tool_use", "id": "1", "name": "weather", "input": json.loads(ARGUMENTS)},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "1", "content": "Sun"},
                    {"type": "text", "text": "And?"},
                ],
            },
        ],
        "tools": [{"name": "weather", "description": "Look it up.", "input_schema": SCHEMA}],
        "max_tokens": 24,
    },
}
MORE_TO_MUTATE = {
    CHAT: {"reasoning_effort": "low", "prompt_logprobs": 1, "cache_salt": "a", "priority": 1, "user": "b"},
    RESPONSES: {
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]},
            {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}},
            {"type": "tool_search", "execution": "client"},
        ],
        "input": [
            *ONE_CONVERSATION[RESPONSES]["input"],
            {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "a", "namespace": "n"},
            {"type": "custom_tool_call_output", "call_id": "2", "output": [{"type": "input_text", "text": "b"}]},
            {"type": "tool_search_call", "call_id": "3", "arguments": {}},
            {"type": "tool_search_output", "call_id": "3", "tools": [{"type": "function", "name": "g"}]},
        ],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "c"}]},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 1,
        "previous_response_id": None,
        "metadata": {"a": "b"},
    },
    MESSAGES: {
        "system": [
            {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "a"}]}},
            {
                "type": "search_result",
                "title": "a",
                "source": "b",
                "content": [{"type": "tool_reference", "tool_name": "c"}],
            },
        ],
        "tool_choice": {"type": "auto", "name": "weather", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled"},
        "output_config": {"effort": "low", "format": {"schema": SCHEMA}},
        "stop_sequences": ["z"],
        "metadata": {"user_id": "a"},
    },
}
ODD = [None, True, -1, 0, 1e300, 2**64, "", "\0", "\ud800", "text", [], [None], [[]], [{}], {}, {"type": []}, {"id": 0}]


def mutations(body, count, seed=0):
    """Each has one value replaced or removed."""
    draw = random.Random(seed)
    for _ in range(count):
        mutated = node = json.loads(json.dumps(body))
        while True:
            key = draw.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], dict | list)) or draw.random() < 0.15:
                break
            node = node[key]
        node[key] = copy.deepcopy(draw.choice(ODD))
        if draw.random() < 0.15:
            del node[key]
        yield mutated


def test_one_conversation_is_one_request(router, site):
    router.script = says("Hello")
    requests = []
    for path, body in ONE_CONVERSATION.items():
        assert site.send("POST", path, body | {"seed": 7, "top_k": 9, "priority": 2}, x_api_key="other").status == 200
        (request,) = router.generations[-1].requests
        requests.append({name: getattr(request, name) for name in request.__struct_fields__ if name != "id"})
    assert requests[0] == requests[1] == requests[2] and requests[0]["client"] == "other"
    site.send("POST", CHAT, ONE_CONVERSATION[CHAT], x_api_key="none")
    assert router.generations[-1].requests[0].cache_salt not in ("", requests[0]["cache_salt"])


def test_one_conversation_and_seed_give_one_reply_and_share_their_prefix(tiny):
    chat, response, message = (tiny.call(path, body | {"seed": 7})[1] for path, body in ONE_CONVERSATION.items())
    text = chat["choices"][0]["message"]["content"]
    assert text and response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == text
    usage = message["usage"]
    assert usage["input_tokens"] + usage["cache_read_input_tokens"] == chat["usage"]["prompt_tokens"]
    assert usage["input_tokens"] <= 32 < usage["cache_read_input_tokens"]


def test_a_custom_tools_grammar_holds_even_a_random_model(tiny):
    grammar, ask = {"syntax": "lark", "definition": 'start: "go " /[0-9]{3}/'}, {"seed": 1, "tool_choice": "required"}
    ask |= {"parallel_tool_calls": False, "messages": [{"role": "user", "content": "Go"}], "input": "Go"}
    tool = {"type": "custom", "name": "move", "format": {"type": "grammar", **grammar}}
    with client_of(tiny) as client:
        events = list(client.responses.create(model="tiny", tools=[tool], stream=True, extra_body=ask))
    (call,) = events[-1].response.output
    assert (call.type, call.name) == ("custom_tool_call", "move") and re.fullmatch("go [0-9]{3}", call.input)
    assert "".join(e.delta for e in events if e.type == "response.custom_tool_call_input.delta") == call.input
    tool = {"type": "custom", "custom": {"name": "move", "format": {"type": "grammar", "grammar": grammar}}}
    (in_chat,) = tiny.call(CHAT, ask | {"tools": [tool]})[1]["choices"][0]["message"]["tool_calls"]
    assert (in_chat["type"], in_chat["custom"]) == ("custom", {"name": "move", "input": call.input})


@pytest.mark.parametrize("path", ONE_CONVERSATION)
def test_no_mutation_of_a_body_is_a_server_error(router, site, path):
    router.script = says("Hello")
    body, statuses = ONE_CONVERSATION[path] | MORE_TO_MUTATE[path] | {"stream": False}, set()
    assert site.send("POST", path, body, x_api_key="none").status == 200
    for mutated in mutations(body, 300):
        reply = site.send("POST", path, mutated, x_api_key="none")
        assert reply.status in (200, 400, 404), (mutated, reply.data)
        statuses.add(reply.status)
    assert statuses >= {200, 400}
