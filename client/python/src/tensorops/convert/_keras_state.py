"""Copies and describes Keras layers.

Their state is more than their weights: `adapt` sets vocabularies and boundaries, and a custom
layer may keep anything.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from .._dtypes import Array
from ._digest import head_digest
from ._plan import same_results

# Keys of a config that change no result, or that the layer's state and graph give exactly.
_IGNORED_KEYS = {
    *("name", "trainable", "shared_object_id", "build_config", "compile_config", "module"),
    *("layers", "input_layers", "output_layers", "code", "vocabulary", "vocabulary_size"),
}
_STATE_TYPES = float, np.ndarray, tf.Tensor, tf.Variable, tf.lookup.StaticHashTable, FunctionType


def copy_layer(layer: Any, run: Callable[[Any], list[Array]]) -> Any:
    """A layer that neither training nor `adapt` of the original changes.

    `run` gives a layer's results for the examples.
    """
    # A Lambda's config shares whatever its function refers to.
    if any(isinstance(each, keras.layers.Lambda) for each in layer._flatten_layers()):
        return _copy_attributes(layer, {})
    # A user's layer can fail to be rebuilt in any way at all.
    with suppress(Exception):
        rebuilt = type(layer).from_config(layer.get_config())
        run(rebuilt)
        # A config may hand over the original's own sublayers or variables.
        if not _parts_of(rebuilt) & _parts_of(layer):
            rebuilt.set_weights(layer.get_weights())
            is_equal = head_digest(rebuilt, contents_of) == head_digest(layer, contents_of)
            if is_equal and same_results(run(rebuilt), run(layer)):
                return rebuilt
    return _copy_attributes(layer, {})


def contents_of(item: Any) -> Any:
    """For head_digest. It leaves out names, which Keras numbers in order of creation."""
    if isinstance(item, keras.Operation):
        return _contents_of_operation(item)
    if isinstance(item, tf.lookup.StaticHashTable):
        keys, values = (tensor.numpy().tolist() for tensor in item.export())
        return sorted(zip(keys, values, strict=True))
    if isinstance(item, tf.Tensor | tf.Variable | keras.Variable):
        return np.asarray(item.numpy())
    return None


def _parts_of(layer: Any) -> set[int]:
    return set(map(id, [*layer._flatten_layers(), *layer.variables]))


def _contents_of_operation(operation: Any) -> Any:
    if isinstance(operation, keras.Function):
        return _contents_of_graph(operation)
    config = None
    # A custom layer need not have a config.
    with suppress(Exception):
        config = _without_ignored_keys(operation.get_config())
    if not isinstance(operation, keras.Layer):
        return config
    # A Discretization's summary is only for the next `adapt`.
    attributes = {
        name: value
        for name, value in vars(operation).items()
        if isinstance(value, _STATE_TYPES)
        and not (name.startswith("_") or name == "summary" or hasattr(keras.Layer, name))
    }
    sublayers = operation._flatten_layers(include_self=False, recursive=False)
    layers = [each for each in sublayers if not isinstance(each, keras.layers.InputLayer)]
    state = _global_state(getattr(operation, "function", None))
    return config, operation.dtype_policy.name, attributes, operation.weights, layers, state


def _contents_of_graph(graph: Any) -> Any:
    numbers = {id(tensor): number for number, tensor in enumerate(graph.inputs)}

    def numbered(structure: Any) -> Any:
        return tree.map_structure(
            lambda x: ["tensor", numbers[id(x)]] if isinstance(x, keras.KerasTensor) else x,
            structure,
        )

    calls = []
    for _, nodes in sorted(graph._nodes_by_depth.items(), reverse=True):
        for node in nodes:
            if node.operation and not node.is_input:
                arguments = numbered([node.arguments.args, node.arguments.kwargs])
                calls.append([node.operation, arguments])
                for tensor in node.outputs:
                    numbers[id(tensor)] = len(numbers)
    return numbered(graph._inputs_struct), calls, numbered(graph._outputs_struct)


def _without_ignored_keys(config: Any) -> Any:
    if isinstance(config, Mapping):
        kept = config.keys() - _IGNORED_KEYS
        return {key: _without_ignored_keys(config[key]) for key in kept}
    if isinstance(config, list | tuple):
        return [_without_ignored_keys(each) for each in config]
    return config


def _copy_attributes(item: Any, copies: dict[int, Any]) -> Any:
    """A deep copy of what can change. Tensors and lookup tables are replaced, never changed.

    copy.deepcopy does not serve, because Keras has it rebuild a layer from its config.
    """
    if id(item) in copies:
        return copies[id(item)]

    def inner(each: Any) -> Any:
        return _copy_attributes(each, copies)

    if isinstance(item, keras.Layer | keras.Variable):
        twin = copies[id(item)] = object.__new__(type(item))
        nodes = {"_inbound_nodes", "_outbound_nodes"}
        vars(twin).update({key: [] if key in nodes else inner(x) for key, x in vars(item).items()})
        if isinstance(item, keras.Function):
            vars(twin).update(_copy_graph(item, inner))
        return twin
    if isinstance(item, FunctionType) and (item.__closure__ or _global_state(item)):
        return _copy_function(item, copies)
    if isinstance(item, MethodType):
        return MethodType(item.__func__, inner(item.__self__))
    if isinstance(item, tf.Variable | np.ndarray):
        return copies.setdefault(id(item), copy.deepcopy(item))
    if isinstance(item, dict):
        return {key: inner(value) for key, value in item.items()}
    if isinstance(item, list):
        return list(map(inner, item))
    if isinstance(item, tuple):
        return getattr(item, "_make", tuple)(map(inner, item))
    return item


def _copy_function(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    state = _global_state(function)
    namespace = dict(function.__globals__) if state else function.__globals__
    cells = tuple(CellType() for _ in function.__closure__ or ())
    twin = FunctionType(function.__code__, namespace, None, None, cells)
    copies[id(function)] = update_wrapper(twin, function)
    twin.__defaults__ = _copy_attributes(function.__defaults__, copies)
    twin.__kwdefaults__ = function.__kwdefaults__
    namespace.update(_copy_attributes(state, copies))
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        # A cell is empty until its variable is assigned.
        with suppress(ValueError):
            cell.cell_contents = _copy_attributes(original.cell_contents, copies)
    return twin


def _global_state(function: Any) -> dict[str, Any]:
    """The layers and variables that a function reads from its module."""
    if not isinstance(function, FunctionType):
        return {}
    values = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    kinds = keras.Layer, keras.Variable, tf.Variable
    return {name: value for name, value in values.items() if isinstance(value, kinds)}


def _copy_graph(graph: Any, copy_of: Callable[[Any], Any]) -> dict[str, Any]:
    """The attributes that hold a model's graph, for a graph of copied layers."""
    inputs = tree.map_structure(
        lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype, sparse=x.sparse, name=x.name),
        graph._inputs_struct,
    )
    outputs = graph._run_through_graph(inputs, operation_fn=copy_of)
    attributes = vars(keras.Function(inputs, outputs))
    prefixes = "_inputs", "_outputs", "_nodes", "_operations"
    return {name: value for name, value in attributes.items() if name.startswith(prefixes)}
