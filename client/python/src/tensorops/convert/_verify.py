"""Checks a split model against the whole one, on the examples and on rows made from probes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from .._bundle import Bundle, Check
from .._dtypes import Array
from . import _probes
from ._plan import Plan, same_results

Batch = Mapping[str, Array]
# Makes a new batch of the examples that have these numbers, which wrap around.
Resize = Callable[[Array], Batch]

# These bound a conversion's time, and what probes add to a publish's message.
_MOST_RUNS = 256
_MOST_STORED_BYTES = 4 << 20
_MOST_RESIZED_ROWS = 256


@dataclass(frozen=True)
class Split:
    """A model and its two parts, as the framework runs them."""

    model: Callable[[Batch], list[Array]]
    features: Callable[[Batch], Batch]
    head: Callable[[Batch], list[Array]]
    resize: Resize | None


def row_taker(examples: Batch) -> Resize | None:
    """None unless every input has one row for each example."""
    lengths = {array.shape[:1] for array in examples.values()}
    if len(lengths) != 1 or () in lengths:
        return None
    return lambda rows: {name: array[rows % len(array)] for name, array in examples.items()}


def verify(plan: Plan, bundle: Bundle, split: Split) -> None:
    """Raises ValueError if the head differs from the model. Adds the probes to the checks."""

    def compare(batch: Batch, features: Batch, expected: list[Array], rows: str) -> None:
        is_equal = same_results(split.head(features), expected)
        # A model that draws random numbers does not even equal itself.
        if not is_equal and same_results(split.model(batch), expected):
            raise ValueError(f"the head does not give the model's results for {rows}.\n{bundle}")

    compare(plan.examples, plan.features, split.model(plan.examples), "the examples")
    stored_bytes = 0
    for batch, expected in probe_batches(plan, split.model, split.resize):
        features = split.features(batch)
        compare(batch, features, expected, "rows with padding, unknown tokens or boundary values")
        stored_bytes += sum(array.nbytes for array in [*batch.values(), *features.values()])
        if stored_bytes <= _MOST_STORED_BYTES:
            bundle._checks.append(Check(batch, features))


def probe_batches(
    plan: Plan, model: Callable[[Batch], list[Array]], resize: Resize | None
) -> Iterator[tuple[Batch, list[Array]]]:
    """Copies of the examples with probes in them, and the model's results for each."""
    examples = plan.examples

    def batch_number(probe: _probes.Probe) -> int:
        rows = len(np.atleast_1d(examples[probe.input]))
        return probe.row // (_MOST_RESIZED_ROWS if resize else rows)

    probes = sorted(_probes.choose(plan.outputs), key=batch_number)
    pending = [list(group) for _, group in groupby(probes, batch_number)]
    for _ in range(_MOST_RUNS):
        if not pending:
            return
        probes = pending.pop(0)
        batch: Batch = examples
        if resize:
            probes = [probe._replace(row=probe.row % _MOST_RESIZED_ROWS) for probe in probes]
            batch = resize(np.arange(1 + max(probe.row for probe in probes)))
        batch = {name: array.copy() for name, array in batch.items()}
        for probe in probes:
            probe.write(batch)
        try:
            expected = model(batch)
        # A layer in the head may refuse a probe, in any way. The other probes are still tried.
        except Exception:
            if len(probes) > 1:
                pending += [probes[::2], probes[1::2]]
        else:
            yield batch, expected
