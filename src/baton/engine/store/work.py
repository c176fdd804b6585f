"""Work that the step loop begins, and takes up again in later turns."""

from collections.abc import Callable, Generator
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

from baton.request.errors import BatonError

T = TypeVar("T")

Turns = Generator[None, None, T]  # yields until its result is there


def in_thread(work: Callable[[], T], what: str, wake: Callable[[], None]) -> Future[T]:
    """The future raises only `BatonError`. `what` completes "cannot load"."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BatonError as error:
            future.set_exception(error)
        except Exception as error:  # a full disk, say: the engine must go on serving whatever it is
            future.set_exception(BatonError(f"cannot load {what}: {type(error).__name__}: {error}"))
        wake()

    Thread(target=run, name="store", daemon=True).start()
    return future


def result_of(future: Future[T]) -> Turns[T]:
    while not future.done():
        yield
    return future.result()
