"""Chooses values that examples tend to lack: padding, unknown tokens, and those at a boundary."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import STRING, Array, DType
from ._plan import Served

# An input's name, and an index of its last axis or else None for all of it.
_Column = tuple[str, int | None]

# These give their input's values, rearranged or in another dtype.
_COPYING_OPS = ("cast", "column", "concat")
# These give small numbers from 0, whatever they take.
_INDEXING_OPS = ("bucketize", "cross", "encode", "hash")
_UNKNOWN_TOKEN = b"a token that no vocabulary has"
_UNTIDY_TEXT = " The  cat's\tTOY, - (Été)\n".encode()


class Probe(NamedTuple):
    """A value to write into one row of an input."""

    input: str
    column: int | None
    row: int
    value: Any
    # Otherwise the first half of the row stays, as it does in a padded list.
    fills_row: bool

    def write(self, batch: Mapping[str, Array]) -> None:
        """Rows wrap around the size of the batch."""
        array = np.atleast_1d(batch[self.input])
        if not array.size:
            return
        first = self.row % len(array)
        row = array[first : first + 1]
        if self.column is not None and array.ndim > 1:
            row = row[..., self.column]
        row[..., 0 if self.fills_row else row.shape[-1] // 2 :] = self.value


def choose(outputs: Iterable[Served]) -> list[Probe]:
    """Probes for every step behind `outputs`. Those of one input have different rows.

    None gives a negative id, which Keras counts from a table's end and a server refuses.
    """
    wanted: dict[_Column, list[Any]] = {}
    limits: dict[_Column, float] = {}
    dtypes: dict[str, DType] = {}
    for step in _steps(outputs):
        for operand, values in _wanted_by(step):
            for source, column, originals in _trace_values(operand, None, values):
                dtypes[source.label] = source.dtype
                wanted.setdefault((source.label, column), []).extend(originals)
        for operand, limit in _limits_of(step):
            for key, each in _trace_limit(operand, None, limit):
                limits[key] = min(each, limits.get(key, math.inf))

    probes = []
    rows = {name: itertools.count() for name in dtypes}
    for (name, column), values in wanted.items():
        values = list(dict.fromkeys(_representable(values, dtypes[name])))
        for (other, other_column), limit in limits.items():
            if other == name and (None in (column, other_column) or column == other_column):
                values = [x for x in values if not isinstance(x, bytes) and 0 <= x < limit]
        # The first value is the padding, if there is any.
        for fills_row, some in (True, values[:1]), (False, values):
            probes += [Probe(name, column, next(rows[name]), x, fills_row) for x in some]
    return probes


def _steps(outputs: Iterable[Served]) -> list[Served]:
    steps: dict[Served, None] = {}
    pending = list(outputs)
    while pending:
        if (step := pending.pop()) not in steps:
            steps[step] = None
            pending += step.operands()
    return list(steps)


def _wanted_by(step: Served) -> Iterator[tuple[Served, list[Any]]]:
    """Each operand, with the values at which the step does something special."""
    fields = step.fields
    special = [fields[name].item() for name in ("skip_key", "mask_value") if name in fields]
    if step.op == "bucketize":
        yield fields["input"], _around(fields["boundaries"])
    elif step.op in ("hash", "cross", "encode"):
        for x in step.operands():
            yield x, special + ([b"", _UNKNOWN_TOKEN] if x.dtype == STRING else [0, -1])
    elif step.op == "tokenize":
        yield fields["input"], [b"", _UNTIDY_TEXT]
    elif step.op == "batch_lookup" and (keys := fields["table"].keys) is None:
        yield fields["keys"], [*special, 0, len(fields["table"].values) - 1]
    elif step.op == "batch_lookup":
        # A vocabulary's mask token comes first.
        tokens = keys[:1].tolist() + keys[-1:].tolist()
        if "default_value" in fields and keys.dtype == STRING:
            tokens += [b"", _UNKNOWN_TOKEN]
        elif "default_value" in fields:
            tokens += [0, -1, int(keys.max(initial=0)) + 1]
        yield fields["keys"], tokens


def _limits_of(step: Served) -> Iterator[tuple[Served, float]]:
    """Each operand that has to be from 0 and below a limit. A limit of 0 allows no probe."""
    fields = step.fields
    if step.op == "encode":
        yield fields["input"], fields["num_tokens"]
    elif step.op == "cast" and fields["input"].dtype.kind not in "iub" and step.dtype.kind in "iu":
        # What other floats become depends on the processor.
        yield fields["input"], np.iinfo(step.dtype).max
    elif step.op == "batch_lookup":
        if fields["table"].keys is None:
            yield fields["keys"], len(fields["table"].values)
        yield from ((fields[name], 0) for name in ("offsets", "row_splits") if name in fields)


def _trace_values(
    x: Served, column: int | None, values: list[Any]
) -> Iterator[tuple[Served, int | None, list[Any]]]:
    """The inputs that x comes from, with what they need to hold for x to hold `values`."""
    if x.op == "input":
        yield x, column, values
    elif x.op in _COPYING_OPS or x.op == "tokenize":
        for operand in x.operands():
            yield from _trace_values(operand, _column_before(x, column), values)
    elif x.op in ("rescale", "normalize"):
        if x.op == "rescale":
            scales, offsets = x.fields["scale"], x.fields["offset"]
        else:
            scales = 1 / np.maximum(np.sqrt(x.fields["variance"]), 1e-7)
            offsets = -x.fields["mean"] * scales
        pairs = list(np.broadcast(scales, offsets))
        for index, (scale, offset) in enumerate(pairs):
            if len(pairs) == 1 or column in (None, index):
                with np.errstate(all="ignore"):
                    originals = ((np.array(values, float) - offset) / scale).tolist()
                source_column = column if len(pairs) == 1 else index
                yield from _trace_values(x.fields["input"], source_column, originals)


def _trace_limit(x: Served, column: int | None, limit: float) -> Iterator[tuple[_Column, float]]:
    """The inputs that x comes from, with the limits that keep x below `limit`."""
    if x.op == "input":
        yield (x.label, column), limit
    elif x.op not in _INDEXING_OPS and not _is_vocabulary(x):
        for operand in x.operands():
            is_copied = x.op in _COPYING_OPS
            yield from _trace_limit(operand, _column_before(x, column), limit if is_copied else 0)


def _column_before(x: Served, column: int | None) -> int | None:
    """The column of x's operand that gives that column of x."""
    return x.fields["index"] if x.op == "column" else column if x.op == "cast" else None


