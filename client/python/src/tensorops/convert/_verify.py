"""Checks a conversion against its model: on the examples, at other sizes, and on probes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, groupby

import numpy as np

from .._dtypes import Array
from .._pipelines._bundle import Bundle, Check
from . import _probes
from ._plan import Plan, same_results
from ._requests import Batch, Requests, Resize

# These bound a conversion's time, and what probes add to a publish's message.
_MOST_RUNS = 256
_MOST_STORED_BYTES = 4 << 20
_MOST_RESIZED_ROWS = 256
_MOST_CONTEXT_PROBES = 64

PROBED_ROWS = "rows with padding, unknown tokens or boundary values"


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

    requests = Requests(plan, split.resize)

    def checked(batch: Batch, expected: list[Array], rows: str) -> Check:
        features = split.features(batch)
        is_equal = same_results(split.head(features), expected)
        # A model that draws random numbers does not even equal itself.
        if not is_equal and same_results(split.model(batch), expected):
            raise ValueError(f"the head does not give the model's results for {rows}.\n{bundle}")
        return requests.check(batch, features)

    by_user = [checked(*each, "the examples") for each in requests.examples(split.model)]
    # A head runs in the model's own framework, so it may refuse the sizes that the model does.
    resized, _ = other_sizes(plan, split.model, requests.resize)
    probed = ((*each, PROBED_ROWS) for each in probe_batches(plan, split.model, requests.resize))
    for each in chain(resized, probed):
        add_check(bundle, checked(*each))
    bundle._checks[:1] = by_user


def add_check(bundle: Bundle, check: Check) -> None:
    """Has the server run it on publishing, unless the bundle has too many bytes of such checks."""
    added = [*bundle._checks[1:], check]
    if (
        sum(x.nbytes for each in added for side in each for x in side.values())
        <= _MOST_STORED_BYTES
    ):
        bundle._checks.append(check)


def other_sizes(
    plan: Plan, model: Callable[[Batch], list[Array]], resize: Resize | None
) -> tuple[list[tuple[Batch, list[Array], str]], Exception | None]:
    """Two batches of other sizes than the examples, each with the model's results and a name.

    One is larger, and one has a single row if the model takes that. If the model fails for too
    many sizes, there are fewer, and its last error comes with them.
    """
    found: list[tuple[Batch, list[Array], str]] = []
    failure = None
    if resize is None:
        return found, failure
    ranks = [x.ndim for x in model(plan.examples)]
    shapes = {name: x.shape for name, x in plan.examples.items()}
    rows = max(shape[0] for shape in shapes.values() if shape)
    for size in 1, rows + 3, 2, rows + 4:
        batch = resize(np.arange(size, 0, -1))
        if all(batch[name].shape == shape for name, shape in shapes.items()):
            continue
        try:
            results = model(batch)
        # A model may refuse a size in any way.
        except Exception as error:
            failure = error
            continue
        # One that squeezes its result drops the axis of a single row.
        if [x.ndim for x in results] == ranks:
            found.append((batch, results, f"a batch of {size}"))
        if len(found) == 2:
            return found, None
    return found, failure


def probe_batches(
    plan: Plan, model: Callable[[Batch], list[Array]], resize: Resize | None
) -> Iterator[tuple[Batch, list[Array]]]:
    """Copies of the examples with probes in them, and the model's results for each."""
    examples = plan.examples

    def batch_number(probe: _probes.Probe) -> int:
        rows = len(np.atleast_1d(examples[probe.input]))
        return probe.row // (_MOST_RESIZED_ROWS if resize else rows)

    probes = sorted(_probes.choose(plan.outputs), key=batch_number)
    of_context = [probe for probe in probes if plan.options.is_context(probe.input)]
    probes = [probe for probe in probes if not plan.options.is_context(probe.input)]
    pending = [list(group) for _, group in groupby(probes, batch_number)]
    # All rows have the same context, so each of its probes needs a batch.
    spread = of_context[:: 1 + len(of_context) // _MOST_CONTEXT_PROBES]
    pending += [[probe._replace(row=1)] for probe in spread]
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
            is_context = plan.options.is_context(probe.input)
            for row in range(len(batch[probe.input])) if is_context else [probe.row]:
                probe._replace(row=row).write(batch)
        try:
            expected = model(batch)
        # A layer in the head may refuse a probe, in any way. The other probes are still tried.
        except Exception:
            if len(probes) > 1:
                pending += [probes[::2], probes[1::2]]
        else:
            yield batch, expected
