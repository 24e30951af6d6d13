"""A Connection on the C++ client."""

import asyncio
import math
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, TextIO, TypeVar

from grpc import StatusCode

from .._contract import Method
from .._errors import Error, error_from_status
from .._messages._reply import Reply
from .._messages._wire import Fields, ReplyParts, layout_of, split
from .._native_module import native as _native
from . import _fork
from ._connection import Limits, time_left
from ._options import ChannelSettings

T = TypeVar("T")

_CODES = {code.value[0]: code for code in StatusCode}
# That of the process in which the module's gRPC started its threads, which no fork inherits.
_started_in_generation: int | None = None


def is_usable() -> bool:
    return _native is not None and _started_in_generation in (None, _fork.generation)


class NativeConnection:
    def __init__(self, settings: ChannelSettings, blocks: bool) -> None:
        global _started_in_generation
        _started_in_generation = _fork.generation
        attempts = min(settings.max_attempts, 2**31 - 1)
        self._native = _native.Connection(
            settings.addresses, settings, attempts, settings.shared_memory or ""
        )
        self._shares_memory = bool(settings.shared_memory)
        self._blocks = blocks
        # For asyncio: the loop that watches for ended calls, and what waits for each call.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop_watching: weakref.finalize[..., NativeConnection] | None = None
        self._waiting: dict[int, asyncio.Future[None]] = {}

    async def call(self, method: Method, request: Fields, limits: Limits) -> Reply:
        arguments = _describe(method), split(method.request_type, request), _seconds(limits)
        try:
            if self._blocks:
                parts = self._native.call(*arguments)
            else:
                parts = await self._await_reply(self._native.start(*arguments))
        except _native.Failure as failure:
            raise _error(failure) from None
        if self._shares_memory and (cause := self._native.take_shortage()):
            message = f"tensorops is using the socket in place of shared memory: {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return Reply(method.response_type, parts)

    async def upload(self, method: Method, first: Fields, limits: Limits) -> "_Stream":
        stream = self._stream(method, limits)
        await stream.step(stream.native.open_upload, split(method.request_type, first))
        return stream

    async def download(
        self, method: Method, request: Fields, limits: Limits
    ) -> tuple["_Stream", Reply | None]:
        stream = self._stream(method, limits)
        parts = await stream.step(stream.native.open_download, split(method.request_type, request))
        return stream, parts and Reply(method.response_type, parts)

    async def run_command(self, arguments: list[str], log: TextIO | None, limits: Limits) -> None:
        def show(text: bytes) -> None:
            if log:
                print(text.decode(errors="replace"), end="", file=log, flush=True)

        if any("\0" in argument for argument in arguments):
            raise ValueError("a name or an option has a NUL character")
        words, cancelled = list(map(os.fsencode, arguments)), threading.Event()
        run = self._native.run_command
        await _wait(
            self._blocks, cancelled.set, run, words, show, cancelled.is_set, _seconds(limits)
        )

    async def close(self) -> None:
        self._native.close()
        if not self._waiting:
            self._watch_on(None)

    def _stream(self, method: Method, limits: Limits) -> "_Stream":
        return _Stream(
            method, self._native.stream(_describe(method), _seconds(limits)), self._blocks
        )

    async def _await_reply(self, call: int) -> ReplyParts:
        try:
            if (loop := asyncio.get_running_loop()) is not self._loop:
                self._watch_on(loop)
            ended = self._waiting[call] = loop.create_future()
            # A short call ends sooner than two threads could be woken. Other tasks run meanwhile.
            await asyncio.sleep(0)
            while not ended.done() and self._native.poll(call):
                await asyncio.sleep(0)
            if not ended.done():
                _wake(self._native, self._waiting)
            await ended
        except BaseException:
            self._waiting.pop(call, None)
            self._native.forget(call)
            raise
        return self._native.take_reply(call)

    def _watch_on(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if self._stop_watching:
            self._stop_watching()
        self._loop = loop
        if loop is not None:
            # The loop must not keep a dropped client connected, nor watch a closed descriptor.
            loop.add_reader(self._native.ended_descriptor(), _wake, self._native, self._waiting)
            self._stop_watching = weakref.finalize(self, _unwatch, loop, self._native, os.getpid())
            self._stop_watching.atexit = False


def _wake(native: "_native.Connection", waiting: dict[int, "asyncio.Future[None]"]) -> None:
    for call in native.take_ended():
        if (ended := waiting.pop(call, None)) and not ended.done():
            ended.set_result(None)


def _unwatch(loop: asyncio.AbstractEventLoop, native: "_native.Connection", owner: int) -> None:
    # A forked child shares the loop's set of watched descriptors with its parent.
    if os.getpid() == owner and not loop.is_closed():
        loop.call_soon_threadsafe(lambda: loop.remove_reader(native.ended_descriptor()))


class _Stream:
    def __init__(self, method: Method, native: "_native.Stream", blocks: bool) -> None:
        self.native = native
        self._method = method
        self._blocks = blocks

    async def step(self, work: Callable[..., T], *arguments: Any) -> T:
        return await _wait(self._blocks, self.cancel, work, *arguments)

    async def write(self, request: Fields) -> None:
        await self.step(self.native.write, split(self._method.request_type, request))

    async def finish(self, last: Fields) -> Reply:
        parts = await self.step(self.native.finish, split(self._method.request_type, last))
        return Reply(self._method.response_type, parts)

    async def read(self) -> Reply | None:
        parts = await self.step(self.native.read)
        return parts and Reply(self._method.response_type, parts)

    def cancel(self) -> None:
        self.native.cancel()


async def _wait(
    blocks: bool, cancel: Callable[[], None], work: Callable[..., T], *arguments: Any
) -> T:
    """Runs native work that blocks, and cancels it if the task is cancelled."""
    try:
        return work(*arguments) if blocks else await asyncio.to_thread(work, *arguments)
    except _native.Failure as failure:
        raise _error(failure) from None
    except BaseException:
        cancel()
        raise


@cache
def _describe(method: Method) -> "_native.Method":
    return _native.describe(
        method.path, method.writes, layout_of(method.response_type).tensor_fields
    )


def _seconds(limits: Limits) -> "_native.TimeLimits":
    return _native.TimeLimits(limits.timeout or math.inf, time_left(limits.deadline))


def _error(failure: Exception) -> Error:
    code, message, reason = failure.args
    text, name = message.decode(errors="replace"), reason.decode(errors="replace")
    return error_from_status(_CODES.get(code, StatusCode.UNKNOWN), text, name or None)
