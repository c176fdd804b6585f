"""Qwen3's embedding and reranker models. They are decoders, so they use the cache, and their last token answers."""

import copy
from dataclasses import replace
from pathlib import PurePath

import numpy as np
from tokenizers import Tokenizer

from baton.backends.network import Network
from baton.backends.ops import Add, Linear, Operation, Scale, Slice
from baton.checkpoints.checkpoint import Checkpoint
from baton.models import qwen
from baton.models.builder import Builder
from baton.models.pooling import Pooling
from baton.request.errors import SetupError


def load(build: Builder) -> Network:
    """Any Qwen3 model. The first rerankers' files are those of a chat model, so only their name tells them apart."""
    checkpoint, pooling = build.checkpoint, Pooling.of(build.checkpoint)
    architecture = str((checkpoint.config.get("architectures") or [""])[0])
    classifies = architecture.endswith("ForSequenceClassification")
    reranks = classifies or pooling.scores or "reranker" in PurePath(checkpoint.name).name.lower()
    if not (reranks or pooling.mode or architecture == "Qwen3Model"):
        return qwen.Qwen3.load(build)
    decoder = qwen.Qwen3.load(replace(build, checkpoint=_without_head(checkpoint)))
    x, context = decoder.result, pooling.context(decoder.context)
    if not reranks:
        pooling.require_mode(checkpoint.name, "lasttoken")
        return Network(pooling.finish(x), None, context, task="embed")
    score = build.linear(x, "score", 1) if classifies else _yes_over_no(build, x, decoder.vocab_size)
    return Network(score, None, context, task="rerank")


def _without_head(checkpoint: Checkpoint) -> Checkpoint:
    tied = copy.copy(checkpoint)
    tied.config = checkpoint.config | {"tie_word_embeddings": True}
    return tied


def _yes_over_no(build: Builder, x: Operation, vocab_size: int) -> Operation:
    checkpoint = build.checkpoint
    ids = list(map(Tokenizer.from_str(checkpoint.text_files["tokenizer.json"]).token_to_id, ("yes", "no")))
    if None in ids:
        raise SetupError(f"{checkpoint.name} is taken for a reranker, but has no tokens for `yes` and `no`")
    head = "lm_head.weight" if "lm_head.weight" in checkpoint else "model.embed_tokens.weight"
    logits = Linear(x, build.loader.table(checkpoint.weight(head, vocab_size, x.width)[np.array(ids)], exact=True))
    return Add(Slice(logits, 0, 1), Scale(Slice(logits, 1, 2), np.array([-1], np.float32)))
