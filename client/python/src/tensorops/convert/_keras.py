"""Walks a Keras graph, and gives each call to the pipeline or to the head.

Every call also runs on the examples, so a check holds what Keras's own layers gave.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from .._dtypes import Array
from .._pipelines._bundle import Bundle, Table
from . import _keras_rules
from ._digest import head_digest
from ._keras_inputs import Inputs, dtype_of, graph_of, named, shape_of
from ._keras_state import contents_of, copy_layer
from ._options import Options
from ._plan import ANY, NO_SUCH_OP, Plan, Served, Stays, unused
from ._requests import Batch
from ._verify import Split, verify
from .keras_layers import Head, MaskZero


@dataclass(eq=False)
class _Value:
    """A tensor of the model. The server computes it, or the head has it, or both."""

    name: str
    example: Any
    served: Served | None = None
    in_head: Any = None
    # For rows from an Embedding with `mask_zero`: the ids that decide their mask.
    masked_by: "_Value | None" = None


def convert(model: Any, examples: Mapping[str, Any], options: Options) -> Bundle:
    splitter = _Splitter(options)
    declared = Inputs(model, examples, splitter.plan)
    graph = declared.graph or _graph_of_call(model, declared, splitter.plan.examples)
    by_tensor = {id(tensor): splitter.input(name) for name, tensor in declared.declared.items()}
    inputs = [by_tensor[id(tensor)] for tensor in graph.inputs]
    if isinstance(model, keras.Sequential) and declared.graph:
        inputs = [splitter.fit(model, *pair, "") for pair in zip(inputs, graph.inputs, strict=True)]
    outputs = splitter.run(graph, inputs, "")
    if isinstance(outputs, dict):
        for name, value in named(outputs, lambda value: value.name).items():
            value.name = name
    elif isinstance(model, keras.utils.FeatureSpace):
        outputs.name = "features"
    head = splitter.head(outputs, f"{model.name}_head")
    bundle = splitter.plan.bundle(head, head.head_digest)

    def original(batch: Batch) -> list[Array]:
        return _arrays(declared.run(batch))

    split = Split(original, splitter.features, lambda x: _arrays(head(x)), declared.resize)
    verify(splitter.plan, bundle, split)
    return bundle


class _Splitter:
    def __init__(self, options: Options) -> None:
        self.plan = Plan(options)
        self._tables: dict[int, Table] = {}
        self._inputs: dict[str, _Value] = {}
        # The calls that the server makes, in order: each result, operation and arguments.
        self._moved: list[tuple[_Value, Any, Any, Any]] = []
        self._features: dict[str, _Value] = {}
        self._head_inputs: dict[str, Any] = {}
        # The head's operations by name, and by the id of each of the model's, the head's copy.
        self._names: dict[str, Any] = {}
        self._copies: dict[int, Any] = {}

    def input(self, name: str) -> _Value:
        example = tf.constant(self.plan.examples[name])
        self._inputs[name] = _Value(name, example, self.plan.inputs[name])
        return self._inputs[name]

    def run(self, graph: Any, inputs: list[_Value], path: str) -> Any:
        values = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for _, nodes in sorted(graph._nodes_by_depth.items(), reverse=True):
            for node in nodes:
                if node.operation and not node.is_input:
                    args, kwargs = node.arguments.fill_in(values)
                    results = self._call(node.operation, args, kwargs, path, node.outputs[0])
                    values.update(zip(map(id, node.outputs), tree.flatten(results), strict=True))
        return tree.map_structure(lambda x: values[id(x)], graph._outputs_struct)

    def head(self, outputs: Any, name: str) -> Any:
        tensors = self._tensors(outputs)
        head = Head(dict(sorted(self._head_inputs.items())), tensors, name=name)
        head.head_digest = head_digest(head, contents_of)
        return head

    def features(self, batch: Batch) -> Batch:
        """What Keras's own layers give for the pipeline's outputs."""
        tensors = {value: tf.constant(batch[name]) for name, value in self._inputs.items()}
        for value, operation, *arguments in self._moved:
            args, kwargs = _replace(arguments, tensors.get)
            tensors[value] = operation(*args, **kwargs)
        return {name: tensors[value].numpy() for name, value in self._features.items()}

    def fit(self, model: Any, value: _Value, tensor: Any, path: str) -> _Value:
        """Converts a model's argument for its input `tensor`, as calling the model does."""
        for apply in _conversions(model, value.example, tensor):
            shape = (None, *value.example.shape[1:])
            result = apply(keras.KerasTensor(shape, value.example.dtype.name))
            value = self._call(result._keras_history.operation, [value], {}, path, result)
        return value

    def _call(self, operation: Any, args: Any, kwargs: Any, path: str, declared: Any = None) -> Any:
        name = path + operation.name
        if operation.name.endswith("_preprocessor") and args and isinstance(args[0], _Value):
            # A FeatureSpace names these after their kind, which tells no two features apart.
            name = f"{args[0].name}_preprocessor"
        is_plain = len(args) == 1 and all(
            each is None or each is False for each in tree.flatten(kwargs)
        )
        if is_plain and (graph := graph_of(operation)) is not None:
            pairs = list(zip(_in_input_order(graph, args[0]), graph.inputs, strict=True))
            # A model keeps a mask through its conversions, where separate ops would drop it.
            if not any(
                _has_mask(value.example) and _conversions(operation, value.example, tensor)
                for value, tensor in pairs
            ):
                return self.run(graph, [self.fit(operation, *x, path) for x in pairs], f"{name}/")
        if (
            is_plain
            and type(operation) is keras.layers.Pipeline
            and all(map(_keras_rules.find, operation.layers))
        ):
            value = args[0]
            for layer in operation.layers:
                value = self._call(layer, [value], {}, f"{name}/")
            return value

        example = _run(operation, args, kwargs)
        kind = type(operation).__name__
        try:
            served = self._move(name, operation, args, kwargs, example, declared)
        except Stays as reason:
            self.plan.stayed(name, kind, str(reason))
            tensors = self._keep(operation, args, kwargs)
            return tree.map_structure(lambda x, y: _Value(name, x, in_head=y), example, tensors)
        self.plan.moved(name, kind)
        masked_by = _values_in(args, kwargs)[0] if getattr(operation, "mask_zero", False) else None
        value = _Value(name, example, served, masked_by=masked_by)
        self._moved.append((value, operation, args, kwargs))
        return value

    def _move(
        self, name: str, operation: Any, args: Any, kwargs: Any, example: Any, declared: Any
    ) -> Served:
        if (rule := _keras_rules.find(operation)) is None:
            raise Stays(NO_SUCH_OP)
        if not isinstance(example, tf.Tensor):
            raise Stays("its result is not one dense tensor")
        for value in _values_in(args, kwargs):
            if value.served is None:
                raise Stays(f"its input comes from {value.name}, which stayed")
            # An op passes a mask on too, if it gives back the very tensor that it took.
            is_masking = getattr(operation, "supports_masking", False) or _has_mask(example)
            if value.masked_by and is_masking:
                raise Stays(f"it passes on the mask of {value.name}")
        constants = np.ndarray | keras.Variable
        if any(isinstance(x, constants) or tf.is_tensor(x) for x in tree.flatten([args, kwargs])):
            raise Stays("one of its inputs is a constant")

        signature = inspect.signature(operation.call)
        given = {key: each for key, each in kwargs.items() if key in signature.parameters}
        operands = signature.bind(*args, **given).args
        shape = None if declared is None else shape_of(declared)
        call = _keras_rules.Call(operation, dtype_of(example), shape, self._tables)
        served = rule(call, *_replace(operands, lambda value: value.served))
        self.plan.accept(name, served, call.dtype, example.shape)
        return served

    def _keep(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Adds a call to the head."""
        if isinstance(operation, keras.Layer):
            if id(operation) not in self._copies:
                copy = copy_layer(operation, lambda layer: _arrays(_run(layer, args, kwargs)))
                self._copies[id(operation)] = copy
            operation = self._copies[id(operation)]
        # A subclassed model passes its own weights to ops, and training changes them.
        args, kwargs = tree.map_structure(
            lambda x: x.numpy() if isinstance(x, keras.Variable | tf.Variable) else x,
            [args, kwargs],
        )
        values = _values_in(args, kwargs)
        tensors = self._tensors(values)

        def apply(inputs: list[Any]) -> Any:
            by_value = dict(zip(values, inputs, strict=True))
            new_args, new_kwargs = _replace([args, kwargs], by_value.get)
            return operation(*new_args, **new_kwargs)

        if self._names.setdefault(operation.name, operation) is operation:
            return apply(tensors)
        # Nested models may use one name twice, which only a model between them allows.
        inner = [keras.Input(batch_shape=x.shape, dtype=x.dtype, sparse=x.sparse) for x in tensors]
        wrapper = keras.Model(inner, apply(inner), name=unused(operation.name, self._names))
        self._names[wrapper.name] = wrapper
        return wrapper(tensors)

    def _tensors(self, values: Any) -> Any:
        """The head's tensors. One that the server computes becomes an output of the pipeline."""
        return _replace(values, self._tensor)

    def _tensor(self, value: _Value) -> Any:
        if value.in_head is None and (served := value.served):
            name = unused(value.name.replace("/", "_"), self._names)
            self.plan.output(name, served, value.example.numpy())
            self._features[name] = value
            shape = [None if size == ANY else size for size in served.shape]
            value.in_head = keras.Input(
                batch_shape=shape, dtype=value.example.dtype.name, name=name
            )
            self._head_inputs[name] = self._names[name] = value.in_head
            if value.masked_by:
                ids = self._tensor(value.masked_by)
                mask = MaskZero(name=unused(f"{name}_mask", self._names), autocast=False)
                self._names[mask.name] = mask
                value.in_head = mask([value.in_head, ids])
        return value.in_head


def _graph_of_call(model: Any, inputs: Inputs, examples: Batch) -> Any:
    """A subclassed model's graph."""
    # That builds a model which has never been called.
    inputs.run(examples)
    try:
        outputs = inputs.apply(model.call, inputs.declared)
        return keras.Function(list(inputs.declared.values()), outputs)
    # The model's own code runs on symbolic tensors, and can fail on them in any way.
    except Exception as error:
        raise ValueError(
            f"{type(model).__name__}.call does not take Keras's symbolic tensors, so it converts "
            f"only with whole=True: {error}"
        ) from error


def _in_input_order(graph: Any, given: Any) -> list[_Value]:
    if isinstance(given, dict) and not isinstance(graph._inputs_struct, dict):
        return [given[tensor.name] for tensor in graph.inputs]
    if isinstance(given, dict):
        given = {key: given[key] for key in graph._inputs_struct}
    return list(tree.flatten(given))


def _conversions(model: Any, example: Any, tensor: Any) -> list[Callable[[Any], Any]]:
    """The ops by which calling `model` makes `example` fit its input `tensor`."""
    dtypes = [example.dtype]
    # Some versions of Sequential first round floats to their own dtype, as a layer does.
    converts = getattr(model, "_convert_input_args", False) and model.autocast
    if converts and example.dtype.is_floating:
        dtypes.append(tf.as_dtype(model.input_dtype))
    dtypes.append(tf.as_dtype(tensor.dtype))
    steps: list[Callable[[Any], Any]] = [
        partial(keras.ops.cast, dtype=new.name) for old, new in pairwise(dtypes) if new != old
    ]
    if (extra := len(example.shape) - len(tensor.shape)) != 0:
        steps.append(partial(keras.ops.squeeze if extra > 0 else keras.ops.expand_dims, axis=-1))
    return steps


def _has_mask(tensor: Any) -> bool:
    return getattr(tensor, "_keras_mask", None) is not None


def _values_in(*structures: Any) -> list[_Value]:
    return list(dict.fromkeys(x for x in tree.flatten(structures) if isinstance(x, _Value)))


def _replace(structure: Any, replace: Any) -> Any:
    return tree.map_structure(lambda x: replace(x) if isinstance(x, _Value) else x, structure)


def _run(operation: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = _replace([args, kwargs], lambda value: value.example)
    return operation(*args, **kwargs)


def _arrays(results: Any) -> list[Array]:
    return [np.asarray(x) for x in tf.nest.flatten(results, expand_composites=True)]
