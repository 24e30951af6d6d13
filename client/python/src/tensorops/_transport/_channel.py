"""The seam between the client's logic, which is written once as coroutines, and grpcio's two APIs.

The coroutines of a blocking channel block where they would suspend, so whatever is built on one
runs to its end in a single step, with no event loop. Timeouts are in seconds, or None for no limit.
Failures are raised as Error.
"""

from collections.abc import Coroutine
from typing import Any, Protocol, TypeVar

import grpc

T = TypeVar("T")


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: T = end.value
        return result
    raise AssertionError("the coroutine tried to suspend")


class Upload(Protocol):
    async def write(self, request: bytes) -> None:
        """Returns once gRPC has taken the message. A refusal may show only at a later step."""

    async def finish(self) -> bytes:
        """Ends the requests and gives the reply."""

    def cancel(self) -> None: ...


class Download(Protocol):
    async def read(self) -> bytes | None:
        """The next reply, or None once the call has ended successfully."""

    def cancel(self) -> None: ...


class Channel(Protocol):
    """The connections to one address. A stream's `step_timeout` bounds each read or write."""

    async def call(self, path: str, request: bytes, timeout: float | None) -> bytes:
        """Gives the reply. A long one may be a read-only memoryview instead of bytes."""

    def upload(self, path: str, timeout: float | None, step_timeout: float | None) -> Upload: ...

    def download(
        self, path: str, request: bytes, timeout: float | None, step_timeout: float | None
    ) -> Download: ...

    def state(self) -> grpc.ChannelConnectivity:
        """Gives the connectivity state, and starts to connect if the channel is idle."""

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...
