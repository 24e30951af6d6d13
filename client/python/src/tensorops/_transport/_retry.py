"""When a failed call is sent again. client/cpp/retry.cc has the same rules."""

import random
from collections.abc import Iterator

from .._errors import Error, UnavailableError

_FIRST_PAUSE = 0.025
_PAUSE_GROWTH = 3
_PAUSE_LIMIT = 2.0

# Its own generator leaves a seeded program's sequence alone, and differs between forked workers.
_JITTER = random.SystemRandom()


def is_safe_to_repeat(error: Error, *, writes: bool) -> bool:
    # Even an insert is unsafe to repeat blindly: it could undo what another caller wrote since.
    return isinstance(error, UnavailableError) and (not writes or error.reason == "OVERLOADED")


def pauses(max_attempts: int) -> Iterator[float]:
    """The seconds between attempts, with jitter to spread out callers refused together."""
    longest = _FIRST_PAUSE
    for _ in range(max_attempts - 1):
        yield longest * _JITTER.uniform(0.5, 1.0)
        longest = min(longest * _PAUSE_GROWTH, _PAUSE_LIMIT)
