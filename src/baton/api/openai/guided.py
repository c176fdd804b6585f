"""The guide that a body asks for, in any of OpenAI's and vLLM's spellings."""

import json
from collections.abc import Iterator
from typing import Any

from baton.api.openai.bodies import GenerationBody, StructuredOutputs
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource

_ANY_OBJECT = {"type": "object"}


def guide_of(body: GenerationBody) -> GuideSource | None:
    guides = {field: _source(kind, value) for field, kind, value in _spellings(body) if value is not None}
    if len(set(guides.values())) > 1:
        first, second, *_ = guides
        raise InvalidRequest(f"`{first}` and `{second}` each constrain the reply. Send only one.", second)
    return next(iter(guides.values()), None)


def _spellings(body: GenerationBody) -> Iterator[tuple[str, str, Any]]:
    if (form := body.response_format) and form.type != "text":
        schema = form.json_schema.schema if form.json_schema else form.schema
        if schema is None and form.type == "json_schema":
            raise InvalidRequest("`response_format.json_schema` is required.", "response_format.json_schema")
        yield "response_format", "json_schema", _ANY_OBJECT if schema is None else schema
    structured = body.structured_outputs or StructuredOutputs()
    yield "structured_outputs.json_object", "json_schema", _ANY_OBJECT if structured.json_object else None
    for name, kind in (("json", "json_schema"), ("regex", "regex"), ("choice", "choice"), ("grammar", "grammar")):
        yield f"structured_outputs.{name}", kind, getattr(structured, name)
        yield f"guided_{name}", kind, getattr(body, f"guided_{name}")


def _source(kind: Any, value: Any) -> GuideSource:
    return GuideSource(kind, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
