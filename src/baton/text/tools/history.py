"""Turns a conversation that OpenAI accepts into one that the model's chat template can render.

Each change depends only on the messages up to the next one of the assistant, so an agent's prompts extend each other.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from baton.request.errors import InvalidRequest
from baton.text.template import Message
from baton.text.tools.formats import GENERIC, CallFormat
from baton.text.tools.habits import Habits
from baton.text.tools.notation import CUSTOM_ARGUMENT
from baton.text.tools.thoughts import REASONING_KEYS
from baton.text.tools.use import ToolUse

GENERIC_PROMPT = """\
You can call these functions:
{functions}

To call one, reply in this form:
<tool_call>
{{"name": "function name", "arguments": {{"argument name": "value"}}}}
</tool_call>"""
# Without this line a small model repeats its call, and if results come in tags it repeats those.
AFTER_RESULTS = "If that is enough, answer my question in plain words."
_FILLER = "..."  # a turn that a template insists on, and that nobody took


def histories(habits: Habits, messages: Sequence[Message], use: ToolUse | None) -> Iterator[list[Message]]:
    """The history as it is, and then ever plainer ones, for a template that refuses those before.

    Messages are in OpenAI's shape, with content a string. Call it without tools too: they may hold calls and results.
    """
    parsed = [_with_parsed_calls(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if habits.calls is None and use and use.mode != "none":
        parsed = _with_generic_prompt(parsed, use)
    placed = _with_system_placed(parsed, habits)
    if habits.calls is not None:
        native = placed if habits.shows_calls else [_with_calls_as_text(each, habits.calls) for each in placed]
        yield _with_thought_parts(habits.calls.adapt(native), habits)
        yield _with_thought_parts(habits.calls.adapt(_taking_turns(_with_plain_calls(native))), habits)
    plain = _as_plain_chat(placed, habits.calls or GENERIC)
    if habits.calls is None:
        yield plain
    yield _taking_turns(plain)


def tool_lists(use: ToolUse) -> Iterator[list[dict[str, Any]]]:
    """The tools as they are, and then ever plainer ones, for a template that fails on those before."""
    yield use.shown
    for depth in (8, 1):
        functions = (tool["function"] for tool in use.shown)
        yield [{"type": "function", "function": _plain_function(function, depth)} for function in functions]


def _plain_function(function: dict[str, Any], depth: int) -> dict[str, Any]:
    given = function.get("parameters")
    parameters = _plain_schema({**(given if isinstance(given, dict) else {}), "type": "object"}, depth)
    return {"name": function["name"], "description": str(function.get("description") or ""), "parameters": parameters}


def _plain_schema(schema: Any, depth: int) -> dict[str, Any]:
    """With one type and a description, and with `properties` and `items` where its type has them."""
    plain = {key: value for key, value in schema.items() if value is not None} if isinstance(schema, dict) else {}
    kinds = plain["type"] if isinstance(plain.get("type"), list) else [plain.get("type")]
    kind = next((kind for kind in kinds if isinstance(kind, str) and kind != "null"), "any")
    description = str(plain.get("description", ""))
    if depth == 0:
        return {"type": kind if kind in ("integer", "number", "boolean") else "string", "description": description}
    plain |= {"type": kind, "description": description}
    if kind == "object":
        properties = plain["properties"] if isinstance(plain.get("properties"), dict) else {}
        plain["properties"] = {key: _plain_schema(value, depth - 1) for key, value in properties.items()}
        plain["required"] = plain["required"] if isinstance(plain.get("required"), list) else []
    elif kind == "array":
        plain["items"] = _plain_schema(plain.get("items"), depth - 1)
    return plain


def _with_parsed_calls(message: Message, param: str) -> Message:
    """Templates want arguments as objects, and take the mere key `tool_calls` to mean that there are some."""
    prepared = {key: value for key, value in message.items() if key != "tool_calls"}
    if calls := message.get("tool_calls"):
        prepared["tool_calls"] = [_parsed(call, f"{param}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return prepared


def _parsed(call: Any, param: str) -> dict[str, Any]:
    match call:
        case {"custom": {"name": str(name)} as custom}:
            function = {"name": name, "arguments": {CUSTOM_ARGUMENT: custom.get("input") or ""}}
            return {"id": call.get("id"), "type": "function", "function": function}
        case {"function": {"name": str()} as function}:
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str):
                # Agents send a cut call back with its error, so arguments that do not parse stay text.
                with contextlib.suppress(ValueError, RecursionError):
                    arguments = json.loads(arguments)
            return {**call, "function": {**function, "arguments": arguments}}
    raise InvalidRequest(f"{param}.function must be an object with a name", param)


def _with_generic_prompt(messages: list[Message], use: ToolUse) -> list[Message]:
    described = [
        {key: value for key in ("name", "description", "parameters") if (value := tool["function"].get(key))}
        for tool in use.shown
    ]
    prompt = GENERIC_PROMPT.format(functions="\n".join(json.dumps(each, ensure_ascii=False) for each in described))
    first, *rest = messages
    if first["role"] == "system":
        return [_joined([first, {"content": prompt}]), *rest]
    return [{"role": "system", "content": prompt}, *messages]


def _with_system_placed(messages: list[Message], habits: Habits) -> list[Message]:
    """A system message stays where it is. If the template has no place for it there, it joins its neighbour."""
    leading = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    head, rest = messages[:leading], messages[leading:]
    groups = [head] if head and not habits.second_system else [[message] for message in head]
    if head and not habits.first_system:
        taken = bool(rest) and rest[0]["role"] == "user"
        groups, rest = [[{**head[0], "role": "user"}, *head[1:], *rest[:taken]]], rest[taken:]
    joins_next = False
    for message in rest:
        if message["role"] != "system" or habits.later_system:
            if joins_next and message["role"] == "user":
                groups[-1].append(message)
            else:
                groups.append([message])
            joins_next = False
        elif groups[-1][0]["role"] in ("user", "tool"):
            groups[-1].append(message)
        else:
            groups.append([{**message, "role": "user"}])
            joins_next = True
    return list(map(_joined, groups))


def _joined(group: list[Message]) -> Message:
    if len(group) == 1:
        return group[0]
    joined = {**group[0], "content": "\n\n".join(filter(None, (message["content"] for message in group)))}
    if calls := [call for message in group for call in message.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined


def _taking_turns(messages: list[Message]) -> list[Message]:
    """The user begins, no role but `tool` comes twice in a row, and no turn is empty."""
    groups: list[list[Message]] = []
    for message in messages:
        role, before = message["role"], groups[-1][0]["role"] if groups else None
        if role == "system" and before not in (None, "system"):
            role, message = "user", {**message, "role": "user"}
        if (role == before and role != "tool") or (role, before) == ("user", "tool"):
            groups[-1].append(message)
            continue
        if role == "assistant" and before in (None, "system"):
            groups.append([{"role": "user", "content": ""}])
        groups.append([message])
    if groups[-1][0]["role"] == "system":
        groups.append([{"role": "user", "content": ""}])
    turns = map(_joined, groups)
    return [turn if turn["content"] or "tool_calls" in turn else {**turn, "content": _FILLER} for turn in turns]


def _with_plain_calls(messages: list[Message]) -> list[Message]:
    """Every call's arguments are an object, and every result names its tool."""
    plain, names = [], {}
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                function = call["function"]
                names[str(call.get("id"))] = function["name"]
                if not isinstance(function["arguments"], dict):
                    function = {**function, "arguments": {"arguments": function["arguments"]}}
                calls.append({"id": "", **call, "type": "function", "function": function})
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            message = {"name": names.get(str(message.get("tool_call_id")), "tool"), "tool_call_id": "", **message}
        plain.append(message)
    return plain


def _with_calls_as_text(message: Message, spelling: CallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    text = spelling.spell(calls) or GENERIC.spell(calls)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**rest, "content": f"{message['content']}\n{text}".lstrip("\n")}


def _as_plain_chat(messages: list[Message], spelling: CallFormat) -> list[Message]:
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
        names |= {str(call.get("id")): call["function"]["name"] for call in message.get("tool_calls", ())}
        plain.append(_with_calls_as_text(message, spelling))
    return plain


def _with_thought_parts(messages: list[Message], habits: Habits) -> list[Message]:
    if not habits.thought_in_parts:
        return messages
    return [_in_parts(message) if message.get("thinking") else message for message in messages]


def _in_parts(message: Message) -> Message:
    parts = [{"type": "thinking", "thinking": message["thinking"]}, {"type": "text", "text": message["content"]}]
    return {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": parts}
