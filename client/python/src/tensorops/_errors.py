"""The exceptions for failed calls."""

from typing import Any

from grpc import StatusCode


class Error(Exception):
    """A call failed. Subclasses stand for the failures that programs commonly handle.

    Attributes:
        code: The gRPC status code.
        reason: What errors.proto calls the failure, such as "STORE_FULL", if the server said.
    """

    def __init__(self, message: str, code: StatusCode, reason: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason

    def __str__(self) -> str:
        # KeyError would put the message in quotes.
        return str(self.args[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.code, self.reason), self.__dict__


class InvalidArgumentError(Error, ValueError):
    """The server refused an argument. The message names it and says what was needed."""


class KeyAbsentError(Error, KeyError):
    """The map exists, but does not have the key."""


class MapAbsentError(Error):
    """No map has the name. It is not a KeyError, so it is never mistaken for a missing key."""


class MapExistsError(Error):
    """The name is in use."""


class MapIdMismatchError(Error):
    """The map does not have the expected id: somebody else has replaced it."""


class PositionMismatchError(Error):
    """A map is not at the expected position. Read its position, and resume from there."""


class ResourceExhaustedError(Error):
    """The call is over a limit (reason "TOO_LARGE"), or the store is full ("STORE_FULL")."""


class AccessDeniedError(Error):
    """The credentials are missing or unknown, or do not allow the call."""


class UnavailableError(Error, ConnectionError):
    """No server took the call. Unless the reason is "OVERLOADED", a write may have happened."""


class DeadlineExceededError(Error, TimeoutError):
    """Time ran out. A write may have happened."""


class RowError(ValueError):
    """One row of a column cannot be part of a tensor. Rows count from 0."""

    def __init__(self, row: int, fault: str) -> None:
        super().__init__(row, fault)
        self.row = row
        self.fault = fault

    def __str__(self) -> str:
        return f"row {self.row} {self.fault}"


_BY_REASON: dict[str | None, type[Error]] = {
    "KEY_ABSENT": KeyAbsentError,
    "MAP_ABSENT": MapAbsentError,
    "MAP_ID_MISMATCH": MapIdMismatchError,
    "POSITION_MISMATCH": PositionMismatchError,
}
_BY_CODE: dict[StatusCode, type[Error]] = {
    StatusCode.INVALID_ARGUMENT: InvalidArgumentError,
    StatusCode.ALREADY_EXISTS: MapExistsError,
    StatusCode.RESOURCE_EXHAUSTED: ResourceExhaustedError,
    StatusCode.UNAUTHENTICATED: AccessDeniedError,
    StatusCode.PERMISSION_DENIED: AccessDeniedError,
    StatusCode.UNAVAILABLE: UnavailableError,
    StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
}


def error_from_status(code: StatusCode, message: str, reason: str | None) -> Error:
    is_unreached = "failed to connect" in message or "all backends failing" in message
    if code == StatusCode.UNAVAILABLE and is_unreached:
        message += ". Check that a server listens there, and that both use TLS or neither does"
    kind = _BY_REASON.get(reason) or _BY_CODE.get(code, Error)
    return kind(message or code.name, code, reason)


def stalled(timeout: float | None) -> DeadlineExceededError:
    message = f"the stream made no progress for {timeout:g} s"
    return DeadlineExceededError(message, StatusCode.DEADLINE_EXCEEDED)
