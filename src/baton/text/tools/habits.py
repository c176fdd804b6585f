"""What a chat template does, found out by rendering sample conversations with it."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from baton.request.errors import InvalidRequest
from baton.text.template import ChatTemplate, Message
from baton.text.tools.formats import FORMATS, GENERIC, CallFormat
from baton.text.tools.thoughts import EFFORTS, NO_EFFORT, REASONING_KEYS, THINK_TAGS, Thought, nearest_effort

_PARAMETERS = {"type": "object", "properties": {"KEY": {"type": "string", "description": "A"}}, "required": ["KEY"]}
_TOOLS = [{"type": "function", "function": {"name": "NAME", "description": "ABOUT", "parameters": _PARAMETERS}}]
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}}
_RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "name": "NAME", "content": "OUTCOME"}
_ROLES = {"S": "system", "U": "user", "A": "assistant"}
_READS_THINKING = re.compile(r"""(?<![\w.'"])thinking is (not )?defined""")


@dataclass(frozen=True)
class Habits:
    calls: CallFormat | None  # None if it has no tools, or spells calls in a way that is not known here
    shows_calls: bool  # False if it lists the tools, but leaves the calls in a history to the messages' text
    thought: Thought | None
    thought_in_parts: bool  # it shows reasoning only from a content part of the type "thinking"
    first_system: bool  # it shows a system message at the start,
    second_system: bool  # one right after that,
    later_system: bool  # and one in mid-conversation, in its place
    efforts: tuple[str, ...]
    switches: tuple[str, ...]  # the variables that turn thinking on and off

    @classmethod
    def of(cls, template: ChatTemplate, added_tokens: Container[str]) -> "Habits":
        source, question = template.source, _chat("U")
        text = _rendered(
            template, [*question, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT], _TOOLS
        )
        shown = next((each for each in FORMATS if re.search(each.sign, text)), None)
        if shown is None and GENERIC.marker in text and '{"KEY": "VALUE"}' in text:
            shown = GENERIC  # its marker and JSON, in another layout
        calls = shown if "ABOUT" in text else None
        if "ABOUT" in text and "OUTCOME" in text and "VALUE" not in text:
            spelled = [each for each in FORMATS if each.spell([]) is not None]
            taught = [each for each in spelled if each.marker in text]
            own_token = [each for each in spelled if each is not GENERIC and each.marker in added_tokens]
            calls = next(iter(taught + own_token), None)
        thoughts = [*([shown.thought] if shown and shown.thought else []), THINK_TAGS]
        marks = ((each, (each.opening_pieces[0], each.closing)) for each in thoughts)
        in_parts = [{"type": "thinking", "thinking": "WHY"}, {"type": "text", "text": "So"}]
        in_key, in_part = (
            "WHY" in _rendered(template, [*question, {"role": "assistant", **fields}])
            for fields in ({"content": "So", **dict.fromkeys(REASONING_KEYS, "WHY")}, {"content": in_parts})
        )
        return cls(
            calls=calls,
            shows_calls=shown is not None,
            thought=next((each for each, pair in marks if any(mark in source for mark in pair)), None),
            thought_in_parts=in_part and not in_key and "[THINK]" in source,
            first_system=_shows_in_order(template, "SU"),
            second_system=_shows_in_order(template, "SSU"),
            later_system=all(_shows_in_order(template, roles) for roles in ("SUSAU", "UASU", "UAUS")),
            efforts=_efforts(template),
            switches=("enable_thinking", *["thinking"] * bool(_READS_THINKING.search(source))),
        )

    def variables(self, effort: str | None) -> dict[str, Any]:
        """What asks this template for so much reasoning."""
        if effort is None:
            return {}
        word = nearest_effort(effort, self.efforts)
        return dict.fromkeys(self.switches, effort != NO_EFFORT) | ({"reasoning_effort": word} if word else {})


def _chat(roles: str) -> list[Message]:
    return [{"role": _ROLES[letter], "content": f"TEXT{index}"} for index, letter in enumerate(roles)]


def _rendered(template: ChatTemplate, messages: list[Message], tools: Any = None, **variables: Any) -> str:
    try:
        return template.render(messages, tools, True, variables)
    except InvalidRequest:
        return ""


def _shows_in_order(template: ChatTemplate, roles: str) -> bool:
    text = _rendered(template, _chat(roles)) or _rendered(template, _chat(roles), _TOOLS)  # some always need tools
    places = [text.find(f"TEXT{index}") for index in range(len(roles))]
    return min(places) >= 0 and places == sorted(places)


def _efforts(template: ChatTemplate) -> tuple[str, ...]:
    """The words that it names and takes. One that prints any word was trained on the usual three."""
    if "reasoning_effort" not in template.source:
        return ()
    prints_any = "ANY_WORD" in _rendered(template, _chat("U"), reasoning_effort="ANY_WORD")
    usual = ("low", "medium", "high") if prints_any else ()
    named = [
        word for word in (NO_EFFORT, *EFFORTS) if word in usual or re.search(f"""['"]{word}['"]""", template.source)
    ]
    return tuple(word for word in named if _rendered(template, _chat("U"), reasoning_effort=word))
