"""Calls the pipeline from several threads, and says which model each reply came from."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import tensorops
from movielens import Array, Batch
from ranker import Ranker

CALLERS = 4
MIXED = "mixed"
FAILED = "failed"


def same_bits(served: dict[str, Array], expected: dict[str, Array]) -> bool:
    def bits(features: dict[str, Array]) -> dict[str, object]:
        return {name: (each.dtype, each.shape, each.tobytes()) for name, each in features.items()}

    return bits(served) == bits(expected)


class Traffic:
    """Runs for the length of a `with` block. A reply that is wholly no model's counts as MIXED."""

    def __init__(self, address: str, batches: list[Batch], models: dict[str, Ranker]) -> None:
        # Retries would hide failures.
        self._client = tensorops.Client(address, max_attempts=1)
        self._requests = [
            (batch, {name: model.features(batch) for name, model in models.items()})
            for batch in batches
        ]
        self._pool = ThreadPoolExecutor(CALLERS)
        self._stopping = threading.Event()
        self._replied = threading.Condition()
        self.replies: Counter[str] = Counter()

    def __enter__(self) -> Self:
        self._callers = [self._pool.submit(self._call_until_stopped) for _ in range(CALLERS)]
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        with self._client, self._pool:
            for caller in self._callers:
                caller.result()

    def wait_for(self, model: str, count: int) -> None:
        """Returns once `model` has given `count` more replies."""
        with self._replied:
            goal = self.replies[model] + count
            if not self._replied.wait_for(lambda: self.replies[model] >= goal, timeout=60):
                raise SystemExit(f"{model} is not answering; the replies were {self.replies}")

    def _call_until_stopped(self) -> None:
        for batch, answers in itertools.cycle(self._requests):
            if self._stopping.is_set():
                return
            try:
                served = self._client.run_pipeline("rank", batch).outputs
                source = next((name for name in answers if same_bits(served, answers[name])), MIXED)
            except tensorops.Error:
                source = FAILED
            with self._replied:
                self.replies[source] += 1
                self._replied.notify()
