"""The one message that a sender posts. The receiver answers each with `Done` or `Failed`."""

import hashlib
from array import array

import numpy as np
from msgspec import Struct


class Chunk(Struct, frozen=True, array_like=True):
    """KV rows for the positions from `begin` on. One without rows asks whether the send is welcome.

    After the last row comes the state at `end`, if the model has one, in pieces from byte `begin` on.
    """

    id: str  # of the send
    lease: str
    secret: str
    fingerprint: str
    token_hash: bytes  # of the salt, and all the tokens before `end`
    begin: int
    end: int  # of the whole send
    data: np.ndarray  # bytes, opaque here: [tokens, bytes a token], or one axis for a state


def hash_tokens(tokens: list[int], salt: str = "") -> bytes:
    return hashlib.sha256(hashlib.sha256(salt.encode()).digest() + array("I", tokens).tobytes()).digest()
