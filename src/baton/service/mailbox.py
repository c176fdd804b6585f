"""A service worker's requests and the way back to their clients.

The user's thread does the sending and receiving, so a reply crosses no thread. While that thread is in
the user's code, a helper stands in for it: it sends what was left, and notices cancellations.
"""

import logging
import math
import threading
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import msgspec

from baton.api.body import parse_json
from baton.request.commands import Cancel
from baton.request.errors import BatonError, Unavailable
from baton.request.events import Failed
from baton.service.messages import Closing, FromWorker, Output, Part, Read, Submit, ToWorker
from baton.wire import Listener, Lost, Peer
from baton.workers import Context

log = logging.getLogger("baton.service")

_WINDOW_BYTES = 4 << 20  # how far a stream may run ahead of its client
_PATIENCE = 5.0  # seconds for which a client that reads nothing may keep other requests waiting
# A send costs as much as ten small items. So a stream gets this many sends in each period, and shares the next.
_BURST, _PERIOD = 4, 0.001
_BINARY = ("application/octet-stream", "image/", "audio/", "video/")


class ServiceRequest:
    """`data` is the decoded JSON body, or bytes for a binary content type. `cancelled` turns true by itself."""

    __slots__ = ("_arrived", "_done", "_key", "_streamed", "_unread", "cancelled", "data", "id")

    def __init__(self, key: tuple[Peer, str], label: str, data: Any) -> None:
        self.id = label
        self.data = data
        self.cancelled = False
        self._key = key
        self._arrived = time.monotonic()
        self._unread = 0
        self._streamed = self._done = False


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    if hasattr(value, "model_dump"):  # pydantic
        return value.model_dump()
    raise TypeError(f"a {type(value).__qualname__} cannot be sent as JSON")


_to_json = msgspec.json.Encoder(enc_hook=_plain).encode


