"""The base model and its adapters, each with a fingerprint of its own."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from baton.backends.base import Backend
from baton.backends.network import Network
from baton.engine.fingerprint import with_adapter
from baton.engine.runner import Runner
from baton.models.lora import LoadedAdapter, load_adapter
from baton.request.errors import BatonError, InvalidRequest, NotFound

MAX_ADAPTERS = 256


class Variant(NamedTuple):
    adapter: str  # or "" for the base
    fingerprint: str
    version: int


@dataclass(frozen=True)
class _Loading:
    name: str
    version: int | None
    read: Future[LoadedAdapter]
    served: Future[None]


class Variants:
    """An adapter's files are read off the step loop. It starts to serve in `poll`."""

    def __init__(self, backend: Backend, runner: Runner, network: Network, base: Variant, wake: Callable[[], None]):
        self._backend, self._runner, self._wake = backend, runner, wake
        self._network, self._base = network, base
        self._adapters: dict[str, tuple[LoadedAdapter, int | None]] = {}
        self._variants = {"": base}
        self._loading: list[_Loading] = []
        self._reader = ThreadPoolExecutor(1, "adapters")

    @property
    def fingerprints(self) -> dict[str, str]:
        return {name: variant.fingerprint for name, variant in self._variants.items() if name}

    def find(self, adapter: str) -> Variant:
        if adapter not in self._variants:
            known = ", ".join(self._adapters) or "none"
            raise NotFound(f"there is no adapter {adapter[:200]!r}; the engine has: {known}", param="model")
        return self._variants[adapter]

    def load(self, name: str, path: str, version: int | None = None) -> None:
        """At once, as at start-up."""
        self._serve(name, self._read(name, path), version)

    def begin_loading(self, name: str, path: str, version: int | None) -> Future[None]:
        loading = _Loading(name, version, self._reader.submit(self._read, name, path), Future())
        loading.read.add_done_callback(lambda _: self._wake())
        self._loading.append(loading)
        return loading.served

    def poll(self, changed: Callable[[str], None]) -> None:
        """`changed` is told the name of each adapter that has begun to serve, before whoever waits for it."""
        while self._loading and self._loading[0].read.done():
            loading = self._loading.pop(0)
            try:
                self._serve(loading.name, loading.read.result(), loading.version)
            except BatonError as error:
                loading.served.set_exception(error)
            except Exception as error:  # whatever it is, the other adapters go on serving
                loading.served.set_exception(BatonError(f"cannot load the adapter: {type(error).__name__}: {error}"))
            else:
                changed(loading.name)
                loading.served.set_result(None)

    def unload(self, name: str) -> None:
        self.find(name or "(no name)")
        self._runner.executor.remove_adapter(name)
        del self._adapters[name], self._variants[name]

    def rebase(self, network: Network, base: Variant) -> None:
        """The runner has new weights, of the same model."""
        self._network, self._base, self._variants[""] = network, base, base
        for name, (adapter, version) in self._adapters.items():
            self._serve(name, adapter, version)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)

    def _read(self, name: str, path: str) -> LoadedAdapter:
        if not name:
            raise InvalidRequest("an adapter needs a name", param="lora_name")
        return load_adapter(path, self._network, self._backend)

    def _serve(self, name: str, adapter: LoadedAdapter, version: int | None) -> None:
        if name not in self._adapters and len(self._adapters) >= MAX_ADAPTERS:
            raise InvalidRequest(f"the engine holds its limit of {MAX_ADAPTERS} adapters; unload one first")
        self._runner.executor.add_adapter(name, adapter.weights)
        self._adapters[name] = adapter, version
        version = self._base.version if version is None else version
        self._variants[name] = Variant(
            name, with_adapter(self._base.fingerprint, adapter.content_hash, version), version
        )
