"""One model's front end."""

import asyncio
import copy
import hashlib
import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

import msgspec

from baton.frontend.choice import Choice
from baton.frontend.options import (
    MAX_CHOICES,
    REST_OF_CONTEXT,
    Options,
    check_count,
    defaults_of_model,
    describe_defaults,
)
from baton.frontend.prompts import ChatRenderer, Conversation, Prompt, check_token_ids
from baton.frontend.run import FIRST_TOKEN, TOKEN_GAP, Run
from baton.request.commands import EngineInfo, Task
from baton.request.errors import InvalidRequest, NotFound
from baton.request.generation import Request, Sampling
from baton.router import Router
from baton.text.detokenizer import Detokenizer
from baton.text.tokenizer import Tokenizer

MAX_TOKENIZED = 2_000_000  # characters or ids; the tokenizer needs about a hundred bytes for each

_INLINE_CHARACTERS = 2000  # about a millisecond of tokenizing; more goes to a thread, so that streams flow on
_CHARACTERS_A_TOKEN = 8  # twice what prose has, so a prompt that fits is nearly always tokenized once
_CUT_TOKENS = 64  # more than cutting a text can add to the count of its tokens
_USER_CHARACTERS = 512  # of `user`, which only strategies read
_USES: dict[Task, str] = {
    "generate": "generates text, at /v1/chat/completions, /v1/completions, /v1/responses and /v1/messages",
    "embed": "gives embeddings, at /v1/embeddings",
    "rerank": "ranks documents, at /v1/rerank",
}

T = TypeVar("T")

log = logging.getLogger(__name__)


class ModelNotFound(NotFound):
    code = "model_not_found"


class ContextExceeded(InvalidRequest):
    """Agent libraries know this code, and the words "maximum context length", as the cue to shorten a history."""

    code = "context_length_exceeded"
    excess: tuple[int, int] | None = None  # the tokens asked for (a guess, if not all were counted), and the context


