"""Text and conversations to token ids. All of it may take long, and is safe to run in a thread."""

from collections.abc import Collection, Sequence
from typing import Any

from msgspec import Struct

from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource
from baton.text.template import ChatTemplate, Message
from baton.text.tokenizer import Tokenizer
from baton.text.tools import ReplyPlan, ToolUse, plan_reply, prepare_chat

_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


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

    def render(self, conversation: Conversation) -> tuple[str, ReplyPlan]:
        use = ToolUse.from_request(conversation.tools, conversation.tool_choice, conversation.parallel_tool_calls)
        template = (self._tool_template if use else None) or self.template
        if template is None:
            raise InvalidRequest("This model has no chat template. Send it a prompt at /v1/completions.", "messages")
        if not conversation.messages:
            raise InvalidRequest("`messages` must hold at least one message.", "messages")
        plain = [_plain_message(message, f"messages[{index}]") for index, message in enumerate(conversation.messages)]
        messages, tools = prepare_chat(template.source, plain, use)
        if conversation.continue_final_message:
            text = template.render_unfinished(messages, tools, conversation.template_kwargs)
        else:
            text = template.render(messages, tools, conversation.add_generation_prompt, conversation.template_kwargs)
        return text, plan_reply(self._tokenizer, template.source, text, use, conversation.guide)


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
    plain["content"] = _text_of(plain.get("content", plain.get("refusal", "")), f"{field}.content")
    if reasoning := next((plain[key] for key in _REASONING_KEYS if key in plain), None):
        plain |= {"reasoning_content": reasoning, "thinking": reasoning}  # templates read one or the other
    return plain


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
