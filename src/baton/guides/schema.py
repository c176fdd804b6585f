"""Prepares a JSON Schema so that llguidance enforces all of it, or refuses it."""

import json
from typing import Any

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def enforceable_schema(text: str) -> dict[str, Any]:
    schema = json.loads(text)
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError("it must be an object")
    return {**schema, "x-guidance": _LAYOUT}
