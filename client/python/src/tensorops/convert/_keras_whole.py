"""Converts a whole Keras model: preprocessing layers and tables to our steps, and the rest to ONNX.

It reads the TensorFlow graph that the model traces to, so that functional and subclassed models,
custom layers and masks all take one path.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from keras import tree

from .._dtypes import Array
from .._pipelines._bundle import Bundle, Table
from . import _keras_rules, _plan
from ._keras_export import export
from ._keras_inputs import Inputs, dtype_of, shape_of
from ._keras_trace import LayerCall, Trace
from ._monotone import move_boundaries
from ._options import Options
from ._plan import ANY, Plan, Served, Stays
from ._requests import Batch
from ._whole import Capture, whole_bundle

# ONNX computes these too, so they are steps of ours only where that needs no further ONNX step.
_ARITHMETIC_LAYERS = ("Normalization", "Rescaling")
_STEP_LAYERS = (
    *("CategoryEncoding", "Discretization", "Embedding", "HashedCrossing", "Hashing"),
    *("IntegerLookup", "StringLookup", "TextVectorization", *_ARITHMETIC_LAYERS),
)
_INEXACT_OPS = {
    *("Acosh", "Asinh", "Atan", "Atanh", "Elu", "Erf", "Erfc", "Exp", "Expm1", "Log", "Log1p"),
    *("Pow", "Rsqrt", "Selu", "Sigmoid", "Sinh", "Softplus", "Softsign", "Tanh"),
}
_ELEMENTWISE_OPS = {
    *("Abs", "Add", "AddV2", "Cast", "Equal", "Floor", "Greater", "GreaterEqual", "Identity"),
    *("IsNan", "Less", "LessEqual", "Maximum", "Minimum", "Mul", "Neg", "OnesLike", "RealDiv"),
    *("Reciprocal", "Relu", "SelectV2", "Sign", "Sqrt", "Square", "Sub", "ZerosLike"),
    *_INEXACT_OPS,
}
_RESHAPING_OPS = ("ExpandDims", "Reshape", "Squeeze")
# TensorFlow computes the last few elements of a tensor without SIMD, and `log` then differs in its
# last bit. A function is judged by what it gives for the others.
_SIMD_ELEMENTS = 64


def convert(model: Any, examples: Mapping[str, Any], options: Options) -> Bundle:
    plan = Plan(options)
    inputs = Inputs(model, examples, plan)
    # That builds a model which has never been called.
    inputs.run(plan.examples)
    specs = {
        name: tf.TensorSpec(tensor.shape, tf.constant(plan.examples[name]).dtype)
        for name, tensor in inputs.declared.items()
    }
    trace = Trace(model, partial(inputs.apply, model), specs, _can_be_step)
    results = dict(zip(_plan.output_names(trace.results), _leaves(trace.results), strict=True))
    for name, tensor in results.items():
        if not isinstance(tensor, tf.Tensor):
            raise ValueError(f"the model's result {name!r} is not a dense tensor")

    splitter = _Splitter(trace, plan)
    for call in trace.calls:
        splitter.visit(call)
    outputs = {name: splitter.served(tensor) for name, tensor in results.items()}
    feeds = splitter.feeds
    fetches = [trace.graph.get_tensor_by_name(name) for name in splitter.computed]
    graph, read = export(trace, list(map(trace.graph.get_tensor_by_name, feeds)), fetches)

    known = {**feeds, **splitter.computed, **{results[k].name: x for k, x in outputs.items()}}
    compute = splitter.function(list(map(trace.graph.get_tensor_by_name, known)))

    def values(batch: Batch) -> dict[Served, Array]:
        return dict(zip(known.values(), compute(batch), strict=True))

    def original(batch: Batch) -> list[Array]:
        return [np.asarray(x) for x in _leaves(inputs.run(batch))]

    # Where an eager model's bucket may depend on a value's position in the batch, the graph judges.
    judge = splitter.function(list(results.values())) if splitter.moves else original
    return whole_bundle(plan, Capture(graph, feeds, outputs, judge, values, inputs.resize, read))


def _can_be_step(layer: Any) -> bool:
    return type(layer).__name__ in _STEP_LAYERS and _keras_rules.find(layer) is not None


def _name_of(layer: Any, operands: Any) -> str:
    """A FeatureSpace names a layer after its kind, which tells no two features apart."""
    if not layer.name.endswith("_preprocessor"):
        return str(layer.name)
    source = operands[0]
    while source.op != "input" and (earlier := next(source.operands(), None)):
        source = earlier
    return f"{source.label or 'feature'}_preprocessor"


def _leaves(results: Any) -> list[Any]:
    """In their own order, where Keras would sort a dict."""
    if isinstance(results, Mapping):
        return _leaves(list(results.values()))
    is_sequence = isinstance(results, list | tuple)
    return [leaf for each in results for leaf in _leaves(each)] if is_sequence else [results]


@dataclass(frozen=True)
class _Move:
    """A Discretization's input, as a function of each element of an exact tensor."""

    source: Any
    result: Any
    function: Callable[[Array], Array]


