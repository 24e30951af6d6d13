"""A Channel on grpcio's blocking API, and on plain sockets. Its coroutines never suspend."""

import functools
import queue
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import grpc

from .._contract import HEALTH_CHECK, LIST_PIPELINES, RUN_PIPELINE
from .._errors import Error, error_from_status, stalled
from . import _fork
from ._direct import DirectCalls
from ._http2 import ForeignPeerError
from ._options import ChannelSettings
from ._shared_memory import REGISTER

# The RPCs that running a pipeline needs. Each is safe to send again.
_DIRECT_PATHS = frozenset([RUN_PIPELINE.path, LIST_PIPELINES.path, REGISTER])
_STATES = {state.value[0]: state for state in grpc.ChannelConnectivity}


class BlockingChannel:
    def __init__(self, address: str, settings: ChannelSettings) -> None:
        self._address = address
        self._metadata = settings.metadata
        self._settings = settings
        self._direct = DirectCalls.create(address, settings)
        if self._direct:
            # Its thread would otherwise keep its connections open.
            weakref.finalize(self, self._direct.close).atexit = False
        self._use_direct = True
        # By generation: a forked child must neither use nor free its parent's.
        self._links: dict[int, _Link] = {}

    def _link(self) -> "_Link":
        if link := self._links.get(_fork.generation):
            return link
        open_channel = functools.partial(self._settings.open_channel, self._address)
        _fork.require_grpc(open_channel)
        return self._links.setdefault(_fork.generation, _Link(open_channel()))

    async def call(self, path: str, request: bytes, timeout: float | None) -> bytes:
        # grpcio may not have survived a fork.
        if self._direct and self._use_direct and (path in _DIRECT_PATHS or _fork.generation):
            start = time.monotonic()
            try:
                # This finds out about the peer before it is sent what cannot be repeated.
                if path not in _DIRECT_PATHS and not self._direct.has_answered:
                    self._direct.call(HEALTH_CHECK.path, b"", timeout)
                return self._direct.call(path, request, timeout)
            except ForeignPeerError:
                self._use_direct = False
                if path not in _DIRECT_PATHS and self._direct.has_answered:
                    code, message = grpc.StatusCode.UNAVAILABLE, "its reply could not be read"
                    raise error_from_status(self._address, code, message, None) from None
            timeout = timeout and timeout - (time.monotonic() - start)
        link = self._link()
        if (stub := link.stubs.get(path)) is None:
            stub = link.stubs[path] = link.channel.unary_unary(path)
        try:
            reply: bytes = stub(request, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as call:
            raise _failure(self._address, call) from None
        return reply

    def upload(self, path: str, timeout: float | None, step_timeout: float | None) -> "_Upload":
        outbox = _Outbox()
        stub: Any = self._link().channel.stream_unary(path)
        call = stub.future(iter(outbox), timeout=timeout, metadata=self._metadata)
        return _Upload(self._address, call, outbox, step_timeout)

    def download(
        self, path: str, request: bytes, timeout: float | None, step_timeout: float | None
    ) -> "_Download":
        stub: Any = self._link().channel.unary_stream(path)
        call = stub(request, timeout=timeout, metadata=self._metadata)
        return _Download(self._address, call, step_timeout)

    def state(self) -> grpc.ChannelConnectivity:
        # grpcio's public way, subscribe(), keeps a thread inside gRPC for good. That hangs the
        # interpreter's exit, and makes gRPC skip its fork handlers, which crashes forked children.
        core = self._link().channel._channel  # type: ignore[attr-defined]
        code = core.check_connectivity_state(True)
        if _STATES[code] == grpc.ChannelConnectivity.CONNECTING:
            # Some releases of grpcio go on with a handshake only while a thread waits on them.
            core.watch_connectivity_state(code, time.time())
        return _STATES[code]

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        if self._direct:
            self._direct.close()
        if link := self._links.get(_fork.generation):
            link.channel.close()


class _Link:
    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        self.stubs: dict[str, Any] = {}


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
