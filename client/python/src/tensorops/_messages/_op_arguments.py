"""An op's fields from a named helper's arguments, where the two differ.

The client and Pipeline share these, so an argument may be a pipeline's Value.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._dtypes import Array, wire_dtype
from .._types import MapSpec, TensorSpec
from .._values._tensors import FLOAT32, INT32, INT64, as_setting, as_tensor
from ._ops import NO_SPECS, Specs, given
from ._pipeline_values import Operand, Value
from ._wire import Fields

Combiner: TypeAlias = Literal["sum", "mean", "sqrtn", "max"]
Arithmetic: TypeAlias = Literal["tensorflow", "pytorch"]
EncodeMode: TypeAlias = Literal["one_hot", "multi_hot", "count"]
TextSplit: TypeAlias = Literal["whitespace", "character"]
RngAlgorithm: TypeAlias = Literal["philox", "threefry"]

_INTEGERS = TensorSpec(INT64)
MERGE_SPECS: Specs = {"integer_tensor": _INTEGERS, "float_tensor": TensorSpec(FLOAT32)}


def lookup_specs(spec: MapSpec | None) -> Specs:
    """The specs of the tensor fields of ops that read a map with this spec."""
    keys = dict.fromkeys(("key", "keys", "skip_key"), spec.key) if spec else NO_SPECS
    bags = dict.fromkeys(("row_splits", "offsets"), _INTEGERS)
    return {**keys, **given(default_value=spec and spec.value), **bags}


def pooling(
    arithmetic: Arithmetic,
    row_splits: Operand | None,
    offsets: Operand | None,
    include_last_offset: bool,
) -> Fields:
    """The fields of a lookup's pooling. Those with default values are left unset."""
    if arithmetic not in get_args(Arithmetic):
        choices = list(get_args(Arithmetic))
        raise ValueError(f"arithmetic is {arithmetic!r}, but needs to be one of {choices}")
    if offsets is not None and row_splits is not None:
        raise ValueError("offsets and row_splits both mark the bags; give one of them")
    if include_last_offset:
        if offsets is None:
            raise ValueError("include_last_offset needs offsets")
        row_splits, offsets = offsets, None
    named = None if arithmetic == "tensorflow" else arithmetic
    return given(arithmetic=named, row_splits=row_splits, offsets=offsets)


def hash(
    input: Operand,
    num_bins: int,
    mask_value: Operand | None,
    salt: int | Sequence[int] | None,
    modulo: bool,
) -> Fields:
    # As in Keras, one number stands for both.
    salts = [salt, salt] if isinstance(salt, int | np.integer) else salt
    options = given(mask_value=mask_value, salt=salts)
    return {"input": input, "num_bins": num_bins, "modulo": modulo, **options}


def tokenize(
    input: Operand,
    lower: bool,
    strip_punctuation: bool,
    split: TextSplit | None,
    ngrams: Sequence[int],
    length: int,
) -> Fields:
    standardize = {"lower": lower, "strip_punctuation": strip_punctuation}
    return {"input": input, **standardize, **given(split=split), "ngrams": ngrams, "length": length}


def merge_dedup_data(
    integer_tensor: Operand, float_tensor: Operand, mask: ArrayLike, spmd_cores: int | None
) -> Fields:
    vectors = {"integer_tensor": integer_tensor, "float_tensor": float_tensor}
    return {**vectors, "tuple_mask": _tuple_mask(mask), **_sharding(spmd_cores)}


def split_dedup_data(
    input: Iterable[Operand],
    mask: ArrayLike,
    spmd_cores: int | None,
    integer_type: DTypeLike | None,
    float_type: DTypeLike | None,
) -> Fields:
    integers = INT64 if integer_type is None else wire_dtype(integer_type)
    floats = FLOAT32 if float_type is None else wire_dtype(float_type)
    tuple_mask = _tuple_mask(mask)
    # Only the mask can say whether a Python list such as [] or [1] holds integers or floats.
    kinds = itertools.cycle(tuple_mask.ravel()[::2].tolist() or [0])
    elements = [
        element
        if isinstance(element, Value)
        else as_tensor(f"input[{i}]", element, floats if kind else integers)
        for i, (element, kind) in enumerate(zip(input, kinds, strict=False))
    ]
    types = given(integer_type=integer_type, float_type=float_type)
    return {"input": elements, "tuple_mask": tuple_mask, **types, **_sharding(spmd_cores)}


def _tuple_mask(mask: ArrayLike) -> Array:
    array = as_setting("tuple_mask", mask, INT32)
    return np.empty((0, 2), INT32) if array.shape == (0,) else array


def _sharding(spmd_cores: int | None) -> Fields:
    if spmd_cores is None:
        return {}
    return {"config": {"spmd_sharding": {"enabled": True, "num_cores_per_replica": spmd_cores}}}