def _is_vocabulary(x: Served) -> bool:
    """Whether x looks tokens up, and gives indices from 0."""
    if x.op != "batch_lookup" or x.dtype.kind != "i":
        return False
    default = x.fields.get("default_value")
    is_negative = isinstance(default, np.ndarray) and (default < 0).any()
    return not is_negative and bool((x.fields["table"].values >= 0).all())


def _around(boundaries: Array) -> list[float]:
    with np.errstate(over="ignore"):
        below, above = (np.nextafter(boundaries, np.float32(end)) for end in (-np.inf, np.inf))
    values: list[float] = np.stack([below, boundaries, above], axis=1).ravel().tolist()
    return values


def _representable(values: list[Any], dtype: DType) -> list[Any]:
    """What `dtype` has on, or on either side of, each value."""
    if dtype == STRING:
        return values
    numbers = [x for x in values if math.isfinite(x)]
    if dtype.kind in "iub":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        integers = (each for x in numbers for each in (math.floor(x), math.ceil(x)))
        return [x for x in integers if low <= x <= high]
    with np.errstate(over="ignore"):
        exact = np.array(numbers, float)
        rounded = exact.astype(dtype)
        ends = np.where(rounded < exact, np.inf, np.where(rounded > exact, -np.inf, exact))
        both = np.stack([rounded, np.nextafter(rounded, ends.astype(dtype))], axis=1)
    return [x for x in both.astype(float).ravel().tolist() if math.isfinite(x)]
