"""Errors that a user can act on, and their form on the wire."""

from typing import ClassVar

from msgspec import Struct


class Problem(Struct, frozen=True):
    """A `BatonError` in transit."""

    code: str
    message: str
    param: str | None = None

    def to_error(self) -> "BatonError":
        return _BY_CODE.get(self.code, BatonError)(self.message, param=self.param)


class BatonError(Exception):
    """The message is one line that names the cause. `param` names the field at fault."""

    code: ClassVar[str] = "internal_error"
    status: ClassVar[int] = 500

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param

    def __init_subclass__(cls) -> None:
        _BY_CODE.setdefault(cls.code, cls)

    def to_problem(self) -> Problem:
        return Problem(self.code, self.message, self.param)


_BY_CODE: dict[str, type[BatonError]] = {BatonError.code: BatonError}


class SetupError(BatonError):
    """A model, file or flag cannot be used. Commands print the message and exit."""

    code, status = "setup_error", 400


class OutOfMemory(SetupError):
    """The message says what would fit. Where other models are loaded, one may make room."""


class InvalidRequest(BatonError, ValueError):
    code, status = "invalid_request", 400


class Unauthorized(BatonError):
    code, status = "invalid_api_key", 401


class Forbidden(BatonError):
    """The key is right, but does not reach this far."""

    code, status = "permission_denied", 403


class NotFound(BatonError):
    code, status = "not_found", 404


class Conflict(BatonError):
    code, status = "conflict", 409


class TooLarge(BatonError):
    code, status = "request_too_large", 413


class Overloaded(BatonError):
    """A bounded queue is full."""

    code, status = "overloaded", 429


class RateLimited(Overloaded):
    """A key is past one of its limits."""

    code = "rate_limit_exceeded"


class Unavailable(BatonError):
    """Nothing can serve the request now."""

    code, status = "unavailable", 503


class EngineLost(Unavailable):
    """An engine died, froze or was cut off. The request can go on elsewhere."""

    code = "engine_lost"


class Draining(Unavailable):
    """An engine gave the request up, and still sends its KV on demand."""

    code = "draining"
