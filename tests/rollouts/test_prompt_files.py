"""Prompt files as people save them, and each line's own settings."""

import json
import random

import pytest

from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource
from baton.rollouts.filler import _jobs
from baton.rollouts.filling.prompts import read_prompts
from baton.rollouts.filling.settings import SampleSettings

CHAT = [{"role": "user", "content": "héllo\u2028there"}]
VALUES = ["one", {"prompt": [5, 6], "answer": 1}, CHAT, {"messages": CHAT, "temperature": 0, "tools": None}]


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "prompts").write_bytes(text.encode(encoding))
    return [line[1:] for line in read_prompts(tmp_path / "prompts")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "\n".join(map(json.dumps, VALUES)),
        "\r".join(json.dumps(value, indent=1, ensure_ascii=False) for value in VALUES),
        "\n\ufeff".join(map(json.dumps, VALUES)),
        json.dumps(VALUES),
        "\r\n" + json.dumps(VALUES, indent=2).replace("\n", "\r\n") + "\r\n",
    ],
    ids=range(5),
)
def test_lines_and_arrays_give_the_same_prompts(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding) == [
        ("one", None, {}, {}),
        ([5, 6], None, {}, {"answer": 1}),
        (None, CHAT, {}, {}),
        (None, CHAT, {"temperature": 0}, {}),
    ]


def test_an_array_of_ids_or_messages_is_one_prompt(tmp_path):
    assert read(tmp_path, "[5, 6]") == [([5, 6], None, {}, {})]
    assert read(tmp_path, json.dumps(CHAT * 2)) == [(None, CHAT * 2, {}, {})]
    assert [line[0] for line in read(tmp_path, '[{"prompt": "a", "role": "x"}, {"prompt": "b", "role": "y"}]')] == [
        "a",
        "b",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "has no prompts"),
        ('[\n"a",\n"b"\n"c"]', r"line 1: Expecting ',' delimiter \(line 4, column 1\)"),
        ('["a", {"question": "b"}]', "entry 2: expected a string"),
        ('"a"\n{"prompt": "b", "temperature": 9}', "line 2: `temperature` must be from 0 to 2"),
        ('{"prompt": "b", "stop": 3}', r"line 1: bad settings: .*\$.stop"),
        ('{"prompt": "b", "tools": [{}]}', "line 1: `tools` need `messages`"),
        ('{"prompt": "b", "guided_regex": "a", "guided_choice": ["b"]}', "line 1: .* Send only one"),
    ],
)
def test_a_bad_file_names_the_place(tmp_path, text, message):
    (tmp_path / "prompts").write_text(text)
    with pytest.raises(InvalidRequest, match=message):
        list(_jobs(read_prompts(tmp_path / "prompts"), SampleSettings.of_run({})))


def test_a_lines_settings_come_before_the_runs():
    run = SampleSettings.of_run({"n": 2, "seed": 0, "max_tokens": 9, "top_p": 0.5, "regex": "a+"})
    own = {"max_completion_tokens": 3, "logit_bias": {"5": 1}, "top_k": float("nan"), "guided_choice": ["b"], "n": 7}
    free = {"prompt": "x", "response_format": {"type": "text"}, "logit_bias": {5: 1}}
    plain, mine, unguided = _jobs(read_prompts(["x", {"prompt": "x", **own}, free]), run)
    assert plain.settings.options.guide == GuideSource("regex", "a+") and unguided.settings.options.guide is None
    options = mine.settings.options
    assert (options.max_tokens, options.top_p, options.top_k, options.n) == (3, 0.5, None, 2)
    assert options.logit_bias == unguided.settings.options.logit_bias == {5: 1}
    assert (options.guide, mine.line.extra) == (GuideSource("choice", '["b"]'), {"n": 7})
    assert plain.token == "fill-1:9daf1a2a5f12e7bf5f1a9b504693fb1c:0:0:2"  # as the first release made it


def test_a_key_that_only_looks_like_a_setting_is_pointed_out(caplog):
    assert read_prompts(["a", {"prompt": "b", "Temperature": 0}])[1].extra == {"Temperature": 0}
    assert "prompts[1]: 'Temperature' goes to `extra`; the setting is spelled 'temperature'" in caplog.text


def test_a_garbled_file_gives_prompts_or_a_clear_error(tmp_path):
    rng, refused = random.Random(0), 0
    values = [
        *VALUES,
        {"messages": CHAT, "response_format": {"type": "json_object"}, "logit_bias": {"1": 2}, "stop": ["x"]},
    ]
    for _ in range(1000):
        data = bytearray(rng.choice([json.dumps(values), "\n".join(map(json.dumps, values))]).encode())
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(4)] = rng.choice(
            [b"", b"[", b'"', b"0", b"null", b"\xff", b"\0", b"\n", b"1e999", b"{}"]
        )
        (tmp_path / "prompts").write_bytes(data)
        try:
            assert list(_jobs(read_prompts(tmp_path / "prompts"), SampleSettings.of_run({})))
        except InvalidRequest as error:
            refused += 1
            assert str(tmp_path) in error.message
    assert 300 < refused < 1000
