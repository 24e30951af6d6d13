"""Calls the pipeline from several threads, and notes whose outputs each reply had."""

import itertools
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import tensorops
from movielens import Batch

CALLERS = 4
MIXED = "mixed"
FAILED = "failed"


def same_bytes(served: Batch, expected: Batch) -> bool:
    def contents(outputs: Batch) -> dict[str, object]:
        return {name: (each.dtype, each.shape, each.tobytes()) for name, each in outputs.items()}

    return contents(served) == contents(expected)


class Traffic:
    """Runs for the length of a `with` block, and then `replies` has its counts.

    Each request comes with the outputs that each model has for it, by the model's name.
    """

    def __init__(
        self, address: str, name: str, requests: Sequence[tuple[Batch, Mapping[str, Batch]]]
    ) -> None:
        # Retries would hide failures.
        self._client = tensorops.Client(address, max_attempts=1)
        self._name = name
        self._requests = requests
        self._pool = ThreadPoolExecutor(CALLERS)
        self._stopping = threading.Event()
        self._replied = threading.Condition()
        self._seen: Counter[tuple[int, str]] = Counter()
        self._models: dict[int, str] = {}

    def __enter__(self) -> Self:
        self._callers = [self._pool.submit(self._call_until_stopped) for _ in range(CALLERS)]
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        with self._client, self._pool:
            for caller in self._callers:
                caller.result()

    @property
    def replies(self) -> Counter[str]:
        """By model. A reply is MIXED unless it is wholly that of the version which it names."""
        counts: Counter[str] = Counter()
        for (version, model), count in self._seen.items():
            counts[model if model in (FAILED, self._models.get(version)) else MIXED] += count
        return counts

    def expect(self, version: int, model: str, count: int = 20) -> None:
        """Says whose `version` is, and returns once it has given `count` more replies."""
        self._models[version] = model
        with self._replied:
            goal = self._seen[version, model] + count
            if not self._replied.wait_for(lambda: self._seen[version, model] >= goal, timeout=60):
                raise SystemExit(f"Version {version} is not answering; the replies: {self._seen}")

    def _call_until_stopped(self) -> None:
        for batch, answers in itertools.cycle(self._requests):
            if self._stopping.is_set():
                return
            try:
                reply = self._client.run_pipeline(self._name, batch)
                matches = (name for name in answers if same_bytes(reply.outputs, answers[name]))
                seen = reply.version, next(matches, MIXED)
            except tensorops.Error:
                seen = 0, FAILED
            with self._replied:
                self._seen[seen] += 1
                self._replied.notify()
