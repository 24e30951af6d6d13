"""Keeps a forked child from hanging in grpcio, whose threads stay behind in the parent."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import grpc

from .._contract import HEALTH_CHECK

_TRIAL_TIMEOUT = 1.0
_TRIAL_JOIN_TIMEOUT = 3.0

# How many forks lie between this process and the one that imported the package.
generation = 0
# grpc.aio has a thread while any of these is open, and no build of grpcio survives a fork then.
open_async_channels: weakref.WeakSet[Any] = weakref.WeakSet()

_in_doubt = False
_broken = False


def _on_fork() -> None:
    global generation, _in_doubt, _broken
    generation += 1
    _in_doubt = True
    _broken = _broken or bool(open_async_channels)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_on_fork)


def require_grpc(open_channel: Callable[[], grpc.Channel]) -> None:
    """Call it before opening a channel. Raises RuntimeError if a fork has broken grpcio.

    Some builds of it survive a fork, and others then ignore timeouts. Only a trial can tell.
    """
    global _in_doubt, _broken
    if _in_doubt and not _broken:
        trial = threading.Thread(target=_try_a_call, args=[open_channel], daemon=True)
        trial.start()
        trial.join(_TRIAL_JOIN_TIMEOUT)
        _in_doubt, _broken = False, trial.is_alive()
    if _broken:
        raise RuntimeError(
            "this call needs grpcio, which does not work in a process that was forked after its "
            "parent had used it; start workers by 'spawn' or 'forkserver', as in "
            "DataLoader(multiprocessing_context='spawn'), or make no call before the fork"
        )


def _try_a_call(open_channel: Callable[[], grpc.Channel]) -> None:
    with open_channel() as channel, contextlib.suppress(grpc.RpcError):
        stub: Any = channel.unary_unary(HEALTH_CHECK.path)
        stub(b"", timeout=_TRIAL_TIMEOUT)
