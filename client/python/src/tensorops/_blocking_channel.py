"""A Channel on grpcio's blocking API. Its coroutines never suspend."""

import queue
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import grpc

from ._errors import Error, error_from_status, require_honoured, stalled
from ._options import ChannelSettings


class BlockingChannel:
    def __init__(self, address: str, settings: ChannelSettings) -> None:
        self._address = address
        self._metadata = settings.metadata
        if settings.credentials is None:
            self._channel = grpc.insecure_channel(address, settings.arguments)
        else:
            self._channel = grpc.secure_channel(address, settings.credentials, settings.arguments)
        self._stubs: dict[str, Any] = {}
        self._watcher: _StateWatcher | None = None

    async def call(
        self, path: str, request: bytes, timeout: float | None, checked: str | None
    ) -> bytes:
        if (stub := self._stubs.get(path)) is None:
            stub = self._stubs[path] = self._channel.unary_unary(path)
        try:
            if not checked:
                reply: bytes = stub(request, timeout=timeout, metadata=self._metadata)
                return reply
            reply, ended = stub.with_call(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as call:
            raise _failure(self._address, call) from None
        require_honoured(self._address, checked, ended.trailing_metadata())
        return bytes(reply)

    def upload(self, path: str, timeout: float | None, patience: float | None) -> "_Upload":
        outbox = _Outbox()
        stub: Any = self._channel.stream_unary(path)
        call = stub.future(iter(outbox), timeout=timeout, metadata=self._metadata)
        return _Upload(self._address, call, outbox, patience)

    def download(
        self, path: str, request: bytes, timeout: float | None, patience: float | None
    ) -> "_Download":
        stub: Any = self._channel.unary_stream(path)
        call = stub(request, timeout=timeout, metadata=self._metadata)
        return _Download(self._address, call, patience)

    def state(self) -> grpc.ChannelConnectivity:
        if self._watcher is None:
            self._watcher = _StateWatcher()
            self._channel.subscribe(self._watcher, try_to_connect=True)
            # grpcio's polling thread lives as long as the subscription.
            weakref.finalize(self, self._channel.unsubscribe, self._watcher)
        return self._watcher.state

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self._channel.close()


class _StateWatcher:
    state = grpc.ChannelConnectivity.IDLE

    def __call__(self, state: grpc.ChannelConnectivity) -> None:
        self.state = state


def _failure(address: str, call: Any) -> Error:
    return error_from_status(address, call.code(), call.details(), call.trailing_metadata())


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
    def __init__(self, address: str, call: Any, outbox: _Outbox, patience: float | None) -> None:
        self._address = address
        self._call = call
        self._outbox = outbox
        self._patience = patience
        call.add_done_callback(lambda _: outbox.progress.release())

    async def write(self, request: bytes) -> None:
        self._outbox.requests.put(request)
        if not self._call.done() and not self._outbox.progress.acquire(timeout=self._patience):
            self.cancel()
            raise stalled(self._patience)
        if self._call.done() and self._call.code() != grpc.StatusCode.OK:
            raise _failure(self._address, self._call)

    async def finish(self, checked: str | None) -> bytes:
        self._outbox.requests.put(None)
        try:
            reply: bytes = self._call.result(self._patience)
        except grpc.FutureTimeoutError:
            self.cancel()
            raise stalled(self._patience) from None
        except (grpc.RpcError, grpc.FutureCancelledError):
            raise _failure(self._address, self._call) from None
        require_honoured(self._address, checked, self._call.trailing_metadata())
        return reply

    def cancel(self) -> None:
        self._call.cancel()
        self._outbox.requests.put(None)


class _Download:
    def __init__(self, address: str, call: Any, patience: float | None) -> None:
        self._address = address
        self._call = call
        self._patience = patience
        self._stalled = False

    async def read(self, checked: str | None) -> bytes | None:
        # A read has no timeout of its own, so another thread has to cut it short.
        watchdog = threading.Timer(self._patience or 0, self._give_up)
        if self._patience is not None:
            watchdog.start()
        try:
            reply: bytes | None = next(self._call, None)
        except grpc.RpcError:
            if self._stalled:
                raise stalled(self._patience) from None
            raise _failure(self._address, self._call) from None
        finally:
            watchdog.cancel()
        if reply is None:
            require_honoured(self._address, checked, self._call.trailing_metadata())
        return reply

    def cancel(self) -> None:
        self._call.cancel()

    def _give_up(self) -> None:
        self._stalled = True
        self.cancel()
