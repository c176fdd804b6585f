"""The large parts that another router has sent ahead of the choices that have them."""

import asyncio

import msgspec

from baton.request.commands import Share
from baton.request.errors import InvalidRequest
from baton.router.links.protocol import GenerateBody, ShareLost, share_key

KEEP_SECONDS = 5.0  # a request that has begun holds its own references
MAX_BYTES = 32 << 20  # as JSON


class ShareTable:
    def __init__(self) -> None:
        self._shares: dict[str, tuple[Share, int]] = {}  # with their sizes, oldest first
        self._bytes = 0

    def add(self, encoded: bytes | msgspec.Raw) -> tuple[str, Share]:
        if (key := share_key(encoded)) in self._shares:
            return key, self._shares[key][0]
        try:
            share = msgspec.json.decode(encoded, type=Share)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise InvalidRequest(f"This is not a part of a request: {error}") from None
        self._shares[key] = share, len(encoded)
        self._bytes += len(encoded)
        while self._bytes > MAX_BYTES:
            self._drop(next(iter(self._shares)))
        asyncio.get_running_loop().call_later(KEEP_SECONDS, self._drop, key)
        return key, share

    def of(self, body: GenerateBody) -> list[Share]:
        attached = dict(map(self.add, body.attached))
        if any(key not in attached and key not in self._shares for key in body.shares):
            raise ShareLost("send the request's shares with it")
        return [attached.get(key) or self._shares[key][0] for key in body.shares]

    def _drop(self, key: str) -> None:
        self._bytes -= self._shares.pop(key, (None, 0))[1]
