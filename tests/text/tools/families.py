"""For each tool format: a tokenizer of its kind, and a model's calls."""

import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from baton.guides import Matcher
from baton.request.generation import GuideSource
from baton.text.tokenizer import Tokenizer
from baton.text.tools import CallArguments, CallStarted, Content, Habits, Reasoning, ReplyPlan, ToolUse, plan_reply
from baton.text.tools.formats import FORMATS
from baton.text.tools.thoughts import THINK_TAGS
from tests.guides.support import accepts, byte_level, engine_guides, sentencepiece, text_of, wander

WEATHER = {
    "$defs": {"City": {"type": "string", "maxLength": 12}},
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
}
ALARM = {  # the same reference as above, with another meaning
    "$defs": {"City": {"type": "integer", "minimum": 1, "maximum": 9}},
    "properties": {"city": {"$ref": "#/$defs/City"}, "then": {"$ref": "#"}},
}
SCHEMAS = {"weather": WEATHER, "weather.alarm": ALARM, "now": {"maxProperties": 0}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "weather.alarm", "parameters": ALARM}},
    {"type": "function", "function": {"name": "now"}},
]
OSLO = '{"city": "Oslo \\"}🦩"}'
TWO_CALLS = [["weather", OSLO], ["now", "{}"]]
_OBJECTS = f'{{"name": "weather", "arguments": {OSLO}}}', '{"name": "now", "arguments": {}}'
_HERMES_CALLS = "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _OBJECTS)
_THINK = ("<think>", "</think>")


@dataclass(frozen=True)
class Family:
    format: str | None
    tokenizer: Callable[[], Tokenizer]
    two_calls: str  # TWO_CALLS as its models write them; only the first, if they make one call at a time
    city: str = OSLO[9:-1]  # how that spells the city
    before_text: str = ""

    @property
    def calls(self) -> list[list[str]]:
        return TWO_CALLS[: 1 if self.format == "Harmony" else 2]

    @property
    def habits(self) -> Habits:
        calls = next((each for each in FORMATS if type(each).__name__ == f"{self.format}Format"), None)
        return Habits(calls, True, (calls and calls.thought) or THINK_TAGS, False, True, True, True, (), ())

    def thought(self, text: str, begun: bool = False) -> str:
        marks = self.habits.thought
        after = "<|start|>assistant" if self.format == "Harmony" else "\n\n"
        return f"{'' if begun else marks.opening}\n{text}\n{marks.closing}{after}"

    def plan(self, choice="auto", answer=None, parallel=None, thinking="never", tools=TOOLS, written=None) -> ReplyPlan:
        use = ToolUse.from_request(tools, choice, parallel) if choice else None
        return plan_reply(self.tokenizer(), self.habits, thinking, use, answer, written)

    def matcher(self, guide: GuideSource, force_tokens: bool = True) -> Matcher:
        return engine_guides(self.tokenizer(), force_tokens).matcher(guide)

    def encode(self, text: str) -> list[int]:
        """As in mid-reply: added tokens are whole, and no space is put in front."""
        tokenizer = self.tokenizer()
        for name, token_id in tokenizer.added_tokens.items():
            if name in text:
                before, _, after = text.partition(name)
                return [*self.encode(before), token_id, *self.encode(after)]
        return tokenizer.encode_fragment(text)


_VALUE_ENDS = {"QwenXml": "\n</parameter>", "Glm": "</arg_value>"}
_RAW = 'Oslo "}🦩'
_GLM = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
_GLM_CALLS = (
    f"<tool_call>weather<arg_key>city</arg_key><arg_value>{_RAW}</arg_value></tool_call><tool_call>now</tool_call>"
)
_XML_CALLS = (
    f"<tool_call>\n<function=weather>\n<parameter=city>\n{_RAW}\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=now>\n</function>\n</tool_call>"
)
_QWEN = partial(byte_level, ("<tool_call>", "</tool_call>", *_THINK))

