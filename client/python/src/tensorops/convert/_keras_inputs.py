"""Finds a Keras model's inputs by name, and how to call the model with them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from .._dtypes import STRING, Array, DType, wire_dtype
from .._values._tensors import as_tensor, cast_tensor
from ._plan import ANY, Plan, Shape
from ._requests import Batch, Resize
from ._verify import row_taker


class Inputs:
    """Declares a model's inputs in a plan.

    Attributes:
        graph: The model's graph. It is None for a subclassed model.
        declared: A symbolic tensor for each input, in the graph's order.
    """

    def __init__(self, model: Any, examples: Mapping[str, Any], plan: Plan) -> None:
        self._model, self._plan = model, plan
        is_feature_space = isinstance(model, keras.utils.FeatureSpace)
        if is_feature_space:
            self.graph = keras.Function(model.get_inputs(), model.get_encoded_features())
        elif isinstance(model, keras.Layer):
            self.graph = graph_of(model)
        else:
            raise TypeError(
                f"model is {type(model).__name__}, but needs to be a Keras model or a FeatureSpace"
            )
        if self.graph is None:
            parameters = inspect.signature(model.call).parameters
            examples = plan.options.without_unused_keys(examples, parameters)
            self.declared = {name: _like(name, examples[name]) for name in examples}
            self._by_keyword = _takes_keywords(model, list(examples))
        else:
            self.declared = named(self.graph._inputs_struct, lambda tensor: tensor.name)
        if missing := [name for name in self.declared if name not in examples]:
            raise ValueError(
                f"examples lacks {missing}; the model's inputs are {list(self.declared)}"
            )
        for name, tensor in self.declared.items():
            # A FeatureSpace declares int32, but does not narrow the ids that it is called with.
            example = _fit(name, tensor, examples[name], widen=is_feature_space)
            plan.input(name, shape_of(tensor), example)

    @property
    def resize(self) -> Resize | None:
        takes_any_rows = all(tensor.shape[:1] == (None,) for tensor in self.declared.values())
        return row_taker(self._plan.examples) if takes_any_rows else None

    def apply(self, function: Callable[..., Any], tensors: Mapping[str, Any]) -> Any:
        """Calls the model, or its `call`, with a tensor for each input."""
        if self.graph is not None:
            ordered = [tensors[name] for name in self.declared]
            return function(tree.pack_sequence_as(self.graph._inputs_struct, ordered))
        if not self._by_keyword:
            return function(dict(tensors))
        # Some layers take their first argument only by position.
        first, *_ = inspect.signature(self._model.call).parameters
        others = dict(tensors)
        return function(others.pop(first), **others) if first in others else function(**others)

    def run(self, batch: Batch) -> Any:
        return self.apply(self._model, {name: tf.constant(x) for name, x in batch.items()})


def graph_of(model: Any) -> Any:
    """None unless calling the model does just what its graph says."""
    if isinstance(model, keras.Sequential) and type(model).call is keras.Sequential.call:
        return model._functional
    if isinstance(model, keras.Function) and type(model).call.__module__.startswith("keras."):
        return model
    return None


def named(structure: Any, own_name: Any) -> dict[str, Any]:
    """A structure's leaves in Keras's order, by their keys if it is a plain dict."""
    return {
        path[0] if len(path) == 1 and isinstance(path[0], str) else own_name(leaf): leaf
        for path, leaf in tree.flatten_with_path(structure)
    }


def dtype_of(tensor: Any) -> DType:
    dtype = tf.as_dtype(tensor.dtype)
    return STRING if dtype == tf.string else wire_dtype(dtype.as_numpy_dtype)


def shape_of(tensor: Any) -> Shape:
    return tuple(ANY if size is None else size for size in tensor.shape)


def _like(name: str, example: Any) -> Any:
    """An input that takes any number of rows such as the example's."""
    array = as_tensor(f"examples[{name!r}]", example)
    dtype = "string" if array.dtype == STRING else array.dtype.name
    # NumPy's floats are float64 unless one takes care, and a model rounds them at once.
    if dtype == "float64" and not tf.is_tensor(example):
        dtype = keras.config.floatx()
    shape = (None, *array.shape[1:]) if array.ndim else ()
    return keras.Input(batch_shape=shape, dtype=dtype, name=name.replace("/", "_"))


def _takes_keywords(model: Any, names: list[str]) -> bool:
    signature = inspect.signature(model.call)
    try:
        if names and all(name in signature.parameters for name in names):
            signature.bind(**dict.fromkeys(names))
            return True
        signature.bind(dict.fromkeys(names))
    except TypeError as error:
        raise ValueError(f"examples has {names}, which call cannot take: {error}") from None
    return False


def _fit(name: str, tensor: Any, example: Any, *, widen: bool) -> Array:
    if tensor.sparse or getattr(tensor, "ragged", False):
        raise ValueError(f"the input {name!r} is sparse or ragged, but needs to be padded")
    dtype, shape = dtype_of(tensor), shape_of(tensor)
    if widen and dtype == np.int32:
        dtype = np.dtype(np.int64)
    array = np.array(cast_tensor(f"examples[{name!r}]", example, dtype))
    if shape[-1:] == (1,) and array.ndim == len(shape) - 1:
        return array[..., None]
    if array.shape[-1:] == (1,) and array.ndim == len(shape) + 1:
        return array[..., 0]
    return array