class Mailbox:
    def __init__(self, listener: Listener[ToWorker], context: Context) -> None:
        self._listener, self._context = listener, context
        self._lock = threading.RLock()
        self._next_in_line = threading.Lock()  # held by a thread that waits for `_lock` in `answer`
        self._waiting: OrderedDict[tuple[Peer, str], ServiceRequest] = OrderedDict()
        self._taken: dict[tuple[Peer, str], ServiceRequest] = {}
        self._lines: dict[ServiceRequest, list[bytes]] = {}
        self._endings: list[tuple[Peer, FromWorker]] = []
        self._period_ends, self._sends_left = 0.0, _BURST
        self._told_closing: set[Peer] = set()
        self._unsent = threading.Event()
        self._closed = False
        context.on_stop(listener.wake)
        threading.Thread(target=self._stand_in, name="mailbox", daemon=True).start()

    @property
    def taken(self) -> list[ServiceRequest]:
        """Handed out, and neither answered nor cancelled."""
        with self._lock:
            return list(self._taken.values())

    @property
    def finished(self) -> bool:
        return self._context.stopping and not self._listener.peers

    def take(self, limit: int | None, timeout: float | None, gather: float = 0) -> list[ServiceRequest]:
        """Wait up to `timeout` for a request, then until it is `gather` seconds old or there are `limit`."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._lock:
            self._send()
            self._receive(0)
            while not self.finished and len(self._waiting) < (limit or math.inf):
                until = next(iter(self._waiting.values()))._arrived + gather if self._waiting else deadline
                if (seconds := until - time.monotonic()) <= 0:
                    break
                if self._next_in_line.locked():
                    self._give_way()
                else:
                    self._wait(seconds)
            count = min(len(self._waiting), limit or len(self._waiting))
            requests = dict(self._waiting.popitem(last=False) for _ in range(count))
            self._taken |= requests
        self._context.beat()
        return list(requests.values())

    def answer(self, method: Callable[..., None], *arguments: object) -> None:
        """Call `put`, `finish` or `fail` from any thread. `take` sleeps with the lock, so it may need waking."""
        if not self._lock.acquire(blocking=False):
            with self._next_in_line:
                self._listener.wake()
                self._lock.acquire()
        try:
            method(*arguments)
        finally:
            self._lock.release()
        self.flush_soon()

    def put(self, request: ServiceRequest, item: object, more: bool) -> None:
        """Keep an item for the next `flush`. Waits if the client is a whole window behind."""
        if request._done:
            return
        try:
            data = _to_json(item)
        except Exception as error:
            self.fail(request, error)
            return
        with self._lock:
            if not more and not request._streamed:
                self._end(request, data, "whole")
                return
            if request._unread > _WINDOW_BYTES:
                self._wait_for_client(request)
            request._streamed = True
            request._unread += len(data) + 1
            self._lines.setdefault(request, []).append(data)
            if not more:
                self.finish(request)

    def finish(self, request: ServiceRequest) -> None:
        with self._lock:
            self._end(request, b"", "last")

    def fail(self, request: ServiceRequest, error: BaseException) -> None:
        """A `BatonError` goes to the client. Any other may hold secrets, so only the log gets its text."""
        if not isinstance(error, BatonError):
            log.error("request %s failed", request.id, exc_info=error)
            error = BatonError(f"The service raised {type(error).__name__}. Its log has more, under {request.id}.")
        with self._lock:
            if not request._done:
                self._forget(request)
                self._endings.append((request._key[0], Failed(request._key[1], error.to_problem())))

    def flush(self) -> None:
        with self._lock:
            self._send()
            self._receive(0)
        self._context.beat()

    def flush_soon(self) -> None:
        if not self._unsent.is_set():
            self._unsent.set()

    def pace(self) -> None:
        """`flush` now, or within a period if items are coming faster than they could be sent one by one."""
        if (now := time.monotonic()) >= self._period_ends:
            self._period_ends, self._sends_left = now + _PERIOD, _BURST
        if self._sends_left:
            self._sends_left -= 1
            self.flush()
        else:
            self.flush_soon()

    def close(self) -> None:
        with self._lock:
            self._closed = True

    def _stand_in(self) -> None:
        while True:
            if self._unsent.wait(0.05):
                time.sleep(_PERIOD)
                self._unsent.clear()
            with self._lock:
                if self._closed:
                    return
                self._send()
                self._receive(0)

    def _give_way(self) -> None:
        self._lock.release()
        with self._next_in_line:  # free once that thread has the lock
            pass
        self._lock.acquire()
        self._context.beat()

    def _wait(self, seconds: float) -> None:
        self._send()
        self._receive(min(seconds, 0.25))
        self._context.beat()

    def _wait_for_client(self, request: ServiceRequest) -> None:
        unread, since = request._unread, time.monotonic()
        while request._unread > _WINDOW_BYTES and not request._done:
            self._wait(_PATIENCE)
            if request._unread < unread:
                unread, since = request._unread, time.monotonic()
            elif time.monotonic() - since > _PATIENCE and (self._waiting or len(self._taken) > 1):
                self.fail(request, Unavailable("The stream was not being read, and other requests were waiting."))
                request.cancelled = True

    def _end(self, request: ServiceRequest, data: bytes, part: Part) -> None:
        if not request._done:
            self._forget(request)
            self._endings.append((request._key[0], Output(request._key[1], data, part)))

    def _forget(self, request: ServiceRequest) -> None:
        request._done = True
        self._taken.pop(request._key, None)
        self._waiting.pop(request._key, None)

    def _send(self) -> None:
        if not (self._lines or self._endings):
            return
        messages: defaultdict[Peer, list[FromWorker]] = defaultdict(list)
        for request, lines in self._lines.items():
            messages[request._key[0]].append(Output(request._key[1], b"\n".join(lines) + b"\n", "more"))
        for peer, ending in self._endings:
            messages[peer].append(ending)
        self._lines, self._endings = {}, []
        for peer, items in messages.items():
            self._listener.send(peer, items)

    def _receive(self, timeout: float) -> None:
        for peer, item in self._listener.receive(timeout):
            if isinstance(item, Submit):
                self._admit(peer, item)
            elif isinstance(item, Lost):
                for request in [*self._waiting.values(), *self._taken.values()]:
                    if request._key[0] == peer:
                        self._cancel(request)
            elif known := self._taken.get((peer, item.id)) or self._waiting.get((peer, item.id)):
                if isinstance(item, Read):
                    known._unread -= item.size
                elif isinstance(item, Cancel):
                    self._cancel(known)
        if self._context.stopping:
            for peer in set(self._listener.peers) - self._told_closing:
                self._told_closing.add(peer)
                self._listener.send(peer, [Closing()])

    def _admit(self, peer: Peer, submit: Submit) -> None:
        request = ServiceRequest((peer, submit.id), submit.label, submit.body)
        try:
            if not submit.content_type.lower().startswith(_BINARY):
                request.data = parse_json(submit.body, submit.content_type)
        except BatonError as error:
            self.fail(request, error)
        else:
            self._waiting[request._key] = request

    def _cancel(self, request: ServiceRequest) -> None:
        request.cancelled = True
        self._forget(request)
