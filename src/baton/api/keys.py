"""API keys: what each may do, and which one a request has."""

import hashlib
import hmac
from collections.abc import Sequence

from msgspec import Struct
from starlette.datastructures import Headers

from baton.request.errors import Unauthorized


class ApiKey(Struct, frozen=True):
    """Only the secret's digest is kept, so no log or message can show the secret."""

    digest: bytes
    name: str = ""
    cache_group: str = ""
    models: frozenset[str] | None = None  # None allows all
    max_requests: int | None = None  # at once
    tokens_per_minute: int | None = None

    @property
    def limited(self) -> bool:
        return bool(self.max_requests or self.tokens_per_minute)


ANYONE = ApiKey(b"")  # on a route or a server that asks for no key


def digest(secret: str) -> bytes:
    return hashlib.sha256(secret.strip().encode(errors="surrogateescape")).digest()


def find_key(headers: Headers, keys: Sequence[ApiKey], kind: str) -> ApiKey:
    """Anthropic's clients send `x-api-key`, and some send a placeholder in one header and the key in the other."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    sent = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    # Digests have one length, so the time taken tells neither a key's content nor its length.
    digests = [hashlib.sha256(raw).digest() for secret in sent if (raw := secret.encode("latin-1").strip())]
    if not digests:
        raise Unauthorized(f"This route needs the {kind}. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.")
    if matches := [key for given in digests for key in keys if hmac.compare_digest(given, key.digest)]:
        return matches[0]
    raise Unauthorized(f"The {kind} is wrong.")