FAMILIES = {
    "generic": Family(None, byte_level, _HERMES_CALLS),
    "qwen": Family("Hermes", _QWEN, _HERMES_CALLS),
    "qwen-xml": Family("QwenXml", _QWEN, _XML_CALLS, _RAW),
    "glm": Family("Glm", partial(byte_level, (*_GLM, *_THINK)), _GLM_CALLS, _RAW),
    "glm-spelled-out": Family("Glm", byte_level, _GLM_CALLS.replace("<arg", "\n<arg"), _RAW),
    "gemma4": Family(
        "Gemma4",
        partial(sentencepiece, ("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>")),
        f'<|tool_call>call:weather{{city:<|"|>{_RAW}<|"|>}}<tool_call|><|tool_call>call:now{{}}<tool_call|>',
        _RAW,
    ),
    "lfm2": Family(
        "Lfm2",
        partial(byte_level, _THINK, ("<|tool_call_start|>", "<|tool_call_end|>")),
        f"<|tool_call_start|>[weather(city='{_RAW}'), now()]<|tool_call_end|>",
        _RAW,
    ),
    "harmony": Family(
        "Harmony",
        partial(byte_level, (), ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")),
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}",
        before_text="<|channel|>final<|message|>",
    ),
    "llama3": Family(
        "Llama3",
        partial(byte_level, (), ("<|python_tag|>",)),
        "; ".join(_OBJECTS).replace('"arguments"', '"parameters"'),
    ),
    "mistral": Family(
        "MistralList", partial(sentencepiece, ("[TOOL_CALLS]",)), f"[TOOL_CALLS] [{', '.join(_OBJECTS)}]"
    ),
    "mistral-args": Family(
        "Mistral",
        partial(byte_level, (), ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]")),
        f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{OSLO}[TOOL_CALLS]now[ARGS]{{}}",
    ),
}


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    calls: list[list[str]] = field(default_factory=list)  # [name, arguments]
    finish: str = "stop"


def read(plan: ReplyPlan, pieces, finish: str = "stop") -> Reply:
    parser, reply = plan.parser(), Reply()
    for delta in [*(delta for piece in pieces for delta in parser.feed(piece)), *parser.finish()]:
        match delta:
            case Content(text):
                reply.content += text
            case Reasoning(text):
                reply.reasoning += text
            case CallStarted(index, name):
                assert index == len(reply.calls)
                reply.calls.append([name, ""])
            case CallArguments(index, text):
                reply.calls[index][1] += text
    reply.finish = parser.finish_reason(finish)
    return reply


def written(family: Family, text: str, **request) -> Reply | None:
    """What comes of a model that wants to write `text`. None if the guide stops it."""
    plan = family.plan(**request)
    if plan.guide and not accepts(family.matcher(plan.guide, force_tokens=False), family.encode(text)):
        return None
    assert read(plan, text) == read(plan, [text])
    return read(plan, [text])


def wandered(family: Family, plan: ReplyPlan, seed: int, start: str = "", limit: int = 600) -> tuple[str, bool]:
    """The text that the parser gets from a model that picks at random, and whether that came to an end."""
    tokenizer, matcher = family.tokenizer(), family.matcher(plan.guide, force_tokens=seed % 2 == 0)
    chance, token_ids = random.Random(seed), family.encode(start)
    matcher.replay(token_ids)
    while not matcher.ended and len(token_ids) < limit:
        token_ids += wander(matcher, tokenizer, chance.random(), liked="\"'}])", limit=6)
        ending = family.encode(_VALUE_ENDS.get(family.format, ""))  # chance alone never spells one
        with suppress(ValueError):
            matcher.copy().replay(ending)
            matcher.replay(ending)
            token_ids += ending
    hidden = tokenizer.special_ids - plan.visible_ids
    return text_of(tokenizer, [token_id for token_id in token_ids if token_id not in hidden], "replace"), matcher.ended
