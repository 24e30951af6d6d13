"""Makes batches of other sizes from the examples, whose bags may be ragged."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._dtypes import Array
from ._requests import Batch, Resize
from ._torch_inputs import Caller, leaves, tensors


class _Bags(NamedTuple):
    """Where each bag starts and the last one ends, and the inputs that hold those or the items."""

    splits: Array
    offsets: list[str]
    items: list[str]


def find_resize(caller: Caller) -> Resize | None:
    """None if the model takes no other batch that can be made from the examples."""
    examples = caller.examples
    batch = tensors(examples)
    with _BagFinder(examples, batch) as finder:
        results = [x for x in leaves(caller(batch)) if isinstance(x, torch.Tensor)]
    bags = _jagged_bags(caller) + finder.bags + _bags_by_lengths(examples)
    sizes = [len(x) for x in [*results, *examples.values()] if x.ndim and len(x)]
    for count in dict.fromkeys(sizes):
        resize = _row_taker(examples, count, [x for x in bags if len(x.splits) == count + 1])
        larger = resize(np.arange(count + 1))
        # The model may refuse a batch in any way.
        with suppress(Exception):
            if any(larger[name].shape != x.shape for name, x in examples.items()):
                caller.results(larger)
                return resize
    return None


def ids_and_offsets(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
    """Those of a call of any of PyTorch's lookups. A matrix of ids has no offsets."""
    named = [kwargs.get(name) for name in ("input", "indices", "offsets")]
    ids, *others = (
        x
        for x in [*args, *named]
        if isinstance(x, torch.Tensor) and x.dtype in (torch.int32, torch.int64)
    )
    return ids, others[0] if others and ids.ndim == 1 else None


class _BagFinder(TorchFunctionMode):  # type: ignore[misc]
    """Follows the inputs through a run, to see which of them make up ragged bags."""

    def __init__(self, examples: Batch, batch: Mapping[str, Any]) -> None:
        super().__init__()
        self.bags: list[_Bags] = []
        self._examples = examples
        self._sources = WeakIdKeyDictionary({x: {name} for name, x in batch.items()})

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return result
        sources = self._sources_of([args, kwargs])
        for each in leaves(result):
            if isinstance(each, torch.Tensor):
                self._sources[each] = sources
        if "embedding_bag" in getattr(function, "__name__", "") and sources:
            self._add(*ids_and_offsets(args, kwargs), len(leaves(result)[0]), sources)
        return result

    def _sources_of(self, values: Any) -> set[str]:
        found = (x for x in leaves(values) if isinstance(x, torch.Tensor))
        return {name for x in found for name in self._sources.get(x, ())}

    def _add(self, ids: Any, offsets: Any, count: int, sources: set[str]) -> None:
        if delimiters := self._sources_of(offsets):
            self.bags.append(
                _Bags(
                    np.append(offsets.numpy()[:count], len(ids)),
                    [x for x in delimiters if np.array_equal(self._examples[x], offsets.numpy())],
                    [x for x in sources - delimiters if self._examples[x].shape[:1] == ids.shape],
                )
            )


def _jagged_bags(caller: Caller) -> list[_Bags]:
    stems = [f"{name}.{key}" for name, x in caller.jagged.items() for key in list(x.keys())]
    return [
        _Bags(
            np.append(0, caller.examples[f"{stem}.lengths"].cumsum()),
            [],
            [f"{stem}.values", f"{stem}.weights"],
        )
        for stem in stems
    ]


def _bags_by_lengths(examples: Batch) -> list[_Bags]:
    """A model that pools by itself shows no bags, but its lengths add up to its items' number."""
    return [
        _Bags(
            np.append(0, lengths.cumsum()),
            [],
            [name for name, x in examples.items() if x.shape[:1] == (lengths.sum(),)],
        )
        for lengths in examples.values()
        if lengths.ndim == 1 and lengths.dtype.kind in "iu" and lengths.min(initial=0) == 0
        if lengths.sum() != len(lengths)
    ]


def _row_taker(examples: Batch, count: int, bags: Sequence[_Bags]) -> Resize:
    def take(name: str, array: Array, rows: Array) -> Array:
        for each in bags:
            if name not in each.offsets + each.items:
                continue
            sizes = np.diff(each.splits)[rows]
            splits = np.append(0, sizes.cumsum())
            if name in each.offsets:
                return splits[: len(rows) + len(array) - count].astype(array.dtype)
            shifts = np.repeat(each.splits[rows] - splits[:-1], sizes)
            items: Array = np.arange(splits[-1]) + shifts
            return array[items]
        # An input with a first axis of 1 is broadcast, and any other may have its rows further in.
        shape = array.shape[:1] if array.shape[:1] == (1,) else array.shape
        return array.take(rows, axis=shape.index(count)) if count in shape else array

    return lambda rows: {name: take(name, x, rows % count) for name, x in examples.items()}
