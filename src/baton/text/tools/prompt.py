"""Turns a conversation with tools into one that the model's chat template can render."""

import contextlib
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from baton.request.errors import InvalidRequest
from baton.text.tools.formats import GENERIC, LLAMA3, MISTRAL, MISTRAL_ARGS, native_format
from baton.text.tools.use import ToolUse

Message = dict[str, Any]

GENERIC_PROMPT = """\
You can call these functions:
{functions}

To call one, reply in this form:
<tool_call>
{{"name": "function name", "arguments": {{"argument name": "value"}}}}
</tool_call>"""
# Without this line a small model repeats its call, and if results come in tags it repeats those.
AFTER_RESULTS = "If that is enough, answer my question in plain words."


def prepare_chat(
    template: str, messages: Sequence[Message], use: ToolUse | None
) -> tuple[list[Message], list[dict[str, Any]] | None]:
    """Returns the template's `messages` and `tools`. Messages are in OpenAI's shape, with content a string or None.

    Call it without tools too: the history may hold calls and results.
    """
    prepared = [_with_parsed_calls(message, f"messages[{index}]") for index, message in enumerate(messages)]
    native = native_format(template)
    if native is None:
        prepared = _as_plain_chat(prepared)
        return (_with_generic_prompt(template, prepared, use) if use and use.mode != "none" else prepared), None
    if native is LLAMA3:
        prepared = _one_call_a_turn(prepared)
    elif native in (MISTRAL, MISTRAL_ARGS):
        prepared = [_with_mistral_ids(message) for message in prepared]
    if use and "tool.parameters" in template:  # Hermes 2 and 3 fail on a function that has none
        return prepared, [_with_parameters(tool) for tool in use.tools]
    return prepared, use.tools if use else None


def _with_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool["function"]
    description, parameters = function.get("description") or "", function.get("parameters") or {"type": "object"}
    parameters = {**parameters, "properties": parameters.get("properties", {})}
    return {**tool, "function": {**function, "description": description, "parameters": parameters}}


def _with_parsed_calls(message: Message, param: str) -> Message:
    """Templates want arguments as objects, and take the mere key `tool_calls` to mean that there are some."""
    prepared = {key: value for key, value in message.items() if key != "tool_calls"}
    prepared["content"] = message.get("content") or ""
    if calls := message.get("tool_calls"):
        prepared["tool_calls"] = [_parsed(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return prepared


def _parsed(call: Any, param: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InvalidRequest(f"{param}.function must be an object with a name", param)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        # Agents send a cut call back with its error, so arguments that do not parse stay text.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "function": {**function, "arguments": arguments}}


def _as_plain_chat(messages: list[Message]) -> list[Message]:
    """Calls become assistant text and results become user text, with the two roles still taking turns."""
    plain: list[Message] = []
    names: dict[str, str] = {}  # by call id
    results: list[str] = []
    for position, message in enumerate(messages, start=1):
        following = messages[position]["role"] if position < len(messages) else None
        if message["role"] == "tool":
            name = names.get(str(message.get("tool_call_id")), "the call")
            results.append(f"Result of {name}: {message['content']}")
            if following in ("tool", "user"):
                continue
            message = {"role": "user", "content": AFTER_RESULTS}
        if results:
            message, results = {**message, "content": "\n".join([*results, message["content"]])}, []
        elif "tool_calls" in message:
            names |= {str(call.get("id")): call["function"]["name"] for call in message["tool_calls"]}
            calls = [(call["function"]["name"], _json(call["function"]["arguments"])) for call in message["tool_calls"]]
            message = {"role": message["role"], "content": f"{message['content']}\n{GENERIC.spell(calls)}".lstrip("\n")}
        plain.append(message)
    return plain


def _with_generic_prompt(template: str, messages: list[Message], use: ToolUse) -> list[Message]:
    described = [
        {key: value for key in ("name", "description", "parameters") if (value := tool["function"].get(key))}
        for tool in use.tools
    ]
    prompt = GENERIC_PROMPT.format(functions="\n".join(map(_json, described)))
    first, *rest = messages
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{prompt}"}, *rest]
    if "system" in template and not re.search(r"(?i)system [a-z ]*not supported", template):
        return [{"role": "system", "content": prompt}, *messages]
    return [{**first, "content": f"{prompt}\n\n{first['content']}"}, *rest]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Llama 3's template refuses parallel calls, so each becomes a turn of its own, followed by its result."""
    turns: list[Message] = []
    pending = list(messages)
    while pending:
        message = pending.pop(0)
        if len(message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        results = []
        while pending and pending[0]["role"] == "tool":
            results.append(pending.pop(0))
        for call in message["tool_calls"]:
            turns.append({**message, "tool_calls": [call]})
            if result := next((result for result in results if result.get("tool_call_id") == call.get("id")), None):
                results.remove(result)
                turns.append(result)
        turns += results
    return turns


def _with_mistral_ids(message: Message) -> Message:
    if "tool_calls" in message:
        return {
            **message,
            "tool_calls": [{**call, "id": _mistral_id(call.get("id"))} for call in message["tool_calls"]],
        }
    if message["role"] == "tool":
        return {**message, "tool_call_id": _mistral_id(message.get("tool_call_id"))}
    return message


def _mistral_id(call_id: object) -> str:
    """Mistral's templates refuse any id but nine letters and digits."""
    text = str(call_id)
    return text if re.fullmatch(r"[A-Za-z0-9]{9}", text) else hashlib.sha256(text.encode()).hexdigest()[:9]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
