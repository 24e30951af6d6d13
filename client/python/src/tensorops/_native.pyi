"""The C++ client, which only the Linux wheel has. Its source is in client/native.

Messages go in as Parts and come out as ReplyParts. Whatever waits releases the GIL, and ends with
the exception of a signal's handler.
"""

from collections.abc import Callable, Mapping, Sequence

from ._dtypes import Array, DType
from ._messages._wire import Parts, ReplyParts, TensorField
from ._transport._options import ChannelSettings

class Failure(Exception):
    """Its arguments are a status code's number, and a message and a reason as bytes."""

class Method: ...

def set_dtypes(by_number: Mapping[int, DType], /) -> None: ...

class Text:
    """Strings in one run of bytes, which a request takes in place of an array."""

    def __array__(self, dtype: object = None, copy: object = None) -> Array: ...

def pack_text(objects: Array, /) -> Text | None:
    """None unless each is `bytes`, or a `str` that UTF-8 can hold."""

def view_text(offsets: Array, text: Array, shape: Sequence[int], /) -> Text:
    """Strings in Arrow's form, of which number i is text[offsets[i] : offsets[i + 1]]."""

def describe(path: str, writes: bool, response: Sequence[TensorField], /) -> Method:
    """The result is never freed."""

class TimeLimits:
    def __init__(self, each_step: float, whole: float, /) -> None:
        """Seconds, which may be infinite."""

class Stream:
    """One thread at a time may take a step, and any may cancel."""

    def open_upload(self, first: Parts, /) -> None: ...
    def write(self, request: Parts, /) -> None: ...
    def finish(self, last: Parts, /) -> ReplyParts: ...
    def open_download(self, request: Parts, /) -> ReplyParts | None: ...
    def read(self) -> ReplyParts | None: ...
    def cancel(self) -> None: ...

class Connection:
    """It must not be used in a forked child, though it may be dropped there."""

    def __init__(
        self,
        addresses: Sequence[str],
        settings: ChannelSettings,
        max_attempts: int,
        shared_memory: str,
        /,
    ) -> None: ...
    def call(self, method: Method, request: Parts, limits: TimeLimits, /) -> ReplyParts: ...
    def start(self, method: Method, request: Parts, limits: TimeLimits, /) -> int:
        """Gives the call's number, for take_reply or forget."""

    def poll(self, call: int, /) -> bool:
        """Looks for the reply on this thread. True if it is worth looking again at once."""

    def ended_descriptor(self) -> int:
        """It is readable while take_ended has calls to give."""

    def take_ended(self) -> list[int]: ...
    def take_reply(self, ended_call: int, /) -> ReplyParts: ...
    def forget(self, call: int, /) -> None:
        """Cancels the call, unless it has ended."""

    def stream(self, method: Method, limits: TimeLimits, /) -> Stream: ...
    def run_command(
        self,
        arguments: list[bytes],
        log: Callable[[bytes], object],
        is_cancelled: Callable[[], bool],
        limits: TimeLimits,
        /,
    ) -> None:
        """Runs the command's `map load`, `map export` or `table load` on this connection."""

    def take_shortage(self) -> str:
        """Why calls have had no shared memory since it was last asked, or nothing."""

    def close(self) -> None:
        """Cancels what is in flight."""
