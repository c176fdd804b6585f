"""A trainer's hold on the engines: pause, resume, and new weights."""

import json
import os
import struct
from collections.abc import AsyncIterator, Mapping
from pathlib import Path
from typing import Any, Literal

import aiohttp

from baton.request.errors import BatonError, InvalidRequest, Problem, SetupError, Unavailable
from baton.rollouts import background
from baton.wire import encode

Mode = Literal["finish", "keep"]

_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64", "int32": "I32", "bool": "BOOL"}
_CHUNK_BYTES = 1 << 20


class Engines:
    """All the engines behind one `baton serve` or `baton route`. `key` defaults to BATON_CLUSTER_KEY.

    With `mode="finish"` running requests end first. With "keep" they stand still, and go on afterwards.
    """

    def __init__(self, url: str = "http://127.0.0.1:8000", key: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._key = key or os.environ.get("BATON_CLUSTER_KEY")
        if not self._key:
            raise SetupError("controlling engines needs the server's BATON_CLUSTER_KEY; set it here and there")

    def pause(self, mode: Mode = "finish") -> None:
        """Returns once nothing runs. New requests wait."""
        background.run(self._post("pause", json={"mode": mode}))

    def resume(self) -> None:
        background.run(self._post("resume", json={}))

    def update_weights(
        self, weights: str | os.PathLike[str] | Mapping[str, Any], *, version: int | None = None, mode: Mode = "finish"
    ) -> int:
        """Serve a model folder that the engines can read, or a whole `state_dict`. Returns the new version.

        If any engine refuses the weights, all keep the old ones. There is no need to pause first.
        """
        settings = {"mode": mode} if version is None else {"mode": mode, "version": version}
        if isinstance(weights, str | os.PathLike):
            path = Path(weights).absolute() if Path(weights).exists() else weights
            reply = background.run(self._post("weights", json={"path": str(path), **settings}))
        else:
            tensors = _distinct(weights)
            body = _safetensors(_header(tensors), tensors)
            reply = background.run(self._post("weights", params=settings, data=body))
        return int(reply["weight_version"])

    async def _post(self, route: str, **request: Any) -> Any:
        headers = {"Authorization": f"Bearer {self._key}"}
        patience = aiohttp.ClientTimeout(sock_connect=30)  # and no other limit: running requests may take long
        try:
            async with (
                aiohttp.ClientSession(headers=headers, timeout=patience) as session,
                session.post(f"{self.url}/control/{route}", **request) as response,
            ):
                text = await response.text(errors="replace")
        except aiohttp.ClientError as error:
            raise Unavailable(f"no answer from {self.url}: {error}") from error
        if response.status == 404:
            raise SetupError(f"{self.url} has no control routes; start it with BATON_CLUSTER_KEY set")
        try:
            reply = json.loads(text)
            if response.ok:
                return reply
            problem = Problem(reply["error"]["code"], reply["error"]["message"], reply["error"].get("param"))
        except (ValueError, KeyError, TypeError):
            raise BatonError(f"{self.url} answered {response.status}: {text[:200]!r}") from None
        raise problem.to_error()


def _distinct(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Without a tied output layer, which would send the embeddings twice."""
    tensors = dict(weights)
    places = [tensor.data_ptr() for tensor in tensors.values() if hasattr(tensor, "data_ptr")]
    head = tensors.get("lm_head.weight")
    if head is not None and hasattr(head, "data_ptr") and places.count(head.data_ptr()) > 1:
        del tensors["lm_head.weight"]
    return tensors


def _header(tensors: dict[str, Any]) -> bytes:
    entries, at = {}, 0
    for name, tensor in tensors.items():
        dtype = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
        if dtype not in _DTYPES or not hasattr(tensor, "nbytes"):
            raise InvalidRequest(f"weight {name!r} is {dtype}; send float32, float16 or bfloat16 tensors", "weights")
        entries[name] = {"dtype": _DTYPES[dtype], "shape": list(tensor.shape), "data_offsets": [at, at + tensor.nbytes]}
        at += tensor.nbytes
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)  # aligns the tensors
    return struct.pack("<Q", len(text)) + text


async def _safetensors(header: bytes, tensors: dict[str, Any]) -> AsyncIterator[bytes | memoryview]:
    """One tensor at a time. The safetensors library would build a second copy of the whole model in memory."""
    yield header
    for tensor in tensors.values():
        for buffer in encode(tensor, inline_bytes=0)[1:]:
            for at in range(0, len(buffer), _CHUNK_BYTES):
                yield memoryview(buffer)[at : at + _CHUNK_BYTES]
