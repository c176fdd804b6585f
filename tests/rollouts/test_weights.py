"""Names, partial and sparse updates, adapters and TRL, against one real server."""

import contextlib
import re
import runpy
import socket
from pathlib import Path

import numpy as np
import pytest
import torch

from baton.request.errors import Conflict, InvalidRequest, SetupError
from baton.rollouts import Engines
from baton.rollouts.weights.names import ServedTensor, match_weights
from tests.rollouts.support import KEY
from tests.support.models import TOKENS, tiny_llama, tiny_llama_arrays

NORM, QUERY = "model.norm.weight", "model.layers.0.self_attn.q_proj.weight"
IDS = [5, 90, 17, 300, 44, 8]


def scores(server, **fields):
    body = {"prompt": IDS, "max_tokens": 0, "echo": True, "logprobs": 0, **fields}
    return server.call("/v1/completions", body)[1]["choices"][0]["logprobs"]["token_logprobs"][1:]


def trainers_scores(model, ids=IDS, temperature=1.0, tokens=None):
    with torch.no_grad():
        logprobs = (model(torch.tensor([ids])).logits[0, :-1, :tokens] / temperature).log_softmax(-1)
    return logprobs[range(len(ids) - 1), ids[1:]].tolist()


def fingerprint(server):
    return server.call("/control/weights", headers={"authorization": f"Bearer {KEY}"})[1]["fingerprint"]


def load(seed):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(tiny_llama(seed), dtype=torch.float32)


def test_sparse_and_partial_updates_equal_full_ones_bit_for_bit(server):
    engines, other, arrays = Engines(server.url, KEY), Engines(server.url, KEY), tiny_llama_arrays(0)

    def send(weights, **options):
        before = engines.bytes_sent
        version = engines.update_weights(weights, **options)
        result = fingerprint(server), scores(server)
        other.update_weights(arrays, version=version)
        assert (fingerprint(server), scores(server)) == result
        return engines.bytes_sent - before

    whole = send(arrays, sparse=True)
    arrays[QUERY][::3, ::7] *= -1
    arrays[NORM][:] = 0.5
    assert send(arrays, sparse=True) < whole / 50
    arrays[QUERY][0, :2] = 0.0, -0.0
    assert send({QUERY: arrays[QUERY]}, sparse=True, partial=True) < 1000
    arrays[QUERY][0, :2] = -0.0, 0.0  # equal as numbers, but not as bits
    send(arrays, sparse=True)
    other.update_weights(tiny_llama_arrays(1))  # so the changes no longer fit
    assert whole < send(arrays, sparse=True) < 1.1 * whole
    arrays[NORM] = np.full(128, 2, np.float32)
    assert send({NORM: torch.from_numpy(arrays[NORM])}, partial=True) < 1000

    last = engines.update_weights(arrays)
    other.update_weights(arrays, version=0)  # as after a new start
    with pytest.raises(Conflict, match=f"gone back from weight version {last} to 0"):
        engines.update_weights({NORM: arrays[NORM]}, partial=True)
    assert engines.update_weights(arrays) == last + 1


def test_wrong_names_and_shapes_are_refused_before_any_upload(server):
    engines, good = Engines(server.url, KEY), tiny_llama_arrays(0)
    for weights, options, message in [
        ({NORM: good[NORM]}, {}, "lack .* and 17 more; pass partial=True"),
        ({f"policy.{name}": array for name, array in good.items()}, {}, "they have the unknown 'policy."),
        ({"model.nrom.weight": good[NORM]}, {"partial": True}, "has no weight 'model.nrom.weight'"),
        (good | {QUERY: good[QUERY][1:]}, {}, r"shape \[127, 128\], and the served one \[128, 128\]"),
        (good | {QUERY.replace("0", "2"): good[QUERY]}, {}, r"has no weight 'model\.layers\.2"),
        (good | {f"module.{NORM}": good[NORM]}, {}, "a second tensor"),
        (good | {NORM: torch.empty(128, device="meta")}, {}, "sharded or offloaded"),
        ({}, {"partial": True}, "no weights"),
        (tiny_llama(0), {"sparse": True}, "not a folder"),
        (torch.nn.Linear(1, 1), {}, "not a Linear"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            engines.update_weights(weights, **options)
    assert engines.bytes_sent == 0


def test_names_from_real_wrappers_are_understood(server, tmp_path, monkeypatch):
    from peft import LoraConfig, get_peft_model
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    engines, model = Engines(server.url, KEY), load(1)
    engines.update_weights(model.state_dict())
    right = scores(server)
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    peft = get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.distributed.destroy_process_group)
        wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(peft), backend="eager")
        names = {
            name.replace("layers.0.", "layers.0._fsdp_wrapped_module."): value
            for name, value in wrapped.named_parameters()
        }
        for weights in (wrapped.state_dict(), names):
            engines.update_weights(tiny_llama_arrays(0))
            engines.update_weights(weights)
            assert scores(server) == right
        next(value for name, value in names.items() if "lora_B" in name).data += 1
        with pytest.raises(InvalidRequest, match="trained LoRA adapter"):
            engines.update_weights(wrapped.state_dict())


