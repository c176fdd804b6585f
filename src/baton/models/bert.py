"""BERT, RoBERTa and XLM-R: encoders that give a text's embedding, or with a classifier on top, a pair's score."""

from typing import Any, Literal

import numpy as np
from msgspec import Struct

from baton.backends.network import Network
from baton.backends.ops import Activate, Add, Attend, Embed, Operation, Pool
from baton.models.builder import Builder
from baton.models.exact_math import inverse_root
from baton.models.pooling import Pooling
from baton.models.settings import Count, Positive, activation
from baton.request.errors import SetupError


class BertConfig(Struct, kw_only=True):
    model_type: str = "bert"
    architectures: list[str] | None = None
    vocab_size: Count = 30522
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 12
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12
    pad_token_id: int | None = None
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False
    id2label: dict[str, Any] | None = None
    num_labels: Count = 2


def load(build: Builder) -> Network:
    name, config = build.checkpoint.name, build.checkpoint.settings(BertConfig)
    pooling, is_bert = Pooling.of(build.checkpoint), config.model_type == "bert"
    first_position = 0 if is_bert else 1 + (1 if config.pad_token_id is None else config.pad_token_id)
    context = pooling.context(config.max_position_embeddings - first_position)
    if config.is_decoder or config.hidden_size % (2 * config.num_attention_heads):
        raise SetupError(f"{name} is a decoder, or its hidden_size does not divide into heads of an even size")
    if pooling.mode or not any(each.endswith("ForSequenceClassification") for each in config.architectures or ()):
        mode = pooling.require_mode(name, "mean", "cls", "lasttoken")
        x = _encode(build, config, first_position)
        x = x if mode == "lasttoken" else Pool(x, "mean" if mode == "mean" else "first")
        return Network(pooling.finish(x), None, context, task="embed")
    if (labels := len(config.id2label or ()) or config.num_labels) != 1:
        raise SetupError(f"{name} is a classifier with {labels} labels; only a reranker, which has 1, can be served")
    dense, score = ("pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
    x = build.linear(Pool(_encode(build, config, first_position), "first"), dense, config.hidden_size, bias=True)
    return Network(build.linear(Activate(x, "tanh"), score, 1, bias=True), None, context, task="rerank")


def _encode(build: Builder, config: BertConfig, first_position: int) -> Operation:
    width, heads, epsilon = config.hidden_size, config.num_attention_heads, config.layer_norm_eps
    function, size = activation(config.hidden_act), width // heads
    build.checkpoint.check_depth("encoder.layer", config.num_hidden_layers)
    words = build.table("embeddings.word_embeddings", config.vocab_size, width)
    positions = build.table("embeddings.position_embeddings", config.max_position_embeddings, width, exact=True)
    texts = build.checkpoint.weight("embeddings.token_type_embeddings.weight", config.type_vocab_size, width)
    texts = texts[np.array([0, min(1, config.type_vocab_size - 1)])]  # RoBERTa does not tell a pair's texts apart
    x: Operation = Add(Embed(words), Embed(build.loader.table(texts, exact=True), by="text"))
    x = build.layer_norm(Add(x, Embed(positions, "position", first_position)), "embeddings.LayerNorm", epsilon)
    for index in range(config.num_hidden_layers):
        block = f"encoder.layer.{index}"
        qkv = build.fused(x, [(f"{block}.attention.self.{part}", width) for part in ("query", "key", "value")], True)
        y: Operation = Attend(qkv, heads, heads, size, inverse_root(size), causal=False)
        y = build.linear(y, f"{block}.attention.output.dense", width, bias=True, residual=x)
        x = build.layer_norm(y, f"{block}.attention.output.LayerNorm", epsilon)
        y = Activate(build.linear(x, f"{block}.intermediate.dense", config.intermediate_size, bias=True), function)
        y = build.linear(y, f"{block}.output.dense", width, bias=True, residual=x)
        x = build.layer_norm(y, f"{block}.output.LayerNorm", epsilon)
    return x
