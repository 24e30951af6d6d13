"""The seam between the client's logic, which is written once as coroutines, and its transports.

The coroutines of a blocking connection block where they would suspend, so whatever is built on one
runs to its end in a single step, with no event loop. Failures are raised as Error.
"""

import math
import time
from collections.abc import Coroutine
from typing import Any, NamedTuple, Protocol, TextIO, TypeVar

from grpc import StatusCode

from .._contract import Method
from .._errors import DeadlineExceededError
from .._messages._reply import Reply
from .._messages._wire import Fields

T = TypeVar("T")


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("the coroutine tried to suspend")


class Limits(NamedTuple):
    # Seconds for a call with its retries, or for each step of a stream.
    timeout: float | None
    # On the clock of time.monotonic().
    deadline: float = math.inf


def time_left(deadline: float) -> float:
    left = deadline - time.monotonic()
    # gRPC rounds a deadline up, and so could send a write whose time has run out.
    if left <= 0:
        message = "the deadline passed before the call could be sent"
        raise DeadlineExceededError(message, StatusCode.DEADLINE_EXCEEDED)
    return left


class Upload(Protocol):
    async def write(self, request: Fields) -> None:
        """Returns once gRPC has taken the message. A refusal may show only at a later step."""

    async def finish(self, last: Fields) -> Reply: ...

    def cancel(self) -> None: ...


class Download(Protocol):
    async def read(self) -> Reply | None:
        """The next reply, or None once the call has ended successfully."""

    def cancel(self) -> None: ...


class Connection(Protocol):
    """Reaches a client's servers in turn, and retries while that is safe."""

    async def call(self, method: Method, request: Fields, limits: Limits) -> Reply: ...

    async def upload(self, method: Method, first: Fields, limits: Limits) -> Upload:
        """Opens the stream and sends its first message, which must change nothing."""

    async def download(
        self, method: Method, request: Fields, limits: Limits
    ) -> tuple[Download, Reply | None]:
        """Opens the stream and reads its first message."""

    async def run_command(self, arguments: list[str], log: TextIO | None, limits: Limits) -> None:
        """Does what the tensorops command does with `map load`, `map export` or `table load`."""

    async def close(self) -> None: ...
