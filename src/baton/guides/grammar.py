"""Translates a guide's source into a grammar for llguidance."""

import json
from typing import Any

from baton.guides.schema import enforceable_schema
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource

MAX_SOURCE_CHARACTERS = 512 * 1024  # with all its parts
_BOM = "\ufeff"  # schemas and grammars come from files, and Windows editors start those with one


def to_grammar(source: GuideSource, force_tokens: bool) -> str:
    size = len(source.text) + sum(len(part.text) for part in source.parts)
    if size > MAX_SOURCE_CHARACTERS:
        raise InvalidRequest(f"the guide has {size} characters, and the limit is {MAX_SOURCE_CHARACTERS}")
    root = f"%llguidance {json.dumps({'no_forcing': not force_tokens})}\nstart: @guide"
    grammars = [{"lark_grammar": root}, _subgrammar("guide", source)]
    grammars += [_subgrammar(f"part{index}", part) for index, part in enumerate(source.parts)]
    return json.dumps({"grammars": grammars})


def describe(source: GuideSource) -> str:
    if source.kind != "json_schema":
        return {"regex": "the regex", "grammar": "the grammar", "choice": "the choices"}[source.kind]
    try:
        return f"the JSON Schema {json.loads(source.text)['title']!r:.130}"
    except (ValueError, RecursionError, KeyError, TypeError):
        return "the JSON Schema"


def _subgrammar(name: str, source: GuideSource) -> dict[str, Any]:
    try:
        if source.kind == "json_schema":
            return {"name": name, "json_schema": enforceable_schema(source.text.removeprefix(_BOM))}
        return {"name": name, "lark_grammar": _lark(source)}
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{describe(source)} cannot be used: {error}") from None


def _lark(source: GuideSource) -> str:
    from llguidance import regex_to_lark

    if source.kind == "grammar":
        return source.text.removeprefix(_BOM)
    if source.kind == "regex":
        if (len(source.text) - len(source.text.rstrip("\\"))) % 2:
            raise ValueError("it ends with a lone backslash")
        return f"start: /{regex_to_lark(source.text, 'dw') or '(?:)'}/"
    choices = json.loads(source.text)
    if not (isinstance(choices, list) and choices and all(isinstance(choice, str) for choice in choices)):
        raise ValueError("they must be a list of one or more strings")
    literals = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    return "start: CHOICE\nCHOICE: " + literals.replace("\x7f", r"\u007f")  # Lark refuses a raw DEL
