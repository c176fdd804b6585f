"""`--lora` and `--kv-disk` on a real server, with adapters that PEFT itself made."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tests.models.test_lora import save_adapter
from tests.support.models import tiny_llama
from tests.support.servers import running

PROMPT = list(range(10, 203))
BODY = {"prompt": PROMPT, "max_tokens": 24, "seed": 1, "logprobs": 1, "ignore_eos": True}


def ask(server, model, **fields):
    status, reply = server.call("/v1/completions", BODY | {"model": model} | fields)
    assert status == 200, reply
    return reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_adapters_equal_their_merged_models_and_their_prefixes_outlive_a_kill(tmp_path):
    import torch

    base = tiny_llama()
    merged = {name: save_adapter(tmp_path / name, base, seed).merge_and_unload() for seed, name in enumerate("ab")}
    names, serve = [base, *merged], ("serve", base, "--threads", 1, "--kv-disk", tmp_path / "kv")
    with running(*serve, "--lora", f"a={tmp_path / 'a'}", "--lora", f"b={tmp_path / 'b'}") as server:
        alone = {name: ask(server, name) for name in names}
        assert [cached for _, cached in alone.values()] == [0] * 3
        assert len({choice["text"] for choice, _ in alone.values()}) == 3
        server.wait_until(lambda: len(list(tmp_path.glob("kv/*/*"))) >= 3 * ((len(PROMPT) + 23) // 16))
        with ThreadPoolExecutor(6) as pool:
            together = list(pool.map(lambda name: ask(server, name, cache_salt="other")[0], names * 2))
        assert together == [alone[name][0] for name in names * 2]
        for name, model in merged.items():
            scores = ask(server, name, max_tokens=0, echo=True)[0]["logprobs"]["token_logprobs"]
            with torch.no_grad():
                table = model.eval()(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
            np.testing.assert_allclose(scores[1:], table[range(len(table)), PROMPT[1:]], atol=0.02)

    # The same name now has the other's content, so it must get the other's prefix.
    with running(*serve, "--lora", f"a={tmp_path / 'b'}") as server:
        for name, was in ((base, base), ("a", "b")):
            choice, cached = ask(server, name)
            assert choice == alone[was][0] and cached >= len(PROMPT) - 16
