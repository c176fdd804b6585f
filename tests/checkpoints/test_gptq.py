import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import baton
from baton.checkpoints import open_checkpoint
from baton.models import load_network
from baton.request.errors import SetupError
from tests.support.logits import (
    BACKENDS,
    backend_on_cpu,
    baton_logits,
    divergence,
    divergence_limit,
    random_tokens,
    transformers_logits,
)
from tests.support.models import TINY_CONFIG, tiny_llama_arrays, write_tiny_llama, write_tokenizer

FIXTURES = Path(__file__).parent / "fixtures"
LAYER = "model.layers.0.mlp.down_proj"


def pack(values, bits):
    """Along the first axis."""
    words = sum(values[index :: 32 // bits].astype(np.uint32) << index * bits for index in range(32 // bits))
    return np.ascontiguousarray(words).view(np.int32)


def write_gptq(folder, bits=4, group_size=32, sym=False, desc_act=False, checkpoint_format="gptq"):
    """Random levels, scales and zero points. Returns the state_dict that they amount to."""
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    settings |= {"quant_method": "gptq", "checkpoint_format": checkpoint_format}
    write_tiny_llama(folder, quantization_config=settings)
    random, top = np.random.default_rng(0), 2**bits
    plain, stored = tiny_llama_arrays(), tiny_llama_arrays()
    for layer in [name.removesuffix(".weight") for name in plain if "_proj" in name]:
        outputs, inputs = stored.pop(f"{layer}.weight").shape
        groups = np.arange(inputs, dtype=np.int32) // (group_size if group_size > 0 else inputs)
        groups = random.permutation(groups) if desc_act else groups
        size = (groups.max() + 1, outputs)
        levels = random.integers(top, size=(inputs, outputs))
        zeros = np.full(size, top // 2) if sym else random.integers(top, size=size)
        scales = (random.uniform(1, 3, size) / top / inputs**0.5).astype(np.float16)
        plain[f"{layer}.weight"] = ((levels - zeros[groups]) * scales[groups]).T.astype(np.float32, "C")
        stored[f"{layer}.qweight"], stored[f"{layer}.scales"] = pack(levels, bits), scales
        ones = {4: 0x11111111, 8: 0x01010101}[bits] if checkpoint_format == "gptq" else 0
        stored[f"{layer}.qzeros"] = pack(zeros.T, bits).T.copy() - ones
        if desc_act or sym:
            stored[f"{layer}.g_idx"] = groups
    save_file(stored, folder / "model.safetensors")
    return plain


@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 4, "group_size": 128, "sym": True},
        {"bits": 4, "group_size": 32, "desc_act": True},
        {"bits": 4, "group_size": -1, "checkpoint_format": "gptq_v2"},
        {"bits": 4, "group_size": 16},
        {"bits": 4, "group_size": 96, "desc_act": True, "checkpoint_format": "gptq_v2"},
        {"bits": 8, "group_size": 64, "desc_act": True, "sym": True},
        {"bits": 8, "group_size": -1},
        {"bits": 8, "group_size": 40, "checkpoint_format": "gptq_v2"},
    ],
    ids=json.dumps,
)
def test_logits_equal_those_of_the_expanded_weights(tmp_path, settings):
    plain = write_gptq(tmp_path / "gptq", **settings)
    save_file(plain, Path(write_tiny_llama(tmp_path / "plain")) / "model.safetensors", {"format": "pt"})
    tokens = random_tokens(40)
    expected = transformers_logits(tmp_path / "plain", tokens)
    for name in BACKENDS:
        limit = divergence_limit(name, settings["bits"] == 4 or "sym" in settings)
        assert divergence(expected, baton_logits(tmp_path / "gptq", tokens, backend_on_cpu(name))) < limit, name


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("fixture", ["auto-round-4-bit", "gptqmodel-4-bit", "gptqmodel-8-bit-v2"])
def test_a_public_quantizer_gets_the_logits_that_it_computes_itself(fixture, name):
    recorded = load_file(FIXTURES / fixture / "expected.safetensors")
    actual = baton_logits(FIXTURES / fixture, recorded["tokens"].tolist(), backend_on_cpu(name))
    assert divergence(recorded["logits"], actual) < divergence_limit(name, "4-bit" in fixture)


@pytest.mark.parametrize("name", BACKENDS)
def test_concurrent_streams_equal_solo_ones(tmp_path, name):
    write_tokenizer(shutil.copytree(FIXTURES / "gptqmodel-4-bit", tmp_path / "model"))
    prompts = ["Once upon a time", "The capital of France is " * 9, "Hello", "one, two, three " * 5]
    options = {"max_tokens": 20, "seed": 1, "logprobs": 3, "ignore_eos": True}
    with baton.LLM(str(tmp_path / "model"), backend=name, device="cpu", threads=1) as llm:
        together = llm.generate(prompts, **options)
        alone = [llm.generate([prompt], **options)[0] for prompt in prompts]
    assert [len(reply.logprobs) for reply in together] == [20] * 4
    assert [(reply.token_ids, reply.logprobs) for reply in together] == [(r.token_ids, r.logprobs) for r in alone]


def test_settings_may_be_in_their_own_file(tmp_path):
    write_gptq(tmp_path)
    expected = open_checkpoint(str(tmp_path)).weight(f"{LAYER}.weight", 128, 256)
    (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG))
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    assert np.array_equal(open_checkpoint(str(tmp_path)).weight(f"{LAYER}.weight", 128, 256).zeros, expected.zeros)


@pytest.mark.parametrize(
    ("part", "damage"),
    [
        ("scales", None),
        ("g_idx", None),
        ("g_idx", lambda groups: groups + 1),
        ("g_idx", lambda groups: groups[:-1]),
        ("qzeros", lambda zeros: zeros[:, :12].copy()),
        ("qweight", lambda words: words[:-1]),
        ("qweight", lambda words: words.astype(np.float32)),
    ],
)
def test_a_damaged_layer_is_named(tmp_path, part, damage):
    write_gptq(tmp_path, desc_act=True)
    stored = load_file(tmp_path / "model.safetensors")
    whole = stored.pop(f"{LAYER}.{part}")
    save_file(stored | ({f"{LAYER}.{part}": damage(whole)} if damage else {}), tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=LAYER):
        load_network(open_checkpoint(str(tmp_path)), backend_on_cpu("cpu"))
