"""A request's `tools`, `tool_choice` and `parallel_tool_calls`, checked."""

import json
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource
from baton.text.tools.notation import CUSTOM_ARGUMENT, Arguments, Notation

MAX_TOOLS = 1024
NAME_CHARACTERS = string.ascii_letters + string.digits + "_.:/-"
_NAME = re.compile(f"[{re.escape(NAME_CHARACTERS)}]{{1,128}}")
# With any of these, `properties` is not the whole list of an object's keys.
_OPENS_OBJECT = (
    *("additionalProperties", "unevaluatedProperties", "patternProperties", "minProperties", "$ref"),
    *("allOf", "anyOf", "oneOf", "if", "dependencies", "dependentRequired", "dependentSchemas"),
)
_ANY_INPUT = GuideSource("regex", "(?s:.*)")


@dataclass(frozen=True)
class Tool:
    name: str
    shown: dict[str, Any]  # for the chat template: a function as the client sent it, and a custom tool as a function
    schema: Any
    strict: bool = False
    text: GuideSource | None = None  # what a custom tool's input must match

    @property
    def custom(self) -> bool:
        return self.text is not None

    def guide(self, notation: Notation) -> GuideSource:
        schema = None if self.custom else self.schema
        return Arguments(tool=self.name, notation=notation, schema=schema, strict=self.strict, text=self.text).source()


@dataclass(frozen=True)
class ToolUse:
    shown: list[dict[str, Any]]  # every tool, for the chat template
    mode: Literal["none", "auto", "required"]
    tools: dict[str, Tool]  # those that may be called
    parallel: bool

    @classmethod
    def from_request(
        cls, given: Sequence[Any] | None, tool_choice: Any = None, parallel: bool | None = None
    ) -> "ToolUse | None":
        """Takes the three fields as plain JSON values. None means that the request has no tools."""
        if not given:
            if tool_choice not in (None, "none", "auto"):
                raise InvalidRequest("tool_choice asks for a call, but the request has no tools", "tool_choice")
            return None
        if len(given) > MAX_TOOLS:
            raise InvalidRequest(f"tools has {len(given)} entries, and the limit is {MAX_TOOLS}", "tools")

        tools: dict[str, Tool] = {}
        for index, tool in enumerate(given):
            kind, name = _kind_and_name(tool, f"tools[{index}]")
            if name in tools:
                raise InvalidRequest(f"two tools are named {name!r}", f"tools[{index}].{kind}.name")
            tools[name] = (_custom if kind == "custom" else _function)(tool, f"tools[{index}].{kind}")
        shown = [tool.shown for tool in tools.values()]

        match tool_choice:
            case None | "auto":
                mode: Literal["none", "auto", "required"] = "auto"
            case "none" | "required":
                mode = tool_choice
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required", "tools": [_, *_] as chosen}}:
                mode, tools = tool_choice["allowed_tools"]["mode"], _only(chosen, tools)
            case {"function": _} | {"custom": _}:
                mode, tools, parallel = "required", _only([tool_choice], tools), False
            case _:
                forms = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
                raise InvalidRequest(f"tool_choice must be {forms}", "tool_choice")
        return cls(shown, mode, tools, parallel is not False)


def _kind_and_name(tool: Any, param: str) -> tuple[str, str]:
    if not isinstance(tool, dict):
        raise InvalidRequest(f"{param} must be an object", param)
    if (kind := tool.get("type") or "function") not in ("function", "custom"):
        raise InvalidRequest(f"{param}.type: only 'function' and 'custom' tools are supported", f"{param}.type")
    name = tool[kind].get("name") if isinstance(tool.get(kind), dict) else None
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        message = f"{param}.{kind}.name must be 1 to 128 letters, digits or characters of _.:/-"
        raise InvalidRequest(message, f"{param}.{kind}.name")
    return kind, name


def _only(chosen: Sequence[Any], tools: dict[str, Tool]) -> dict[str, Tool]:
    names = [_kind_and_name(tool, "tool_choice")[1] for tool in chosen]
    for name in names:
        if name not in tools:
            raise InvalidRequest(f"tool_choice names {name!r}, which is not in tools", "tool_choice")
    return {name: tools[name] for name in names}


def _function(tool: dict[str, Any], param: str) -> Tool:
    """A function gets no argument that it does not list, unless its schema asks for that."""
    function = tool["function"]
    schema, strict = function.get("parameters") or {"properties": {}}, function.get("strict") is True
    if not isinstance(schema, dict) and schema is not True:
        raise InvalidRequest(f"{param}.parameters must be the JSON Schema of an object", f"{param}.parameters")
    if isinstance(schema, dict) and all(schema.get(keyword) is None for keyword in _OPENS_OBJECT):
        listed, required = schema.get("properties"), schema.get("required") or []
        if isinstance(listed, dict) and isinstance(required, list):
            schema = {**schema, "additionalProperties": any(str(name) not in listed for name in required)}
    return Tool(function["name"], tool, schema, strict)


def _custom(tool: dict[str, Any], param: str) -> Tool:
    custom = tool["custom"]
    about = "The tool's whole input, as plain text."
    match custom.get("format"):
        case None | {"type": "text"}:
            text = _ANY_INPUT
        case {"grammar": {"syntax": "lark" | "regex" as syntax, "definition": str(definition)}} | {
            "syntax": "lark" | "regex" as syntax,
            "definition": str(definition),
        }:
            text = GuideSource("grammar" if syntax == "lark" else "regex", definition.removeprefix("\ufeff"))
            about += f" It must match this {'Lark grammar' if syntax == 'lark' else 'regex'}:\n{text.text}"
        case _:
            form = json.dumps({"type": "grammar", "grammar": {"syntax": "lark or regex", "definition": "..."}})
            raise InvalidRequest(f'{param}.format must be {{"type": "text"}} or {form}', f"{param}.format")
    properties = {CUSTOM_ARGUMENT: {"type": "string", "description": about}}
    schema = {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}
    function = {"name": custom["name"], "description": custom.get("description") or "", "parameters": schema}
    return Tool(custom["name"], {"type": "function", "function": function}, schema, strict=True, text=text)
