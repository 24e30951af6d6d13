"""A Channel on grpcio's blocking API. Its coroutines never suspend."""

import functools
import queue
import threading
import time
from collections.abc import Iterator
from typing import Any

import grpc

from .._errors import Error, stalled
from . import _fork
from ._channel import failure
from ._options import ChannelSettings

_STATES = {state.value[0]: state for state in grpc.ChannelConnectivity}


class BlockingChannel:
    def __init__(self, address: str, settings: ChannelSettings) -> None:
        self._address = address
        self._metadata = settings.metadata
        open_channel = functools.partial(settings.open_channel, address)
        _fork.require_grpc(open_channel)
        self._channel = open_channel()
        self._stubs: dict[str, Any] = {}

    async def call(self, path: str, request: bytes, timeout: float | None) -> bytes:
        if (stub := self._stubs.get(path)) is None:
            stub = self._stubs[path] = self._channel.unary_unary(path)
        try:
            reply: bytes = stub(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as call:
            raise _failure(self._address, call) from None
        return reply

    def upload(self, path: str, timeout: float | None, step_timeout: float | None) -> "_Upload":
        outbox = _Outbox()
        stub: Any = self._channel.stream_unary(path)
        call = stub.future(iter(outbox), timeout=timeout, metadata=self._metadata)
        return _Upload(self._address, call, outbox, step_timeout)

    def download(
        self, path: str, request: bytes, timeout: float | None, step_timeout: float | None
    ) -> "_Download":
        stub: Any = self._channel.unary_stream(path)
        call = stub(request, timeout=timeout, metadata=self._metadata)
        return _Download(self._address, call, step_timeout)

    def state(self) -> grpc.ChannelConnectivity:
        # grpcio's public way, subscribe(), keeps a thread inside gRPC for good. That hangs the
        # interpreter's exit, and makes gRPC skip its fork handlers, which crashes forked children.
        core = self._channel._channel  # type: ignore[attr-defined]
        code = core.check_connectivity_state(True)
        if _STATES[code] == grpc.ChannelConnectivity.CONNECTING:
            # Some releases of grpcio go on with a handshake only while a thread waits on them.
            core.watch_connectivity_state(code, time.time())
        return _STATES[code]

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self._channel.close()


def _failure(address: str, call: Any) -> Error:
    return failure(address, call.code(), call.details(), call.trailing_metadata())


class _Outbox:
    """Hands requests to the thread in which grpcio pulls them."""

    def __init__(self) -> None:
        # None ends the stream.
        self.requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        # Released when a request has been sent, and when the call ends.
        self.progress = threading.Semaphore(0)

    def __iter__(self) -> Iterator[bytes]:
        for request in iter(self.requests.get, None):
            yield request
            self.progress.release()


class _Upload:
    def __init__(
        self, address: str, call: Any, outbox: _Outbox, step_timeout: float | None
    ) -> None:
        self._address = address
        self._call = call
        self._outbox = outbox
        self._step_timeout = step_timeout
        call.add_done_callback(lambda _: outbox.progress.release())

    async def write(self, request: bytes) -> None:
        self._outbox.requests.put(request)
        if not self._call.done() and not self._outbox.progress.acquire(timeout=self._step_timeout):
            self.cancel()
            raise stalled(self._step_timeout)
        if self._call.done() and self._call.code() != grpc.StatusCode.OK:
            raise _failure(self._address, self._call)

    async def finish(self) -> bytes:
        self._outbox.requests.put(None)
        try:
            reply: bytes = self._call.result(self._step_timeout)
        except grpc.FutureTimeoutError:
            self.cancel()
            raise stalled(self._step_timeout) from None
        except (grpc.RpcError, grpc.FutureCancelledError):
            raise _failure(self._address, self._call) from None
        return reply

    def cancel(self) -> None:
        self._call.cancel()
        self._outbox.requests.put(None)


class _Download:
    def __init__(self, address: str, call: Any, step_timeout: float | None) -> None:
        self._address = address
        self._call = call
        self._step_timeout = step_timeout
        self._stalled = False

    async def read(self) -> bytes | None:
        # A read has no timeout of its own, so another thread has to cut it short.
        watchdog = threading.Timer(self._step_timeout or 0, self._give_up)
        if self._step_timeout is not None:
            watchdog.start()
        try:
            reply: bytes | None = next(self._call, None)
        except grpc.RpcError:
            if self._stalled:
                raise stalled(self._step_timeout) from None
            raise _failure(self._address, self._call) from None
        finally:
            watchdog.cancel()
        return reply

    def cancel(self) -> None:
        self._call.cancel()

    def _give_up(self) -> None:
        self._stalled = True
        self.cancel()
