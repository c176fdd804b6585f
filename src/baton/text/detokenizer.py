"""Token ids to text, one at a time and at a constant cost each."""

from codecs import utf_8_decode
from collections.abc import Container

from baton.text.tokenizer import Tokenizer


class Detokenizer:
    """Gives whole characters only: the bytes of one that is split across tokens wait for the rest.

    If the rest never comes they are dropped. Bytes that can be no character become U+FFFD.
    """

    def __init__(self, tokenizer: Tokenizer, hidden_ids: Container[int] = (), strip_first_space: bool = False) -> None:
        self._token_bytes = tokenizer.token_bytes
        self._hidden_ids = hidden_ids
        self._strip_space = strip_first_space
        self._pending = b""

    def feed(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        data = self._pending + self._token_bytes(token_id)
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        if self._strip_space and text:
            self._strip_space = False
            return text.removeprefix(" ")
        return text
