"""`LLM`: a model in this process. Its answers equal a server's, because a request takes the same path."""

import asyncio
import contextlib
import json
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike, fspath
from typing import Any, Self, get_args

from baton.backends import BackendName
from baton.backends.base import Quantize
from baton.engine.config import EngineConfig
from baton.frontend import Choice, Conversation, Frontend, Options, Prompt, Run, ToolCall
from baton.frontend.run import all_or_none
from baton.llm.host import Host
from baton.llm.progress import showing_progress
from baton.request.errors import BatonError, InvalidRequest, SetupError
from baton.request.generation import GuideSource

_PROMPTS_AT_ONCE = 512  # twice what an engine runs, so that it never waits for work
_GUIDE_KINDS = ("json_schema", "regex", "grammar", "choice")

Text = str | Sequence[int]
Messages = Sequence[dict[str, Any]]
PerPrompt = Sequence[Mapping[str, Any] | None]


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

    def generate(
        self,
        prompts: Text | Sequence[Text],
        *,
        per_prompt: PerPrompt | None = None,
        progress: bool = False,
        **settings: Any,
    ) -> list[Reply]:
        """Continue one prompt or many, each a text or token ids. Replies are in order, `n` for each prompt.

        `per_prompt` has an entry for each prompt, whose settings go over the common ones.
        """

        async def prepare(frontend: Frontend, text: Text, own: dict[str, Any]) -> tuple[Prompt, Options]:
            options = _options(own)
            return await frontend.text_prompt(text), options

        return self._answer("prompts", _texts(prompts), prepare, settings, per_prompt, progress)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        tools: Sequence[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        reasoning_effort: str | None = None,
        per_prompt: PerPrompt | None = None,
        progress: bool = False,
        **settings: Any,
    ) -> list[Reply]:
        """Answer one conversation or many. Messages and tools have OpenAI's shape.

        `per_prompt` has an entry for each conversation, whose settings and tools go over the common ones.
        """
        if not isinstance(messages, list | tuple):
            raise InvalidRequest('messages must be a list like [{"role": "user", "content": "Hi"}]', "messages")
        many: Sequence[Any] = messages if all(isinstance(each, list | tuple) for each in messages) else [messages]
        settings |= {
            "tools": tools,
            "tool_choice": tool_choice,
            "parallel_tool_calls": parallel_tool_calls,
            "chat_template_kwargs": chat_template_kwargs,
            "reasoning_effort": reasoning_effort,
        }

        async def prepare(frontend: Frontend, each: Messages, own: dict[str, Any]) -> tuple[Prompt, Options]:
            conversation = Conversation(
                messages=list(each),
                tools=list(own.pop("tools") or ()),
                tool_choice=own.pop("tool_choice"),
                parallel_tool_calls=own.pop("parallel_tool_calls"),
                template_kwargs=own.pop("chat_template_kwargs") or {},
                reasoning_effort=own.pop("reasoning_effort"),
            )
            options = _options(own)
            conversation.guide, options.guide = options.guide, None
            return await frontend.chat_prompt(conversation), options

        return self._answer("conversations", many, prepare, settings, per_prompt, progress)

    def _answer(
        self,
        things: str,
        inputs: Sequence[Any],
        prepare: Callable[[Frontend, Any, dict[str, Any]], Awaitable[tuple[Prompt, Options]]],
        settings: dict[str, Any],
        per_prompt: PerPrompt | None,
        progress: bool,
    ) -> list[Reply]:
        """Nothing is sent before all are prepared, so a bad prompt among many costs no work."""
        entries = [None] * len(inputs) if per_prompt is None else list(per_prompt)
        if len(entries) != len(inputs) or not all(isinstance(entry, Mapping | None) for entry in entries):
            raise InvalidRequest(f"per_prompt must be a list of {len(inputs)} dicts, one a prompt", "per_prompt")

        def blaming(index: int) -> contextlib.AbstractContextManager[None]:
            return _blaming(f"{things}[{index}]") if len(inputs) > 1 else contextlib.nullcontext()

        async def take_turns(queue: Iterator[tuple[int, Run]]) -> None:
            for index, run in queue:
                with blaming(index):
                    await run.collect()
                advance()

        async def work(frontend: Frontend) -> list[Reply]:
            runs = []
            for index, (each, entry) in enumerate(zip(inputs, entries, strict=True)):
                with blaming(index):
                    prompt, options = await prepare(frontend, each, _merged(settings, entry or {}))
                    runs.append(frontend.generate([prompt], options))
                await asyncio.sleep(0)  # other threads' calls go on, and Ctrl-C is heard
            queue = enumerate(runs)
            await all_or_none([take_turns(queue) for _ in runs[:_PROMPTS_AT_ONCE]])
            return [_reply(choice) for run in runs for choice in run.choices]

        with showing_progress(things, len(inputs)) if progress else contextlib.nullcontext(lambda: None) as advance:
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
    forms = "prompts must be a text, a list of token ids, or a list of those"
    if not isinstance(prompts, list | tuple):
        raise InvalidRequest(forms, "prompt")
    texts = [plain(prompt) for prompt in prompts]
    for index, text in enumerate(texts):
        if not (isinstance(text, str) or is_ids(text)):
            raise InvalidRequest(f"{forms}, but prompts[{index}] is {text!r:.60}", "prompt")
    return [text if isinstance(text, str) else [int(token) for token in text] for text in texts]


def _merged(common: dict[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A prompt's own guide replaces the common one, whatever their kinds."""
    replaced = _GUIDE_KINDS if own.keys() & _GUIDE_KINDS else ()
    return {name: value for name, value in common.items() if name not in replaced} | dict(own)


@contextlib.contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except BatonError as error:
        raise type(error)(f"{where}: {error.message}", error.param) from None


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
