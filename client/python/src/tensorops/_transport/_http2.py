"""One unary gRPC call at a time over a plain socket.

grpcio takes longer over an empty call than a server does over a model's features, and copies a
reply three times. This is the little of HTTP/2 (RFC 9113) and of its header coding (RFC 7541) that
a lone call to a tensorops server needs. A peer that needs more is left to grpcio.
"""

import os
import select
import socket
import struct
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from ._options import ANSWER_TIMEOUT, PING_INTERVAL

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM = _ACK = 1
_END_HEADERS, _PADDED, _PRIORITY = 4, 8, 32
_TABLE_SIZE, _ENABLE_PUSH, _WINDOW_SIZE, _FRAME_SIZE = 1, 2, 4, 5
_DEFAULT_WINDOW, _DEFAULT_FRAME = 65_535, 16_384
_LARGEST_WINDOW, _LARGEST_FRAME, _LAST_STREAM = 2**31 - 1, 2**24 - 1, 2**31 - 1
_REFUSED_STREAM = 7

# The length and the type share a word.
_FRAME_HEADER = struct.Struct(">IBI")
_SETTING = struct.Struct(">HI")
# Whether a message is compressed, and its length.
_MESSAGE_PREFIX = struct.Struct(">BI")
# Of the headers that have a number in every connection.
_FIXED_HEADERS = 61
_READ_BYTES = 32 << 10
# Sleeping and being woken costs each side some tens of microseconds, so a shorter wait than this
# is spent awake.
_SHORT_WAIT = 300e-6


class ForeignPeerError(Exception):
    """The peer, perhaps a proxy, uses more of the protocol than is here."""


class RefusedError(ConnectionError):
    """The server has not run the call, and will not on this connection."""


class ResetError(Exception):
    """The server has cancelled the call, with this HTTP/2 error code."""


class ExpiredError(Exception):
    """The call's deadline has passed."""


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME_HEADER.pack(len(payload) << 8 | kind, flags, stream) + payload


# With no table of earlier headers, each block of them can be read alone.
_OUR_SETTINGS = {
    _TABLE_SIZE: 0,
    _ENABLE_PUSH: 0,
    _WINDOW_SIZE: _LARGEST_WINDOW,
    _FRAME_SIZE: _LARGEST_FRAME,
}
_GREETING = (
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    + _frame(_SETTINGS, 0, 0, b"".join(_SETTING.pack(*each) for each in _OUR_SETTINGS.items()))
    + _frame(_WINDOW_UPDATE, 0, 0, (_LARGEST_WINDOW - _DEFAULT_WINDOW).to_bytes(4))
)


