"""For each tool format: a template with the marks that it is known by, a tokenizer of its kind, and a model's calls."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from baton.guides import Matcher
from baton.request.generation import GuideSource
from baton.text.tokenizer import Tokenizer
from baton.text.tools import CallArguments, CallStarted, Content, Reasoning, ReplyPlan, ToolUse, plan_reply
from tests.guides.support import byte_level, engine_guides, sentencepiece
from tests.support.models import CHAT_TEMPLATE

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
    template: str
    tokenizer: Callable[[], Tokenizer]
    two_calls: str  # TWO_CALLS as its models write them

    def plan(self, choice="auto", answer=None, parallel=None, think=False, prompt="") -> ReplyPlan:
        use = ToolUse.from_request(TOOLS, choice, parallel) if choice else None
        return plan_reply(self.tokenizer(), self.template + "</think>" * think, prompt, use, answer)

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


FAMILIES = {
    "generic": Family(CHAT_TEMPLATE, byte_level, _HERMES_CALLS),
    "qwen": Family(
        "{{ tools }} <tool_call>", partial(byte_level, ("<tool_call>", "</tool_call>", *_THINK)), _HERMES_CALLS
    ),
    "llama3": Family(
        "{{ tools }} <|start_header_id|>ipython",
        partial(byte_level, (), ("<|python_tag|>",)),
        "; ".join(_OBJECTS).replace('"arguments"', '"parameters"'),
    ),
    "mistral": Family(
        "{{ tools }} [TOOL_CALLS]", partial(sentencepiece, ("[TOOL_CALLS]",)), f"[TOOL_CALLS] [{', '.join(_OBJECTS)}]"
    ),
    "mistral-args": Family(
        "{{ tools }} [TOOL_CALLS] [ARGS]",
        partial(byte_level, (), ("[TOOL_CALLS]", "[ARGS]", *_THINK)),
        f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]now[ARGS]{{}}",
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
