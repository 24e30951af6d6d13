"""The keywords that every converter takes."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from .._dtypes import Array
from .._pipelines._publishing import DEFAULT_TOLERANCE
from .._values._tensors import as_tensor

_JAGGED_PARTS = (".values", ".lengths", ".weights")


class Stored(NamedTuple):
    table: str
    key: str


@dataclass(frozen=True)
class Options:
    whole: bool = False
    tolerance: tuple[float, float] = DEFAULT_TOLERANCE
    defaults: Mapping[str, Any] = field(default_factory=dict)
    context: Collection[str] = ()
    # By input.
    stored: Mapping[str, Stored] = field(default_factory=dict)
    # The examples of each table's key, which need not be one of the model's inputs.
    keys: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def parse(
        cls,
        examples: Mapping[str, Any],
        whole: bool,
        tolerance: Any,
        defaults: Mapping[str, Any] | None,
        context: Iterable[str],
        stored: Mapping[str, Any] | None,
    ) -> Self:
        try:
            rtol, atol = map(float, tolerance)
        except (TypeError, ValueError):
            rtol = atol = math.nan
        if not (0 <= rtol < math.inf and 0 <= atol < math.inf):
            raise ValueError(
                f"tolerance is {tolerance!r}, but needs to be (rtol, atol), each from 0"
            )
        by_input = _by_input(stored or {})
        keys = {}
        for table, key in by_input.values():
            if key not in examples:
                raise ValueError(f"examples lacks {key!r}, the key of the table {table!r}")
            keys[key] = as_tensor(f"examples[{key!r}]", examples[key])
        options = cls(whole, (rtol, atol), dict(defaults or {}), _names(context), by_input, keys)
        for name in options.context:
            if name in by_input and not options.is_context(by_input[name].key):
                raise ValueError(f"context has {name!r}, but not its key, {by_input[name].key!r}")
        return options

    def is_context(self, name: str) -> bool:
        """What a table gives for a key that is context is context too."""
        if name in self.stored:
            return self.is_context(self.stored[name].key)
        return any(names_input(each, name) for each in self.context)

    def without_unused_keys(
        self, examples: Mapping[str, Any], parameters: Collection[str]
    ) -> Mapping[str, Any]:
        """For a model whose function has these parameters. One that takes a dict gets all."""
        kept = {k: x for k, x in examples.items() if k in parameters or k not in self.keys}
        return kept if kept and all(name in parameters for name in kept) else examples


def names_input(given: str, name: str) -> bool:
    """Whether `given` is the input's name, or that of the KeyedJaggedTensor or key that has it."""
    return given == name or (name.startswith(f"{given}.") and name.endswith(_JAGGED_PARTS))


def _names(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _by_input(stored: Mapping[str, Any]) -> dict[str, Stored]:
    by_input: dict[str, Stored] = {}
    for table, given in stored.items():
        if not (isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[0], str)):
            raise TypeError(f"stored[{table!r}] needs to be (key, [input, ...]), not {given!r:.80}")
        for name in _names(given[1]):
            if by_input.setdefault(name, Stored(table, given[0])).table != table:
                raise ValueError(
                    f"stored has {name!r} in both {by_input[name].table!r} and {table!r}"
                )
    for name in by_input:
        key = name
        for _ in by_input:
            if (key := by_input[key].key) not in by_input:
                break
        else:
            raise ValueError(f"stored has {name!r}, whose keys are all read from each other")
    return by_input
