"""Embeddings in OpenAI's shape, and reranking in Cohere's and Jina's."""

from functools import partial

from baton.api.endpoint import Endpoint
from baton.api.retrieval.embeddings import Embeddings, EmbeddingsBody, embed
from baton.api.retrieval.rerank import Ranking, RerankBody, rerank
from baton.frontend import Frontends


def retrieval_endpoints(frontends: Frontends) -> list[Endpoint]:
    ranking = partial(Endpoint, "POST", handler=partial(rerank, frontends), body=RerankBody, reply=Ranking)
    return [
        Endpoint(
            "POST",
            "/v1/embeddings",
            partial(embed, frontends),
            summary="Turn texts or token ids into vectors",
            body=EmbeddingsBody,
            reply=Embeddings,
        ),
        ranking("/v1/rerank", summary="Order documents by how well they answer a query"),
        ranking("/v2/rerank", summary="The same as /v1/rerank, at the address that Cohere's newer clients use"),
    ]
