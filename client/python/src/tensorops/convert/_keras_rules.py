"""For each Keras layer and op that a server can match, the steps that do so."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from .._dtypes import STRING, Array, DType
from .._pipelines._bundle import Table
from .._values._tensors import as_tensor
from . import _plan
from ._plan import ANY, Served, Shape, Stays, cast, lookup, step

_ROWS_AT_A_TIME = 1 << 16


@dataclass(frozen=True)
class Call:
    """One use of a layer or an op. Its arguments go to the rule."""

    layer: Any
    # What it really gives. Keras's symbolic tensors have the wrong dtype for some layers.
    dtype: DType
    # As the model declares its result, if it does.
    shape: Shape | None
    # By a layer's id, so that a shared layer has one map.
    tables: dict[int, Table]
    # For a Discretization that is given what a function takes, in place of the function's result.
    bucketize: Callable[[Served, Array], Served] | None = None

    def table(self, make: Callable[[Any], Table]) -> Table:
        if id(self.layer) not in self.tables:
            self.tables[id(self.layer)] = make(self.layer)
        return self.tables[id(self.layer)]


def find(operation: Any) -> Callable[..., Served] | None:
    """None for a subclass too, which may compute anything."""
    kind = type(operation)
    return _RULES.get(kind.__name__) if kind.__module__.startswith("keras.") else None


def _encode(call: Call, indices: Served, mode: str, depth: int) -> Served:
    if mode == "int":
        return cast(indices, call.dtype)
    if mode == "one_hot":
        if indices.rank > 1 and indices.shape[-1] == ANY:
            raise Stays("one_hot drops a last axis of 1, and this one's size is not fixed")
        is_dropped = indices.rank > 1 and indices.shape[-1] == 1
        batch = indices.shape[:-1] if is_dropped else indices.shape
    elif indices.rank != 2:
        raise Stays(f"the server matches {mode} only for an input of rank 2")
    elif mode == "count" and call.dtype.itemsize < 4:
        raise Stays(f"it counts in {call.dtype}")
    else:
        batch = indices.shape[:1]
    encoded = step(
        "encode", np.float32, (*batch, depth), input=indices, num_tokens=depth, mode=mode
    )
    return cast(encoded, call.dtype)


def _integers(x: Served) -> Served:
    return x if x.dtype in (np.int32, np.int64) else cast(x, np.int64)


def _hash(x: Served, bins: int, mask: Any, salt: Any, *, modulo: bool = False) -> Served:
    return step(
        "hash",
        np.int64,
        x.shape,
        input=x,
        num_bins=int(bins),
        mask_value=None if mask is None else as_tensor("mask", np.array(mask, object), x.dtype),
        salt=salt and [each % 2**64 for each in salt],
        modulo=modulo or None,
    )


def _hashing(call: Call, x: Served) -> Served:
    layer = call.layer
    mask = layer.mask_value if layer.num_bins > 1 else None
    if x.dtype not in (STRING, np.int32, np.int64):
        if mask is not None or x.dtype in (np.bool_, np.uint64):
            raise Stays(f"the server does not hash {x.dtype} in that way")
        x = cast(x, np.int64)
    bins = _hash(x, layer.num_bins, mask, layer.salt)
    return _encode(call, bins, layer.output_mode, layer.num_bins)


def _crossing(call: Call, inputs: list[Served]) -> Served:
    layer = call.layer
    parts = [x if x.dtype == STRING else _integers(x) for x in inputs]
    bins = step("cross", np.int64, parts[0].shape, input=parts, num_bins=int(layer.num_bins))
    return _encode(call, bins, layer.output_mode, layer.num_bins)


def _vocabulary(layer: Any) -> Table:
    # get_vocabulary decodes the tokens, which loses trailing NULs and fails on other bytes.
    keys, values = (tensor.numpy() for tensor in layer.lookup_table.export())
    order = np.argsort(keys if layer.invert else values)
    keys, values = keys[order], values[order]
    if layer.mask_token is not None:
        key = np.array([layer._mask_key.numpy()], keys.dtype)
        value = np.array([layer._mask_value.numpy()], values.dtype)
        # The mask wins over a token of a vocabulary that was read from a file.
        others = np.array([each != key[0] for each in keys.tolist()], bool)
        keys, values = np.concatenate([key, keys[others]]), np.concatenate([value, values[others]])
    return Table(values, keys)


def _index_lookup(call: Call, x: Served) -> Served:
    layer = call.layer
    table = call.table(_vocabulary)
    key, value = table.spec.key.dtype, table.spec.value.dtype
    if key != STRING:
        x = _integers(x)
    default: Served | Array | None = None
    if layer.invert or layer.num_oov_indices == 1:
        default = as_tensor("oov_token", np.array(layer._default_value, object), value)
    elif layer.num_oov_indices > 1:
        # A mask takes index 0, which moves the others up just as it does Hash's bins.
        start = layer._oov_start_index()
        modulo = key != STRING and getattr(layer, "oov_method", "floormod") == "floormod"
        if start:
            x = cast(x, key)
        mask, salt = layer.mask_token if start else None, getattr(layer, "salt", None)
        default = _hash(x, layer.num_oov_indices + start, mask, salt, modulo=modulo)
    indices = lookup(table, x, default_value=default)

    depth = layer.max_tokens if layer.pad_to_max_tokens else layer.vocabulary_size()
    if layer.output_mode != "tf_idf":
        return _encode(call, indices, layer.output_mode, depth)
    # Adding -0.0 changes nothing, not even the sign of a zero. It is an array because TensorFlow
    # caches Python's floats by equality, and so may give 0.0 for it.
    offset = np.array([-0.0], np.float32)
    return _rescale(call, _encode(call, indices, "count", depth), layer.idf_weights_const, offset)


def _text_vectorization(call: Call, x: Served) -> Served:
    layer = call.layer
    standardize, split, length = layer._standardize, layer._split, layer._output_sequence_length
    if callable(standardize) or callable(split):
        raise Stays("it standardizes or splits with a function of its own")
    if x.dtype != STRING:
        raise Stays("its input is not strings")
    if split is None and (layer._ngrams or length):
        raise Stays("the server joins and pads only the tokens that it has split")
    shape = x.shape
    if split:
        x = _plan.column(x, 0) if x.rank > 1 else x
        shape = (*x.shape, length or ANY)
    tokens = step(
        "tokenize",
        STRING,
        shape,
        input=x,
        lower="lower" in (standardize or ""),
        strip_punctuation="punctuation" in (standardize or ""),
        split=split,
        ngrams=layer._ngrams and list(layer._ngrams),
        length=length,
    )
    # Padding is the empty string, which is the mask of the layer's vocabulary.
    return _index_lookup(replace(call, layer=layer._lookup_layer), tokens)


def _category_encoding(call: Call, x: Served, count_weights: Served | None = None) -> Served:
    if count_weights is not None:
        raise Stays("the server takes no count_weights")
    return _encode(call, _integers(x), call.layer.output_mode, call.layer.num_tokens)


def _discretization(call: Call, x: Served) -> Served:
    layer = call.layer
    if keras.config.floatx() != "float32" or (x.dtype == np.float64 and not layer.autocast):
        raise Stays("it does not compare in float32")
    if x.dtype not in (np.int32, np.int64):
        x = cast(x, np.float32)
    boundaries = np.array(list(layer.bin_boundaries), np.float32)
    if np.isnan(boundaries).any():
        raise Stays("one of its boundaries is NaN")
    if call.bucketize:
        buckets = call.bucketize(x, boundaries)
    else:
        buckets = step("bucketize", np.int32, x.shape, input=x, boundaries=boundaries)
    return _encode(call, buckets, layer.output_mode, len(boundaries) + 1)


def _along_last_axis(call: Call, x: Served, numbers: Any) -> Array:
    if call.dtype != np.float32:
        raise Stays(f"it computes in {call.dtype}, and the server in float32")
    if x.dtype == np.float64 and not call.layer.autocast:
        raise Stays("it does not round its input to float32")
    array = np.array(keras.ops.cast(numbers, "float32"))
    if array.size != 1 and array.shape[-1:] + x.shape[-1:] != (array.size,) * 2:
        raise Stays("the server has one constant for each index of the last axis, and no other")
    return array.ravel()


def _rescale(call: Call, x: Served, scale: Any, offset: Any) -> Served:
    scale, offset = (_along_last_axis(call, x, each) for each in (scale, offset))
    return step("rescale", np.float32, x.shape, input=x, scale=scale, offset=offset)


def _rescaling(call: Call, x: Served) -> Served:
    if np.ndim(call.layer.scale) and keras.config.image_data_format() == "channels_first":
        raise Stays("it scales along the first axis of an image")
    return _rescale(call, x, call.layer.scale, call.layer.offset)


def _normalization(call: Call, x: Served) -> Served:
    layer = call.layer
    mean, variance = (_along_last_axis(call, x, each) for each in (layer.mean, layer.variance))
    if layer.invert:
        deviation = keras.ops.maximum(keras.ops.sqrt(layer.variance), keras.config.epsilon())
        return _rescale(call, x, deviation, mean)
    if keras.config.epsilon() != 1e-7:
        raise Stays("keras.config.epsilon() is not the server's 1e-7")
    return step("normalize", np.float32, x.shape, input=x, mean=mean, variance=variance)


def _rows(layer: Any, dtype: DType) -> Table:
    """As the layer gives them, and so after any LoRA, quantisation or mixed precision."""
    rows = np.empty((layer.input_dim, layer.output_dim), dtype)
    for start in range(0, len(rows), _ROWS_AT_A_TIME):
        ids = keras.ops.arange(start, min(start + _ROWS_AT_A_TIME, len(rows)))
        rows[start : start + _ROWS_AT_A_TIME] = layer(ids).numpy()
    return Table(rows)


def _embedding(call: Call, ids: Served) -> Served:
    keys = ids if ids.dtype == np.int64 else cast(ids, np.int32)
    return lookup(call.table(lambda layer: _rows(layer, call.dtype)), keys)


def _cast(call: Call, x: Served) -> Served:
    """Even a layer that only moves elements converts floats to its own dtype."""
    return cast(x, call.dtype)


def _concatenate(call: Call, parts: list[Served]) -> Served:
    return _plan.concat([_cast(call, part) for part in parts], call.layer.axis)


def _flatten(call: Call, x: Served) -> Served:
    if call.layer.data_format == "channels_first" and x.rank > 2:
        raise Stays("it moves the channels to the last axis first")
    return _plan.flatten(_cast(call, x))


def _reshape(call: Call, x: Served) -> Served:
    return _plan.reshape(_cast(call, x), call.shape or ())


_RULES: dict[str, Callable[..., Served]] = {
    "Cast": _cast,
    "CategoryEncoding": _category_encoding,
    "Concatenate": _concatenate,
    "Discretization": _discretization,
    "Embedding": _embedding,
    "ExpandDims": _reshape,
    "Flatten": _flatten,
    "GetItem": lambda _, x, key: _plan.select(x, key),
    "HashedCrossing": _crossing,
    "Hashing": _hashing,
    "Identity": _cast,
    "IntegerLookup": _index_lookup,
    "Normalization": _normalization,
    "Rescaling": _rescaling,
    "Reshape": _reshape,
    "Squeeze": _reshape,
    "StringLookup": _index_lookup,
    "TextVectorization": _text_vectorization,
    # FeatureSpace's own.
    "TFDConcat": _concatenate,
    "TFDIdentity": _cast,
}
