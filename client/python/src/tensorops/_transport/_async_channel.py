"""A Channel on grpc.aio."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import Any, TypeVar

import grpc

from .._errors import Error, stalled
from . import _fork
from ._channel import failure
from ._connection import run_now
from ._options import ChannelSettings

T = TypeVar("T")

_STATUS_POLLS = 250
_STATUS_POLL_INTERVAL = 0.002


class AsyncChannel:
    """It belongs to the event loop that makes it."""

    def __init__(self, address: str, settings: ChannelSettings) -> None:
        self._address = address
        self._settings = settings
        self._stubs: dict[str, Any] = {}
        _fork.require_grpc(partial(settings.open_channel, address))
        credentials, arguments = settings.credentials, settings.arguments(address)
        if credentials is None:
            self._channel = grpc.aio.insecure_channel(address, arguments)
        else:
            self._channel = grpc.aio.secure_channel(address, credentials, arguments)
        _fork.open_async_channels.add(self)

    async def call(self, path: str, request: bytes, timeout: float | None) -> bytes:
        if (stub := self._stubs.get(path)) is None:
            stub = self._stubs[path] = self._channel.unary_unary(path)
        call = stub(request, timeout=timeout, metadata=self._settings.metadata)
        try:
            reply: bytes = await call
        except grpc.RpcError:
            raise await _failure(self._address, call) from None
        return reply

    def upload(self, path: str, timeout: float | None, step_timeout: float | None) -> "_Stream":
        stub: Any = self._channel.stream_unary(path)
        call = stub(timeout=timeout, metadata=self._settings.metadata)
        return _Stream(self._address, call, step_timeout)

    def download(
        self, path: str, request: bytes, timeout: float | None, step_timeout: float | None
    ) -> "_Stream":
        stub: Any = self._channel.unary_stream(path)
        call = stub(request, timeout=timeout, metadata=self._settings.metadata)
        return _Stream(self._address, call, step_timeout)

    def state(self) -> grpc.ChannelConnectivity:
        return self._channel.get_state(try_to_connect=True)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._channel.close(None)
        _fork.open_async_channels.discard(self)


async def _failure(address: str, call: Any) -> Error:
    status = await call.code(), await call.details(), await call.trailing_metadata()
    return failure(address, *status)


class _Stream:
    def __init__(self, address: str, call: Any, step_timeout: float | None) -> None:
        self._address = address
        self._call = call
        self._step_timeout = step_timeout
        self._first_status: Error | None = None
        call.add_done_callback(self._keep_first_status)

    async def write(self, request: bytes) -> None:
        await self._step(self._call.write(request))

    async def finish(self) -> bytes:
        await self._step(self._call.done_writing())
        reply: bytes = await self._step(self._call)
        return reply

    async def read(self) -> bytes | None:
        reply = await self._step(self._call.read())
        return reply if isinstance(reply, bytes) else None

    def cancel(self) -> None:
        self._call.cancel()

    async def _step(self, step: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self._step_timeout):
                return await step
        except TimeoutError:
            self.cancel()
            raise stalled(self._step_timeout) from None
        except (grpc.RpcError, asyncio.InvalidStateError):
            raise await self._true_failure() from None

    # When a write meets the server's refusal, grpc.aio makes up an INTERNAL status, either just
    # before the true one arrives or just after, and keeps whichever came last.
    async def _true_failure(self) -> Error:
        error = self._first_status or await _failure(self._address, self._call)
        for _ in range(_STATUS_POLLS):
            if error.code != grpc.StatusCode.INTERNAL:
                break
            await asyncio.sleep(_STATUS_POLL_INTERVAL)
            error = await _failure(self._address, self._call)
        return error

    def _keep_first_status(self, call: Any) -> None:
        self._first_status = self._first_status or run_now(_failure(self._address, call))
