"""Text completions and the tokenizer routes, on a model whose random tokens are mostly broken characters."""

import json
import random

import pytest

from tests.support.models import EOS_ID

TEXT = "/v1/completions"


def complete(server, **body):
    status, reply = server.call(TEXT, {"seed": 1, "ignore_eos": True} | body)
    assert status == 200, reply
    return reply


def joined(server, **body):
    """The choices of a stream, each put together from its chunks."""
    choices = {}
    with server.open(TEXT, {"seed": 1, "ignore_eos": True, "stream": True} | body) as stream:
        *events, done = [line[6:] for line in stream if line.strip()]
    assert done == b"[DONE]\n"
    for (part,) in (json.loads(event)["choices"] for event in events):
        add(choices.setdefault(part.pop("index"), {}), part)
    return [choices[index] | {"index": index} for index in sorted(choices)]


def add(whole, part):
    assert not whole.get("finish_reason")
    for key, value in part.items():
        if whole.get(key) is None:
            whole[key] = value
        elif isinstance(value, dict):
            add(whole[key], value)
        elif value is not None:
            whole[key] += value


def test_streamed_equals_unstreamed(tiny):
    draw = random.Random(0)
    for seed in range(40):
        body = {
            "prompt": draw.choice(["Hello 🙂", ["One", "Two"], [7, 1, 200], [[7], [8, 9]]]),
            "seed": seed,
            "n": draw.choice([1, 3]),
            "max_tokens": draw.choice([0, 1, 30]),
            "echo": draw.random() < 0.5,
            "logprobs": draw.choice([None, 0, 3]),
            "stop": draw.choice([None, ["e ", "th", "\ufffd\ufffd"]]),
            "skip_special_tokens": draw.random() < 0.5,
            "return_token_ids": draw.random() < 0.5,
        }
        assert joined(tiny, **body) == complete(tiny, **body)["choices"], body


def test_a_list_of_prompts_equals_each_alone(tiny):
    prompts = ["One", "Two and three"]
    together, alone = complete(tiny, prompt=prompts, n=2), [complete(tiny, prompt=each, n=2) for each in prompts]
    texts = [choice["text"] for choice in together["choices"]]
    assert texts == [choice["text"] for reply in alone for choice in reply["choices"]] and len(set(texts)) == 4
    assert together["usage"]["prompt_tokens"] == sum(reply["usage"]["prompt_tokens"] for reply in alone)
    assert together["usage"]["completion_tokens"] == 4 * 16


def test_without_a_seed_equal_prompts_get_different_replies(tiny):
    assert len({choice["text"] for choice in complete(tiny, prompt=["a", "a"], seed=None)["choices"]}) == 2


def test_echo_scores_a_text_as_generating_it_did(tiny):
    (first,) = complete(tiny, prompt=[7] * 70, logprobs=20, return_token_ids=True)["choices"]
    for _ in range(2):  # the second time, the prompt is cached
        (scored,) = complete(tiny, prompt=[7] * 70 + first["token_ids"], echo=True, logprobs=20, max_tokens=0)[
            "choices"
        ]
        assert scored["logprobs"]["token_logprobs"][0] is None and scored["finish_reason"] == "length"
        for key in ("tokens", "token_logprobs", "top_logprobs"):
            assert scored["logprobs"][key][70:] == first["logprobs"][key]
    assert all(len(top) in (20, 21) for top in first["logprobs"]["top_logprobs"])


def test_offsets_point_at_the_tokens(tiny):
    body = {"prompt": "Hello <|im_end|> brown fox", "echo": True, "logprobs": 0, "guided_regex": "[a-z ]{20}"}
    (choice,) = complete(tiny, **body, max_tokens=5)["choices"]
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert "".join(tokens) == choice["text"]
    assert offsets == [len("".join(tokens[:count])) for count in range(len(tokens))]


def test_stop_tokens_are_counted_and_not_shown(tiny):
    def outcome(token_id, **body):
        reply = complete(tiny, prompt="a", logit_bias={token_id: 100}, max_tokens=3, ignore_eos=False, **body)
        return reply["choices"][0]["text"], reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]

    (letter,) = tiny.call("/tokenize", {"prompt": "z"})[1]["tokens"]
    assert outcome(EOS_ID) == outcome(EOS_ID, skip_special_tokens=False) == ("", "stop", 1)
    assert outcome(letter, stop_token_ids=[letter]) == outcome(1, stop="<|im_start|>") == ("", "stop", 1)
    assert outcome(letter, stop_token_ids=[letter], include_stop_str_in_output=True) == ("z", "stop", 1)
    assert outcome(letter, stop="zz", include_stop_str_in_output=True) == ("zz", "stop", 2)
    assert outcome(letter, stop="zzzz") == ("zzz", "length", 3)
    assert (outcome(1), outcome(1, skip_special_tokens=False)[0]) == (("", "length", 3), "<|im_start|>" * 3)


@pytest.mark.parametrize("fields", [{"temperature": 1e-40}, {"top_p": 1e-60}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}])
def test_the_narrow_end_of_each_range_is_greedy(tiny, fields):
    assert complete(tiny, prompt="a", **fields)["choices"] == complete(tiny, prompt="a", temperature=0)["choices"]


def test_the_context_can_be_filled_to_its_last_token(tiny):
    assert complete(tiny, prompt=[5] * 2047, max_tokens=1)["usage"]["total_tokens"] == 2048
    assert complete(tiny, prompt=[5] * 2048, max_tokens=0)["usage"]["total_tokens"] == 2048
    chat = {"messages": [{"role": "user", "content": "z" * 2020}], "ignore_eos": True}
    assert tiny.call("/v1/chat/completions", chat)[1]["usage"]["total_tokens"] == 2048


def test_cached_tokens_are_those_of_earlier_requests(tiny):
    usages = [complete(tiny, prompt=list(range(100, 400)), n=2)["usage"] for _ in range(2)]
    first, second = (usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert first == 0 and 256 <= second < 300


def test_the_old_engines_route_takes_any_name(tiny):
    status, reply = tiny.call("/v1/engines/codex/completions", {"prompt": "a", "seed": 1, "ignore_eos": True})
    assert (status, reply["model"], reply["choices"]) == (200, "tiny", complete(tiny, prompt="a")["choices"])


def test_the_tokenizer_routes_agree_with_generation(tiny):
    text = " Hello<|im_end|> 🦩\n"
    _, tokenized = tiny.call("/tokenize", {"prompt": text, "add_special_tokens": False})
    assert tokenized["tokens"] == complete(tiny, prompt=text, return_token_ids=True)["choices"][0]["prompt_token_ids"]
    assert tiny.call("/detokenize", {"tokens": tokenized["tokens"]}) == (200, {"prompt": text})
    assert tiny.call("/detokenize", {"tokens": [500]})[0] == tiny.call("/tokenize", {})[0] == 400
    assert tiny.call("/tokenize", {"prompt": "z" * 5000})[1]["count"] == 5000  # beyond the context too

    chat = {"messages": [{"role": "user", "content": text}], "return_token_ids": True, "max_tokens": 1}
    assert tiny.call("/tokenize", chat)[1]["tokens"] == tiny.call("/v1/chat/completions", chat)[1]["prompt_token_ids"]
    _, info = tiny.call("/tokenizer_info")
    assert info["eos_token"] == "<|im_end|>" and "add_generation_prompt" in info["chat_template"]
