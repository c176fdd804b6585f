"""Adapters that PEFT itself made: against the merged model in transformers, and through an engine."""

import json
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from baton.backends.step import Span
from baton.checkpoints import open_checkpoint
from baton.models import load_network
from baton.models.lora import load_adapter
from baton.request.commands import PrepRecv, RemoteSend
from baton.request.errors import Conflict, InvalidRequest, NotFound
from tests.engine.conftest import start  # noqa: F401
from tests.engine.harness import prompt_of, request_of
from tests.support.logits import backend_on_cpu, divergence, random_tokens, save_random_model
from tests.support.models import tiny_llama, write_tiny_llama

REQUEST = request_of(prompt_of(40), 12)


def save_adapter(folder, base, seed=0, **settings):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "init_lora_weights": False} | settings
    model = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), peft.LoraConfig(**settings)
    )
    if settings["init_lora_weights"]:  # such a start adds nothing until it is trained
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in "ab"}
    save_adapter(folders["a"], tiny_llama())
    save_adapter(folders["b"], tiny_llama(), 1, target_modules=["q_proj", "v_proj"], r=8)
    return {name: str(folder) for name, folder in folders.items()}


@pytest.mark.parametrize(
    ("backend", "family", "settings"),
    [
        ("cpu", "llama", {}),
        ("torch", "llama", {"target_modules": ["v_proj", "up_proj"], "use_rslora": True}),
        ("cpu", "llama", {"rank_pattern": {"k_proj": 9, "o_proj": 40}, "alpha_pattern": {r"1\.mlp\.down_proj": 20}}),
        ("cpu", "gpt2", {"fan_in_fan_out": True}),
        *[("cpu", "llama", {"init_lora_weights": how}) for how in ("Gaussian", "eva", "orthogonal", "mica", "nora")],
    ],
)
def test_an_adapter_equals_the_merged_model(tmp_path, backend, family, settings):
    import torch

    sizes = {"vocab_size": 256, "n_embd": 64, "n_layer": 2, "n_head": 2}
    base = tiny_llama() if family == "llama" else str(save_random_model(tmp_path / "base", "gpt2", **sizes))
    merged, tokens = save_adapter(tmp_path / "lora", base, **settings).merge_and_unload().eval(), random_tokens(30)
    with torch.no_grad():
        expected = merged(torch.tensor([tokens])).logits[0].numpy()
    network = load_network(open_checkpoint(base), loader := backend_on_cpu(backend))
    executor = loader.executor(network, loader.cache(network.cache_shape, 2), network.vocab_size)
    executor.add_adapter("a", load_adapter(str(tmp_path / "lora"), network, loader).weights)
    adapted, plain = (executor.logits([Span(tokens, 0, [0, 1], 30, adapter=name)]) for name in ("a", ""))
    assert divergence(expected, adapted) < 1e-5 < 1e-2 < divergence(expected, plain)


@pytest.mark.parametrize("quantize", ["none", "int4"])
def test_adapters_share_a_batch_and_no_cache(start, adapters, quantize):  # noqa: F811
    requests = [replace(REQUEST, adapter=name) for name in ("", "a", "b")]
    alone = [start(adapters=adapters, quantize=quantize).run(request) for request in requests]
    assert alone[0] == start(quantize=quantize).run(REQUEST)
    assert len({tuple(answer.token_ids) for answer in alone}) == 3
    assert len({answer.starts[0].fingerprint for answer in alone}) == 3
    engine = start(adapters=adapters, quantize=quantize, step_tokens=25)
    for cached in (0, 39):
        together = engine.finish(engine.submit(*requests))
        assert (together, [answer.starts[0].cached_tokens for answer in together]) == (alone, [cached] * 3)


def test_a_fingerprint_follows_the_content_and_kv_moves_only_within_it(start, adapters, tmp_path):  # noqa: F811
    one = start(adapters=adapters)
    two = start(adapters={"a": str(shutil.copytree(adapters["a"], tmp_path / "copy")), "b": adapters["a"]})
    tokens, request = REQUEST.prompt[:-1], replace(REQUEST, adapter="a", cache_salt="s")
    with pytest.raises(Conflict, match="fingerprint"):
        one.ask(RemoteSend, tokens, 0, two.ask(PrepRecv, "other", tokens, "b", "s").lease, "b", "s")
    lease = two.ask(PrepRecv, "lease", tokens, "a", "s").lease
    with pytest.raises(InvalidRequest, match="token hash"):
        one.ask(RemoteSend, tokens, 0, lease, "a", "another salt")
    one.ask(RemoteSend, tokens, 0, lease, "a", "s")
    moved = two.run(request, "lease")
    assert (moved, moved.starts[0].cached_tokens) == (one.run(request), 39)


def test_loading_replacing_and_unloading_while_requests_run(start, adapters):  # noqa: F811
    engine, request = start(), replace(REQUEST, adapter="x")
    with pytest.raises(NotFound, match="no adapter 'x'"):
        engine.run(request)
    engine.until(engine.engine.load_adapter("x", adapters["a"]).done)
    running, bystander = engine.submit(request, REQUEST)
    engine.until(lambda: len(running.token_ids) == 3)
    replaced = engine.engine.load_adapter("x", adapters["b"], version=7)
    while not replaced.done():
        engine.engine.poll()
    engine.finish([running, bystander])
    rest = start(adapters=adapters).run(replace(REQUEST, adapter="b", output=running.token_ids[:3]))
    assert (running.token_ids[3:], [each.weight_version for each in running.starts]) == (rest.token_ids, [0, 7])
    assert (bystander, len(bystander.starts)) == (start().run(REQUEST), 1)
    (cut,) = engine.submit(request)
    engine.engine.unload_adapter("x")
    assert isinstance(engine.finish([cut])[0].error, NotFound)
    assert not engine.engine.info.adapters


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"bias": "all"}, "bias 'all'"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"init_lora_weights": "astra"}, "astra"),
        ({"init_lora_weights": "not_yet_invented"}, "not_yet_invented"),
        ({"alpha_pattern": {"(": 1}}, "no regular expression"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(start, adapters, tmp_path, change, says):  # noqa: F811
    config = shutil.copytree(adapters["a"], tmp_path / "lora") / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InvalidRequest, match=says):
        start(adapters={"a": str(config.parent)})


@pytest.mark.parametrize(
    ("config", "says"), [({"intermediate_size": 64}, "for another model"), ({"num_hidden_layers": 1}, "layers.1")]
)
def test_an_adapter_of_another_model_is_refused_and_the_rest_serve_on(start, adapters, tmp_path, config, says):  # noqa: F811
    engine = start(model=write_tiny_llama(tmp_path, **config))
    engine.until((loading := engine.engine.load_adapter("a", adapters["a"])).done)
    with pytest.raises(InvalidRequest, match=says):
        loading.result()
    assert np.isfinite([each.value for each in engine.run(REQUEST).logprobs]).all()