class _Splitter:
    def __init__(self, trace: Trace, plan: Plan) -> None:
        self._trace, self._plan = trace, plan
        self._tables: dict[int, Table] = {}
        # These go by the names of tensors.
        self.feeds = {trace.inputs[name].name: x for name, x in plan.inputs.items()}
        self.computed: dict[str, Served] = {}
        self._resolved: dict[str, Served | None] = {}
        self.moves: list[_Move] = []
        self._varying = set(self.feeds)
        for op in trace.graph.get_operations():
            if any(x.name in self._varying for x in op.inputs):
                self._varying.update(x.name for x in op.outputs)

    def visit(self, call: LayerCall) -> None:
        layer, kind = call.layer, type(call.layer).__name__
        signature = inspect.signature(layer.call)
        given = {key: x for key, x in call.kwargs.items() if key in signature.parameters}
        operands = signature.bind(*call.args, **given).args
        tensors = [x for x in tree.flatten(operands) if x is not None]
        if not all(isinstance(x, tf.Tensor) and x.shape.rank is not None for x in tensors):
            return
        if kind in _ARITHMETIC_LAYERS and self._resolve(tensors[0]) is None:
            return
        if not self._is_varying(call.result):
            return
        rule = _keras_rules.find(layer)
        assert rule is not None
        dtype = dtype_of(call.result)
        try:
            move = self._find_move(tensors[0]) if kind == "Discretization" else None
            bucketize = partial(self._bucketize, move) if move else None
            operands = tree.map_structure(
                lambda x: x if x is None else self.served(move.source if move else x), operands
            )
            served = rule(_keras_rules.Call(layer, dtype, None, self._tables, bucketize), *operands)
            self._plan.accept(name := _name_of(layer, operands), served, dtype, served.shape)
        except Stays as reason:
            self._trace.notes[id(layer)] = f" (no step of the server's fits, because {reason})"
            return
        self._plan.moved(name, kind)
        self.moves += [move] if move else []
        self.feeds[call.result.name] = served

    def served(self, tensor: Any) -> Served:
        if (served := self._resolve(tensor)) is not None:
            return served
        if tensor.name not in self.computed:
            shape = shape_of(tensor) if tensor.shape.rank is not None else self._shape_seen(tensor)
            self.computed[tensor.name] = _plan.computed(tensor.name, dtype_of(tensor), shape)
        return self.computed[tensor.name]

    def function(self, fetches: list[Any]) -> Callable[[Batch], list[Array]]:
        """Computes tensors of the graph, with each moved function as its boundaries took it."""
        feeds = list(self._trace.inputs.values())
        moves = []
        for move in {each.result.name: each for each in self.moves}.values():
            moves.append((move.function, self._trace.function(list(feeds), [move.source])))
            feeds.append(move.result)
        compute = self._trace.function(feeds, fetches)

        def run(batch: Batch) -> list[Array]:
            arrays = [batch[name] for name in self._trace.inputs]
            for function, source in moves:
                arrays.append(function(source(*arrays)[0]))
            return compute(*arrays)

        return run

    def _shape_seen(self, tensor: Any) -> list[int]:
        return [ANY] * self.function([tensor])(self._plan.examples)[0].ndim

    def _is_varying(self, tensor: Any) -> bool:
        return tensor.name in self._varying

    def _resolve(self, tensor: Any) -> Served | None:
        """Our own steps for a tensor that only casts, joins, reshapes or takes columns of feeds."""
        if tensor.name in self.feeds:
            return self.feeds[tensor.name]
        if tensor.name not in self._resolved:
            self._resolved[tensor.name] = None
            with suppress(Stays):
                self._resolved[tensor.name] = self._glue(tensor)
        return self._resolved[tensor.name]

    def _glue(self, tensor: Any) -> Served | None:
        op = tensor.op
        if op.type not in ("Cast", "ConcatV2", "Identity", "StridedSlice", *_RESHAPING_OPS):
            return None
        *data, last = op.inputs
        parts = [self._resolve(x) for x in (data if op.type == "ConcatV2" else op.inputs[:1])]
        if tensor.shape.rank is None or (x := parts[0]) is None or None in parts:
            return None
        if op.type == "ConcatV2":
            return _plan.concat([part for part in parts if part], tf.get_static_value(last))
        if op.type == "StridedSlice":
            return _plan.select(x, _key_of(op))
        if op.type in _RESHAPING_OPS:
            return _plan.reshape(x, shape_of(tensor))
        return _plan.cast(x, dtype_of(tensor))

    def _find_move(self, result: Any) -> _Move | None:
        """None if the tensor needs no move, or is not such a function."""
        if result.dtype != tf.float32 or not self._is_inexact(result):
            return None
        frontier, constants = {result.name: result}, []
        while True:
            latest = max(frontier.values(), key=lambda x: self._trace.order[x.op.name])
            source = frontier.pop(latest.name)
            if not frontier and not self._is_inexact(source):
                break
            if not self._is_elementwise(source):
                return None
            frontier |= {x.name: x for x in source.op.inputs if self._is_varying(x)}
            constants += [x for x in source.op.inputs if not self._is_varying(x)]
        shape = shape_of(source)
        if source.dtype != tf.float32 or shape != shape_of(result) or not shape:
            return None
        if any(x.shape.num_elements() != 1 for x in constants) and len(shape) != 2:
            raise Stays("the function before it differs from element to element")
        compute = self._trace.function([source], [result])

        def function(array: Array) -> Array:
            padded = np.concatenate([array, np.zeros((_SIMD_ELEMENTS, *array.shape[1:]), "f4")])
            return compute(padded)[0][: len(array)]

        return _Move(source, result, function)

    def _is_elementwise(self, tensor: Any) -> bool:
        return tensor.op.type in _ELEMENTWISE_OPS and tensor.name not in self.feeds

    def _is_inexact(self, tensor: Any) -> bool:
        """Whether the elementwise ops just before it include one that is not exact."""
        if not self._is_elementwise(tensor) or not self._is_varying(tensor):
            return False
        return tensor.op.type in _INEXACT_OPS or any(map(self._is_inexact, tensor.op.inputs))

    def _bucketize(self, move: _Move, x: Served, boundaries: Array) -> Served:
        row = [1 if size == ANY else size for size in x.shape[1:]]
        width = math.prod(row)

        def of_any_column(numbers: Array) -> Array:
            rows = np.resize(numbers, (-(-len(numbers) // width), *row))
            return move.function(rows).ravel()[: len(numbers)]

        def of_column(index: int, numbers: Array) -> Array:
            return move.function(np.repeat(numbers[:, None], width, 1))[:, index]

        try:
            if x.rank == 2 and width > 1 and self._differs_by_column(move, width):
                moved = [move_boundaries(partial(of_column, i), boundaries) for i in range(width)]
                return _plan.flatten(*(y.apply(_plan.column(x, i)) for i, y in enumerate(moved)))
            return move_boundaries(of_any_column, boundaries).apply(x)
        except Stays as reason:
            raise Stays(f"of the function before it, {reason}") from None

    @staticmethod
    def _differs_by_column(move: _Move, width: int) -> bool:
        # These bit patterns are spread over every sign and exponent.
        numbers = np.arange(0, 2**32, 2**20 + 1).astype(np.uint32).view(np.float32)
        results = move.function(np.repeat(numbers[:, None], width, 1))
        return not np.array_equal(results, results[:, :1].repeat(width, 1), equal_nan=True)


def _key_of(op: Any) -> tuple[Any, ...]:
    """The Python index that a StridedSlice stands for."""
    begins, ends, strides = map(tf.get_static_value, op.inputs[1:])
    if begins is None or ends is None or strides is None or op.get_attr("new_axis_mask"):
        raise Stays("its index is not fixed")

    def item(i: int) -> Any:
        def has(mask: str) -> bool:
            return bool(op.get_attr(f"{mask}_mask") >> i & 1)

        if has("ellipsis") or has("shrink_axis"):
            return ... if has("ellipsis") else int(begins[i])
        begin, end = None if has("begin") else int(begins[i]), None if has("end") else int(ends[i])
        return slice(begin, end, None if strides[i] == 1 else int(strides[i]))

    return tuple(map(item, range(len(begins))))
