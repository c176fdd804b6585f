"""A guide as a value: its source, the token ids so far, and the hash of its tokenizer."""

import json
import operator
from collections.abc import Iterable
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from baton.guides import first_format, loaded
from baton.guides.cache import GuideCache
from baton.guides.matcher import Matcher
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource
from baton.wire import register

FORMAT_VERSION = 2  # the same fields as 1, which reads a JSON Schema otherwise


class _Stored(msgspec.Struct):
    """What is pickled or sent, as a dict. Nothing compiled is in it, so it outlives llguidance's versions."""

    version: int
    source: GuideSource
    token_ids: list[int]
    tokenizer_name: str
    vocabulary_hash: str
    vocabulary: bytes | None = None  # in pickles only


class Guide:
    """Says which tokens may come next. Make one with `json_schema`, `regex`, `grammar` or `choice`.

    `tokenizer` is a hub name, a folder, a GGUF file, or a fast tokenizer of `transformers`.
    A source that cannot be enforced raises `ValueError`. A guide belongs to one generation: copy it for another.
    """

    def __init__(self, source: GuideSource, tokenizer: Any) -> None:
        cache = loaded.cache_for(tokenizer)
        self._version = FORMAT_VERSION
        self._source = source
        self._token_ids: list[int] = []
        self._tokenizer_name = loaded.name_of(tokenizer)
        self._vocabulary_hash = cache.vocabulary.hash
        # A guide that arrives from elsewhere finds these two on first use.
        self._cache: GuideCache | None = cache
        self._matcher: Matcher | None = cache.matcher(source)

    @classmethod
    def json_schema(cls, schema: Any, tokenizer: Any) -> Self:
        """`schema` is a dict, a JSON text or a pydantic model."""
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        return cls(GuideSource("json_schema", schema if isinstance(schema, str) else json.dumps(schema)), tokenizer)

    @classmethod
    def regex(cls, pattern: str, tokenizer: Any) -> Self:
        """The whole text must match."""
        return cls(GuideSource("regex", pattern), tokenizer)

    @classmethod
    def grammar(cls, lark: str, tokenizer: Any) -> Self:
        """A Lark grammar with a rule named `start`, or a GBNF grammar with one named `root`."""
        return cls(GuideSource("grammar", lark), tokenizer)

    @classmethod
    def choice(cls, choices: Iterable[str], tokenizer: Any) -> Self:
        return cls(GuideSource("choice", json.dumps(choices if isinstance(choices, str) else list(choices))), tokenizer)

    def allowed(self) -> NDArray[np.bool_]:
        """One bool a token id. EOS is allowed exactly when `is_complete`."""
        bits = self._live().mask().view(np.uint8)
        return np.unpackbits(bits, count=len(self._found().vocabulary.tokens), bitorder="little").view(np.bool_)

    def advance(self, token_id: int) -> None:
        """Raises `ValueError`, and changes nothing, if the token is not allowed."""
        token_id = operator.index(token_id)
        self._live().advance(token_id)
        self._token_ids.append(token_id)

    @property
    def is_complete(self) -> bool:
        """The text so far is a whole match. A longer text may be one too."""
        return self._live().is_complete

    @property
    def token_ids(self) -> tuple[int, ...]:
        return tuple(self._token_ids)

    def require_tokenizer(self, tokenizer: Any) -> None:
        """Raises `ValueError` unless the guide was made for this tokenizer. Call it on a guide from elsewhere."""
        self._cache = loaded.cache_matching(tokenizer, self._vocabulary_hash)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Guide):
            return NotImplemented
        return self._identity() == other._identity()

    def __repr__(self) -> str:
        return f"<Guide.{self._source.kind} {self._source.text!r:.60} at token {len(self._token_ids)}>"

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        twin._token_ids = list(self._token_ids)
        twin._matcher = self._matcher.copy() if self._matcher else None
        return twin

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __getstate__(self) -> dict[str, Any]:
        return self._to_wire() | {"vocabulary": self._found().vocabulary.packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") not in (1, FORMAT_VERSION):
            known = f"this Baton reads up to {FORMAT_VERSION}"
            raise InvalidRequest(f"the guide has format {state.get('version')}, and {known}")
        stored = msgspec.convert(state, _Stored)
        self._version = stored.version if stored.source.kind == "json_schema" else FORMAT_VERSION
        self._source, self._token_ids = stored.source, stored.token_ids
        self._tokenizer_name, self._vocabulary_hash = stored.tokenizer_name, stored.vocabulary_hash
        self._cache = loaded.cache_from_packed(stored.vocabulary_hash, stored.vocabulary) if stored.vocabulary else None
        self._matcher = None

    def _to_wire(self) -> dict[str, Any]:
        stored = _Stored(self._version, self._source, self._token_ids, self._tokenizer_name, self._vocabulary_hash)
        state: dict[str, Any] = msgspec.to_builtins(stored)
        return state

    @classmethod
    def _from_wire(cls, state: dict[str, Any]) -> Self:
        guide = object.__new__(cls)
        guide.__setstate__(state | {"vocabulary": None})
        return guide

    def _identity(self) -> tuple[object, ...]:
        return self._version, self._source, self._token_ids, self._vocabulary_hash

    def _found(self) -> GuideCache:
        if self._cache is None:
            self._cache = loaded.cache_from_hash(self._vocabulary_hash, self._tokenizer_name)
        return self._cache

    def _live(self) -> Matcher:
        if self._matcher is None:
            source = first_format.as_grammar(self._source) if self._version == 1 else self._source
            self._matcher = self._found().matcher(source, self._token_ids)
        return self._matcher


register(Guide, Guide._to_wire, Guide._from_wire, name="baton_guides.Guide")
