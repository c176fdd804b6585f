"""Finds what a `$ref` points to, inside one schema."""

from typing import Any
from urllib.parse import quote, unquote, urldefrag, urljoin

_ROOT = "https://schema.invalid/"  # the base of a schema that has no `$id`
_HOLD_VALUES = ("const", "enum", "default", "examples")
_HOLD_NAMES = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")


class References:
    def __init__(self, root: Any) -> None:
        self._bases: dict[int, str] = {}  # by the id() of each subschema
        self._named: dict[str, Any] = {_ROOT: root}
        self._dynamic: dict[str, int] = {}  # how many subschemas have each dynamic anchor
        self._index(root, _ROOT)

    def find(self, schema: dict[str, Any], keyword: str) -> Any:
        """Raises `LookupError`. A dynamic reference is followed only if it can have just one target."""
        reference = schema[keyword]
        document, fragment = urldefrag(_joined(self._bases.get(id(schema), _ROOT), reference))
        fragment = unquote(fragment)
        if keyword == "$dynamicRef" and self._dynamic.get(fragment, 0) > 1:
            raise LookupError(reference)
        if fragment and not fragment.startswith("/"):
            return self._named[f"{document}#{fragment}"]
        target = self._named[document]
        for key in fragment.split("/")[1:]:
            if isinstance(target, list) and key.isdecimal():
                target = target[int(key)]
            elif isinstance(target, dict):
                target = target[key.replace("~1", "/").replace("~0", "~")]
            else:
                raise LookupError(reference)
        return target

    def _index(self, schema: Any, base: str) -> None:
        if isinstance(schema, list):
            for each in schema:
                self._index(each, base)
        if not isinstance(schema, dict):
            return
        if isinstance(name := schema.get("$id"), str):
            base, anchor = urldefrag(_joined(base, name))
            self._named.setdefault(f"{base}#{anchor}" if anchor else base, schema)
        self._bases[id(schema)] = base
        for keyword, value in schema.items():
            if keyword in ("$anchor", "$dynamicAnchor") and isinstance(value, str):
                self._named[f"{base}#{value}"] = schema
                self._dynamic[value] = self._dynamic.get(value, 0) + (keyword == "$dynamicAnchor")
            elif keyword in _HOLD_NAMES and isinstance(value, dict):
                self._index(list(value.values()), base)
            elif keyword not in _HOLD_VALUES:
                self._index(value, base)


def _joined(base: str, reference: str) -> str:
    if reference.startswith("#"):  # `urljoin` would drop a base such as "urn:a"
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return urljoin(base, quote(reference))
