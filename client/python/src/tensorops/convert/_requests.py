"""Turns a model's batches into a pipeline's calls, which send the context once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from .._dtypes import Array
from .._pipelines._bundle import Check
from ._plan import Plan, Served

Batch = Mapping[str, Array]
# Makes a new batch of the examples that have these numbers, which wrap around.
Resize = Callable[[Array], Batch]

# Bounds a conversion's time, and a publish's.
_MOST_USERS = 256


class Requests:
    """With context, every batch that it makes or takes has one user's context in all its rows.

    Attributes:
        resize: Gives all rows the context of the first.
        row_inputs: Those that have one row for each example.
    """

    def __init__(
        self,
        plan: Plan,
        resize: Resize | None,
        sources: Callable[[Served], Iterable[Served]] = Served.operands,
    ) -> None:
        self._plan, self._take = plan, resize
        self._context = [name for name in plan.inputs if plan.options.is_context(name)]
        self.resize = self._for_one_user if self._context else resize
        self.row_inputs = self._find_row_inputs(plan.bag_contents(sources))
        if self._context and set(self.row_inputs) <= set(self._context):
            raise ValueError(
                "context needs a model that takes any number of rows, and an input that is not "
                "context and has one row for each"
            )
        for name in plan.inputs.keys() & plan.options.stored.keys():
            if resize and name not in self.row_inputs:
                raise ValueError(f"stored has {name!r}, which lacks one row for each example")

    def _find_row_inputs(self, bags: set[Served]) -> list[str]:
        if self._take is None:
            return []
        batches = {size: self._take(np.arange(size)) for size in (5, 7)}
        return [
            name
            for name, x in self._plan.inputs.items()
            if x not in bags and all(b[name].shape[:1] == (n,) for n, b in batches.items())
        ]

    def count_rows(self, batch: Batch) -> int:
        return len(batch[self.row_inputs[0] if self.row_inputs else next(iter(batch))])

    def _for_one_user(self, rows: Array) -> Batch:
        assert self._take is not None
        first = self._take(np.full_like(rows, rows[0]))
        return {**self._take(rows), **{name: first[name] for name in self._context}}

    def examples(
        self, model: Callable[[Batch], list[Array]]
    ) -> Iterator[tuple[Batch, list[Array]]]:
        """A batch for each user of the examples, with the model's results."""
        examples = self._plan.examples
        results = model(examples)
        if not self._context or self._take is None:
            yield examples, results
            return
        users: dict[str, list[int]] = {}
        for row in range(self.count_rows(examples)):
            one = self._take(np.array([row]))
            users.setdefault(repr([one[name].tolist() for name in self._context]), []).append(row)
        for rows in list(users.values())[:_MOST_USERS]:
            batch, given = self._take(np.array(rows)), []
            # A model may refuse a single row in any way, or drop its axis.
            with suppress(Exception):
                given = model(batch)
            if [x.ndim for x in given] != [x.ndim for x in results]:
                given = model(batch := self._take(np.array(rows * 2)))
            yield batch, given

    def once(self, value: Array, batch: Batch) -> Array:
        """One row's part of a value that is context. Row splits keep their end."""
        return value[: -(-len(value) // self.count_rows(batch))] if value.ndim else value

    def check(self, batch: Batch, outputs: Batch) -> Check:
        plan = self._plan
        inputs = {k: self.once(x, batch) if k in self._context else x for k, x in batch.items()}
        # The stored inputs are given, so these keys are not read.
        for name, keys in plan.options.keys.items():
            rows = 1 if plan.options.is_context(name) else self.count_rows(batch)
            inputs.setdefault(name, np.resize(keys, (rows, *keys.shape[1:])))
        for name, output in outputs.items() if any(map(plan.is_context, plan.outputs)) else ():
            if output.shape[:1] != (self.count_rows(batch),):
                raise ValueError(
                    f"the output {name!r} lacks one row for each item, so context cannot be "
                    "repeated beside it; convert the model whole, or with less context"
                )
        return Check(inputs, outputs)
