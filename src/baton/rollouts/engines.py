"""A trainer's hold on the engines: pause, resume, and new weights."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from baton.request.errors import Conflict, InvalidRequest, SetupError
from baton.rollouts import background
from baton.rollouts.server_calls import ServerCalls
from baton.rollouts.weights.adapters import adapter_upload
from baton.rollouts.weights.names import ServedTensor, match_weights
from baton.rollouts.weights.patches import SentWeights
from baton.rollouts.weights.upload import WeightsUpload

log = logging.getLogger(__name__)

Mode = Literal["finish", "keep"]


class _ServedWeights(msgspec.Struct):
    weight_version: int
    tensors: dict[str, ServedTensor]
    adapters: dict[str, int | None]  # their versions


class Engines:
    """All the engines behind one `baton serve` or `baton route`. `key` defaults to BATON_CLUSTER_KEY.

    `model` is needed only if the server has several. With `mode="finish"` running requests end first. With "keep"
    they stand still, and go on afterwards.
    """

    def __init__(self, url: str = "http://127.0.0.1:8000", key: str | None = None, *, model: str | None = None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.bytes_sent = 0  # of weights, by this object so far
        self._key = key or os.environ.get("BATON_CLUSTER_KEY") or ""
        if not self._key:
            raise SetupError("controlling engines needs the server's BATON_CLUSTER_KEY; set it here and there")
        self._model = {"model": model} if model else {}
        self._sent = SentWeights()
        self._versions: dict[str, int] = {}  # the last that this object made, by adapter; "" is the model

    def pause(self, mode: Mode = "finish") -> None:
        """Returns once nothing runs. New requests wait."""
        self._call("POST", "pause", json={"mode": mode})

    def resume(self) -> None:
        self._call("POST", "resume", json={})

    def update_weights(
        self,
        weights: str | os.PathLike[str] | Mapping[str, Any],
        *,
        version: int | None = None,
        mode: Mode = "finish",
        partial: bool = False,
        sparse: bool = False,
    ) -> int:
        """Serve a model folder that the engines can read, or a `state_dict`. Returns the new version.

        If any engine refuses the weights, all keep the old ones. There is no need to pause first. With `partial`,
        the tensors that are left out stay as they are. With `sparse`, this object keeps a copy of what it sends, and
        from then on sends only the values that have changed.
        """
        if not isinstance(weights, str | os.PathLike | Mapping):
            raise InvalidRequest(f"expected a folder or a state_dict, not a {type(weights).__name__}", "weights")
        served = self._served()
        settings = {"mode": mode, **self._model, **self._numbering("", version, served.weight_version)}
        if isinstance(weights, Mapping):
            reply = self._send_tensors(
                match_weights(weights, served.tensors, partial), served, settings, partial, sparse
            )
        elif partial or sparse:
            raise InvalidRequest("a partial or sparse update takes a state_dict, not a folder", "weights")
        else:
            path = Path(weights).absolute() if Path(weights).exists() else weights
            reply, self._sent = self._call("POST", "weights", json={"path": str(path), **settings}), SentWeights()
        self._versions[""] = int(reply["weight_version"])
        return self._versions[""]

    def update_adapter(
        self, name: str, model: Any, *, version: int | None = None, state_dict: Mapping[str, Any] | None = None
    ) -> int:
        """Serve a PEFT model's active LoRA adapter as `name`, in place of any other. Returns the adapter's version.

        Only the adapter travels. For a sharded model, pass its gathered `state_dict`.
        """
        upload = adapter_upload(model, state_dict)
        settings = {
            "name": name,
            **self._model,
            **self._numbering(name, version, self._served().adapters.get(name) or 0),
        }
        self._versions[name] = int(self._upload("adapter", upload, settings)["weight_version"])
        return self._versions[name]

    def _served(self) -> _ServedWeights:
        return msgspec.convert(self._call("GET", "weights", params=self._model), _ServedWeights)

    def _numbering(self, name: str, wanted: int | None, served: int) -> dict[str, int]:
        """A server that was started anew counts from 0 again, but a trainer's versions must go on rising."""
        if wanted is None and served < (last := self._versions.get(name, 0)):
            return {"version": last + 1}
        return {} if wanted is None else {"version": wanted}

    def _send_tensors(
        self, tensors: dict[str, Any], served: _ServedWeights, settings: dict[str, Any], partial: bool, sparse: bool
    ) -> Any:
        metadata = {"baton_update": "1"}
        if partial:
            if served.weight_version < (last := self._versions.get("", 0)):
                versions = f"from weight version {last} to {served.weight_version}"
                raise Conflict(f"{self.url} has gone back {versions}; send all the weights, not a part")
            metadata["base_version"] = str(served.weight_version)
        if not sparse:
            self._sent = SentWeights()
        elif self._sent and tensors.keys() <= served.tensors.keys():
            try:
                return self._upload("weights", self._sent.patch(tensors, metadata), settings)
            except Conflict as error:
                log.info("sending whole tensors, since the engines refused their changes: %s", error.message)
        reply = self._upload("weights", WeightsUpload(tensors, metadata if partial else None), settings)
        if sparse:
            self._sent.remember(tensors)
        return reply

    def _upload(self, route: str, upload: WeightsUpload, settings: dict[str, Any]) -> Any:
        self.bytes_sent += upload.size
        return self._call("POST", route, params=settings, data=upload.chunks())

    def _call(self, method: str, route: str, **request: Any) -> Any:
        async def call() -> Any:
            async with ServerCalls(self.url, self._key) as server:
                return await server.call(method, f"/control/{route}", **request)

        return background.run(call())
