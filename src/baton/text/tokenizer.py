"""A Hugging Face tokenizer, built from its files as plain data, and the bytes that each token stands for."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from baton.checkpoints import read_text_files
from baton.request.errors import InvalidRequest, SetupError

_SPACE_MARK = "\u2581"  # how SentencePiece spells a space
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """`files` is what `read_text_files` gives. Safe to share between threads."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.files = files
        self.config: dict[str, str] = json.loads(files.get("tokenizer_config.json", "{}"))  # bos_token and the like
        self.eos_ids = tuple(json.loads(files.get("generation_config.json", "{}")).get("eos_token_id", ()))
        try:
            self._backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
        except Exception as error:  # the library raises plain `Exception`
            raise SetupError(f"tokenizer.json cannot be read: {error}") from None
        self._backend.no_padding()
        self._backend.no_truncation()

        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._decoders = _decoder_steps(self._backend)

    @classmethod
    def load(cls, model: str) -> "Tokenizer":
        """From a hub name, a folder or a GGUF file."""
        return cls(read_text_files(model))

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Releases the GIL. `add_special_tokens` adds what the model expects around a raw prompt, such as BOS."""
        return list(self.encode_texts([text], add_special_tokens)[0].ids)

    def encode_texts(self, texts: Sequence[str], add_special_tokens: bool = False) -> list[tokenizers.Encoding]:
        """The same for several texts. An encoding can be cut, and then given to `frame`."""
        try:
            return list(self._backend.encode_batch_fast(list(texts), add_special_tokens=add_special_tokens))
        except (TypeError, UnicodeError):
            raise InvalidRequest("the text is not valid Unicode: it holds half of a surrogate pair") from None

    def frame(self, first: tokenizers.Encoding, second: tokenizers.Encoding | None = None) -> tokenizers.Encoding:
        """One text or a pair, with the special tokens and the type ids that the model expects around them."""
        return self._backend.post_process(first, second, True)

    def encode_fragment(self, text: str) -> list[int]:
        """Ids for text in mid-reply: no normalizing, no added space, and no special token read out of it."""
        if "ByteLevel" in self._decoders and self._backend.pre_tokenizer is not None:
            words = [word for word, _ in self._backend.pre_tokenizer.pre_tokenize_str(text)]
        else:
            words = [text.replace(" ", _SPACE_MARK)]
        return [token.id for word in words for token in self._backend.model.tokenize(word)]

    def decode(self, token_ids: Sequence[int], skip_special: bool = True) -> str:
        """Releases the GIL, which only the library's batch form does."""
        return str(self._backend.decode_batch([list(token_ids)], skip_special_tokens=skip_special)[0])

    def token_bytes(self, token_id: int) -> bytes:
        """A special token gives its name. An id that the tokenizer lacks gives nothing."""
        return self.vocabulary[token_id] if 0 <= token_id < len(self.vocabulary) else b""

    @cached_property
    def vocabulary(self) -> list[bytes]:
        """The bytes of every token, by id. They need not be whole characters."""
        byte_level = "ByteLevel" in self._decoders
        to_bytes = _byte_level_reader() if byte_level else self._sentencepiece_bytes
        names: dict[str, int] = self._backend.get_vocab(with_added_tokens=True)
        vocabulary = [b""] * (max(names.values(), default=-1) + 1)
        for name, token_id in names.items():
            vocabulary[token_id] = name.encode() if byte_level and name in self.added_tokens else to_bytes(name)
        return vocabulary

    @property
    def vocab_size(self) -> int:
        """One more than the highest id. A model's output layer may be padded beyond it."""
        return len(self.vocabulary)

    @property
    def strips_leading_space(self) -> bool:
        """Whether `decode` drops one space from the start of a text, as SentencePiece does."""
        if "Strip" in self._decoders:
            return bool(self._decoders["Strip"].get("start"))
        return "Metaspace" in self._decoders and self._decoders["Metaspace"].get("prepend_scheme") != "never"

    def _sentencepiece_bytes(self, name: str) -> bytes:
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        return name.replace(_SPACE_MARK, " ").encode()


def _decoder_steps(backend: tokenizers.Tokenizer) -> dict[str, dict[str, Any]]:
    """The settings of each step of the decoder, by its type."""
    if backend.decoder is None:
        return {}
    decoder = json.loads(backend.decoder.__getstate__())
    return {step["type"]: step for step in decoder.get("decoders", [decoder])}


def _byte_level_reader() -> Callable[[str], bytes]:
    """Byte-level BPE spells a printable Latin-1 byte as itself, and the other 68 as U+0100 onwards."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    table = {0x100 + rank: byte for rank, byte in enumerate(hidden)}

    def read(name: str) -> bytes:
        try:
            return name.translate(table).encode("latin-1")
        except UnicodeEncodeError:
            return name.encode()

    return read
