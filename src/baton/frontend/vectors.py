"""Texts in, vectors out: embeddings, and a reranker's scores."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from baton.frontend.frontend import ContextExceeded, Frontend
from baton.frontend.options import Options
from baton.frontend.prompts import check_token_ids
from baton.frontend.run import Times, all_or_none
from baton.request.errors import InvalidRequest, Overloaded, Unavailable
from baton.request.events import Started
from baton.request.generation import Request

MAX_INPUTS = 2048  # OpenAI's

_AT_ONCE = 128  # of one call's inputs: they fill an engine's steps, and leave its queue to other calls
_TOKENIZED_TOGETHER = 64
_FULL_ENGINE_SECONDS = 0.1

# The prompt that Qwen3's rerankers were trained on.
_QWEN_BEFORE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct"
    ' provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_QWEN_AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class VectorPrompt(NamedTuple):
    token_ids: list[int]
    second_text: int = 0


class VectorPrompts:
    """Makes an encoder's prompts, which may take long and is safe in a thread.

    With `truncate_to` a prompt is cut to that many tokens, or to the context if that is less. Without, it is refused.
    """

    def __init__(self, frontend: Frontend, truncate_to: int | None) -> None:
        self._frontend, self._tokenizer = frontend, frontend.tokenizer
        self._truncates = truncate_to is not None
        self._limit = min(frontend.info.context, truncate_to or frontend.info.context)

    def of_inputs(self, inputs: Sequence[str] | Sequence[list[int]], where: Callable[[int], str]) -> list[VectorPrompt]:
        """Token ids are taken as they are."""
        texts = [text for text in inputs if isinstance(text, str)]
        before, after = self._frame("a")[0] if texts else ([], [])
        prompts = []
        for index, ids in enumerate(self._encode(texts) if texts else inputs):
            assert isinstance(ids, list)
            check_token_ids(ids, self._frontend.vocab_size, where(index))
            room = self._room(len(before) + len(after), len(ids), where(index))
            prompts.append(VectorPrompt([*before, *ids[:room], *after]))
            if not prompts[-1].token_ids:
                raise InvalidRequest(f"`{where(index)}` is empty: it must have at least 1 token.", where(index))
        return prompts

    def of_pairs(
        self, query: str, documents: Sequence[str], instruction: str | None, document_tokens: int | None
    ) -> list[VectorPrompt]:
        """Of each document, only the first `document_tokens` are read."""
        if "<|im_start|>" in self._tokenizer.added_tokens:
            return self._of_questions(query, documents, instruction or _QWEN_INSTRUCTION, document_tokens)
        if instruction:
            raise InvalidRequest(f"The model `{self._frontend.name}` takes no `instruction`.", "instruction")
        (before, between, after), second_begins = self._frame("a", "b")
        (asked,), added, prompts = self._encode([query]), len(before) + len(between) + len(after), []
        self._room(added, len(asked), "query")
        for index, ids in enumerate(self._encode(documents)):
            ids = ids[:document_tokens]
            room = self._room(added, len(asked) + len(ids), f"documents[{index}]", " with the query")
            first, second = _shares(len(asked), len(ids), room)
            head = [*before, *asked[:first]]
            second_text = 0 if second_begins is None else len(head) + second_begins
            prompts.append(VectorPrompt([*head, *between, *ids[:second], *after], second_text))
        return prompts

    def _of_questions(
        self, query: str, documents: Sequence[str], instruction: str, document_tokens: int | None
    ) -> list[VectorPrompt]:
        lead = f"<Instruct>: {instruction}\n<Query>: {query}\n<Document>:"
        before, after, asked = self._encode([_QWEN_BEFORE, _QWEN_AFTER, lead])
        added, prompts = len(before) + len(after) + len(asked), []
        if added >= self._limit:  # cut, it would leave nothing of the documents
            raise self._too_long(added, "query", " with the instruction and the model's prompt")
        # The tokenizer splits before the space, so the ids are those of the whole text.
        for index, ids in enumerate(self._encode([f" {document}" for document in documents])):
            ids = ids[:document_tokens]
            room = self._room(added, len(ids), f"documents[{index}]", " with the query")
            prompts.append(VectorPrompt([*before, *asked, *ids[:room], *after]))
        return prompts

    def _encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """A few at a time and no further than needed, so that a refusal is quick."""
        for start in range(0, len(texts), _TOKENIZED_TOGETHER):
            enough = [
                self._frontend.enough_of(text, self._limit) for text in texts[start : start + _TOKENIZED_TOGETHER]
            ]
            yield from (encoding.ids for encoding in self._tokenizer.encode_texts(enough))

    def _frame(self, *samples: str) -> tuple[list[list[int]], int | None]:
        """The special tokens before, between and after texts, and how far past the first text the type id changes."""
        encodings = self._tokenizer.encode_texts(samples)
        framed, gaps, position = self._tokenizer.frame(*encodings), [], 0
        for encoding in encodings:
            start = framed.special_tokens_mask.index(0, position)
            gaps.append(framed.ids[position:start])
            position = start + len(encoding.ids)
        first_ends = len(gaps[0]) + len(encodings[0].ids)
        changes = framed.type_ids.index(1) - first_ends if 1 in framed.type_ids else None
        return [*gaps, framed.ids[position:]], changes

    def _room(self, added: int, length: int, where: str, counting: str = "") -> int:
        """How many of `length` tokens stay, beside `added` ones that cannot be cut."""
        if added + length <= self._limit:
            return length
        if not self._truncates or added >= self._limit:
            raise self._too_long(added + length, where, counting)
        return self._limit - added

    def _too_long(self, length: int, where: str, counting: str) -> ContextExceeded:
        size = f"`{where}` has at least {length} tokens{counting}"
        if self._limit < self._frontend.info.context:
            return ContextExceeded(f"{size}, and cannot be cut to {self._limit}.", where)
        advice = "Shorten it." if self._truncates else "Split it, or send `truncate: true` to drop its end."
        return ContextExceeded(
            f"This model's maximum context length is {self._limit} tokens, and {size}. {advice}", where
        )


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The longer text is cut first, as by the tokenizers library."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


class VectorRun:
    """The vectors of one call, while they are computed."""

    def __init__(self, frontend: Frontend, prompts: Sequence[VectorPrompt], options: Options) -> None:
        options.check()
        self.model = frontend.name
        self.engines: list[str] = []
        self.weight_versions: set[int] = set()
        self.prompt_tokens = self.cached_tokens = 0  # so far
        self.times = Times()
        self._router = frontend.router
        name, new_request = secrets.token_hex(8), frontend.request_maker(options)
        self._waiting = deque(
            (index, new_request(id=f"{name}-{index}", prompt=ids, second_text=second, max_tokens=0, pooled=True))
            for index, (ids, second) in enumerate(prompts)
        )
        self._vectors = [b""] * len(prompts)
        self._workers = min(len(prompts), _AT_ONCE)

    async def collect(self) -> list[bytes]:
        """Little-endian float32, in the order of the prompts. Raises `BatonError`."""
        try:
            await all_or_none([self._work() for _ in range(self._workers)])
        finally:
            self.times.all_was_prompt(time.perf_counter())
        return self._vectors

    async def _work(self) -> None:
        """A full engine thins the workers out. It refuses the call only if it has room for none of it."""
        try:
            while self._waiting:
                index, request = self._waiting.popleft()
                try:
                    self._vectors[index] = await self._vector(request)
                except Overloaded:
                    self._waiting.appendleft((index, request))
                    if self._workers > 1:
                        return
                    if not self.prompt_tokens:
                        raise
                    await asyncio.sleep(_FULL_ENGINE_SECONDS)
        finally:
            self._workers -= 1

    async def _vector(self, request: Request) -> bytes:
        generation, start = self._router.generate([request]), None
        try:
            while True:
                for event in await anext(generation):
                    if isinstance(event, Started):
                        start = event
                    elif event.finish:
                        return self._take(start, request, generation.engines)
        finally:
            generation.close()

    def _take(self, start: Started | None, request: Request, engines: list[str]) -> bytes:
        if start is None or start.vector is None:
            raise Unavailable("The engine cancelled the request.")
        self.times.start(start, time.perf_counter())
        self.weight_versions.add(start.weight_version)
        self.prompt_tokens += len(request.prompt)
        self.cached_tokens += start.cached_tokens
        self.engines += [name for name in engines if name not in self.engines]
        return start.vector
