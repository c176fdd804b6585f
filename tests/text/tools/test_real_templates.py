"""The makers' own chat templates and vocabularies, read from trl's package and from llama.cpp's source."""

import importlib.util
import json
import random
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from baton.checkpoints import read_text_files
from baton.frontend import Choice, Conversation, Options, Prompt
from baton.frontend.prompts import ChatRenderer
from baton.request.events import Tokens
from baton.text.template import ChatTemplate
from baton.text.tokenizer import Tokenizer
from tests.guides.support import accepts, byte_level, engine_guides
from tests.support.llama_cpp import llama_cpp_source

FORMATS = {
    "Hermes": "qwen2_5 qwen3 qwen3_thinking_2507 ibm-granite-granite-4.0 NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "QwenXml": "qwen3_coder qwen3_coder_next qwen3_5_think qwen3_5_nothink qwen3_6 qwen3_8 nemotron_3_nano Qwen3.5-4B",
    "Gemma4": "gemma4 gemma4_v5 gemma4_v10 google-gemma-4-31B-it",
    "Harmony": "gptoss openai-gpt-oss-120b",
    "Lfm2": "lfm2 lfm2_v2 lfm2_2_5 lfm2_2_5_v3 LFM2.5-Instruct",
    "Glm": "glm4moe glm4_7 glm5_3 GLM-4.6",
    "Llama3": "llama3_1 llama3_2 meta-llama-Llama-3.3-70B-Instruct",
    "Mistral": "mistral_medium_3_5 mistralai-Ministral-3-14B-Reasoning-2512 Mistral-Small-3.2-24B-Instruct-2506",
    "MistralList": "mistralai-Mistral-Nemo-Instruct-2407",
}
FORMAT_OF = {name: format for format, names in FORMATS.items() for name in names.split()}
# These two render their last message, or the system message, otherwise once another follows.
RESTLESS = ["NousResearch-Hermes-3-Llama-3.1-8B-tool_use", "mistralai-Mistral-Nemo-Instruct-2407"]
WITHOUT_TOOLS = ["gemma", "gemma3", "mistral", "phi3", "smollm2", "deepseek_r1_distill", "HuggingFaceTB-SmolLM3-3B"]
MARKERS = (
    *("<|im_end|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<|tool_call_start|>"),
    *("<|tool_call_end|>", "<|start|>", "<|channel|>", "<|message|>", "<|end|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"),
    *("[THINK]", "[/THINK]"),
)
ENDS = ("<|im_end|>", "<|tool_response>", "<|call|>", "<|observation|>", "<|eot_id|>", "</s>", "<|end_of_text|>")

