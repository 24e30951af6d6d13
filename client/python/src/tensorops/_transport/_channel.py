"""One face for grpcio's two APIs.

Timeouts are in seconds, or None for no limit. Failures are raised as Error.
"""

from collections.abc import Iterable
from typing import Any, Protocol

import grpc

from .._errors import Error, error_from_status
from ._address import proxy_variable


def failure(
    address: str, code: grpc.StatusCode, details: str | None, trailers: Iterable[Any] | None
) -> Error:
    reason = next((value for key, value in trailers or () if key == "tensorops-reason"), None)
    message = details or ""
    if code == grpc.StatusCode.UNAVAILABLE:
        message = f"{address}: {message}"
        # A reason comes from the server, so a call that has one got through.
        if reason is None and (variable := proxy_variable(address)):
            message += f". Calls go through the proxy in {variable}, unless no_proxy lists the host"
    return error_from_status(code, message, reason)


class ByteUpload(Protocol):
    async def write(self, request: bytes) -> None:
        """Returns once gRPC has taken the message. A refusal may show only at a later step."""

    async def finish(self) -> bytes:
        """Ends the requests and gives the reply."""

    def cancel(self) -> None: ...


class ByteDownload(Protocol):
    async def read(self) -> bytes | None:
        """The next reply, or None once the call has ended successfully."""

    def cancel(self) -> None: ...


class Channel(Protocol):
    """The connections to one address. A stream's `step_timeout` bounds each read or write."""

    async def call(self, path: str, request: bytes, timeout: float | None) -> bytes: ...

    def upload(
        self, path: str, timeout: float | None, step_timeout: float | None
    ) -> ByteUpload: ...

    def download(
        self, path: str, request: bytes, timeout: float | None, step_timeout: float | None
    ) -> ByteDownload: ...

    def state(self) -> grpc.ChannelConnectivity:
        """Gives the connectivity state, and starts to connect if the channel is idle."""

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...
