"""A queue in which clients take turns, and so do the requests of each client."""

from collections import deque
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Owner(NamedTuple):
    client: str
    request: str  # what the ids of its choices have in common

    @classmethod
    def of(cls, client: str, request_id: str) -> "Owner":
        return cls(client, request_id.rpartition("-")[0] or request_id)


class Rota(Generic[T]):
    def __init__(self) -> None:
        self._clients: dict[str, dict[str, deque[T]]] = {}  # each in the order of their turns

    def __bool__(self) -> bool:
        return bool(self._clients)

    def put(self, owner: Owner, item: T) -> None:
        self._clients.setdefault(owner.client, {}).setdefault(owner.request, deque()).append(item)

    def take(self) -> T:
        requests = self._clients.pop(client := next(iter(self._clients)))
        items = requests.pop(request := next(iter(requests)))
        item = items.popleft()
        if items:
            requests[request] = items
        if requests:
            self._clients[client] = requests
        return item
