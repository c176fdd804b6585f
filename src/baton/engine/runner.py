"""The backend's side of an engine: its cache, and an executor that changes with the weights."""

from baton.backends.base import Backend
from baton.backends.network import Network
from baton.backends.step import Copy, Step
from baton.request.errors import OutOfMemory


class Runner:
    def __init__(self, backend: Backend, network: Network, pages: int, states: int, vocab_size: int) -> None:
        self._backend = backend
        self._vocab_size = vocab_size
        try:
            self.cache = backend.cache(network.cache_shape, pages, states)
        except (MemoryError, OSError):
            raise OutOfMemory(f"there is no memory for a KV cache of {pages} pages; lower --kv-tokens") from None
        self.use(network)

    def use(self, network: Network) -> None:
        self.executor = self._backend.executor(network, self.cache, self._vocab_size)

    def copy(self, copies: list[Copy]) -> None:
        """Of pages that were just acquired. No step touches those afterwards, so another thread may have them."""
        self.executor.run(Step(before=copies))
