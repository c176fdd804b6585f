"""Embedding and reranker models against transformers, and through an engine."""

import json

import numpy as np
import pytest
from msgspec.structs import replace

from baton.request.errors import InvalidRequest, SetupError
from baton.request.generation import Request
from tests.engine.conftest import start  # noqa: F401
from tests.engine.harness import prompt_of, request_of
from tests.support.models import write_tokenizer

SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
QWEN = {"num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 512}
TEXTS = [prompt_of(length, length) for length in (1, 9, 300, 40)]


def save(folder, model_type, head="", modules=None, **config):
    import torch
    import transformers

    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(model_type, **SIZES, **config)
    model = getattr(transformers, f"AutoModel{head}").from_config(settings).eval()
    for name, values in model.named_parameters():
        mean, spread = (0, 1.5 / values.shape[1] ** 0.5) if values.ndim == 2 else (not name.endswith("bias"), 0.2)
        torch.nn.init.normal_(values, float(mean), spread)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    if modules:
        listed = [{"path": f"1_{name}", "type": f"sentence_transformers.models.{name}"} for name in modules]
        (folder / "modules.json").write_text(json.dumps(listed))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps(modules["Pooling"]))
    return model.requires_grad_(False)


def run(model, text, **inputs):
    import torch

    return model(torch.tensor([text]), **{name: torch.tensor([value]) for name, value in inputs.items()})


def vectors(engine, texts, **fields):
    requests = [Request(id="", prompt=text, max_tokens=0, pooled=True, **fields) for text in texts]
    answers = engine.finish(engine.submit(*requests))
    assert [answer.error for answer in answers] == [None] * len(texts)
    return np.stack([np.frombuffer(answer.starts[0].vector, "<f4") for answer in answers])


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("model_type", "modules", "config"),
    [
        ("bert", {"Pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, "Normalize": {}}, {}),
        ("xlm-roberta", {"Pooling": {"pooling_mode": "cls"}}, {"type_vocab_size": 1}),
        ("roberta", None, {}),
        ("qwen3", {"Pooling": {"pooling_mode_lasttoken": True}, "Normalize": {}}, QWEN),
    ],
)
def test_embeddings_are_right_and_the_same_in_any_batch(start, tmp_path, backend, model_type, modules, config):  # noqa: F811
    model = save(tmp_path, model_type, modules=modules, **config)
    engine = start(model=str(tmp_path), backend=backend, step_tokens=50)
    together = vectors(engine, TEXTS)
    for text, vector in zip(TEXTS, together, strict=True):
        np.testing.assert_array_equal(vector, vectors(engine, [text])[0])
        rows = run(model, text).last_hidden_state[0].numpy()
        expected = {"xlm-roberta": rows[0], "qwen3": rows[-1]}.get(model_type, rows.mean(axis=0))
        np.testing.assert_allclose(
            vector, expected / np.linalg.norm(expected) ** ("Normalize" in (modules or ())), atol=5e-3
        )
    assert engine.engine.info.task == "embed"
    with pytest.raises(InvalidRequest, match="model to embed"):
        engine.run(request_of([5]))


@pytest.mark.parametrize(
    ("model_type", "config"), [("bert", {}), ("xlm-roberta", {"type_vocab_size": 1}), ("qwen3", QWEN)]
)
def test_a_classifier_with_one_label_scores_pairs(start, tmp_path, model_type, config):  # noqa: F811
    model = save(tmp_path, model_type, "ForSequenceClassification", num_labels=1, **config)
    engine, texts = start(model=str(tmp_path)), TEXTS[1:]
    types = [{"token_type_ids": [0] * 4 + [1] * (len(text) - 4)} if model_type == "bert" else {} for text in texts]
    expected = [run(model, text, **inputs).logits[0].numpy() for text, inputs in zip(texts, types, strict=True)]
    np.testing.assert_allclose(vectors(engine, texts, second_text=4), expected, atol=5e-3)
    assert engine.engine.info.task == "rerank"


def test_qwen3s_reranker_compares_yes_with_no(start, tmp_path):  # noqa: F811
    from tokenizers import Tokenizer

    model = save(folder := tmp_path / "Qwen3-Reranker-tiny", "qwen3", "ForCausalLM", **QWEN)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    logits = np.stack([run(model, text).logits[0, -1].numpy() for text in TEXTS])
    expected = logits[:, tokenizer.token_to_id("yes")] - logits[:, tokenizer.token_to_id("no")]
    np.testing.assert_allclose(vectors(start(model=str(folder)), TEXTS)[:, 0], expected, atol=5e-3)


@pytest.mark.parametrize(
    ("head", "modules", "says"),
    [
        ("ForSequenceClassification", None, "classifier with 2 labels"),
        ("", {"Pooling": {"pooling_mode_max_tokens": True}}, "pools by max"),
        ("", {"Pooling": {}, "Dense": {}}, "module Dense"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(start, tmp_path, head, modules, says):  # noqa: F811
    save(tmp_path, "bert", head, modules)
    with pytest.raises(SetupError, match=says):
        start(model=str(tmp_path))


def test_a_chat_model_gives_no_vector(start):  # noqa: F811
    with pytest.raises(InvalidRequest, match="model to generate"):
        start().run(replace(request_of([5], 0), pooled=True))
