"""Unary calls that go around grpcio, each on a connection of its own, with the same outcomes."""

import contextlib
import ipaddress
import math
import os
import select
import socket
import threading
import time
import urllib.parse
import weakref
from collections.abc import Mapping
from typing import Self

from grpc import StatusCode

from .._errors import Error, error_from_status
from . import _fork
from ._address import proxy_variable
from ._http2 import (
    Connection,
    ExpiredError,
    ForeignPeerError,
    RefusedError,
    ResetError,
    encode_header,
)
from ._options import ANSWER_TIMEOUT, ChannelSettings

# A server that is stopping waits for an answer from each connection, so idle ones are looked after.
_TENDING_INTERVAL = 0.1
_LONGEST_IDLE = 60.0
# The headers must fit the smallest frame.
_LONGEST_METADATA = 4096
_TIMEOUT_NAME = encode_header("grpc-timeout", "")[:-1]

_CODES = {str(code.value[0]): code for code in StatusCode}
_CODES_OF_RESETS = {8: StatusCode.CANCELLED, 11: StatusCode.RESOURCE_EXHAUSTED}


class DirectCalls:
    """The connections to one server. Thread-safe, and it starts afresh in a forked child."""

    def __init__(self, address: str, target: str | tuple[str, int], settings: ChannelSettings):
        self._address = address
        self._target = target
        self._metadata = settings.metadata
        self._headers: dict[str, bytes] = {}
        # Whether a call has succeeded, which shows that the peer can be understood.
        self.has_answered = False
        self._closed = False
        self._lock = threading.Lock()
        # Each with the time of its last call. A thread tends them while there are any.
        self._connections: dict[Connection, float] = {}
        self._tended = False
        # The latest used is last. Whoever takes one from here has it alone.
        self._idle: list[Connection] = []
        _ALL.add(self)

    @classmethod
    def create(cls, address: str, settings: ChannelSettings) -> Self | None:
        """None where grpcio has more to do: TLS, a proxy, or a name that may be many servers."""
        metadata_bytes = sum(len(value) for _, value in settings.metadata)
        if settings.credentials or metadata_bytes > _LONGEST_METADATA or not _HAS_SOCKET_CALLS:
            return None
        if address.startswith("unix:") and not set(address) & set("%?#"):
            return cls(address, address.removeprefix("unix:").removeprefix("//"), settings)
        host, _, port = address.rpartition(":")
        bare = host.removeprefix("[").removesuffix("]")
        try:
            if host != "localhost":
                ipaddress.ip_address(bare)
        except ValueError:
            return None
        is_proxied = proxy_variable(address)
        if is_proxied or ":" in bare == host or not port.isdecimal() or int(port) > 0xFFFF:
            return None
        return cls(address, (bare, int(port)), settings)

    def call(self, path: str, request: bytes, timeout: float | None) -> bytes:
        """Raises Error, or ForeignPeerError, after which the call may have run."""
        deadline = time.monotonic() + (timeout or math.inf)
        headers = self._headers.get(path) or self._make_headers(path)
        if timeout:
            headers += _encode_timeout(timeout)
        try:
            try:
                reply, trailers = self._exchange(headers, request, deadline)
            except RefusedError:
                reply, trailers = self._exchange(headers, request, deadline, afresh=True)
        except (OSError, ExpiredError, ResetError) as cause:
            raise self._failure(cause, deadline) from None
        status = trailers.get("grpc-status", "")
        if status == "0" and reply is not None:
            self.has_answered = True
            return reply
        if status == "0" or status not in _CODES:
            raise ForeignPeerError
        message = urllib.parse.unquote(trailers.get("grpc-message", ""))
        raise error_from_status(self._address, _CODES[status], message, trailers.items())

    def close(self) -> None:
        """Cancels the calls in flight."""
        self._closed = True
        for connection in self._connections.copy():
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)
        self._tend(least_idle=0)

    def _make_headers(self, path: str) -> bytes:
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":path": path,
            ":authority": "localhost" if isinstance(self._target, str) else self._address,
            "content-type": "application/grpc",
            "te": "trailers",
            **dict(self._metadata),
        }
        self._headers[path] = b"".join(encode_header(*each) for each in headers.items())
        return self._headers[path]

    def _exchange(
        self, headers: bytes, request: bytes, deadline: float, *, afresh: bool = False
    ) -> tuple[bytes | None, Mapping[str, str]]:
        connection = (None if afresh else self._take_idle(deadline)) or self._connect(deadline)
        try:
            # With more connections there are other callers, who need the interpreter.
            is_alone = len(self._connections) == 1
            outcome = connection.call(headers, request, deadline, may_spin=is_alone)
        except BaseException:
            # This also cancels the call.
            self._drop(connection)
            raise
        self._connections[connection] = time.monotonic()
        self._idle.append(connection)
        return outcome

    def _take_idle(self, deadline: float) -> Connection | None:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if connection.is_usable(deadline):
                return connection
            self._drop(connection)

    def _connect(self, deadline: float) -> Connection:
        if (left := deadline - time.monotonic()) <= 0:
            raise ExpiredError
        try:
            with contextlib.ExitStack() as on_failure:
                if isinstance(self._target, str):
                    opened = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                    opened.settimeout(min(left, ANSWER_TIMEOUT))
                    opened.connect(self._target)
                else:
                    opened = socket.create_connection(self._target, min(left, ANSWER_TIMEOUT))
                    on_failure.enter_context(opened)
                    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection = Connection(opened)
                connection.greet(deadline)
                on_failure.pop_all()
        except OSError as cause:
            raise ConnectionError(f"failed to connect: {cause.strerror or cause}") from None
        with self._lock:
            self._connections[connection] = time.monotonic()
            if not self._tended:
                threading.Thread(target=self._keep_tending, name="tensorops", daemon=True).start()
                self._tended = True
        return connection

    def _drop(self, connection: Connection) -> None:
        self._connections.pop(connection, None)
        connection.socket.close()

    def _failure(self, cause: Exception, deadline: float) -> Error:
        if self._closed:
            code, message = StatusCode.CANCELLED, "the client was closed"
        elif isinstance(cause, ExpiredError) or time.monotonic() >= deadline:
            code, message = StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"
        elif isinstance(cause, OSError):
            code, message = StatusCode.UNAVAILABLE, str(cause.strerror or cause)
        else:
            code = _CODES_OF_RESETS.get(cause.args[0], StatusCode.INTERNAL)
            message = f"the server reset the stream, with the HTTP/2 error {cause}"
        return error_from_status(self._address, code, message, None)

    def _keep_tending(self) -> None:
        while True:
            time.sleep(_TENDING_INTERVAL)
            self._tend(least_idle=_TENDING_INTERVAL)
            with self._lock:
                if not self._connections:
                    self._tended = False
                    return

    def _tend(self, least_idle: float) -> None:
        for connection, last_use in self._connections.copy().items():
            now = time.monotonic()
            if now - last_use < least_idle:
                continue
            try:
                self._idle.remove(connection)
            except ValueError:
                continue
            is_wanted = now - last_use < _LONGEST_IDLE and not self._closed
            if is_wanted and connection.is_usable(now + ANSWER_TIMEOUT):
                self._idle.insert(0, connection)
            else:
                self._drop(connection)

    def _forget_connections(self) -> None:
        for connection in self._connections:
            connection.socket.close()
        self._lock, self._connections, self._idle, self._tended = threading.Lock(), {}, [], False


def _encode_timeout(seconds: float) -> bytes:
    """In eight digits, rounded up."""
    if seconds < 99:
        return b"%b\x09%08du" % (_TIMEOUT_NAME, seconds * 1e6 + 1)
    if seconds < 99_999:
        return b"%b\x09%08dm" % (_TIMEOUT_NAME, seconds * 1e3 + 1)
    return b"%b\x09%08dM" % (_TIMEOUT_NAME, seconds / 60 + 1)


def _start_afresh() -> None:
    for calls in _ALL:
        calls._forget_connections()


_HAS_SOCKET_CALLS = (
    hasattr(select, "poll") and hasattr(socket, "MSG_NOSIGNAL") and hasattr(os, "sched_yield")
)
_ALL: weakref.WeakSet[DirectCalls] = weakref.WeakSet()
_fork.after_fork(in_child=_start_afresh)
