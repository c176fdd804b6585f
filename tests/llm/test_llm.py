import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import baton
from baton.engine.scheduler import Scheduler
from baton.request.errors import InvalidRequest, SetupError, Unavailable
from tests.support.models import SMOLLM, tiny_llama
from tests.support.servers import running

SETTINGS = {"max_tokens": 12, "seed": 1, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm():
    with baton.LLM(tiny_llama(), threads=1) as llm:
        yield llm


def test_the_real_model_answers():
    with baton.LLM(SMOLLM, quantize="int8") as llm:
        (reply,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}], temperature=0)
    assert "Paris" in reply.text
    assert reply.finish_reason == "stop"


def test_prompts_come_as_text_or_ids_one_or_many(llm):
    first, second = llm.generate(["Once upon a time", "Hello"], **SETTINGS)
    assert len(first.token_ids) == len(first.logprobs) == 12
    assert all(-math.inf < logprob <= 0 for logprob in first.logprobs)
    ids = second.prompt_token_ids
    for prompt in ("Hello", ids, [ids], np.array(ids), [np.array(ids)]):
        assert llm.generate(prompt, **SETTINGS) == [second]
    assert llm.generate([]) == []


def test_choices_scores_and_alternatives(llm):
    replies = llm.generate(["Hello", "Once"], n=2, logprobs=3, prompt_logprobs=True, **SETTINGS)
    assert [reply.prompt_token_ids == replies[0].prompt_token_ids for reply in replies] == [True, True, False, False]
    assert replies[0].token_ids != replies[1].token_ids
    assert [len(top) for top in replies[0].top_logprobs] == [3] * 12
    assert len(replies[0].prompt_logprobs) == len(replies[0].prompt_token_ids) - 1


def test_more_prompts_than_a_server_takes_in_one_call(llm):
    replies = llm.generate([[3 + index % 400] for index in range(1500)], max_tokens=1, seed=0)
    assert [reply.prompt_token_ids for reply in replies] == [[3 + index % 400] for index in range(1500)]


def test_guides_and_tools(llm):
    assert llm.generate("Hello", choice=["yes", "no"])[0].text in ("yes", "no")
    assert llm.chat(HELLO, regex="[0-9]{3}")[0].text.isdecimal()
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    schema["type"] = "object"
    for reply in llm.chat([HELLO, HELLO], json_schema=schema):
        assert list(json.loads(reply.text)) == ["ok"]
    tools = [{"type": "function", "function": {"name": "check", "parameters": schema}}]
    (reply,) = llm.chat(HELLO, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert (reply.finish_reason, [call.name for call in reply.tool_calls]) == ("tool_calls", ["check"])


@pytest.mark.parametrize(
    ("prompts", "settings", "says"),
    [
        ("Hello", {"max_token": 3}, "max_token"),
        ("Hello", {"temperature": -1}, "temperature"),
        ("Hello", {"regex": "(a"}, "regex"),
        ("Hello", {"regex": "a", "choice": ["a"]}, "at most one"),
        ("Hello", {"json_schema": dict}, "json_schema must be"),
        (["Hello", [5] * 5000], {}, "5000"),
        ([[5, 9999]], {}, "9999"),
        ([None], {}, "prompts must be"),
        (HELLO, {}, "prompts must be"),
    ],
)
def test_bad_input_is_named_and_the_next_call_works(llm, prompts, settings, says):
    with pytest.raises(InvalidRequest, match=says):
        llm.generate(prompts, **settings)
    assert llm.generate("Hello", **SETTINGS)[0].finish_reason == "length"


def test_each_prompt_may_have_its_own_settings(llm, capsys):
    own = [{"seed": 2, "n": 2}, None, {"choice": ["yes"], "ignore_eos": False}]
    replies = llm.generate(["Hello"] * 3, per_prompt=own, progress=True, regex="[a-z ]+", **SETTINGS)
    assert replies[:2] == llm.generate("Hello", regex="[a-z ]+", **SETTINGS | own[0])
    assert replies[2:3] == llm.generate("Hello", regex="[a-z ]+", **SETTINGS) and replies[3].text == "yes"
    assert capsys.readouterr() == ("", "3 of 3 prompts\n")
    tools = [{"type": "function", "function": {"name": "check"}}]
    own = [{"max_tokens": 1}, {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}]
    assert [reply.finish_reason for reply in llm.chat([HELLO] * 2, per_prompt=own, seed=1)] == ["length", "tool_calls"]


@pytest.mark.parametrize(
    ("second", "own", "says"),
    [
        ([5] * 5000, {}, r"^prompts\[1\]: .*5000 tokens"),
        ("Hello", {"top_p": 2}, r"^prompts\[1\]: `top_p`"),
        ("Hello", {"regex": "(a"}, r"^prompts\[1\]: .*regex"),  # which only the engine finds
        (None, {}, r"prompts\[1\] is None"),
        ("Hello", "top_p", "a list of 3 dicts"),
    ],
)
def test_an_error_says_which_prompt(llm, second, own, says):
    with pytest.raises(InvalidRequest, match=says):
        llm.generate(["Hello", second, "Hello"], per_prompt=[{}, own, {}], **SETTINGS)


async def test_threads_and_running_event_loops_may_call_it(llm):
    prompts = [f"Count to {number}" for number in range(6)]
    with ThreadPoolExecutor(6) as pool:
        apart = list(pool.map(lambda prompt: llm.generate(prompt, **SETTINGS)[0], prompts))
    assert apart == llm.generate(prompts, **SETTINGS)


def test_failures_to_start_are_clear_and_closing_leaves_no_thread(tmp_path, caplog):
    before = set(threading.enumerate())
    with pytest.raises(SetupError, match="no model file or folder"):
        baton.LLM(tmp_path / "missing")
    with pytest.raises(SetupError, match="none, int8, int4"):
        baton.LLM(tiny_llama(), quantize="q8")
    with baton.LLM(tiny_llama()) as llm:
        llm.generate("Hello", **SETTINGS)
    with pytest.raises(Unavailable, match="closed"):
        llm.generate("Hello")
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()
    assert not caplog.records


def test_a_crash_of_the_engine_is_raised_and_does_not_hang(monkeypatch):
    with baton.LLM(tiny_llama()) as llm:
        monkeypatch.setattr(Scheduler, "commit", lambda *_: 1 / 0)
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                llm.generate("Hello")


def test_its_answers_equal_a_servers_for_every_n_and_length(llm):
    replies = llm.chat(HELLO, n=3, **SETTINGS | {"max_tokens": 20})
    body = {"messages": HELLO, "n": 2, "logprobs": True, **SETTINGS}
    with running("serve", tiny_llama()) as server, server.open("/v1/chat/completions", body) as response:
        served = json.load(response)
    assert served["system_fingerprint"] == replies[0].fingerprint
    logprobs = [[entry["logprob"] for entry in choice["logprobs"]["content"]] for choice in served["choices"]]
    assert logprobs == [reply.logprobs[:12] for reply in replies[:2]]