class Connection:
    """For one thread at a time. After any exception it is good only for closing.

    Deadlines are on the clock of time.monotonic(). A lost or silent server gives OSError.
    """

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        connected.setblocking(False)
        self._poller = select.poll()
        self._poller.register(connected, select.POLLIN)
        self._received = b""
        self._position = 0
        self._deadline = 0.0
        # Whether the last reply began after a short wait, and whether its last part came after one.
        self._began_soon = self._flowed = False
        self._may_spin = self._awaits_reply_awake = False
        self._soon = 0.0
        self._greeted = False
        self._ending = False
        self._stream = -1
        self._unacknowledged = 0
        # What the server allows.
        self._frame_bytes = _DEFAULT_FRAME
        self._window = self._first_stream_window = self._stream_window = _DEFAULT_WINDOW
        # The call's reply, as far as it has come.
        self._prefix = b""
        self._reply: Any = None
        self._missing = 0
        self._trailers: Mapping[str, str] | None = None

    def greet(self, deadline: float) -> None:
        self._deadline = deadline
        self._send(_GREETING)
        while not self._greeted:
            self._take_frame()

    def is_usable(self, deadline: float) -> bool:
        """Deals with whatever has come since the last call."""
        self._deadline = deadline
        try:
            while self._position < len(self._received) or self._poller.poll(0):
                self._take_frame()
        except (OSError, ExpiredError, ForeignPeerError):
            return False
        return not self._ending and self._stream < _LAST_STREAM

    def call(
        self, headers: bytes, request: bytes, deadline: float, *, may_spin: bool = False
    ) -> tuple[Any, Mapping[str, str]]:
        """The reply, as `bytes` or a read-only memoryview, or None; and the trailers."""
        self._deadline = deadline
        self._may_spin = may_spin
        self._awaits_reply_awake = may_spin and self._began_soon
        self._soon = time.monotonic() + _SHORT_WAIT
        self._stream += 2
        self._stream_window = self._first_stream_window
        self._trailers = None
        self._prefix = b""
        opening = _frame(_HEADERS, _END_HEADERS, self._stream, headers)
        prefix = _MESSAGE_PREFIX.pack(0, len(request))
        size = len(prefix) + len(request)
        if size <= min(self._window, self._stream_window, self._frame_bytes):
            self._send(opening + self._open_data(size, _END_STREAM) + prefix, request)
        else:
            self._send(opening)
            self._send_in_parts(memoryview(prefix + request))
        while self._trailers is None:
            self._take_frame()
        reply, self._reply = self._reply, None
        if self._missing:
            self._ending = True
            return None, self._trailers
        return reply.toreadonly() if isinstance(reply, memoryview) else reply, self._trailers

    def _open_data(self, size: int, flags: int) -> bytes:
        self._window -= size
        self._stream_window -= size
        return _FRAME_HEADER.pack(size << 8 | _DATA, flags, self._stream)

    def _send_in_parts(self, unsent: memoryview) -> None:
        while unsent and self._trailers is None:
            size = min(len(unsent), self._window, self._stream_window, self._frame_bytes)
            if size <= 0:
                self._take_frame()
                continue
            part, unsent = unsent[:size], unsent[size:]
            self._send(self._open_data(size, 0 if unsent else _END_STREAM), part)
        # A server may refuse a call without reading it, which leaves the stream half open.
        self._ending |= bool(unsent)

    def _take_frame(self) -> None:
        word, flags, stream = _FRAME_HEADER.unpack(self._take(_FRAME_HEADER.size))
        size, kind = word >> 8, word & 0xFF
        if not self._greeted and kind != _SETTINGS:
            raise ForeignPeerError
        ours = stream == self._stream and self._trailers is None
        if kind == _DATA:
            if not ours or flags & (_PADDED | _END_STREAM):
                raise ForeignPeerError
            self._take_data(size)
        elif kind == _HEADERS:
            if not ours or flags & (_END_HEADERS | _PADDED | _PRIORITY) != _END_HEADERS:
                raise ForeignPeerError
            headers = decode_headers(self._take(size))
            if flags & _END_STREAM:
                self._trailers = headers
        else:
            self._obey(kind, flags, stream, self._take(size))

    def _obey(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        number = int.from_bytes(payload[:4]) & 0x7FFF_FFFF
        in_call = self._stream > 0 and self._trailers is None
        if kind == _WINDOW_UPDATE and stream == 0:
            self._window += number
        elif kind == _WINDOW_UPDATE and stream == self._stream:
            self._stream_window += number
        elif kind == _PING and not flags & _ACK:
            self._send(_frame(_PING, _ACK, 0, payload))
        elif kind == _SETTINGS and not flags & _ACK:
            self._take_settings(payload)
        elif kind == _GOAWAY:
            self._ending = True
            if in_call and number < self._stream:
                raise RefusedError("the server is closing the connection")
        elif kind == _RESET and in_call and stream == self._stream:
            if number == _REFUSED_STREAM:
                raise RefusedError("the server refused the stream")
            raise ResetError(number)

    def _take_settings(self, payload: bytes) -> None:
        if len(payload) % _SETTING.size:
            raise ForeignPeerError
        settings = dict(_SETTING.iter_unpack(payload))
        window = settings.get(_WINDOW_SIZE, self._first_stream_window)
        self._stream_window += window - self._first_stream_window
        self._first_stream_window = window
        self._frame_bytes = min(settings.get(_FRAME_SIZE, self._frame_bytes), _LARGEST_FRAME)
        self._greeted = True
        self._send(_frame(_SETTINGS, _ACK, 0))

    def _take_data(self, size: int) -> None:
        self._unacknowledged += size
        if self._reply is None:
            part = self._take(min(size, _MESSAGE_PREFIX.size - len(self._prefix)))
            self._prefix += part
            size -= len(part)
            if len(self._prefix) < _MESSAGE_PREFIX.size:
                return
            compressed, self._missing = _MESSAGE_PREFIX.unpack(self._prefix)
            if compressed:
                raise ForeignPeerError
            if size == self._missing <= _READ_BYTES:
                self._reply, size, self._missing = self._take(size), 0, 0
            else:
                self._reply = np.empty(self._missing, np.uint8).data
        if size > self._missing:
            raise ForeignPeerError
        if size:
            self._take_into(self._reply[-self._missing :][:size])
            self._missing -= size
        if self._unacknowledged > _LARGEST_WINDOW // 2:
            self._send(_frame(_WINDOW_UPDATE, 0, 0, self._unacknowledged.to_bytes(4)))
            self._unacknowledged = 0

    def _take(self, size: int) -> bytes:
        while (end := self._position + size) > len(self._received):
            self._await_bytes()
            if not (more := self.socket.recv(_READ_BYTES)):
                raise ConnectionResetError("the server closed the connection")
            self._received = self._received[self._position :] + more
            self._position = 0
        self._position = end
        return self._received[end - size : end]

    def _take_into(self, target: memoryview) -> None:
        filled = min(len(target), len(self._received) - self._position)
        target[:filled] = self._take(filled)
        while filled < len(target):
            self._await_bytes()
            if not (size := self.socket.recv_into(target[filled:])):
                raise ConnectionResetError("the server closed the connection")
            filled += size

    def _send(self, first: bytes, second: bytes | memoryview = b"") -> None:
        pieces: list[bytes | memoryview] = [first, second]
        unsent = len(first) + len(second)
        while True:
            try:
                sent = self.socket.sendmsg(pieces, (), socket.MSG_NOSIGNAL)
            except BlockingIOError:
                sent = 0
            if not (unsent := unsent - sent):
                return
            beyond_first = max(sent - len(pieces[0]), 0)
            pieces = [pieces[0][sent:], memoryview(pieces[1])[beyond_first:]]
            writable = select.poll()
            writable.register(self.socket, select.POLLOUT)
            if not self._wait(writable, PING_INTERVAL + ANSWER_TIMEOUT):
                raise TimeoutError("the server has stopped reading")

    def _await_bytes(self) -> None:
        if not self._prefix:
            if not (self._awaits_reply_awake and self._spin_for_bytes(self._soon)):
                self._sleep_until_bytes()
            self._began_soon = time.monotonic() < self._soon
            return
        soon = time.monotonic() + _SHORT_WAIT
        if not (self._may_spin and self._flowed and self._spin_for_bytes(soon)):
            self._sleep_until_bytes()
        self._flowed = time.monotonic() < soon

    def _spin_for_bytes(self, until: float) -> bool:
        until = min(until, self._deadline)
        while time.monotonic() < until:
            if self._poller.poll(0):
                return True
            os.sched_yield()
        return False

    def _sleep_until_bytes(self) -> None:
        if self._wait(self._poller, PING_INTERVAL if self._greeted else ANSWER_TIMEOUT):
            return
        # A frozen server's kernel keeps its connections open, so only a ping can tell.
        if self._greeted:
            self._send(_frame(_PING, 0, 0, bytes(8)))
            if self._wait(self._poller, ANSWER_TIMEOUT):
                return
        raise TimeoutError("the server has stopped answering")

    def _wait(self, poller: Any, patience: float) -> bool:
        left = self._deadline - time.monotonic()
        if left > 0 and poller.poll(1000 * min(left, patience)):
            return True
        if left <= patience:
            raise ExpiredError
        return False


def encode_header(name: str, value: str) -> bytes:
    return b"\0" + _encode_text(name) + _encode_text(value)


def _encode_text(text: str) -> bytes:
    data = text.encode()
    if (rest := len(data) - 0x7F) < 0:
        return bytes([len(data)]) + data
    length = bytearray([0x7F])
    while rest > 0x7F:
        length.append(rest & 0x7F | 0x80)
        rest >>= 7
    return bytes([*length, rest]) + data


@lru_cache(16)
def decode_headers(block: bytes) -> Mapping[str, str]:
    """Those whose names are spelled out, as all of gRPC's and ours are."""
    rest = iter(block)

    def number(byte: int, mask: int) -> int:
        value, shift, more = byte & mask, 0, byte & mask == mask
        while more:
            byte = next(rest)
            value, shift, more = value + ((byte & 0x7F) << shift), shift + 7, byte > 0x7F
        return value

    def text() -> str:
        # The top bit stands for Huffman's coding, which gRPC's servers use only for binary values.
        if (byte := next(rest)) > 0x7F:
            raise ForeignPeerError
        return bytes([next(rest) for _ in range(number(byte, 0x7F))]).decode("latin-1")

    headers = {}
    try:
        for byte in rest:
            if byte >> 5 == 1:  # The table's size.
                number(byte, 0x1F)
                continue
            is_whole = byte > 0x7F
            index = number(byte, 0x7F if is_whole else 0x3F if byte > 0x3F else 0x0F)
            if index > _FIXED_HEADERS:
                raise ForeignPeerError
            if not is_whole:
                name = "" if index else text()
                headers[name] = text()
    except StopIteration:
        raise ForeignPeerError from None
    return headers