class Frontend:
    """Building one reads the tokenizer, which takes a few tenths of a second."""

    def __init__(self, router: Router, info: EngineInfo, defaults: Options, generation_config: bool = True) -> None:
        self.info = info
        self.defaults = defaults
        self.tokenizer = Tokenizer(info.files)
        self.renderer = ChatRenderer(self.tokenizer)
        self.router = router
        self._adapter = self._client = self._cache_group = ""
        self._chat_defaults = defaults_of_model(info.files) if generation_config else Options()
        sources = {"the model's own, in chats": self._chat_defaults, "this server's": defaults}
        if info.task == "generate":
            for histogram in (FIRST_TOKEN, TOKEN_GAP):  # a series is there from the start, at 0
                histogram.labels(info.model)
            if applied := describe_defaults(sources):
                log.info("%s: a request that leaves them out gets %s", info.model, applied)

    def view(self, info: EngineInfo, adapter: str, client: str, cache_group: str) -> Self:
        """The same tokenizer and template, for one adapter and one client."""
        view = copy.copy(self)
        view.info, view._adapter, view._client, view._cache_group = info, adapter, client, cache_group
        return view

    @property
    def name(self) -> str:
        """What replies call the model."""
        return self._adapter or self.info.model

    def require(self, task: Task) -> None:
        if self.info.task != task:
            raise InvalidRequest(
                f"The model `{self.name}` does not serve this route. It {_USES[self.info.task]}.", "model"
            )

    @property
    def vocab_size(self) -> int:
        return min(self.info.vocab_size, self.tokenizer.vocab_size)

    async def text_prompt(self, prompt: str | Sequence[int], add_special_tokens: bool = True) -> Prompt:
        (encoded,) = await self.text_prompts([prompt], add_special_tokens)
        return encoded

    async def text_prompts(
        self, prompts: Sequence[str | Sequence[int]], add_special_tokens: bool = True
    ) -> list[Prompt]:
        """Token ids are taken as they are. The first prompt that is too long ends the work."""

        def encode(prompt: str | Sequence[int]) -> Prompt:
            if isinstance(prompt, str):
                return Prompt(self._encode_prompt(prompt, add_special_tokens, "prompt"))
            self._check_fit(len(prompt), "prompt")
            check_token_ids(prompt, self.vocab_size, "prompt")
            return Prompt(list(prompt))

        self.require("generate")
        check_count("prompt", len(prompts), MAX_CHOICES, "entries")
        return await in_thread_if_long(sum(map(len, prompts)), lambda: [encode(prompt) for prompt in prompts])

    async def chat_prompt(self, conversation: Conversation) -> Prompt:
        def encode() -> Prompt:
            text, plan = self.renderer.render(conversation)
            return Prompt(self._encode_prompt(text, conversation.add_special_tokens, "messages"), plan)

        self.require("generate")
        size = len(msgspec.json.encode(conversation, enc_hook=str))
        return await in_thread_if_long(size, encode)

    def generate(
        self, prompts: Sequence[Prompt], options: Options, lease: str | None = None, ceiling: bool = False
    ) -> Run:
        """The choices are in the order of their prompts, `options.n` of each. Raises `InvalidRequest`.

        A `max_tokens` that is only a `ceiling` gives way to the context.
        """
        options.check()
        check_count("n", len(prompts) * options.n, MAX_CHOICES, "choices over all prompts")
        check_token_ids(options.logit_bias, self.vocab_size, "logit_bias")
        check_token_ids(options.stop_token_ids, self.vocab_size, "stop_token_ids")
        stop_ids = [*options.stop_token_ids, *self._special_ids_among(options.stops)]
        unspoken = frozenset([*stop_ids, *self.info.eos_token_ids])

        name, new_request = secrets.token_hex(8), self.request_maker(options)
        requests, choices, samplings = list[Request](), dict[str, Choice](), dict[bool, Sampling]()
        for prompt in prompts:
            max_tokens, is_chat = self._max_tokens(prompt, options, ceiling), prompt.plan is not None
            if is_chat not in samplings or not options.seeded:  # all of them share one `logit_bias`
                samplings[is_chat] = options.sampling(*[self._chat_defaults] * is_chat, self.defaults)
            for number in range(options.n):
                request = new_request(
                    id=f"{name}-{len(choices)}",
                    prompt=prompt.token_ids,
                    max_tokens=max_tokens,
                    choice=number,
                    sampling=samplings[is_chat],
                    guide=(prompt.plan.guide if prompt.plan else None) or options.guide,
                    stop_token_ids=stop_ids,
                    ignore_eos=options.ignore_eos,
                    logprobs=options.logprobs,
                    prompt_logprobs=options.prompt_logprobs and number == 0,  # `Run` gives them to the others
                    processed_logprobs=options.processed_logprobs,
                )
                requests.append(request)
                choices[request.id] = Choice(len(choices), prompt, options, self.tokenizer, unspoken)
        return Run(self.name, requests, choices, lambda: self.router.generate(requests, lease=lease))

    def request_maker(self, options: Options) -> Callable[..., Request]:
        """`Request`, with the fields that say for which model and for whom."""
        salted: Any = [self._cache_group, options.cache_salt]
        return partial(
            Request,
            model=self.info.model,
            adapter=self._adapter,
            cache_salt=hashlib.sha256(repr(salted).encode()).hexdigest() if any(salted) else "",
            priority=options.priority,
            client=self._client,
            user=str(options.user or "")[:_USER_CHARACTERS],
        )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        token_ids = self.tokenizer.encode(text, add_special_tokens)
        if len(token_ids) > 1 and token_ids[0] == token_ids[1] and add_special_tokens:
            bos = self.tokenizer.config.get("bos_token")
            if bos and text.startswith(bos) and not text.startswith(bos * 2):
                del token_ids[0]  # a client that renders the template itself has written the BOS already
        return token_ids

    def tokenize(self, source: str | Conversation, add_special_tokens: bool) -> list[int]:
        """Also what does not fit the context."""
        field, text = ("prompt", source) if isinstance(source, str) else ("messages", self.renderer.render(source)[0])
        check_count(field, len(text), MAX_TOKENIZED, "characters")
        return self.encode(text, add_special_tokens)

    def detokenizer(self, skip_special: bool) -> Detokenizer:
        return Detokenizer(self.tokenizer, self.tokenizer.special_ids if skip_special else ())

    def enough_of(self, text: str, tokens: int) -> str:
        """All of `text`, or else a start of it that has more than `tokens` tokens. The rest is never tokenized."""
        size = (tokens + _CUT_TOKENS) * _CHARACTERS_A_TOKEN
        while 2 * size < len(text):
            if len(self.tokenizer.encode(text[:size], False)) > tokens + _CUT_TOKENS:
                return text[:size]
            size *= 2
        return text

    def _encode_prompt(self, text: str, add_special_tokens: bool, field: str) -> list[int]:
        if len(self.enough_of(text, self.info.context)) < len(text):
            raise self._too_long(f"{len(text)} characters, which cannot fit", field, len(text) // 4)
        token_ids = self.encode(text, add_special_tokens)
        self._check_fit(len(token_ids), field)
        return token_ids

    def _check_fit(self, length: int, field: str) -> None:
        if length > self.info.context:
            raise self._too_long(f"{length} tokens, which leaves no room for a reply", field, length)

    def _special_ids_among(self, stops: Sequence[str]) -> list[int]:
        """Special tokens are left out of the text, so a stop string that names one must stop at its id."""
        added = self.tokenizer.added_tokens
        return [added[stop] for stop in stops if added.get(stop) in self.tokenizer.special_ids]

    def _max_tokens(self, prompt: Prompt, options: Options, ceiling: bool) -> int:
        length, wanted = len(prompt.token_ids), options.max_tokens
        room = self.info.context - length
        if length == 0:
            raise InvalidRequest(f"`{prompt.field}` is empty: it must have at least 1 token.", prompt.field)
        if wanted is None:
            wanted, ceiling = self.defaults.max_tokens, True
        if wanted is None or wanted == REST_OF_CONTEXT:
            wanted, ceiling = self.info.context, True
        if room < 0 or (room == 0 and wanted and ceiling):
            raise self._too_long(f"{length} tokens, which leaves no room for a reply", prompt.field, length + 1)
        if wanted > room and not ceiling:
            excess = f"With {wanted} more that makes {length + wanted}: `max_tokens` can be at most {room}"
            raise self._too_long(f"{length} tokens. {excess}", prompt.field, length + wanted, at_fault="max_tokens")
        return min(wanted, room)

    def _too_long(self, size: str, field: str, tokens: int, at_fault: str | None = None) -> ContextExceeded:
        limit = f"This model's maximum context length is {self.info.context} tokens"
        if self.info.context == self.info.kv_tokens:
            limit += " (the size of the KV pool)"
        error = ContextExceeded(f"{limit}, and `{field}` has {size}.", at_fault or field)
        error.excess = tokens, self.info.context
        return error


async def in_thread_if_long(characters: int, work: Callable[[], T]) -> T:
    return work() if characters <= _INLINE_CHARACTERS else await asyncio.to_thread(work)
