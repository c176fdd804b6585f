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
</tool_call>
Its result comes back between <tool_response> and </tool_response>."""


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
        return (_with_generic_prompt(prepared, use) if use and use.mode != "none" else prepared), None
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
    after_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            calls = GENERIC.spell([(function["name"], _json(function["arguments"])) for function in functions])
            message = {"role": message["role"], "content": f"{message['content']}\n{calls}".lstrip("\n")}
        if after_result and message["role"] == "user":
            plain[-1]["content"] += "\n" + message["content"]
        else:
            plain.append(message)
        after_result = is_result
    return plain


def _with_generic_prompt(messages: list[Message], use: ToolUse) -> list[Message]:
    """Adds no message, because some templates refuse a system message and others lose their default one."""
    described = [
        {key: value for key in ("name", "description", "parameters") if (value := tool["function"].get(key))}
        for tool in use.tools
    ]
    prompt = GENERIC_PROMPT.format(functions="\n".join(map(_json, described)))
    if not messages:
        return [{"role": "user", "content": prompt}]
    first, *rest = messages
    parts = (first["content"], prompt) if first["role"] == "system" else (prompt, first["content"])
    return [{**first, "content": "\n\n".join(parts)}, *rest]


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
