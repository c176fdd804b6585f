"""/v1/embeddings and /v1/rerank over real tokenizers, and an engine whose vectors tell what it was sent."""

import asyncio
import math
import struct

import openai
import pytest
import tokenizers
from msgspec.structs import replace

from baton.api.openai import llm_endpoints
from baton.checkpoints import read_text_files
from baton.frontend import Frontends
from baton.request.errors import Overloaded
from baton.request.events import Tokens
from tests.api.harness import ScriptedRouter, serving, started
from tests.api.test_dialects import mutations
from tests.support.servers import running

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
CONTEXT = 24


def vector_of(request):
    if request.model == "embedder":
        return (
            struct.pack("<3f", 0.6, 0.0, 0.8)
            if len(request.prompt) == 3
            else struct.pack("<3f", 3, 4, len(request.prompt))
        )
    return struct.pack("<f", 10.0 * len(request.prompt) - 100)


async def script(requests):
    (request,) = requests
    assert request.pooled and request.max_tokens == 0
    yield [replace(started(request), vector=vector_of(request))]
    yield [Tokens(request.id, [], None, "length")]


@pytest.fixture(scope="module")
def files():
    return read_text_files("cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.fixture(scope="module")
def router(files):
    router = ScriptedRouter("chat", "embedder", "reranker", "qwen")
    for name, task in (("embedder", "embed"), ("reranker", "rerank")):
        router.models[name] = replace(router.models[name], task=task, files=files, vocab_size=30522, context=CONTEXT)
    router.models["qwen"] = replace(router.models["qwen"], task="rerank")
    router.script = script
    return router


@pytest.fixture(scope="module")
def site(router):
    with serving(llm_endpoints(Frontends(router))) as site:
        yield site


@pytest.fixture(scope="module")
def reference(files):
    reference = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
    reference.no_padding()
    reference.enable_truncation(CONTEXT)
    return reference


def sent(router, count):
    requests = [generation.requests[0] for generation in router.generations[-count:]]
    return sorted(requests, key=lambda request: int(request.id.rpartition("-")[2]))


def test_texts_and_ids_come_back_in_order_as_floats_or_base64(router, site, reference):
    client, texts = site.client(), ["Héllo, WORLD! " * (1 + index % 4) for index in range(300)]
    ids = [reference.encode(text).ids for text in texts]
    for inputs in (texts, ids):
        for form in ("float", openai.omit):  # left to itself, the SDK asks for base64
            reply = client.embeddings.create(model="embedder", input=inputs, encoding_format=form)
            assert [(entry.index, entry.embedding) for entry in reply.data] == [
                (index, [3, 4, len(each)]) for index, each in enumerate(ids)
            ]
            assert [request.prompt for request in sent(router, 300)] == ids
            assert reply.usage.prompt_tokens == sum(map(len, ids))
    assert len(client.embeddings.create(model="embedder", input=ids[0]).data) == 1


def test_dimensions_keep_a_unit_vector_one(site):
    reply = site.client().embeddings.create(model="embedder", input=["a", "a b"], dimensions=2)
    assert [entry.embedding for entry in reply.data] == [[1, 0], [3, 4]]


@pytest.mark.parametrize("spelling", [{"truncate": True}, {"truncate": "END"}, {"truncate_prompt_tokens": -1}])
def test_long_input_is_cut_only_when_asked(router, site, reference, spelling):
    body = {"model": "embedder", "input": ["short", "word after word " * 100_000]}
    reply = site.send("POST", EMBED, body)
    assert (reply.status, reply.error["param"], reply.error["code"]) == (400, "input[1]", "context_length_exceeded")
    assert site.send("POST", EMBED, body | spelling).status == 200
    assert sent(router, 2)[1].prompt == reference.encode("word after word " * 20).ids


@pytest.mark.parametrize("query_words", [0, 3, 10, 11, 15, 40])
def test_pairs_are_framed_and_cut_as_by_the_tokenizer(router, site, reference, query_words):
    query, documents = "why " * query_words, ["so " * count for count in (1, 5, 10, 11, 15, 40, 60)]
    assert (
        site.send(
            "POST", RERANK, {"model": "reranker", "query": query, "documents": documents, "truncate": True}
        ).status
        == 200
    )
    right = [reference.encode(query, document) for document in documents]
    got = [(request.prompt, request.second_text) for request in sent(router, len(documents))]
    assert got == [(pair.ids, pair.type_ids.index(1)) for pair in right]


def test_documents_come_best_first_even_where_scores_round_to_one(site):
    documents = ["a " * count for count in (6, 19, 1, 20)]
    body = {"model": "reranker", "query": "q", "documents": [*documents[:3], {"text": documents[3]}]}
    results = site.send("POST", RERANK, body).json["results"]
    assert [(result["index"], result["document"]["text"]) for result in results] == [
        (i, documents[i]) for i in (3, 1, 0, 2)
    ]
    assert [result["relevance_score"] for result in results] == [1, 1, 0.5, 1 / (1 + math.exp(50))]
    reply = site.send("POST", "/v2/rerank", body | {"top_n": 1, "return_documents": False, "max_tokens_per_doc": 6})
    assert reply.json["results"] == [{"index": 0, "relevance_score": 0.5}]


def test_qwens_reranker_gets_its_makers_prompt(router, site):
    site.send("POST", RERANK, {"model": "qwen", "query": "Why?", "documents": ["So."], "instruction": "Find it"})
    assert router.last_prompt().endswith(
        '"yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Find it\n<Query>: Why?\n<Document>: So.<|im_end|>\n'
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


def test_a_small_queue_slows_a_call_and_only_a_full_one_refuses_it(router, site, monkeypatch):
    free = 3

    async def narrow(requests):
        nonlocal free
        if not free:
            raise Overloaded("the queue is full")
        free -= 1
        await asyncio.sleep(0)
        free += 1
        async for events in script(requests):
            yield events

    monkeypatch.setattr(router, "script", narrow)
    body = {"model": "embedder", "input": ["a b"] * 200}
    assert [entry["embedding"] for entry in site.send("POST", EMBED, body).json["data"]] == [[3, 4, 4]] * 200
    free = 0
    assert site.send("POST", EMBED, body).status == 429


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (EMBED, {"model": "chat", "input": "a"}, "generates text"),
        (RERANK, {"model": "embedder", "query": "a", "documents": ["b"]}, "/v1/embeddings"),
        (
            "/v1/chat/completions",
            {"model": "embedder", "messages": [{"role": "user", "content": "a"}]},
            "/v1/embeddings",
        ),
        ("/v1/completions", {"model": "reranker", "prompt": "a"}, "/v1/rerank"),
        (EMBED, {"model": "embedder", "input": []}, "`input` must be"),
        (EMBED, {"model": "embedder", "input": [[5], []]}, "`input[1]` is empty"),
        (EMBED, {"model": "embedder", "input": ["a"] * 2049}, "limit is 2048"),
        (EMBED, {"model": "embedder", "input": [[5], [99_999]]}, "check_embedding_ctx_length"),
        (EMBED, {"model": "embedder", "input": "a", "dimensions": 4}, "from 1 to 3"),
        (EMBED, {"model": "embedder", "input": "a", "truncate_prompt_tokens": 2}, "cannot be cut to 2"),
        (RERANK, {"model": "reranker", "query": "a", "documents": ["b", "c " * 21]}, "`documents[1]` has at least 25"),
        (RERANK, {"model": "reranker", "query": "a " * 30, "documents": ["b"]}, "`query`"),
        (RERANK, {"model": "reranker", "query": "a", "documents": []}, "at least one"),
    ],
)
def test_a_refusal_names_its_cause(site, path, body, words):
    reply = site.send("POST", path, body)
    assert reply.status == 400 and words in reply.error["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (EMBED, {"model": "embedder", "input": ["a", "b"], "dimensions": 2, "truncate_prompt_tokens": 9}),
        (EMBED, {"model": "embedder", "input": [[5], [6]], "encoding_format": "base64", "priority": 1, "user": "a"}),
        (RERANK, {"model": "reranker", "query": "a", "documents": ["b", {"text": "c"}], "top_n": 1, "truncate": True}),
        (RERANK, {"model": "qwen", "query": "a", "documents": ["b"], "instruction": "c", "max_tokens_per_doc": 1}),
    ],
)
def test_no_mutation_of_a_body_is_a_server_error(site, path, body):
    assert {site.send("POST", path, mutated).status for mutated in mutations(body, 120)} - {404} == {200, 400}


def test_real_models_find_the_answer_with_the_same_bits_in_any_batch():
    embedder, reranker = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
    question, notes = "Where is the key?", ["Cats purr. " * 20, "The spare key is under the flowerpot.", "It rains."]
    with running("serve", embedder, reranker, "--threads", 1) as server:

        def embed(texts):
            return [entry["embedding"] for entry in server.call(EMBED, {"model": embedder, "input": texts})[1]["data"]]

        def rerank(documents):
            return server.call(RERANK, {"model": reranker, "query": question, "documents": documents})[1]["results"]

        asked, *vectors = embed([question, *notes])
        assert [embed(note)[0] for note in notes] == vectors and math.hypot(*asked) == pytest.approx(1)
        assert max(vectors, key=lambda vector: sum(a * b for a, b in zip(asked, vector, strict=True))) == vectors[1]
        (best, *_), (alone,) = rerank(notes), rerank(notes[1:2])
        assert best == alone | {"index": 1} and best["relevance_score"] > 0.5
