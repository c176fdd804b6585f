"""One model's front end, and the set of them over a router."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

from baton.frontend.choice import Choice
from baton.frontend.options import MAX_CHOICES, Options, check_count
from baton.frontend.prompts import ChatRenderer, Conversation, Prompt, check_token_ids
from baton.frontend.run import Run
from baton.request.commands import EngineInfo
from baton.request.errors import InvalidRequest, NotFound, Unavailable
from baton.request.generation import Request
from baton.router import Router
from baton.text.detokenizer import Detokenizer
from baton.text.tokenizer import Tokenizer

_INLINE_CHARACTERS = 2000  # about a millisecond of tokenizing; more goes to a thread, so that streams flow on

T = TypeVar("T")


class ModelNotFound(NotFound):
    code = "model_not_found"


class ContextExceeded(InvalidRequest):
    """Agent libraries know this code, and the words "maximum context length", as the cue to shorten a history."""

    code = "context_length_exceeded"


class Frontend:
    """Building one reads the tokenizer, which takes a few tenths of a second."""

    def __init__(self, router: Router, info: EngineInfo, defaults: Options) -> None:
        self.info = info
        self.defaults = defaults
        self.tokenizer = Tokenizer(info.files)
        self.renderer = ChatRenderer(self.tokenizer)
        self._router = router
        self._longest_token = max(map(len, self.tokenizer.vocabulary))

    @property
    def vocab_size(self) -> int:
        return min(self.info.vocab_size, self.tokenizer.vocab_size)

    async def text_prompt(self, prompt: str | Sequence[int], add_special_tokens: bool = True) -> Prompt:
        (encoded,) = await self.text_prompts([prompt], add_special_tokens)
        return encoded

    async def text_prompts(
        self, prompts: Sequence[str | Sequence[int]], add_special_tokens: bool = True
    ) -> list[Prompt]:
        """Token ids are taken as they are."""

        def encode(prompt: str | Sequence[int]) -> Prompt:
            if isinstance(prompt, str):
                return Prompt(self._encode_prompt(prompt, add_special_tokens, "prompt"))
            check_token_ids(prompt, self.vocab_size, "prompt")
            return Prompt(list(prompt))

        check_count("prompt", len(prompts), MAX_CHOICES, "entries")
        return await in_thread_if_long(sum(map(len, prompts)), lambda: [encode(prompt) for prompt in prompts])

    async def chat_prompt(self, conversation: Conversation) -> Prompt:
        def encode() -> Prompt:
            text, plan = self.renderer.render(conversation)
            return Prompt(self._encode_prompt(text, conversation.add_special_tokens, "messages"), plan)

        size = len(msgspec.json.encode(conversation, enc_hook=str))
        return await in_thread_if_long(size, encode)

    def generate(self, prompts: Sequence[Prompt], options: Options, lease: str | None = None) -> Run:
        """The choices are in the order of their prompts, `options.n` of each. Raises `InvalidRequest`."""
        options.check()
        check_count("n", len(prompts) * options.n, MAX_CHOICES, "choices over all prompts")
        check_token_ids(options.logit_bias, self.vocab_size, "logit_bias")
        check_token_ids(options.stop_token_ids, self.vocab_size, "stop_token_ids")
        stop_ids = [*options.stop_token_ids, *self._special_ids_among(options.stops)]
        unspoken = frozenset([*stop_ids, *self.info.eos_token_ids])

        name, requests, choices = secrets.token_hex(8), [], dict[str, Choice]()
        for prompt in prompts:
            max_tokens, sampling = self._max_tokens(prompt, options), options.sampling(self.defaults)
            for number in range(options.n):
                request = Request(
                    id=f"{name}-{len(choices)}",
                    model=self.info.model,
                    prompt=prompt.token_ids,
                    max_tokens=max_tokens,
                    choice=number,
                    sampling=sampling,
                    guide=(prompt.plan.guide if prompt.plan else None) or options.guide,
                    stop_token_ids=stop_ids,
                    ignore_eos=options.ignore_eos,
                    logprobs=options.logprobs,
                    prompt_logprobs=options.prompt_logprobs,
                )
                requests.append(request)
                choices[request.id] = Choice(len(choices), prompt, options, self.tokenizer, unspoken)
        return Run(choices, lambda: self._router.generate(requests, lease=lease))

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        token_ids = self.tokenizer.encode(text, add_special_tokens)
        if len(token_ids) > 1 and token_ids[0] == token_ids[1] and add_special_tokens:
            bos = self.tokenizer.config.get("bos_token")
            if bos and text.startswith(bos) and not text.startswith(bos * 2):
                del token_ids[0]  # a client that renders the template itself has written the BOS already
        return token_ids

    def detokenizer(self, skip_special: bool) -> Detokenizer:
        return Detokenizer(self.tokenizer, self.tokenizer.special_ids if skip_special else ())

    def _encode_prompt(self, text: str, add_special_tokens: bool, field: str) -> list[int]:
        if len(text) > self.info.context * self._longest_token:  # refused without seconds of tokenizing
            raise self._too_long(f"{len(text)} characters, which cannot fit", field)
        return self.encode(text, add_special_tokens)

    def _special_ids_among(self, stops: Sequence[str]) -> list[int]:
        """Special tokens are left out of the text, so a stop string that names one must stop at its id."""
        added = self.tokenizer.added_tokens
        return [added[stop] for stop in stops if added.get(stop) in self.tokenizer.special_ids]

    def _max_tokens(self, prompt: Prompt, options: Options) -> int:
        length, wanted = len(prompt.token_ids), options.max_tokens
        room = self.info.context - length
        if length == 0:
            raise InvalidRequest(f"`{prompt.field}` is empty: it must have at least 1 token.", prompt.field)
        if room < 0 or (room == 0 and wanted is None):
            raise self._too_long(f"{length} tokens, which leaves no room for a reply", prompt.field)
        if wanted is None:
            return room if self.defaults.max_tokens is None else min(room, self.defaults.max_tokens)
        if wanted > room:
            excess = f"With {wanted} more that makes {length + wanted}: `max_tokens` can be at most {room}"
            raise self._too_long(f"{length} tokens. {excess}", prompt.field, at_fault="max_tokens")
        return wanted

    def _too_long(self, size: str, field: str, at_fault: str | None = None) -> ContextExceeded:
        limit = f"This model's maximum context length is {self.info.context} tokens"
        if self.info.context == self.info.kv_tokens:
            limit += " (the size of the KV pool)"
        return ContextExceeded(f"{limit}, and `{field}` has {size}.", at_fault or field)


class Frontends:
    """A `Frontend` for each model that a router has now, built on first use."""

    def __init__(self, router: Router, defaults: Options | None = None) -> None:
        self.router = router
        self._defaults = defaults or Options()
        self._built: dict[str, Frontend] = {}
        self._building = asyncio.Lock()

    async def get(self, name: str | None = None) -> Frontend:
        """No name means the only model. Raises `NotFound`, or `Unavailable` while there is none."""
        info = self.info(name)
        frontend = self._built.get(info.model)
        if frontend is None or frontend.info.files != info.files:
            frontend = await asyncio.shield(self._build(info))  # a client that leaves does not waste the work
        frontend.info = info
        return frontend

    async def _build(self, info: EngineInfo) -> Frontend:
        async with self._building:
            if info.model not in self._built or self._built[info.model].info.files != info.files:
                self._built[info.model] = await asyncio.to_thread(Frontend, self.router, info, self._defaults)
            return self._built[info.model]

    def info(self, name: str | None) -> EngineInfo:
        models = self.router.models
        if name and name in models:
            return models[name]
        if not models:
            raise Unavailable("No engine is ready yet.")
        served = ", ".join(f"`{model}`" for model in models)
        if name:
            raise ModelNotFound(f"The model `{name[:200]}` does not exist. This server has {served}.", "model")
        if len(models) > 1:
            raise InvalidRequest(f"`model` is required, since this server has {served}.", "model")
        return next(iter(models.values()))


async def in_thread_if_long(characters: int, work: Callable[[], T]) -> T:
    return work() if characters <= _INLINE_CHARACTERS else await asyncio.to_thread(work)
