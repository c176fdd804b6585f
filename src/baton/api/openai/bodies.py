"""Request bodies. Fields that are not named here are ignored, unless `unsupported` knows them."""

from typing import Any

import msgspec
from msgspec import Struct

from baton.frontend import Conversation, GuidedOptions
from baton.request.generation import GuideSource


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(GuidedOptions, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: int | None = None  # how many alternatives go with each prompt token's logprob


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: int | bool | None = None
    add_special_tokens: bool = True


class ChatBody(GenerationBody, kw_only=True):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def conversation(self, guide: GuideSource | None = None) -> Conversation:
        return Conversation(
            messages=self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            guide=guide,
            reasoning_effort=self.reasoning_effort or None,
            template_kwargs=({"documents": self.documents} if self.documents else {}) | self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
        )


class TokenizeBody(Struct, kw_only=True):
    """Takes `prompt`, or `messages` with the other fields of a chat request."""

    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]
