"""Text and conversations to token ids. All of it may take long, and is safe to run in a thread."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from baton.frontend.options import check_count
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource
from baton.text.template import ChatTemplate, Message
from baton.text.tokenizer import Tokenizer
from baton.text.tools import Habits, ReplyPlan, ToolUse, histories, plan_reply, tool_lists
from baton.text.tools.thoughts import NO_EFFORT, REASONING_KEYS, THINK_TAGS, Thinking

MAX_ARGUMENTS = 2_000_000  # characters. They are parsed as JSON, which the limits on a body's values do not see

_ROLES = ("system", "developer", "user", "assistant", "tool")
_THOUGHT_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "file", "input_file", "video_url")
_QUESTION: list[Message] = [{"role": "user", "content": "?"}]

T = TypeVar("T")


class Conversation(Struct, kw_only=True):
    """Messages and tools are plain data in OpenAI's shape."""

    messages: list[Message]
    tools: list[Any] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    guide: GuideSource | None = None  # for the answer, which may follow reasoning
    reasoning_effort: str | None = None
    template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # templates write their own BOS


class Prompt(Struct, frozen=True):
    token_ids: list[int]
    plan: ReplyPlan | None = None  # for a conversation: how its reply is guided and read

    @property
    def field(self) -> str:
        return "messages" if self.plan else "prompt"


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        files = tokenizer.files
        self.template, self._tool_template = (
            ChatTemplate(files[name], tokenizer.config) if name in files else None
            for name in ("chat_template.jinja", "tool_use.jinja")
        )
        self._habits: dict[ChatTemplate, Habits] = {}

    def render(self, conversation: Conversation) -> tuple[str, ReplyPlan]:
        use = ToolUse.from_request(conversation.tools, conversation.tool_choice, conversation.parallel_tool_calls)
        template = (self._tool_template if use else None) or self.template
        if template is None:
            raise InvalidRequest("This model has no chat template. Send it a prompt at /v1/completions.", "messages")
        if not conversation.messages:
            raise InvalidRequest("`messages` must hold at least one message.", "messages")
        if template not in self._habits:
            self._habits[template] = Habits.of(template, self._tokenizer.added_tokens)
        messages = [_plain_message(each, f"messages[{index}]") for index, each in enumerate(conversation.messages)]
        check_count("messages", sum(map(len, _arguments(messages))), MAX_ARGUMENTS, "characters in tool calls")
        writer = _PromptWriter(template, self._habits[template], conversation, use)
        if conversation.continue_final_message:
            text, thinking, written = writer.continued(messages)
        else:
            (text, thinking), written = writer.new_turn(messages), None
        return text, plan_reply(self._tokenizer, self._habits[template], thinking, use, conversation.guide, written)


