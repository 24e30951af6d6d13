"""The regions of shared memory through which a client passes its pipelines' tensors.

A region serves one call, and then that call's result for as long as any array of it lives. Its file
is unlinked as soon as the server has opened it. The server keeps it while we hold a flock, which
the kernel takes away if we die.
"""

import errno
import mmap
import os
import re
import secrets
import threading
import time
import warnings
import weakref

import numpy as np

from .._dtypes import Array
from .._errors import ResourceExhaustedError
from .._messages import _wire
from . import _fork
from ._channel import Channel

REGISTER = "/inference.GRPCInferenceService/SystemSharedMemoryRegister"
_NAME, _KEY, _BYTE_SIZE = 1, 2, 4

_DIRECTORY = "/dev/shm"
_SMALLEST_REGION = 64 << 10
_LARGEST_REGION = 1 << 30
# A caller who keeps more results than this gets the others through the socket.
_MAX_REGIONS = 32
_PAUSE_WHEN_FULL = 5.0


class Region:
    """The server frees a region once it is released or collected. Views keep the mapping alive."""

    def __init__(self, key: str, size: int) -> None:
        import fcntl  # Not every system has it.

        self.key = key
        self.path = _DIRECTORY + key
        self.size = size
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        owner = os.getpid()

        def release() -> None:
            # A forked child shares the lock, and so does the mapping.
            if os.getpid() == owner:
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

        self.release = weakref.finalize(self, release)
        self.release.atexit = False
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            # Without preallocation, a full /dev/shm would raise SIGBUS at the first write.
            os.posix_fallocate(descriptor, 0, size)
            self.memory = mmap.mmap(descriptor, size)
        except BaseException:
            os.unlink(self.path)
            raise
        self._readable = memoryview(self.memory).toreadonly()
        self._loan: weakref.ref[Array] | None = None

    def is_free(self) -> bool:
        return self._loan is None or self._loan() is None

    def lend(self) -> Array:
        """The region's bytes, read-only. It stays in use until every view of them is gone."""
        view = np.frombuffer(self._readable, np.uint8)
        self._loan = weakref.ref(view)
        return view


class Regions:
    """The regions that one client has registered with its one server. Thread-safe."""

    def __init__(self, prefix: str) -> None:
        if not isinstance(prefix, str) or not re.fullmatch(r"/[^/\0]+", prefix):
            raise ValueError(
                f"shared_memory is {prefix!r:.80}, but needs to be the server's "
                "--shared-memory-prefix, such as '/rank'"
            )
        self._prefix = prefix
        self._lock = threading.Lock()
        self._regions: list[Region] = []
        self._full_until = 0.0
        # The largest size that a call's outputs have needed.
        self.output_bytes = 0
        _ALL.add(self)

    def take(self, size: int) -> tuple[Region, Array] | None:
        """A free region of at least this size, and its loan."""
        with self._lock:
            for region in self._regions:
                if region.size >= size and region.is_free():
                    return region, region.lend()
        return None

    async def add(
        self, size: int, channel: Channel, timeout: float | None
    ) -> tuple[Region, Array] | None:
        """As take, with a new region. None if a limit or a full /dev/shm prevents one."""
        if size > _LARGEST_REGION or time.monotonic() < self._full_until:
            return None
        with self._lock:
            self._regions = [
                region for region in self._regions if region.size >= size or not region.is_free()
            ]
            if len(self._regions) >= _MAX_REGIONS:
                return None
        size = max(1 << (size - 1).bit_length(), _SMALLEST_REGION)
        try:
            region = Region(f"{self._prefix}-{secrets.token_hex(12)}", size)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            self._note_full(f"{_DIRECTORY} has no space for {size} bytes")
            return None
        try:
            key = region.key.encode()
            request = _wire.delimited(_NAME, key) + _wire.delimited(_KEY, key)
            await channel.call(REGISTER, request + _wire.unsigned(_BYTE_SIZE, size), timeout)
        except ResourceExhaustedError as error:
            self._note_full(str(error))
            return None
        finally:
            os.unlink(region.path)
        with self._lock:
            self._regions.append(region)
            return region, region.lend()

    def discard(self, region: Region) -> None:
        with self._lock:
            self._regions = [other for other in self._regions if other is not region]
        region.release()

    def discard_lost(self, region: Region) -> None:
        """Discards a region that the server has lost, and the others, which are likely lost too."""
        with self._lock:
            if region in self._regions:
                self._regions = []

    def close(self) -> None:
        for region in self._regions:
            self.discard(region)

    def _note_full(self, cause: str) -> None:
        self._full_until = time.monotonic() + _PAUSE_WHEN_FULL
        message = f"tensorops is using the socket in place of shared memory: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _leave_regions_to_the_parent() -> None:
    for pool in _ALL:
        pool._lock, pool._regions = threading.Lock(), []


def _leave_results_to_the_child() -> None:
    """A forked child's results share memory with ours, so those regions are never reused."""
    for pool in _ALL:
        with pool._lock:
            pool._regions = [region for region in pool._regions if region.is_free()]


_ALL: weakref.WeakSet[Regions] = weakref.WeakSet()
_fork.after_fork(in_child=_leave_regions_to_the_parent, in_parent=_leave_results_to_the_child)
