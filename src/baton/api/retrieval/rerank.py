"""POST /v1/rerank."""

import math
import secrets
import struct

from msgspec import UNSET, Struct, UnsetType

from baton.api.dialect import frontend_for, weights_of
from baton.api.endpoint import Call
from baton.api.retrieval.common import VectorBody, VectorReply, VectorUsage, compute
from baton.frontend import Frontends
from baton.frontend.options import MAX_TOKENS, check_count, check_range
from baton.frontend.vectors import MAX_INPUTS
from baton.request.errors import InvalidRequest


class Document(Struct):
    text: str


class RerankBody(VectorBody, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: int = 0  # 0 is all
    return_documents: bool = True
    max_tokens_per_doc: int | None = None
    instruction: str | None = None  # for a reranker that reads one


class RankedDocument(Struct):
    index: int
    relevance_score: float  # from 0 to 1
    document: Document | UnsetType = UNSET


class Ranking(VectorReply, kw_only=True):
    id: str
    results: list[RankedDocument]  # the best first


async def rerank(frontends: Frontends, call: Call) -> Ranking:
    body: RerankBody = call.body
    if not body.documents:
        raise InvalidRequest("`documents` must hold at least one text.", "documents")
    check_count("documents", len(body.documents), MAX_INPUTS, "entries")
    check_range("top_n", body.top_n, 0, MAX_TOKENS)
    check_range("max_tokens_per_doc", body.max_tokens_per_doc, 1, MAX_TOKENS)
    frontend = await frontend_for(frontends, call, body.model)
    frontend.require("rerank")
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    vectors, run = await compute(
        frontend, call, lambda maker: maker.of_pairs(body.query, texts, body.instruction, body.max_tokens_per_doc)
    )
    logits = [struct.unpack("<f", vector)[0] for vector in vectors]
    best = sorted(range(len(texts)), key=lambda index: -logits[index])[: body.top_n or None]
    results = [
        RankedDocument(index, _sigmoid(logits[index]), Document(texts[index]) if body.return_documents else UNSET)
        for index in best
    ]
    usage, weights = VectorUsage(run.prompt_tokens, run.prompt_tokens), weights_of(run.weight_versions)
    return Ranking(id=f"rerank-{secrets.token_hex(12)}", model=run.model, usage=usage, results=results, **weights)


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 700)))
