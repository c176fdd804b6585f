"""A way to wait until something else goes wrong."""

import asyncio
from types import TracebackType


class Tripwire:
    """A block that `trip` ends from outside with an error, whatever it is waiting for."""

    def __init__(self) -> None:
        self._scope = asyncio.timeout(None)
        self._error: Exception | None = None
        self._armed = False

    def trip(self, error: Exception) -> None:
        if self._armed and self._error is None:
            self._error = error
            self._scope.reschedule(0)

    async def __aenter__(self) -> "Tripwire":
        await self._scope.__aenter__()
        self._armed = True
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._armed = False
        try:
            await self._scope.__aexit__(kind, error, trace)
        except TimeoutError:
            assert self._error is not None
            raise self._error from None
