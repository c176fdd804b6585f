"""All that a guide needs to know of a tokenizer: the bytes of each token, and which tokens are not text."""

import hashlib
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import msgspec

from baton.request.errors import InvalidRequest
from baton.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Some vocabularies have these as added tokens. To an engine they are text, so that a guided model can write them.
_HTML_TAG = re.compile(
    r"</?(a|b|i|s|u|em|strong|sub|sup|code|blockquote|h[1-6]|ul|li|div|span|img|html|body|iframe|footer"
    r"|table|caption|thead|tbody|tfoot|tr|th|td)>"
)
_SPELLED_TOKENS = 10  # llguidance drops one at the front and up to four at the back


class Vocabulary:
    """With `encode`, text that a guide fixes has one spelling, the tokenizer's own, and its tokens can be forced.

    Without it, a mask allows every token that continues a match.
    """

    def __init__(
        self,
        tokens: Sequence[bytes],
        special_ids: Iterable[int],
        eos_ids: Iterable[int],
        encode: Callable[[str], list[int]] | None = None,
    ) -> None:
        self.tokens = tokens
        self.eos_ids = sorted({token_id for token_id in eos_ids if 0 <= token_id < len(tokens)})
        self.special_ids = frozenset({*special_ids, *self.eos_ids})
        self.forces_tokens = encode is not None
        self._encode = encode
        if not self.eos_ids:
            raise InvalidRequest("a guide needs a tokenizer with an end-of-sequence token, and this one names none")

    @classmethod
    def of(cls, tokenizer: Tokenizer, eos_ids: Iterable[int], force_tokens: bool) -> "Vocabulary":
        # As in llguidance's own loader, a grammar can name any added token such as <think>.
        names = (name for name in tokenizer.added_tokens if name[0] + name[-1] == "<>")
        tags = {tokenizer.added_tokens[name] for name in names if not (force_tokens and _HTML_TAG.fullmatch(name))}
        encode = tokenizer.encode_fragment if force_tokens else None
        return cls(tokenizer.vocabulary, tokenizer.special_ids | tags, eos_ids, encode)

    @classmethod
    def unpack(cls, packed: bytes) -> "Vocabulary":
        return cls(*msgspec.msgpack.decode(zlib.decompress(packed), type=tuple[list[bytes], list[int], list[int]]))

    @cached_property
    def packed(self) -> bytes:
        return zlib.compress(self._plain())

    @cached_property
    def hash(self) -> str:
        """Equal wherever token ids mean the same, whichever files they came from."""
        return hashlib.sha256(self._plain()).hexdigest()

    @cached_property
    def for_llguidance(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        unused = [token_id for token_id, token in enumerate(self.tokens) if not token]
        description = _Description(
            tokens=[token or b"<unused>" for token in self.tokens],
            special_token_ids=[*self.special_ids, *unused],
            eos_token_id=self.eos_ids[0],
            spell=self._spell_start,
        )
        return LLTokenizer(TokenizerWrapper(description), eos_token=self.eos_ids, slices=LLTokenizer.json_slices())

    def _spell_start(self, text: bytes) -> list[int]:
        """Each mask asks for all the fixed text ahead, and uses only its first token. So a start of it will do."""
        size = 64
        while size < len(text):
            ids = self._spell(text[:size].decode(errors="ignore").encode())
            if len(ids) >= _SPELLED_TOKENS:
                return ids
            size *= 2
        return self._spell(text)

    def _spell(self, text: bytes) -> list[int]:
        """Tokens with exactly these bytes. llguidance's own loader would read "<|im_end|>" in a constant as EOS."""
        if self._encode is not None:
            ids = self._encode(text.decode(errors="replace"))
            if self.special_ids.isdisjoint(ids) and b"".join(self.tokens[token_id] for token_id in ids) == text:
                return ids
        return list(self._longest_first(text))

    def _longest_first(self, text: bytes) -> Iterable[int]:
        start = 0
        while start < len(text):
            pieces = (text[start : start + size] for size in range(32, 0, -1))
            piece = next((piece for piece in pieces if piece in self._ids), None)
            if piece is None:
                return
            yield self._ids[piece]
            start += len(piece)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {token: token_id for token_id, token in enumerate(self.tokens) if token_id not in self.special_ids}

    def _plain(self) -> bytes:
        return msgspec.msgpack.encode((self.tokens, sorted(self.special_ids), self.eos_ids))


@dataclass
class _Description:
    """A tokenizer as llguidance's `TokenizerWrapper` wants it."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    spell: Callable[[bytes], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.spell(text)
