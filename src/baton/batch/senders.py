"""The two ways to have a row answered. Both go through the HTTP routes, so a row's reply is a request's."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from typing import Any

import aiohttp
import msgspec

from baton.api.app import create_app
from baton.api.openai import llm_endpoints
from baton.api.settings import HttpSettings
from baton.batch.rows import Row, RowResponse
from baton.frontend import Frontends
from baton.request.errors import Unauthorized, Unavailable
from baton.router.addresses import normalize_url

Sender = Callable[[Row], Awaitable[RowResponse]]

PATIENCE_SECONDS = 300.0  # for a server that answers nothing, as while it restarts
_LONE_FAILURES = 5  # of one row, with other rows answered in between; then the failure is its reply
_MAX_PAUSE_SECONDS = 10.0


def in_process(frontends: Frontends) -> Sender:
    app = create_app(llm_endpoints(frontends), HttpSettings())

    async def send_row(row: Row) -> RowResponse:
        status, pieces, unread = 500, list[bytes](), [{"type": "http.request", "body": row.body}]

        async def receive() -> dict[str, Any]:
            return unread.pop() if unread else await asyncio.Future()  # this client never leaves

        async def send(message: MutableMapping[str, Any]) -> None:
            nonlocal status
            status = message.get("status", status)
            pieces.append(message.get("body", b""))

        headers = [(b"content-length", b"%d" % len(row.body)), (b"x-request-id", row.id.encode())]
        scope = {"type": "http", "method": "POST", "path": row.route, "query_string": b"", "headers": headers}
        await app(scope, receive, send)
        if (task := asyncio.current_task()) and task.cancelling():  # the app has made an error reply of that
            raise asyncio.CancelledError
        return RowResponse(status, row.id, msgspec.Raw(b"".join(pieces)))

    return send_row


@contextlib.asynccontextmanager
async def over_http(url: str, api_key: str | None) -> AsyncIterator[Sender]:
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {api_key.strip()}"} if api_key else {})
    timeout, connector = aiohttp.ClientTimeout(sock_connect=30), aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector) as session:
        yield _Remote(session, normalize_url(url)).send_row


class _Remote:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self._reached = False
        self._answered_at = time.monotonic()

    async def send_row(self, row: Row) -> RowResponse:
        """Waits out a full queue, a key's limit and a restart. Raises what would make every row fail."""
        tries, failing_since, lone_failures, answered_at = 0, None, 0, self._answered_at
        while True:
            response: RowResponse | None = None
            try:
                response = await self._post(row)
            except (aiohttp.ClientError, OSError) as error:
                trouble = str(error) or type(error).__name__
            else:
                self._reached, trouble = True, f"it answers with status {response.status_code}"
                if response.status_code not in (429, 502, 503, 504):
                    self._answered_at = time.monotonic()
                    return response
            tries += 1
            if response is None or response.status_code != 429:
                failing_since = failing_since or time.monotonic()
                lone_failures += self._answered_at > answered_at
                answered_at = self._answered_at
                if response and lone_failures >= _LONE_FAILURES:
                    return response
                if not self._reached or time.monotonic() > max(failing_since, self._answered_at) + PATIENCE_SECONDS:
                    raise Unavailable(f"{self._url} cannot be used: {trouble}. The same command goes on from here")
            await asyncio.sleep(min(0.1 * 2 ** min(tries, 10), _MAX_PAUSE_SECONDS))

    async def _post(self, row: Row) -> RowResponse:
        headers = {"x-request-id": row.id}
        async with self._session.post(
            self._url + row.route, data=row.body, headers=headers, allow_redirects=False
        ) as reply:
            data = await reply.read()
        if reply.status == 401:
            raise Unauthorized(f"{self._url} needs an API key, or another one: see --api-key")
        try:
            body = msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeError):  # a proxy's page
            body = data[:1000].decode(errors="replace")
        return RowResponse(reply.status, reply.headers.get("x-request-id", row.id), body)
