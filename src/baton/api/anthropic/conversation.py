"""A Messages request, and the conversation that it spells. Fields that are not named here are ignored."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, field

from baton.api.dialect import function_tool, not_text
from baton.frontend import Conversation, GuidedOptions
from baton.frontend.guided import Schema, guide_source
from baton.request.errors import InvalidRequest

Blocks = str | list[dict[str, Any]]

_BILLING = (
    "x-anthropic-billing-header"  # Claude Code's; it differs between conversations, so they would share no prefix
)


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class OfferedTool(Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(Struct):
    type: str = ""


class OutputFormat(Struct):
    schema: Schema


class OutputConfig(Struct):
    effort: str | None = None
    format: OutputFormat | None = None


class Metadata(Struct):
    user_id: str | None = None


class MessagesBody(GuidedOptions, kw_only=True):
    model: str | None = None
    messages: list[Turn]
    system: Blocks = ""
    stream: bool = False
    stop_sequences: list[str] = []
    tools: list[OfferedTool] = []
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    thinking: ThinkingConfig = field(default_factory=ThinkingConfig)
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    metadata: Metadata = field(default_factory=Metadata)
    chat_template_kwargs: dict[str, Any] = {}

    def conversation(self) -> Conversation:
        if not self.messages:
            raise InvalidRequest("`messages` must hold at least one message.", "messages")
        history = _Turns()
        if system := "\n".join(text for text in history.texts(self.system, "system") if not text.startswith(_BILLING)):
            history.messages.append({"role": "system", "content": system})
        for index, turn in enumerate(self.messages):
            history.add(turn, f"messages[{index}].content")
        last, form = history.messages[-1], self.output_config.format or self.output_format
        prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if prefilled and not last["content"] and len(history.messages) > 1:
            history.messages.pop()
            prefilled = False
        return Conversation(
            messages=history.messages,
            tools=list(self._tools(history.referenced)),
            tool_choice=self._tool_choice(),
            parallel_tool_calls=False if self.tool_choice.disable_parallel_tool_use else None,
            guide=guide_source("json_schema", form.schema) if form else self.guide(),
            reasoning_effort=self._effort(),
            template_kwargs=self.chat_template_kwargs,
            continue_final_message=prefilled,
        )

    def _tools(self, referenced: set[str]) -> Iterator[dict[str, Any]]:
        """Tools that Anthropic itself runs or describes are left out. A deferred one waits for the client's search."""
        unsearchable = any((tool.type or "").startswith("tool_search") for tool in self.tools)
        for index, tool in enumerate(self.tools):
            if tool.type not in (None, "custom"):
                continue
            if tool.name is None:
                raise InvalidRequest(f"`tools[{index}].name` is required.", f"tools[{index}].name")
            if not tool.defer_loading or unsearchable or tool.name in referenced or tool.name == self.tool_choice.name:
                yield function_tool(tool.name, tool.description, tool.input_schema, tool.strict)

    def _tool_choice(self) -> Any:
        choice = self.tool_choice
        if choice.type == "tool":
            return {"type": "function", "function": {"name": choice.name}}
        return "required" if choice.type == "any" else choice.type

    def _effort(self) -> str | None:
        """A request that says nothing of thinking leaves it to the template, as in the other dialects."""
        if self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort or ("medium" if self.thinking.type else None)


class _Turns:
    def __init__(self) -> None:
        self.messages: list[dict[str, Any]] = []
        self.referenced: set[str] = set()  # the tools that a search has found

    def add(self, turn: Turn, where: str) -> None:
        texts, thoughts, calls, before = list[str](), list[str](), list[Any](), len(self.messages)
        for index, block in enumerate(_as_blocks(turn.content)):
            place = f"{where}[{index}]"
            match turn.role, block:
                case "assistant", {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought)
                case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name)}:
                    function = {"name": name, "arguments": json.dumps(block.get("input") or {}, ensure_ascii=False)}
                    calls.append({"id": call_id, "type": "function", "function": function})
                case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                    result = "\n".join(self.texts(block.get("content") or "", f"{place}.content"))
                    content = f"Error: {result}" if block.get("is_error") else result
                    self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
                case _:
                    texts += self._texts_of(block, place)
        message: dict[str, Any] = {"role": turn.role, "content": "\n".join(texts)}
        if any(thoughts):
            message["reasoning_content"] = "\n".join(thoughts)
        if calls:
            message["tool_calls"] = calls
        if texts or len(self.messages) == before:
            self.messages.append(message)

    def texts(self, content: Any, where: str) -> list[str]:
        if not isinstance(content, str | list):
            return [json.dumps(content, ensure_ascii=False)]
        blocks = enumerate(_as_blocks(content))
        return [text for index, block in blocks for text in self._texts_of(block, f"{where}[{index}]")]

    def _texts_of(self, block: Any, where: str) -> list[str]:
        match block:
            case {"type": "text", "text": str(text)} | {
                "type": "document",
                "source": {"type": "text", "data": str(text)},
            }:
                return [text]
            case {"type": "document", "source": {"type": "content", "content": content}}:
                return self.texts(content, f"{where}.source.content")
            case {"type": "search_result", "title": str(title), "source": str(source), "content": content}:
                return [f"{title} ({source})", *self.texts(content, f"{where}.content")]
            case {"type": "tool_reference", "tool_name": str(name)}:
                self.referenced.add(name)
                return [f"The tool {name} can now be called."]
            case {"type": "redacted_thinking" | "server_tool_use" | "mcp_tool_use"}:
                return []  # this and the next are what Anthropic's own servers did earlier in the conversation
            case {"type": str(kind)} if kind.endswith("_tool_result"):
                return []
            case {"type": str(kind)} if kind in _NEEDS:
                raise InvalidRequest(f"`{where}` has the type {kind!r}, which needs {_NEEDS[kind]}.", where)
            case {"type": str(kind)}:
                raise not_text(kind, where)
        raise InvalidRequest(f"""`{where}` must be a block like {{"type": "text", "text": "..."}}.""", where)


_NEEDS = {
    "text": "a string in `text`",
    "thinking": "a string in `thinking`, and the role assistant",
    "tool_use": "an `id` and a `name`, and the role assistant",
    "tool_result": "a `tool_use_id`, and the role user",
    "tool_reference": "a `tool_name`",
    "search_result": "a `title`, a `source` and `content`",
}


def _as_blocks(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
