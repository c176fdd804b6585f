"""POST /v1/embeddings."""

import base64
import math
import struct
from typing import Any, Literal

import msgspec
from msgspec import Struct

from baton.api.dialect import frontend_for, weights_of
from baton.api.endpoint import Call
from baton.api.retrieval.common import VectorBody, VectorReply, VectorUsage, compute
from baton.frontend import Frontends
from baton.frontend.frontend import in_thread_if_long
from baton.frontend.options import MAX_TOKENS, check_count, check_range
from baton.frontend.vectors import MAX_INPUTS
from baton.request.errors import InvalidRequest

_FOREIGN_IDS = "LangChain sends the ids of OpenAI's tokenizer, unless it is given check_embedding_ctx_length=False."


class EmbeddingsBody(VectorBody, kw_only=True):
    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class Embedding(Struct):
    index: int
    embedding: list[float] | str  # the string is little-endian float32, in base64
    object: Literal["embedding"] = "embedding"


class Embeddings(VectorReply, kw_only=True):
    object: Literal["list"] = "list"
    data: list[Embedding]


async def embed(frontends: Frontends, call: Call) -> Embeddings:
    body: EmbeddingsBody = call.body
    kinds = {str} if isinstance(body.input, str) else set(map(type, body.input))
    if len(kinds) != 1:
        raise InvalidRequest("`input` must be a text, token ids, or a list of texts or of lists of ids.", "input")
    single = isinstance(body.input, str) or kinds == {int}
    inputs: Any = [body.input] if single else body.input
    check_count("input", len(inputs), MAX_INPUTS, "entries")
    check_range("dimensions", body.dimensions, 1, MAX_TOKENS)
    frontend = await frontend_for(frontends, call, body.model)
    frontend.require("embed")

    def where(index: int) -> str:
        return "input" if single else f"input[{index}]"

    try:
        vectors, run = await compute(frontend, call, lambda maker: maker.of_inputs(inputs, where))
    except InvalidRequest as error:
        if "unknown token id" in error.message:
            raise InvalidRequest(f"{error.message} {_FOREIGN_IDS}", error.param) from None
        raise
    check_range("dimensions", body.dimensions, 1, len(vectors[0]) // 4)

    def entries() -> list[Any]:
        """Each is encoded by itself, so that other threads get their turns in between."""
        return [msgspec.Raw(msgspec.json.encode(_entry(index, vector, body))) for index, vector in enumerate(vectors)]

    data = await in_thread_if_long(sum(map(len, vectors)) // 16, entries)
    usage = VectorUsage(run.prompt_tokens, run.prompt_tokens)
    return Embeddings(model=run.model, usage=usage, data=data, **weights_of(run.weight_versions))


def _entry(index: int, vector: bytes, body: EmbeddingsBody) -> Embedding:
    if body.dimensions and 4 * body.dimensions < len(vector):
        vector = _shortened(_floats(vector), body.dimensions)
    return Embedding(index, base64.b64encode(vector).decode() if body.encoding_format == "base64" else _floats(vector))


def _shortened(values: list[float], dimensions: int) -> bytes:
    """A vector of length 1 stays one, as at OpenAI."""
    kept = values[:dimensions]
    length = math.hypot(*kept) if math.isclose(math.hypot(*values), 1, rel_tol=1e-3) else 1
    return struct.pack(f"<{dimensions}f", *(value / (length or 1) for value in kept))


def _floats(vector: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(vector) // 4}f", vector))
