"""`LLM`: a model in this process. Its answers equal a server's, because a request takes the same path."""

import asyncio
import json
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike, fspath
from typing import Any, Self, get_args

from baton.backends import BackendName
from baton.backends.base import Quantize
from baton.engine.config import EngineConfig
from baton.frontend import Choice, Conversation, Frontend, Options, Run, ToolCall
from baton.llm.host import Host
from baton.request.errors import InvalidRequest, SetupError
from baton.request.generation import GuideSource

__all__ = ["LLM", "Reply"]

_PROMPTS_AT_ONCE = 512  # twice what an engine runs, so that it never waits for work
_GUIDE_KINDS = ("json_schema", "regex", "grammar", "choice")

Text = str | Sequence[int]
Messages = Sequence[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Reply:
    """One choice of one prompt. Two replies are equal if their content is."""

    text: str
    token_ids: list[int]  # with the stop token, if there was one
    logprobs: list[float]  # one for each of `token_ids`
    top_logprobs: list[dict[int, float]]  # for each token, the `logprobs=k` likeliest ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[float]  # of all but the first, if `prompt_logprobs=True`
    finish_reason: str  # "stop", "length" or "tool_calls"
    reasoning: str
    tool_calls: list[ToolCall] = field(compare=False)  # their ids are random
    cached_tokens: int = field(compare=False)
    fingerprint: str


class LLM:
    """The arguments are `baton serve`'s flags. Use it in a `with` block, or `close` it. Threads may share it."""

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        quantize: Quantize = "none",
        backend: BackendName = "auto",
        device: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        kv_tokens: int | None = None,
    ) -> None:
        for name, word, known in (("quantize", quantize, Quantize), ("backend", backend, BackendName)):
            if word not in get_args(known):
                raise SetupError(f"{name} must be one of {', '.join(get_args(known))}, not {word!r}")
        for name, count in (("threads", threads), ("context", context), ("kv_tokens", kv_tokens)):
            if count is not None and not (isinstance(count, int) and count > 0):
                raise SetupError(f"{name} must be a positive integer, not {count!r}")
        config = EngineConfig(
            model=fspath(model),
            quantize=quantize,
            backend=backend,
            device=device,
            threads=threads,
            context=context,
            kv_tokens=kv_tokens,
            max_waiting=2**31,  # each call bounds its own requests
        )
        self._host = Host(config)
        self._close = weakref.finalize(self, self._host.close)

    def generate(self, prompts: Text | Sequence[Text], **settings: Any) -> list[Reply]:
        """Continue one prompt or many, each a text or token ids. Replies are in order, `n` for each prompt."""
        options, texts = _options(settings), _texts(prompts)

        async def work(frontend: Frontend) -> list[Reply]:
            return await _collect([frontend.generate([await frontend.text_prompt(text)], options) for text in texts])

        return self._host.call(work)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        tools: Sequence[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **settings: Any,
    ) -> list[Reply]:
        """Answer one conversation or many. Messages and tools have OpenAI's shape."""
        options = _options(settings)
        if not isinstance(messages, list | tuple):
            raise InvalidRequest('messages must be a list like [{"role": "user", "content": "Hi"}]', "messages")
        many: Sequence[Any] = messages if all(isinstance(each, list | tuple) for each in messages) else [messages]
        guide, options.guide = options.guide, None
        conversations = [
            Conversation(
                messages=list(each),
                tools=list(tools or ()),
                tool_choice=tool_choice,
                parallel_tool_calls=parallel_tool_calls,
                template_kwargs=chat_template_kwargs or {},
                guide=guide,
            )
            for each in many
        ]

        async def work(frontend: Frontend) -> list[Reply]:
            prompts = [await frontend.chat_prompt(conversation) for conversation in conversations]
            return await _collect([frontend.generate([prompt], options) for prompt in prompts])

        return self._host.call(work)

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _texts(prompts: Any) -> list[Text]:
    """Arrays and tensors of ids are taken too."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else value

    def is_ids(value: Any) -> bool:
        return isinstance(value, list | tuple) and all(isinstance(token, Integral) for token in value)

    prompts = plain(prompts)
    if isinstance(prompts, str) or (prompts and is_ids(prompts)):
        prompts = [prompts]
    if isinstance(prompts, list | tuple):
        texts = [plain(prompt) for prompt in prompts]
        if all(isinstance(text, str) or is_ids(text) for text in texts):
            return [text if isinstance(text, str) else [int(token) for token in text] for text in texts]
    raise InvalidRequest("prompts must be a text, a list of token ids, or a list of those", "prompt")


def _options(settings: dict[str, Any]) -> Options:
    guides = [_guide(kind, given) for kind in _GUIDE_KINDS if (given := settings.pop(kind, None)) is not None]
    if len(guides) > 1:
        raise InvalidRequest(f"give at most one of {', '.join(_GUIDE_KINDS)}")
    options = Options.of(**settings)
    options.guide = guides[0] if guides else options.guide
    options.logprobs = options.logprobs or 0
    return options


def _guide(kind: Any, given: Any) -> GuideSource:
    try:
        return GuideSource(kind, given if isinstance(given, str) else json.dumps(given))
    except TypeError as error:
        raise InvalidRequest(f"{kind} must be a text or plain JSON data: {error}", kind) from None


async def _collect(runs: list[Run]) -> list[Reply]:
    """Nothing has been sent yet, so a bad prompt among many has cost no work. One failure cancels the rest."""

    async def take_turns(queue: Iterator[Run]) -> None:
        for run in queue:
            await run.collect()

    queue = iter(runs)
    tasks = [asyncio.create_task(take_turns(queue)) for _ in runs[:_PROMPTS_AT_ONCE]]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [_reply(choice) for run in runs for choice in run.choices]


def _reply(choice: Choice) -> Reply:
    assert choice.finish_reason is not None
    return Reply(
        text=choice.text,
        token_ids=choice.token_ids,
        logprobs=[logprob.value for logprob in choice.logprobs],
        top_logprobs=[dict(logprob.top) for logprob in choice.logprobs],
        prompt_token_ids=choice.prompt.token_ids,
        prompt_logprobs=[logprob.value for logprob in choice.prompt_logprobs],
        finish_reason=choice.finish_reason,
        reasoning=choice.reasoning,
        tool_calls=choice.tool_calls,
        cached_tokens=choice.cached_tokens,
        fingerprint=choice.fingerprint,
    )
