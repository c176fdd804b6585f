"""A request's `tools`, `tool_choice` and `parallel_tool_calls`, checked."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from baton.request.errors import InvalidRequest

MAX_TOOLS = 128
_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")
# With any of these, `properties` is not the whole list of an object's keys.
_OPENS_OBJECT = frozenset(
    {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}
)


@dataclass(frozen=True)
class ToolUse:
    tools: list[dict[str, Any]]  # as the client sent them, which is how chat templates want them
    mode: Literal["none", "auto", "required"]
    schemas: dict[str, str]  # for each tool that may be called, the JSON Schema of its arguments
    parallel: bool

    @classmethod
    def from_request(
        cls, tools: Sequence[Any] | None, tool_choice: Any = None, parallel: bool | None = None
    ) -> "ToolUse | None":
        """Takes the three fields as plain JSON values. None means that the request has no tools."""
        if not tools:
            if tool_choice not in (None, "none", "auto"):
                raise InvalidRequest("tool_choice asks for a call, but the request has no tools", "tool_choice")
            return None
        if len(tools) > MAX_TOOLS:
            raise InvalidRequest(f"tools has {len(tools)} entries, and the limit is {MAX_TOOLS}", "tools")

        schemas: dict[str, str] = {}
        for index, tool in enumerate(tools):
            name = _name_of(tool, f"tools[{index}]")
            if name in schemas:
                raise InvalidRequest(f"two tools are named {name!r}", f"tools[{index}].function.name")
            schemas[name] = _arguments_schema(tool["function"], f"tools[{index}].function.parameters")

        match tool_choice:
            case None | "auto":
                mode: Literal["none", "auto", "required"] = "auto"
            case "none" | "required":
                mode = tool_choice
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required", "tools": [_, *_] as chosen}}:
                mode, schemas = tool_choice["allowed_tools"]["mode"], _only(chosen, schemas)
            case {"function": _}:
                mode, schemas, parallel = "required", _only([tool_choice], schemas), False
            case _:
                forms = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
                raise InvalidRequest(f"tool_choice must be {forms}", "tool_choice")
        return cls(list(tools), mode, schemas, parallel is not False)


def _name_of(tool: Any, param: str) -> str:
    if not isinstance(tool, dict):
        raise InvalidRequest(f"{param} must be an object", param)
    if tool.get("type") not in (None, "function"):
        raise InvalidRequest(f"{param}.type: only tools of type 'function' are supported", f"{param}.type")
    function = tool.get("function")
    name = function.get("name") if isinstance(function, dict) else None
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        message = f"{param}.function.name must be 1 to 128 letters, digits or characters of _.:/-"
        raise InvalidRequest(message, f"{param}.function.name")
    return name


def _only(chosen: Sequence[Any], schemas: dict[str, str]) -> dict[str, str]:
    names = [_name_of(tool, "tool_choice") for tool in chosen]
    for name in names:
        if name not in schemas:
            raise InvalidRequest(f"tool_choice names {name!r}, which is not in tools", "tool_choice")
    return {name: schemas[name] for name in names}


def _arguments_schema(function: dict[str, Any], param: str) -> str:
    """Arguments are an object, and a function gets no argument that it does not list unless its schema asks for it."""
    parameters = function.get("parameters") or {"properties": {}}
    if not isinstance(parameters, dict) or parameters.get("type", "object") not in ("object", ["object"]):
        raise InvalidRequest(f"{param} must be the JSON Schema of an object", param)
    schema = {**parameters, "type": "object", "title": function["name"]}  # errors name a schema by its title
    listed, required = schema.get("properties"), schema.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list) and _OPENS_OBJECT.isdisjoint(schema):
        schema["additionalProperties"] = any(str(name) not in listed for name in required)
    return json.dumps(schema)
