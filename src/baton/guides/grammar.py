"""Translates a guide's source into a grammar for llguidance."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from baton.guides.custom import custom_call
from baton.guides.schema import to_lark
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource
from baton.text.tools.grammar import literal
from baton.text.tools.notation import Arguments

MAX_SOURCE_CHARACTERS = 2 << 20  # with all its parts
_BOM = "\ufeff"  # schemas and grammars come from files, and Windows editors start those with one
_GBNF = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_GBNF_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|.)")
_NAMES = {"regex": "the regex", "grammar": "the grammar", "choice": "the choices"}


@dataclass
class TranslatedGuide:
    grammar: str
    relaxed: list[str] = field(default_factory=list)  # for each tool that is not wholly enforced, what is not


def check_size(source: GuideSource) -> None:
    size = len(source.text) + sum(len(part.text) for part in source.parts)
    if size > MAX_SOURCE_CHARACTERS:
        raise InvalidRequest(f"the guide has {size} characters, and the limit is {MAX_SOURCE_CHARACTERS}")


def translate(source: GuideSource, force_tokens: bool) -> TranslatedGuide:
    relaxed: list[str] = []
    root = f"%llguidance {json.dumps({'no_forcing': not force_tokens})}\nstart: @guide"
    named = [("guide", source), *((f"part{index}", part) for index, part in enumerate(source.parts))]
    grammars = [{"name": name, "lark_grammar": _lark(each, relaxed)} for name, each in named]
    return TranslatedGuide(json.dumps({"grammars": [{"lark_grammar": root}, *grammars]}), relaxed)


def may_relax(source: GuideSource) -> bool:
    if source.kind != "arguments":
        return False
    arguments = _arguments(source)
    return not arguments.strict and arguments.text is None and not arguments.given_up


def without_schema(source: GuideSource) -> GuideSource:
    """The last resort for a tool whose schema breaks a limit: any arguments, in the right notation."""
    return msgspec.structs.replace(_arguments(source), given_up=True).source()


def describe(source: GuideSource) -> str:
    if source.kind == "arguments":
        return f"the tool {_arguments(source).tool!r}"
    if source.kind != "json_schema":
        return _NAMES[source.kind]
    try:
        return f"the JSON Schema {json.loads(source.text)['title']!r:.130}"
    except (ValueError, RecursionError, KeyError, TypeError):
        return "the JSON Schema"


def _lark(source: GuideSource, relaxed: list[str]) -> str:
    text = source.text.removeprefix(_BOM)
    try:
        match source.kind:
            case "arguments":
                return _call(_arguments(source), relaxed)
            case "json_schema":
                return to_lark(_schema(text))[0]
            case "grammar":
                return _from_gbnf(text) if _GBNF.search(text) else text
            case "regex":
                return _regex(source.text)
        return _choices(source.text)
    except (ValueError, OverflowError, RecursionError) as error:
        raise InvalidRequest(f"{describe(source)} cannot be used: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    return "it nests too deeply" if isinstance(error, RecursionError) else str(error)[:500]


def _arguments(source: GuideSource) -> Arguments:
    try:
        return msgspec.convert(json.loads(source.text), Arguments)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"a tool's arguments cannot be read: {_reason(error)}") from None


def _call(arguments: Arguments, relaxed: list[str]) -> str:
    if arguments.text is not None:
        if arguments.text.kind == "grammar":
            _validate(arguments.text.text)
        return custom_call(arguments.text, arguments.notation)
    try:
        if arguments.given_up:
            raise ValueError("it is too large or too slow to compile")
        grammar, sources = to_lark(arguments.schema, arguments.notation, exact=arguments.strict)
    except (ValueError, OverflowError, RecursionError) as error:
        if arguments.strict:
            raise
        grammar, sources = to_lark({}, arguments.notation)[0], [f"its whole schema ({_reason(error)})"]
    if sources:
        more = f"; and {len(sources) - 8} more" if len(sources) > 8 else ""
        relaxed.append(f"the tool {arguments.tool!r} is not held to {'; '.join(sources[:8])!r:.1000}{more}")
    return grammar


def _validate(lark: str) -> None:
    from llguidance import LLMatcher

    if problem := LLMatcher.validate_grammar(lark):
        raise ValueError(" ".join(problem.split()))


def _schema(text: str) -> Any:
    schema = json.loads(text, parse_constant=_refuse_constant)
    if not isinstance(schema, dict | bool):
        raise ValueError("it must be a JSON object")
    return schema


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise ValueError("it ends with a lone backslash")
    return f"start: /{regex_to_lark(pattern, 'dw') or '(?:)'}/"


def _choices(text: str) -> str:
    choices = json.loads(text)
    if not (isinstance(choices, list) and choices and all(isinstance(choice, str) for choice in choices)):
        raise ValueError("they must be a list of one or more strings")
    return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, choices))}"


def _from_gbnf(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    try:
        lark: str = gbnf_to_lark(_GBNF_ESCAPE.sub(_spelled_out, text))
    except Exception as error:  # the converter raises plain `Exception`
        raise ValueError(f"as GBNF, {error}") from None
    lark = re.sub(r"(?m)^//.*", "", lark)
    # GBNF has no lexer. One terminal behaves the same, where the rules have no recursion and so can be one.
    if len(re.findall(r"(?m)^[a-z_]\w*:", lark)) == len(re.findall(r'\bstart\b(?!")', lark)) == 1:
        return re.sub(r"(?m)^start:", "start: WHOLE_GRAMMAR\nWHOLE_GRAMMAR:", lark)
    return lark


def _spelled_out(escape: re.Match[str]) -> str:
    """The converter drops the leading zeros of a \\u escape, which Lark then refuses."""
    code = int(escape[1] or escape[2] or escape[3] or "-1", 16)
    return escape[0] if code < 0 else chr(code) if code > 0x7F else f"\\x{code:02x}"
