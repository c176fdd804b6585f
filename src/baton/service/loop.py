"""`Loop`: a worker's main loop, written by the user."""

from baton.service.mailbox import Mailbox, ServiceRequest


class Loop:
    """Subclass it to decide for yourself what runs when, as continuous batching does."""

    _mailbox: Mailbox

    def setup(self, device: str) -> None:
        """Load the model. Called once in each worker."""

    def step(self) -> None:
        """Do a little work and return; it is called again and again.

        If it raises, the requests that it has got and not ended fail, and their `cancelled` turns true.
        """
        raise NotImplementedError

    def get_requests(self, limit: int | None = None, timeout: float | None = None) -> list[ServiceRequest]:
        """Up to `limit` new requests, oldest first. Waits up to `timeout` seconds for one; None is no limit."""
        if self._mailbox.finished:
            raise SystemExit  # ends even a `step` that never returns
        return self._mailbox.take(limit, timeout) if limit is None or limit > 0 else []

    def put_response(self, request: ServiceRequest, item: object, *, more: bool = False) -> None:
        """Answer with a value or, with `more`, add an item to a stream. Ignored once the request has ended."""
        self._mailbox.answer(self._mailbox.put, request, item, more)

    def finish(self, request: ServiceRequest) -> None:
        """End a stream without a further item."""
        self._mailbox.answer(self._mailbox.finish, request)

    def fail(self, request: ServiceRequest, error: BaseException) -> None:
        """End one request with an error. An `InvalidRequest` is a 400 with its message."""
        self._mailbox.answer(self._mailbox.fail, request, error)


def run_step(loop: Loop, mailbox: Mailbox) -> None:
    try:
        loop.step()
    except Exception as error:
        if not (requests := mailbox.taken):
            raise  # no request is to blame, so it would only happen again: start a fresh worker
        for request in requests:
            mailbox.fail(request, error)
            request.cancelled = True
    mailbox.flush()
