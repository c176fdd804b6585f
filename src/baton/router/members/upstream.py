"""An OpenAI-compatible server that is not Baton. It gets permits and health checks; bytes pass through."""

from typing import Any

import aiohttp
import msgspec

from baton.request.errors import EngineLost
from baton.router.addresses import Address
from baton.router.links.http import CONNECT_SECONDS, describe
from baton.router.members.member import Member
from baton.router.settings import RouterSettings

SILENCE_SECONDS = 600  # a reply that is not streamed is silent for as long as it takes


class Upstream(Member):
    def __init__(self, address: Address, settings: RouterSettings) -> None:
        super().__init__(address.name, settings)
        self.address = address
        self.models: dict[str, dict[str, Any]] = {}  # its own entries from /v1/models, kept while it is down
        self.session = aiohttp.ClientSession(
            # Its keep-alive time is unknown, and a connection that it closes as we reuse it looks like its death.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept-Encoding",),
        )

    @property
    def model_names(self) -> list[str]:
        return list(self.models)

    async def close(self) -> None:
        await self.session.close()

    async def _probe(self) -> None:
        headers = self.address.headers(self._settings.upstream_key)
        try:
            async with self.session.get(f"{self.address.url}/v1/models", headers=headers, allow_redirects=False) as got:
                status, body = got.status, await got.read()
        except (aiohttp.ClientError, OSError) as error:
            raise EngineLost(f"the connection to {self.name} failed: {describe(error)}") from error
        if status >= 500:
            raise EngineLost(f"{self.name} answered /v1/models with status {status}")
        if status in (401, 403) and self._settings.upstream_key:
            raise EngineLost(f"{self.name} refused the upstream key")
        if status == 200:  # a server that keeps its list to itself is offered every model name
            self.models = _listed_models(body)
        self._set_state("up")

    def _fell_silent(self) -> None:
        if self.active:  # some servers answer nothing else while they generate, so requests may wait for this one
            self._set_state("starting", f"{self.name} does not answer while it has a request")
        else:
            super()._fell_silent()


def _listed_models(body: bytes) -> dict[str, dict[str, Any]]:
    try:
        return {entry["id"]: entry for entry in msgspec.json.decode(body)["data"] if isinstance(entry["id"], str)}
    except (msgspec.DecodeError, KeyError, TypeError):
        return {}
