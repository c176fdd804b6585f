"""`Service`: a model as one function, and the loop that serves it."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any, Final

from baton.request.errors import BatonError, InvalidRequest
from baton.service.mailbox import Mailbox, ServiceRequest, log


class Service:
    """Subclass it, and write `predict`."""

    max_batch_size: int = 1
    batch_timeout: float = 0.0  # seconds that a request may wait for others to share its batch
    END: Final = object()  # in a batched stream, ends one request while the others go on

    def setup(self, device: str) -> None:
        """Load the model. Called once in each worker."""

    def decode_request(self, request: Any) -> Any:
        """From one request's body to what `predict` takes. An exception is a 400."""
        return request

    def predict(self, request: Any, /) -> Any:
        """Return a value, or yield the items of a stream.

        With `max_batch_size` above 1 it takes a list, and returns or yields lists of the same length. An
        exception in such a list fails its request; in a stream, None means no item this time.
        """
        raise NotImplementedError

    def encode_response(self, output: Any) -> Any:
        """From one value or item of `predict` to something that JSON can hold."""
        return output


class Predictor:
    """Runs a `Service` in each of its four forms."""

    def __init__(self, service: Service, mailbox: Mailbox) -> None:
        self._service, self._mailbox = service, mailbox
        self._batched = service.max_batch_size > 1

    def step(self) -> None:
        requests = self._mailbox.take(self._service.max_batch_size, None, self._service.batch_timeout)
        if decoded := [request for request in requests if self._decode(request)]:
            self._predict(decoded)

    def _predict(self, requests: list[ServiceRequest]) -> None:
        inputs = [request.data for request in requests]
        try:
            result = self._service.predict(inputs if self._batched else inputs[0])
            if isinstance(result, Iterator):
                self._stream(requests, result)
            else:
                for request, output in self._pair(requests, result):
                    self._put(request, output, more=False)
        except (Exception, SystemExit) as error:
            self._recover(requests, error)
        self._mailbox.flush()

    def _decode(self, request: ServiceRequest) -> bool:
        try:
            request.data = self._service.decode_request(request.data)
            return True
        except BatonError as error:
            self._mailbox.fail(request, error)
        except Exception as error:
            log.warning("request %s could not be decoded", request.id, exc_info=error)
            self._mailbox.fail(request, InvalidRequest(f"Cannot decode the request: {type(error).__name__}: {error}"))
        return False

    def _stream(self, requests: list[ServiceRequest], items: Iterator[Any]) -> None:
        mailbox = self._mailbox
        with contextlib.closing(items) if isinstance(items, Generator) else contextlib.nullcontext():
            for item in items:
                if self._batched:
                    for request, output in self._pair(requests, item):
                        if output is Service.END:
                            mailbox.finish(request)
                        elif output is not None:
                            self._put(request, output, more=True)
                else:
                    self._put(requests[0], item, more=True)
                mailbox.pace()
                if requests[0]._done and all(request._done for request in requests):
                    break
        for request in requests:
            mailbox.finish(request)

    def _pair(self, requests: list[ServiceRequest], result: Any) -> Iterator[tuple[ServiceRequest, Any]]:
        outputs = result if self._batched else [result]
        if isinstance(outputs, str | dict) or not hasattr(outputs, "__len__") or len(outputs) != len(requests):
            raise BatonError(f"predict got a batch of {len(requests)}, and must give a list of as many outputs.")
        return zip(requests, outputs, strict=True)

    def _put(self, request: ServiceRequest, output: Any, more: bool) -> None:
        try:
            if isinstance(output, Exception):
                raise output
            self._mailbox.put(request, self._service.encode_response(output), more)
        except Exception as error:
            self._mailbox.fail(request, error)

    def _recover(self, requests: list[ServiceRequest], error: BaseException) -> None:
        """One request may have sunk a batch. Those that have had no output yet run again, each alone."""
        if len(requests) > 1:
            log.warning("a batch of %d failed with %s; trying its requests alone", len(requests), type(error).__name__)
        for request in requests:
            if len(requests) == 1 or request._streamed:
                self._mailbox.fail(request, error)
            elif not request._done:
                self._predict([request])
