"""The one message that a sender posts. The receiver answers each with `Done` or `Failed`."""

import hashlib
from array import array

import numpy as np
from msgspec import Struct


class Chunk(Struct, frozen=True, array_like=True):
    """KV rows for the positions from `begin` on. One without rows asks whether the send is welcome."""

    id: str  # of the send
    lease: str
    secret: str
    fingerprint: str
    token_hash: bytes  # of all the tokens before `end`
    begin: int
    end: int  # of the whole send
    rows: np.ndarray  # the codec knows the bare class only


def hash_tokens(tokens: list[int]) -> bytes:
    return hashlib.sha256(array("I", tokens)).digest()
