"""Sends a call to a server, with load balancing, time limits and retries."""

import itertools
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self, TypeVar

import grpc
import numpy as np

from .._contract import Method
from .._errors import DeadlineExceededError, Error
from .._messages import _reply, _wire
from . import _retry
from ._channel import Channel, Download, Upload
from ._options import ChannelSettings
from ._shared_memory import Regions

T = TypeVar("T")

# How often a call polls while all its servers are still connecting.
_CONNECT_POLL_INTERVAL = 0.002
_CONNECTING = (grpc.ChannelConnectivity.IDLE, grpc.ChannelConnectivity.CONNECTING)
_READY = grpc.ChannelConnectivity.READY

# grpcio overflows on timeouts of centuries.
_LONGEST_TIMEOUT = 1e9

# Freeing a block of 32 MiB or more does not raise the mmap threshold of glibc's malloc.
_MAX_MMAP_THRESHOLD = 31 << 20


class _Servers:
    """The channels, and any regions of shared memory, that a client and its copies share."""

    def __init__(self, channels: list[Channel], regions: Regions | None) -> None:
        self.regions = regions
        self._channels = channels
        self._call_counter = itertools.count()
        self._closed = False

    async def pick(self, deadline: float) -> Channel:
        """The next connected server. Waits for one while any is still trying.

        A write gets one attempt, which must not be spent on a server that turns out to be down.
        """
        if self._closed:
            raise ValueError("the client is closed")
        if len(self._channels) == 1:
            return self._channels[0]
        while True:
            states = {channel: channel.state() for channel in self._channels}
            ready = [channel for channel in states if states[channel] == _READY]
            connecting = any(state in _CONNECTING for state in states.values())
            if ready or not connecting or time.monotonic() >= deadline:
                candidates = ready or self._channels
                return candidates[next(self._call_counter) % len(candidates)]
            await self._channels[0].sleep(_CONNECT_POLL_INTERVAL)

    async def close(self) -> None:
        self._closed = True
        if self.regions:
            self.regions.close()
        for channel in self._channels:
            await channel.close()


@dataclass(frozen=True)
class Transport:
    """Servers, and the limits on calls to them. Copies with other limits share the servers."""

    servers: _Servers
    max_attempts: int
    timeout: float | None
    # On the clock of time.monotonic().
    deadline: float = math.inf
    # What _pipeline_calls has learnt of each pipeline, by its name, or by its name and version.
    # Copies share it.
    pipeline_inputs: dict[str | tuple[str, int], Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.max_attempts < 1:
            raise ValueError(f"max_attempts is {self.max_attempts}, but needs to be at least 1")
        if self.timeout is not None and not 0 < self.timeout <= _LONGEST_TIMEOUT:
            raise ValueError(
                f"timeout is {self.timeout}, but needs to be positive seconds, or None for no limit"
            )

    @classmethod
    def create(
        cls,
        make_channel: Callable[[str, ChannelSettings], Channel],
        addresses: str | Sequence[str],
        settings: ChannelSettings,
        timeout: float | None,
        max_attempts: int,
        shared_memory: str | None = None,
    ) -> Self:
        addresses = [addresses] if isinstance(addresses, str) else addresses
        if not addresses or not all(addresses):
            raise ValueError("addresses needs at least one HOST:PORT or unix:PATH, and none empty")
        regions = None if shared_memory is None else Regions(shared_memory)
        if regions and len(addresses) > 1:
            raise ValueError(f"shared_memory needs one address, but there are {len(addresses)}")
        for address in addresses:
            settings.check_token_is_private(address)
        if len(set(addresses)) > 1:
            settings.require_shared_store()
        channels = [make_channel(address, settings) for address in addresses]
        return cls(_Servers(channels, regions), max_attempts, timeout)

    def with_timeout(self, timeout: float | None) -> Self:
        return replace(self, timeout=timeout)

    def with_deadline(self, deadline: float) -> Self:
        return replace(self, deadline=min(deadline, self.deadline))

    async def call(self, method: Method, fields: _wire.Fields) -> _reply.Reply:
        request = _wire.encode(method.request_type, fields)
        return _reply.decode(method.response_type, await self.send(method, request))

    async def send(self, method: Method, request: bytes) -> bytes:
        """As call, with both messages encoded."""

        async def send_on(channel: Channel, deadline: float) -> bytes:
            return await channel.call(method.path, request, time_left(deadline))

        reply = await self.attempt(send_on, writes=method.writes)
        _keep_freed_memory((len(request) + len(reply)).bit_length())
        return reply

    async def upload(self, method: Method, request: bytes) -> Upload:
        """Opens the stream and sends its first message, which must change nothing."""

        async def open_on(channel: Channel, _: float) -> Upload:
            stream = channel.upload(method.path, time_left(self.deadline), self.timeout)
            await _or_cancel(stream, stream.write(request))
            return stream

        return await self.attempt(open_on, writes=False)

    async def download(self, method: Method, request: bytes) -> tuple[Download, bytes | None]:
        """Opens the stream and reads its first message."""

        async def open_on(channel: Channel, _: float) -> tuple[Download, bytes | None]:
            stream = channel.download(method.path, request, time_left(self.deadline), self.timeout)
            return stream, await _or_cancel(stream, stream.read())

        return await self.attempt(open_on, writes=method.writes)

    async def attempt(self, send: Callable[[Channel, float], Awaitable[T]], *, writes: bool) -> T:
        """Calls `send` with a server and the call's deadline, and retries while that is safe."""
        deadline = min(self.deadline, time.monotonic() + (self.timeout or math.inf))
        pauses = _retry.pauses(self.max_attempts)
        while True:
            channel = await self.servers.pick(deadline)
            try:
                return await send(channel, deadline)
            except Error as error:
                if not _retry.is_safe_to_repeat(error, writes=writes):
                    raise
                pause = next(pauses, math.inf)
                # The last failure is more useful than the timeout that waiting would end in.
                if time.monotonic() + pause >= deadline:
                    raise
            await channel.sleep(pause)


@cache
def _keep_freed_memory(size_bits: int) -> None:
    """Lets calls of under 2**size_bits bytes reuse their memory, at no cost but the first time.

    glibc hands free memory back to the kernel once it has twice the largest block freed so far.
    grpcio holds three copies of a reply, so each call would fault all of them in again, which
    triples its CPU time. Freeing one larger block, never touched, raises that mark.
    """
    np.empty(min(2 << size_bits, _MAX_MMAP_THRESHOLD), np.uint8)


def time_left(deadline: float) -> float | None:
    left = deadline - time.monotonic()
    # gRPC rounds a deadline up, and so could send a write whose time has run out.
    if left <= 0:
        message = "the deadline passed before the call could be sent"
        raise DeadlineExceededError(message, grpc.StatusCode.DEADLINE_EXCEEDED)
    return None if left > _LONGEST_TIMEOUT else left


async def _or_cancel(stream: Upload | Download, step: Awaitable[T]) -> T:
    try:
        return await step
    except BaseException:
        stream.cancel()
        raise
