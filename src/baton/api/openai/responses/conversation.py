"""A Responses request, and the conversation that it spells. Fields that are not named here are ignored."""

import json
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from baton.api.dialect import function_tool, not_text
from baton.frontend import Conversation, GuidedOptions
from baton.frontend.guided import ANY_OBJECT, Schema, guide_source
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource

Item = dict[str, Any]

_SEARCH = "tool_search"
_NEEDS = {
    "message": "a `role` (user, assistant, system or developer) and `content`",
    "function_call": "a `call_id`, a `name` and `arguments`",
    "custom_tool_call": "a `call_id`, a `name` and `input`",
    "function_call_output": "a `call_id` and `output`",
    "custom_tool_call_output": "a `call_id` and `output`",
    "additional_tools": "a list of `tools`",
}


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Schema | None = None


class TextConfig(Struct):
    format: TextFormat | None = None


class ReasoningConfig(Struct):
    effort: str | None = None
    summary: str | None = None


class ResponsesBody(GuidedOptions, kw_only=True):
    model: str | None = None
    input: str | list[Item] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = field(default_factory=TextConfig)
    reasoning: ReasoningConfig = field(default_factory=ReasoningConfig)
    include: list[str] = []
    top_logprobs: int = 0
    metadata: dict[str, Any] = {}
    prompt_cache_key: str | None = None  # this and the next are only repeated in the reply
    safety_identifier: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def items(self) -> list[Item]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include

    def guide(self) -> GuideSource | None:
        form = self.text.format
        if form is None or form.type == "text":
            return super().guide()
        if form.type == "json_schema" and form.schema is None:
            raise InvalidRequest("`text.format.schema` is required.", "text.format.schema")
        return guide_source("json_schema", ANY_OBJECT if form.schema is None else form.schema)


class ClientTool(NamedTuple):
    """A tool as the client knows it. The model knows it by one flat name."""

    name: str
    namespace: str | None
    is_search: bool
    offered: dict[str, Any]  # in the shape of a chat request


def read_conversation(
    body: ResponsesBody, earlier: list[Item], items: list[Item]
) -> tuple[Conversation, dict[str, ClientTool]]:
    """`earlier` holds the items up to the previous response's last. Also returns the tools, by their flat names."""
    history = _History()
    history.offer(body.tools, "tools")
    if body.instructions:
        history.messages.append({"role": "system", "content": body.instructions})
    for item in earlier:
        history.add(item, "previous_response_id")
    for index, item in enumerate(items):
        history.add(item, f"input[{index}]")
    if not history.messages:
        raise InvalidRequest("`input` must be a text, or hold at least one message.", "input")
    conversation = Conversation(
        messages=history.messages,
        tools=[tool.offered for tool in history.tools.values()],
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        guide=body.guide(),
        reasoning_effort=body.reasoning.effort,
        template_kwargs=body.chat_template_kwargs,
    )
    return conversation, history.tools


