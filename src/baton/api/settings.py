"""What an operator can set of the HTTP layer."""

from msgspec import Struct

from baton.api.keys import ApiKey, digest


class HttpSettings(Struct, frozen=True, kw_only=True):
    api_key: str | None = None
    keys: tuple[ApiKey, ...] = ()  # accepted besides `api_key`
    cluster_key: str | None = None  # without one, the routes that need it do not exist
    cors_origins: tuple[str, ...] = ()  # "*" allows any
    max_body_bytes: int = 16 << 20
    stall_timeout: float = 30.0  # seconds for which a client may neither send nor read what is due
    drain_timeout: float = 30.0  # seconds that running requests get once the server stops

    @property
    def all_keys(self) -> tuple[ApiKey, ...]:
        return (*self.keys, ApiKey(digest(self.api_key))) if self.api_key else self.keys
