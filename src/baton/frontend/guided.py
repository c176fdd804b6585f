"""A request's settings with the guide that it asks for, in any of OpenAI's, vLLM's and llama.cpp's spellings."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from baton.frontend.options import MAX_TOKENS, CommonOptions, Options, check_range
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource

Schema = dict[str, Any] | bool | str  # a string holds the schema as JSON
ANY_OBJECT = {"type": "object"}


class NamedSchema(Struct):
    schema: Schema


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None
    schema: Schema | None = None  # where llama.cpp's clients put it


class StructuredOutputs(Struct):
    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class GuidedOptions(CommonOptions, kw_only=True):
    """What a request body and a line of a prompt file spell alike."""

    max_completion_tokens: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None  # this and the next are llama.cpp's, whose clients send them empty for none
    grammar: str | None = None

    def options(self, **particular: Any) -> Options:
        """Without the guide, which a conversation takes as its own."""
        common = {name: getattr(self, name) for name in CommonOptions.__struct_fields__}
        if self.max_completion_tokens is not None:
            check_range("max_completion_tokens", self.max_completion_tokens, -1, MAX_TOKENS)
            common["max_tokens"] = self.max_completion_tokens
        return Options(**common | particular)

    def guide(self) -> GuideSource | None:
        guides = {field: guide_source(kind, value) for field, kind, value in self._spellings() if value is not None}
        if len(set(guides.values())) > 1:
            first, second, *_ = guides
            raise InvalidRequest(f"`{first}` and `{second}` each constrain the reply. Send only one.", second)
        return next(iter(guides.values()), None)

    def _spellings(self) -> Iterator[tuple[str, str, Any]]:
        if (form := self.response_format) and form.type != "text":
            schema = form.json_schema.schema if form.json_schema else form.schema
            if schema is None and form.type == "json_schema":
                raise InvalidRequest("`response_format.json_schema` is required.", "response_format.json_schema")
            yield "response_format", "json_schema", ANY_OBJECT if schema is None else schema
        structured = self.structured_outputs or StructuredOutputs()
        yield "structured_outputs.json_object", "json_schema", ANY_OBJECT if structured.json_object else None
        for name, kind in (("json", "json_schema"), ("regex", "regex"), ("choice", "choice"), ("grammar", "grammar")):
            yield f"structured_outputs.{name}", kind, getattr(structured, name)
            yield f"guided_{name}", kind, getattr(self, f"guided_{name}")
        yield "json_schema", "json_schema", self.json_schema or None
        yield "grammar", "grammar", self.grammar or None


def guide_source(kind: Any, value: Any) -> GuideSource:
    """It runs on the event loop, where `json.dumps` would take half a second for the largest body."""
    text = value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    return GuideSource(kind, text)