def test_a_checkpoint_without_its_root_or_head_is_matched():
    table, served = np.ones((4, 2), np.float32), ServedTensor("F32", [4, 2])
    state = {"transformer.wte.weight": table, "lm_head.weight": table.copy()}
    assert list(match_weights(state, {"wte.weight": served}, False)) == ["wte.weight"]
    assert list(match_weights(state, {"wte.weight": served, "lm_head.weight": served}, False))[1] == "lm_head.weight"
    assert list(match_weights(state | {"v_head.weight": table}, {"wte.weight": served}, False)) == ["wte.weight"]
    assert list(match_weights({"lm_head.weight": table}, {"wte.weight": served}, False)) == ["wte.weight"]
    assert list(match_weights(state | {"lm_head.weight": -table}, {}, False)) == list(state)


@pytest.mark.parametrize("lora", [True, False])
def test_trl_samples_from_the_trainers_present_weights(server, tmp_path, lora):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    from baton.rollouts.trl import rollout_func

    Engines(server.url, KEY).update_weights(tiny_llama_arrays(0), version=0)
    function, gaps, before = rollout_func(server.url, key=KEY), [], scores(server)

    def checked(prompts, trainer):
        if len(gaps) == 2:  # someone else's weights, as after a new start
            function(prompts, trainer)
            if lora:
                server.call("/v1/unload_lora_adapter", {"lora_name": "trl"}, {"authorization": f"Bearer {KEY}"})
            else:
                Engines(server.url, KEY).update_weights(tiny_llama_arrays(2), version=0)
        result = function(prompts, trainer)
        assert prompts[0] == prompts[3] != prompts[4] and len(set(map(tuple, result["completion_ids"]))) == 8
        rows = zip(result["prompt_ids"], result["completion_ids"], result["logprobs"], strict=True)
        gaps.append(
            max(
                np.abs(np.subtract(trainers_scores(trainer.model, p + c, 0.8, TOKENS)[-len(c) :], own)).max()
                for p, c, own in rows
            )
        )
        return result

    options = {"max_steps": 3, "per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6}
    options |= {
        "learning_rate": 0.02 if lora else 0.002,
        "temperature": 0.8,
        "bf16": False,
        "gradient_checkpointing": False,
    }
    trainer = GRPOTrainer(
        load(0),
        lambda completion_ids, **_: [float(sum(ids) % 3) for ids in completion_ids],
        GRPOConfig(tmp_path, **options, use_cpu=True, save_strategy="no", report_to="none", disable_tqdm=True),
        Dataset.from_dict({"prompt": [[{"role": "user", "content": f"Say {number}"}] for number in range(6)]}),
        peft_config=LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"]) if lora else None,
        rollout_func=checked,
    )
    trainer.train()
    with pytest.raises(SetupError, match="these prompts have images"):
        function([[{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}]], trainer)
    final = scores(server, model="trl" if lora else None)
    assert len(gaps) == 3 and max(gaps) < 0.02 and np.abs(np.subtract(final, before)).max() > 0.2
    np.testing.assert_allclose(final, trainers_scores(trainer.model), atol=0.02)
    if lora:
        assert scores(server) == before and function.engines.bytes_sent < 200_000
        server.call("/v1/unload_lora_adapter", {"lora_name": "trl"}, {"authorization": f"Bearer {KEY}"})


def test_the_trl_example_runs(server, monkeypatch, capsys):
    Engines(server.url, KEY).update_weights(tiny_llama_arrays(0), version=0)
    monkeypatch.setenv("BATON_CLUSTER_KEY", KEY)
    monkeypatch.setattr("sys.argv", ["grpo_trl.py", "--model", tiny_llama(0), "--server", server.url, "--steps", "1"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "grpo_trl.py"), run_name="__main__")
    assert re.search(r"step  1  reward \d", capsys.readouterr().out)
    server.call("/v1/unload_lora_adapter", {"lora_name": "trl"}, {"authorization": f"Bearer {KEY}"})
