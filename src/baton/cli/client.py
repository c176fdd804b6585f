"""A streaming client for any OpenAI-compatible server, shared by `baton chat` and `baton bench`."""

import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from baton.request.errors import BatonError, SetupError
from baton.router.addresses import normalize_url
from baton.router.links.http import CONNECT_SECONDS, describe

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model or a server must not be able to send a terminal its commands."""
    return _CONTROL_CHARACTERS.sub("", text)


class ServerError(BatonError):
    """The server refused, failed or could not be reached. `reason` is its own code for that, if it gave one."""

    def __init__(self, message: str, reason: object = None) -> None:
        super().__init__(" ".join(printable(message).split())[:500])
        self.reason = reason


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    engines: list[str] | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass
class TimedReply:
    """Filled as the stream arrives, so it also holds the start of one that was cut. Times are `perf_counter`'s."""

    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)  # of the chunks with text
    ended: float = 0.0
    text: str = ""
    finish_reason: str | None = None
    engines: list[str] = field(default_factory=list)
    usage: _Usage = field(default_factory=_Usage)

    @property
    def tokens(self) -> int:
        """The server's count, or else the number of chunks."""
        return len(self.arrivals) if self.usage.completion_tokens is None else self.usage.completion_tokens

    @property
    def first_token_seconds(self) -> float | None:
        return self.arrivals[0] - self.sent if self.arrivals else None

    @property
    def seconds_per_token(self) -> float | None:
        """After the first. It runs to the stream's end, because the last tokens may have no text."""
        if len(self.arrivals) < 2 or self.tokens < 2:
            return None
        return ((self.ended or self.arrivals[-1]) - self.arrivals[0]) / (self.tokens - 1)


class Client:
    """Each request has its own connection: one that is reused just as the server closes it would count as a failure."""

    def __init__(self, url: str, api_key: str | None, silence_seconds: float | None = None) -> None:
        key = (api_key or "").strip()
        if not key.isprintable():
            raise SetupError("--api-key must be one line of text")
        self.url = normalize_url(url)
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=silence_seconds)

    async def models(self) -> list[str]:
        async with self._request("GET", "/v1/models") as response:
            data = await response.read()
        try:
            names = [str(entry["id"]) for entry in msgspec.json.decode(data)["data"]]
        except (msgspec.DecodeError, KeyError, TypeError):
            names = []
        if not names:
            raise ServerError(f"{self.url}/v1/models lists no model; name one with --model")
        return names

    async def stream(
        self, path: str, body: dict[str, Any], reply: TimedReply, show: Callable[[str, str], None] | None = None
    ) -> None:
        """Fills `reply`. `show` gets each chunk's reasoning and text. Raises `ServerError`."""
        body = body | {"stream": True, "stream_options": {"include_usage": True}}
        done = False
        async with self._request("POST", path, body) as response:
            async for data in _events(response.content):
                if done := data == b"[DONE]":
                    break
                reasoning, text = _take(data, reply)
                if show and (reasoning or text):
                    show(reasoning, text)
        if not (done or reply.finish_reason):
            raise ServerError(f"{self.url}{path} sent no complete event stream")
        reply.ended = time.perf_counter()

    @contextlib.asynccontextmanager
    async def _request(self, method: str, path: str, body: Any = None) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with aiohttp.request(
                method, self.url + path, json=body, headers=self._headers, timeout=self._timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    hint = " (see --api-key)" if response.status == 401 else ""
                    raise _refusal(f"{self.url}{path} answered {response.status}{hint}", await response.read())
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ServerError(f"the connection to {self.url} failed: {describe(error)}", "connection") from error


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """The `data` of each server-sent event. aiohttp's own line reader refuses long lines."""
    rest = b""
    async for piece in content.iter_any():
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield data


def _take(data: bytes, reply: TimedReply) -> tuple[str, str]:
    """Add one event to `reply`, and return its reasoning and text."""
    try:
        chunk = _decode_chunk(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ServerError(f"the server sent an event that is not a completion chunk: {error}") from None
    if chunk.error:
        raise _refusal("the reply broke off", data)
    reply.usage, reply.engines = chunk.usage or reply.usage, chunk.engines or reply.engines
    choice = chunk.choices[0] if chunk.choices else _Choice()
    delta = choice.delta or _Delta()
    reasoning, text = delta.reasoning_content or delta.reasoning or "", delta.content or choice.text or ""
    if reasoning or text:
        reply.arrivals.append(time.perf_counter())
    reply.text += text
    reply.finish_reason = choice.finish_reason or reply.finish_reason
    return reasoning, text


def _refusal(what: str, body: bytes) -> ServerError:
    try:
        error = msgspec.json.decode(body)["error"]
        return ServerError(f"{what}: {error['message']}", error.get("code"))
    except (msgspec.DecodeError, UnicodeError, KeyError, TypeError):
        return ServerError(f"{what}: {body[:200].decode(errors='replace')}" if body.strip() else what)