class _PromptWriter:
    def __init__(self, template: ChatTemplate, habits: Habits, conversation: Conversation, use: ToolUse | None) -> None:
        self._template, self._habits, self._conversation, self._use = template, habits, conversation, use
        self._effort = (conversation.reasoning_effort or "").strip().lower() or None
        self._variables = habits.variables(self._effort) | conversation.template_kwargs

    def new_turn(self, messages: list[Message]) -> tuple[str, Thinking]:
        text, thought = self._text(messages, self._conversation.add_generation_prompt), self._habits.thought
        thinking = thought.state_after(text) if thought else "never"
        if thought is None or self._effort != NO_EFFORT or self._variables.get("enable_thinking"):
            return text, thinking
        if thinking == "begun":  # the template has no switch
            return text + thought.after_opening + thought.closing + thought.after_closing, "never"
        return text, "forbidden" if thinking == "maybe" else thinking

    def continued(self, messages: list[Message]) -> tuple[str, Thinking, str]:
        """Also returns the thought so far if it is open, and else the answer so far."""
        last, thought = messages[-1], self._habits.thought or THINK_TAGS
        if self._habits.thought and last.get("thinking") and not last["content"] and len(messages) > 1:
            text = self._text(messages[:-1], add_generation_prompt=True)
            if (state := thought.state_after(text)) != "begun":
                text = text.rpartition(thought.opening)[0] if state == "never" else text
                text += thought.opening + thought.after_opening
            return text + last["thinking"], "begun", last["thinking"]
        text = self._text(messages, add_generation_prompt=None)
        written, thinking = last["content"], "never"
        if self._habits.thought and thought.closing in written:
            written = written.rpartition(thought.closing)[2].lstrip("\n")
        if written.lstrip().startswith(thought.opening) and thought.closing not in written:
            written, thinking = written.partition(thought.opening)[2], "begun"
        written = next(
            (each for each in (written, written.rstrip(), written.lstrip()) if text.endswith(each)), written.strip()
        )
        if thinking == "begun" or (self._habits.thought and thought.state_after(text) == "begun" and not written):
            return text, "begun", written
        return text, "never", written

    def _text(self, messages: list[Message], add_generation_prompt: bool | None) -> str:
        """With None, it ends inside the last message."""
        template, variables, use = self._template, self._variables, self._use

        def render(history: list[Message], tools: list[dict[str, Any]] | None) -> str:
            if add_generation_prompt is None:
                return template.render_unfinished(history, tools, variables)
            return template.render(history, tools, add_generation_prompt, variables)

        def with_tools(tools: list[dict[str, Any]] | None) -> str:
            return _first_to_work(histories(self._habits, messages, use), lambda history: render(history, tools))

        def checked(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
            template.render(_QUESTION, tools, variables=variables)
            return tools

        if use is None or self._habits.calls is None:
            return _first_to_work([None, []], with_tools)  # a template that is only for tools loops over them
        try:
            return render(next(histories(self._habits, messages, use)), use.shown)
        except InvalidRequest:
            return with_tools(_first_to_work(tool_lists(use), checked))


def _first_to_work(options: Iterable[Any], work: Callable[[Any], T]) -> T:
    """If none does, the first one's error is the one that names the cause."""
    errors = []
    for option in options:
        try:
            return work(option)
        except InvalidRequest as error:
            errors.append(error)
    raise errors[0]


def check_token_ids(token_ids: Collection[int], vocab_size: int, field: str) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < vocab_size:
        unknown = next(token_id for token_id in token_ids if not 0 <= token_id < vocab_size)
        known = f"ids are from 0 to {vocab_size - 1} in this vocabulary of {vocab_size}"
        raise InvalidRequest(f"`{field}` holds the unknown token id {str(unknown)[:40]}: {known}.", field)


def _plain_message(message: Message, field: str) -> Message:
    """As templates expect it: content is one string, and no key is null."""
    if not isinstance(message, dict):
        raise InvalidRequest(f"`{field}` must be an object with a role and content.", field)
    plain = {key: value for key, value in message.items() if value is not None}
    role = plain.get("role")
    if role not in _ROLES:
        raise InvalidRequest(f"`{field}.role` must be one of {', '.join(_ROLES)}.", f"{field}.role")
    if "function_call" in plain or "audio" in plain:
        key = "audio" if "audio" in plain else "function_call"
        raise InvalidRequest(f"`{field}.{key}` is not supported. Send text and `tool_calls`.", f"{field}.{key}")
    if "content" not in plain and role not in ("assistant", "tool"):
        raise InvalidRequest(f"`{field}.content` is required.", f"{field}.content")
    if not isinstance(plain.get("tool_calls", []), list):
        raise InvalidRequest(f"`{field}.tool_calls` must be a list.", f"{field}.tool_calls")
    plain["role"] = "system" if role == "developer" else role
    content = plain.get("content", plain.get("refusal", ""))
    reasoning = next((plain.pop(key) for key in REASONING_KEYS if isinstance(plain.get(key), str) and plain[key]), "")
    if role == "tool" and not _is_text(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif role == "assistant" and isinstance(content, list):
        thoughts = [part for part in content if _type_of(part) in _THOUGHT_PARTS]
        reasoning = reasoning or "\n".join(filter(None, (_thought_of(part, f"{field}.content") for part in thoughts)))
        content = [part for part in content if _type_of(part) not in _THOUGHT_PARTS]
    plain = {key: value for key, value in plain.items() if key not in REASONING_KEYS}
    plain["content"] = _text_of(content, f"{field}.content")
    return plain | dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)


def _arguments(messages: Iterable[Message]) -> Iterator[str]:
    for message in messages:
        for call in message.get("tool_calls", ()):
            match call:
                case {"function": {"arguments": str(arguments)}}:
                    yield arguments


def _type_of(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _is_text(content: Any) -> bool:
    """Whether a tool's result is a string or a list of content parts, rather than data of its own."""
    if isinstance(content, list):
        return all(_type_of(part) in _MEDIA_PARTS or _is_text_part(part) for part in content)
    return isinstance(content, str)


def _is_text_part(part: Any) -> bool:
    return _type_of(part) in ("text", "input_text", "output_text") and isinstance(part.get("text"), str)


def _thought_of(part: dict[str, Any], field: str) -> str:
    return _text_of(part.get("thinking") or part.get("reasoning") or part.get("text") or "", field)


def _text_of(content: Any, field: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, Sequence):
        raise InvalidRequest(f"`{field}` must be a string or a list of text parts.", field)
    return "\n".join(_text_of_part(part, f"{field}[{index}]") for index, part in enumerate(content))


def _text_of_part(part: Any, field: str) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            reason = "this server takes text only, no images, audio or files"
            raise InvalidRequest(f"`{field}` has the type {kind[:40]!r}, which is not supported: {reason}.", field)
    raise InvalidRequest(f"""`{field}` must be like {{"type": "text", "text": "..."}}.""", field)