class _History:
    """A reply's reasoning, text and calls are items of their own, and become one message."""

    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []
        self.tools: dict[str, ClientTool] = {}

    def offer(self, tools: list[Any], where: str, namespace: str | None = None) -> list[str]:
        """Returns their flat names. Tools that OpenAI itself runs or describes, such as `web_search`, are left out."""
        names = []
        for index, tool in enumerate(tools):
            match tool:
                case {"type": "namespace", "name": str(inner), "tools": list(members)}:
                    names += self.offer(members, f"{where}[{index}].tools", inner)
                    continue
                case {"type": "function", "name": str(name)} | {"type": "tool_search" as name, "execution": "client"}:
                    flat = _flat(name, namespace)
                    offered = function_tool(flat, *map(tool.get, ("description", "parameters", "strict")))
                case {"type": "custom", "name": str(name)}:
                    flat = _flat(name, namespace)
                    described = {key: tool[key] for key in ("description", "format") if tool.get(key) is not None}
                    offered = {"type": "custom", "custom": {"name": flat, **described}}
                case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                    continue
                case _:
                    shape = '{"type": "function", "name": "...", "parameters": {...}}'
                    raise InvalidRequest(f"`{where}[{index}]` must be like {shape}.", f"{where}[{index}]")
            self.tools[flat] = ClientTool(name, namespace, tool["type"] == _SEARCH, offered)
            names.append(flat)
        return names

    def add(self, item: Item, where: str) -> None:
        kind, namespace = item.get("type") or "message", item.get("namespace")
        match kind, item:
            case "message", {"role": "assistant", "content": content}:
                self._reply(unless=("content", "tool_calls"))["content"] = _text(content, f"{where}.content")
            case "message", {"role": "user" | "system" | "developer" as role, "content": content}:
                self.messages.append({"role": role, "content": _text(content, f"{where}.content")})
            case "reasoning", _:
                key = "content" if item.get("content") else "summary"
                if thought := _text(item.get(key) or "", f"{where}.{key}"):
                    self._reply(unless=("reasoning_content", "content", "tool_calls"))["reasoning_content"] = thought
            case "function_call", {"call_id": str(call_id), "name": str(name), "arguments": arguments}:
                self._call(call_id, "function", name=_flat(name, namespace), arguments=_json(arguments))
            case "custom_tool_call", {"call_id": str(call_id), "name": str(name), "input": str(text)}:
                self._call(call_id, "custom", name=_flat(name, namespace), input=text)
            case "tool_search_call", {"call_id": str(call_id), "arguments": arguments}:
                self._call(call_id, "function", name=_SEARCH, arguments=_json(arguments))
            case "function_call_output" | "custom_tool_call_output", {"call_id": str(call_id), "output": output}:
                self._result(call_id, _text(output, f"{where}.output") if _is_parts(output) else _json(output))
            case "tool_search_output" | "additional_tools", {"tools": list(tools)}:
                names = self.offer(tools, f"{where}.tools")
                if isinstance(item.get("call_id"), str):
                    self._result(item["call_id"], f"These tools can now be called: {', '.join(names) or 'none'}.")
            case str(), _ if kind in _NEEDS:
                raise InvalidRequest(f"`{where}` has the type {kind!r}, which needs {_NEEDS[kind]}.", where)
            case str(), _ if kind.endswith(("_call", "_call_output")) or kind.startswith("mcp_"):
                pass  # of a tool that is left out
            case _:
                raise InvalidRequest(f"`{where}` has the type {str(kind)[:40]!r}, which is not supported.", where)

    def _reply(self, unless: tuple[str, ...] = ()) -> dict[str, Any]:
        """The assistant's message that is under way, or a new one if that has any of these already."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless)):
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def _call(self, call_id: str, kind: str, **fields: str) -> None:
        self._reply().setdefault("tool_calls", []).append({"id": call_id, "type": kind, kind: fields})

    def _result(self, call_id: str, content: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})


def _flat(name: str, namespace: Any) -> str:
    return name if namespace in (None, "", "functions") else f"{str(namespace).rstrip('_')}__{name}"


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "function" | "custom" as kind, "name": str(name)}:
            return {"type": kind, kind: {"name": _flat(name, choice.get("namespace"))}}
        case {"type": "allowed_tools", "tools": list(tools)}:
            named = [_tool_choice(tool) for tool in tools if isinstance(tool, dict) and "name" in tool]
            allowed = {"mode": choice.get("mode") or "auto", "tools": named}
            return {"type": "allowed_tools", "allowed_tools": allowed} if named else "none"
        case "auto" | "none" | "required":
            return choice
        case {"type": str(kind)} if kind not in ("function", "custom", "allowed_tools"):
            return "auto"  # it names a tool that is left out
    forms = '"none", "auto", "required" or {"type": "function", "name": ...}'
    raise InvalidRequest(f"`tool_choice` must be {forms}.", "tool_choice")


def _is_parts(output: Any) -> bool:
    """A tool's result may also be a plain list of data."""
    kinds = ("input_text", "output_text", "text", "input_image", "input_file", "input_audio")
    return isinstance(output, list) and all(isinstance(part, dict) and part.get("type") in kinds for part in output)


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"`{where}` must be a string or a list of text parts.", where)
    return "\n".join(_text_of_part(part, f"{where}[{index}]") for index, part in enumerate(content))


def _text_of_part(part: Any, where: str) -> str:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            raise not_text(kind, where)
    raise InvalidRequest(f"""`{where}` must be like {{"type": "input_text", "text": "..."}}.""", where)
