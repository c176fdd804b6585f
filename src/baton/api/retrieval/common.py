"""What embeddings and reranking share."""

from collections.abc import Callable
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from baton.api.dialect import record
from baton.api.endpoint import Call
from baton.frontend import Frontend, Options, VectorPrompt, VectorPrompts, VectorRun
from baton.frontend.frontend import in_thread_if_long
from baton.frontend.options import MAX_TOKENS
from baton.request.errors import InvalidRequest


class VectorBody(Struct, kw_only=True):
    model: str | None = None
    truncate: bool | Literal["END", "NONE"] = False  # Jina's and Cohere's
    truncation: bool = False  # Voyage's
    truncate_prompt_tokens: int | None = None  # vLLM's; -1 is the context
    cache_salt: str = ""
    priority: int = 0
    user: str | int = ""

    @property
    def truncate_to(self) -> int | None:
        tokens = self.truncate_prompt_tokens
        if tokens is None:
            return MAX_TOKENS if self.truncation or self.truncate in (True, "END") else None
        if tokens < 1 and tokens != -1:
            raise InvalidRequest("`truncate_prompt_tokens` must be at least 1, or -1.", "truncate_prompt_tokens")
        return MAX_TOKENS if tokens == -1 else tokens


class VectorUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class VectorReply(Struct, kw_only=True):
    model: str
    usage: VectorUsage
    weight_version: int
    weight_versions: list[int] | UnsetType = UNSET


async def compute(
    frontend: Frontend, call: Call, prompts: Callable[[VectorPrompts], list[VectorPrompt]]
) -> tuple[list[bytes], VectorRun]:
    body: VectorBody = call.body
    maker = VectorPrompts(frontend, body.truncate_to)
    options = Options(cache_salt=body.cache_salt, priority=body.priority, user=body.user)
    run = await in_thread_if_long(len(call.raw), lambda: VectorRun(frontend, prompts(maker), options))
    try:
        return await run.collect(), run
    finally:
        record(call, run)
