"""Prompt ids against those of `transformers`."""

import json
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoTokenizer

from baton.checkpoints import read_text_files
from baton.frontend import Choice, Conversation, Frontend, Options, Prompt
from baton.request.commands import EngineInfo
from baton.request.errors import InvalidRequest
from baton.request.events import Tokens
from tests.support.models import SMOLLM, write_tiny_llama

# It uses all that `transformers` gives a template: its tags, filters, functions, variables and whitespace rules.
TEMPLATE = """\
{{- bos_token }}{{ strftime_now("%%") }}
{%- set state = namespace(turns=0) %}
{% if tools is not none %}
    <tool_call>{{ tools | tojson(indent=1) }}
{% endif %}
{% for message in messages %}
    {% if message.content == "skip" %}{% continue %}{% endif %}
    {% if message.content == "refuse" %}{{ raise_exception("Roles must alternate") }}{% endif %}
    {% set state.turns = state.turns + 1 %}
<|im_start|>{{ message.role }} {{ state.turns }} {{ message.reasoning_content }}
    {% generation %}{{ message.content | trim }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant{% if enable_thinking is false %} at once{% endif %}{% endif %}
"""
CHATS = [
    [{"role": "user", "content": "Hello"}],
    [{"role": "system", "content": " Be brief.\n"}, {"role": "user", "content": "{{ 1 + 1 }} <|im_end|> 🦩\r\n<b>"}],
    [{"role": "user", "content": "skip"}, {"role": "assistant", "content": "Yes, ", "reasoning": "Hm"}],
]


def frontend_of(model):
    fields = dict.fromkeys(EngineInfo.__struct_fields__) | {
        "task": "generate",
        "context": 4096,
        "files": read_text_files(model),
    }
    return Frontend(None, EngineInfo(**fields), Options())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Like Llama's, its tokenizer adds a BOS and its template writes one."""
    folder = Path(write_tiny_llama(tmp_path_factory.mktemp("model")))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.mark.parametrize("real", [True, False])
async def test_chats_and_texts_have_the_ids_of_transformers(folder, real):
    model = SMOLLM if real else folder
    frontend, reference = frontend_of(model), AutoTokenizer.from_pretrained(model)
    for messages in CHATS:
        for fields in ({"add_generation_prompt": True}, {"add_generation_prompt": False}):
            prompt = await frontend.chat_prompt(Conversation(messages=messages, **fields))
            assert prompt.token_ids == reference.apply_chat_template(messages, **fields)["input_ids"]
        prompt = await frontend.chat_prompt(Conversation(messages=messages, continue_final_message=True))
        assert prompt.token_ids == reference.apply_chat_template(messages, continue_final_message=True)["input_ids"]
        text = messages[-1]["content"]
        assert (await frontend.text_prompt(text)).token_ids == reference.encode(text)


async def test_tools_calls_and_variables_reach_the_template_as_in_transformers(folder):
    tools = [{"type": "function", "function": {"name": "f", "description": "<é> & 'x'", "parameters": {}}}]

    def history(arguments, content):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": "1", "content": "Rain"}
        return [*CHATS[0], {"role": "assistant", "content": content, "tool_calls": [call]}, result]

    arguments, variables = {"z": "<é>", "a": 1}, {"enable_thinking": False}
    conversation = Conversation(messages=history(json.dumps(arguments), None), tools=tools, template_kwargs=variables)
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        history(arguments, ""), tools, add_generation_prompt=True, **variables
    )
    assert (await frontend_of(folder).chat_prompt(conversation)).token_ids == expected["input_ids"]


async def test_a_text_that_has_its_bos_does_not_get_a_second(folder):
    frontend = frontend_of(folder)
    assert await frontend.text_prompt("<|im_start|>Hello") == await frontend.text_prompt("Hello")
    assert (await frontend.text_prompt("")).token_ids == [1]


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (TEMPLATE, "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "refused `messages`"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("\n{% if %}", "broken at line 2"),
        (None, "no chat template"),
    ],
    ids=["raises", "fails", "sandboxed", "broken", "absent"],
)
async def test_a_template_that_cannot_render_is_a_clear_refusal_and_text_still_works(tmp_path, template, words):
    write_tiny_llama(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    frontend = frontend_of(str(tmp_path))
    with pytest.raises(InvalidRequest, match=words):
        await frontend.chat_prompt(Conversation(messages=[{"role": "user", "content": "refuse"}]))
    assert (await frontend.text_prompt("Hello")).token_ids


def test_reasoning_tokens_are_counted_however_the_events_are_cut(tmp_path):
    write_tiny_llama(tmp_path)
    frontend = frontend_of(str(tmp_path))
    _, plan = frontend.renderer.render(Conversation(messages=CHATS[0]))
    thought, answer = map(frontend.tokenizer.encode, ("<think>Well</think>", "Yes, it is"))
    for size in (1, 3, 100):
        choice = Choice(0, Prompt([1], plan), Options(), frontend.tokenizer, ())
        for start in range(0, len(thought + answer), size):
            choice.advance(Tokens("id", (thought + answer)[start : start + size]))
        assert (choice.reasoning, choice.text, choice.reasoning_tokens) == ("Well", "Yes, it is", len(thought))