PROPERTIES = {
    "path": {"type": "string", "description": "Where"},
    "count": {"type": "integer", "description": "How many"},
    "force": {"type": "boolean", "description": "Whether"},
    "lines": {"type": "array", "items": {"type": "string"}, "description": "What"},
    "mode": {"type": "object", "properties": {"bits": {"type": "number"}}, "description": "How"},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
TOOLS = [{"type": "function", "function": {"name": "write", "description": "Writes", "parameters": PARAMETERS}}]
ARGUMENTS = {"lines": ["a", "é"], "path": '<b>1</b> "2"\n3', "mode": {"bits": 1.5}, "force": True, "count": -3}
START = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Write it."}]


def source_of(name: str) -> str:
    if "-" in name:
        return (llama_cpp_source() / "models" / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("needs the templates of trl: pip install --no-deps trl")
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def vocabulary(name: str | None) -> Tokenizer:
    if name is None:
        return byte_level(special=MARKERS)
    return Tokenizer(read_text_files(str(llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf")))


@cache
def renderer_of(name: str, vocabulary_name: str | None = None) -> ChatRenderer:
    renderer = ChatRenderer(vocabulary(vocabulary_name))
    renderer.template = ChatTemplate(source_of(name), {"bos_token": "<s>", "eos_token": "</s>"})
    renderer._tool_template = None
    return renderer


def prompt(name: str, messages, **fields) -> str:
    return renderer_of(name).render(Conversation(messages=messages, **fields))[0]


def call(number: int, arguments, content="", **more):
    calls = [{"id": f"abcdefgh{number}", "type": "function", "function": {"name": "write", "arguments": arguments}}]
    result = {"role": "tool", "tool_call_id": f"abcdefgh{number}", "content": f"Result {number}"}
    return [{"role": "assistant", "content": content, "tool_calls": calls, **more}, result]


@cache
def reference(vocabulary_name: str | None) -> PreTrainedTokenizerFast:
    backend = tokenizers.Tokenizer.from_str(vocabulary(vocabulary_name).files["tokenizer.json"])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def theirs(name: str, messages, vocabulary_name=None, tokenize=False):
    options = {"add_generation_prompt": True, "tokenize": tokenize, "return_dict": False}
    return reference(vocabulary_name).apply_chat_template(
        messages, TOOLS, chat_template=source_of(name), bos_token="<s>", eos_token="</s>", **options
    )


REAL_VOCABULARIES = [("qwen3_5_nothink", "qwen35"), ("gemma4_v10", "gemma-4"), ("llama3_1", "llama-bpe")]
every_template = pytest.mark.parametrize(("name", "words"), [*((name, None) for name in FORMAT_OF), *REAL_VOCABULARIES])


@every_template
def test_the_format_is_found_and_the_prompt_has_the_ids_of_transformers(name, words):
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "Hm")
    if "Ministral" in name:  # it reads a thought only from a content part, so the two would differ on purpose
        thought = {}
    for sent, parsed in [([], []), (call(1, json.dumps(ARGUMENTS), None, **thought), call(1, ARGUMENTS, **thought))]:
        text, plan = renderer_of(name, words).render(Conversation(messages=START + sent, tools=TOOLS))
        assert type(plan.spelling).__name__ == f"{FORMAT_OF[name]}Format"
        if sent and name in ("lfm2", "LFM2.5-Instruct"):  # they leave calls to the text
            assert '<|tool_call_start|>[write(lines=["a", "é"], path=' in text
        else:
            assert vocabulary(words).encode(text) == theirs(name, START + parsed, words, tokenize=True)


@every_template
def test_a_call_as_the_template_writes_it_passes_the_guide_and_is_read_back(name, words):
    tokenizer, renderer = vocabulary(words), renderer_of(name, words)
    start = START[1:]
    before, plan = renderer.render(Conversation(messages=start, tools=TOOLS, reasoning_effort="high"))
    turn = call(1, json.dumps(ARGUMENTS), reasoning_content="Hm" if plan.shape.thinking != "never" else None)
    after, _ = renderer.render(Conversation(messages=start + turn, tools=TOOLS, reasoning_effort="high"))
    assert after.startswith(before)
    reply = after[len(before) :]
    reply = reply[: min(reply.index(end) for end in ENDS if end in reply)]
    token_ids = tokenizer.encode(reply)
    assert accepts(engine_guides(tokenizer, False).matcher(plan.guide), token_ids), reply

    choice = Choice(0, Prompt([0], plan), Options(), tokenizer, ())
    for token_id in token_ids:
        choice.advance(Tokens("id", [token_id]))
    choice.advance(Tokens("id", [], finish="stop"))
    assert [(each.name, json.loads(each.arguments)) for each in choice.tool_calls] == [("write", ARGUMENTS)]
    assert (choice.finish_reason, choice.text, choice.reasoning) == ("tool_calls", "", "Hm" if "Hm" in reply else "")


@pytest.mark.parametrize("name", [*sorted(FORMAT_OF.keys() - RESTLESS), "gemma3", "smollm2", "phi3"])
def test_an_agents_next_prompt_extends_the_last(name):
    """Claude Code and Codex send system messages among the results."""
    messages, reminder = (
        [*START, {"role": "developer", "content": "Use tools."}],
        {"role": "system", "content": "Go on."},
    )
    last = prompt(name, messages, tools=TOOLS)
    for number, more in enumerate([[], [reminder], []]):
        messages += call(number, json.dumps(ARGUMENTS), "Let me see.", reasoning_content="Hm") + more
        text = prompt(name, messages, tools=TOOLS)
        # A template with thinking off writes an empty thought, which it leaves out of the history.
        kept = last.removesuffix("<|channel>thought\n<channel|>").removesuffix("<think>\n\n</think>\n\n")
        assert text.startswith(kept), (last[-300:], text[len(last) - 300 :][:400])
        assert text.index("Use tools.") < text.index("Result 0") and ("Go on." in text) == (number > 0)
        last = text


ODD_TOOLS = [
    {"type": "function", "function": {"name": "bare"}},
    {"type": "function", "function": {"name": "nulls", "description": None, "parameters": {"properties": None}}},
    {
        "type": "function",
        "function": {
            "name": "odd",
            "parameters": {
                "properties": {"a": True, "b": {"type": ["array", "null"]}, "c": {"$ref": "#"}, "d": {"enum": None}},
                "required": None,
            },
        },
    },
    {"type": "custom", "custom": {"name": "patch"}},
]


@pytest.mark.parametrize("name", [*FORMAT_OF, *WITHOUT_TOOLS])
def test_every_history_that_openai_accepts_renders_with_all_that_users_said(name):
    chance = random.Random(0)
    for _ in range(12):
        messages = []
        for number in range(chance.randint(1, 6)):
            role = chance.choice(["system", "developer", "user", "user", "assistant", "call", "calls"])
            if role.startswith("call"):
                arguments = chance.choice(['{"path": "a"}', '{"pa', "", "[1]"])
                turn = call(
                    number, arguments, chance.choice([None, "So"]), reasoning_content=chance.choice([None, "Hm"])
                )
                if role == "calls":
                    turn[0]["tool_calls"].append(
                        {"id": "x", "type": "custom", "custom": {"name": "patch", "input": "a"}}
                    )
                    turn.append({"role": "tool", "tool_call_id": "x", "content": {"done": True}})
                messages += turn
            else:
                messages.append({"role": role, "content": chance.choice([f"Said {number}"] * 3 + [""])})
        text = prompt(name, messages, tools=chance.choice([None, TOOLS, TOOLS + ODD_TOOLS]))
        said = [
            each["content"] for each in messages if each["role"] != "assistant" and isinstance(each["content"], str)
        ]
        assert all(words in text for words in said), (messages, text)


@pytest.mark.parametrize(
    ("name", "effort", "words", "thinking"),
    [
        ("qwen3", "none", "<think>\n\n</think>\n\n", "never"),
        ("qwen3_5_nothink", "low", "assistant\n<think>\n", "begun"),
        ("qwen3_thinking_2507", "none", "</think>\n\n", "never"),
        ("qwen3_8", "high", "xhigh", "begun"),
        ("qwen3_8", "minimal", "low", "begun"),
        ("qwen3_8", "ultra", "xhigh", "begun"),
        ("gptoss", "xhigh", "Reasoning: high", "maybe"),
        ("gptoss", "none", "Reasoning: low", "forbidden"),
        ("gemma4_v10", "medium", "<|think|>", "maybe"),
        ("glm5_3", "medium", "Effort: High", "begun"),
        ("mistral_medium_3_5", "low", '"reasoning_effort": "high"', "maybe"),
        ("mistral_medium_3_5", "none", '"reasoning_effort": "none"', "forbidden"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(name, effort, words, thinking):
    text, plan = renderer_of(name).render(Conversation(messages=START, tools=TOOLS, reasoning_effort=effort))
    assert words in text and plan.shape.thinking == thinking
