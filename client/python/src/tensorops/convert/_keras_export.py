"""Writes a part of a traced Keras model as ONNX, with tf2onnx."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tf2onnx.tfonnx import process_tf_graph

from .._dtypes import Array
from ._keras_trace import Trace
from ._onnx_graph import nested_nodes, onnx

# The newest that tf2onnx writes. The next only adds to it, and has Equal take strings.
_OPSET, _DECLARED_OPSET = 18, 19


def export(
    trace: Trace, feeds: list[Any], fetches: list[Any]
) -> tuple[Any, Callable[[Any], Array]]:
    """A model that computes `fetches` from `feeds`, and a reader of its constants.

    Its values have the tensors' names. Its tables are external data, which may pass 2 GB.
    """
    tables: dict[str, Any] = {}

    def read(tensor: Any) -> Array:
        if tensor.name in tables:
            return _contents(*tables[tensor.name])
        return np.asarray(onnx.numpy_helper.to_array(tensor))

    if not fetches:
        return None, read
    definition, inputs = _frozen(trace, {tensor.op.name for tensor in feeds}, fetches, tables)
    # Our errors name the ops that it cannot convert, and their layers.
    logger = logging.getLogger("tf2onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(definition, name="")
            # tf2onnx's other entry points have TensorFlow optimise the graph first. That turns a
            # division into a product, which is then no longer exact.
            model = process_tf_graph(
                graph,
                opset=_OPSET,
                input_names=inputs,
                output_names=[tensor.name for tensor in fetches],
                custom_op_handlers={
                    op: (partial(_expand, formula), []) for op, formula in _FORMULAS.items()
                },
            ).make_model("")
    # Its handlers fail with many kinds of error.
    except Exception as error:
        named = [op for op in trace.graph.get_operations() if op.name in str(error)]
        op = max(named, key=lambda each: len(each.name), default=None)
        subject = f"{op.type} in {trace.describe(op)}" if op else "the model"
        raise ValueError(f"tf2onnx cannot convert {subject}: {error}") from error
    finally:
        logger.setLevel(level)
    for node in nested_nodes(model.graph.node):
        # It makes these of tensor lists, and leaves their other inputs for its optimiser to drop.
        if node.op_type == "Identity":
            del node.input[1:]
    _describe_nodes(trace, model)
    next(each for each in model.opset_import if not each.domain).version = _DECLARED_OPSET
    for name, (captured, like) in tables.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(like.dtype.as_numpy_dtype))
        table = model.graph.initializer.add(name=name, data_type=dtype, dims=like.shape)
        table.external_data.add()
        table.doc_string = trace.weight_names.get(id(captured), "table")
    return model, read


def _frozen(
    trace: Trace, feeds: set[str], fetches: list[Any], tables: dict[str, Any]
) -> tuple[Any, list[str]]:
    """The ops that are needed, with constants for what they captured, and the inputs' names.

    What is only gathered from becomes an input too, and is added to `tables`.
    """
    captured = {inner.op.name: outer for outer, inner in trace.graph.captures}
    definition = trace.graph.as_graph_def(add_shapes=True)
    nodes = {node.name: node for node in definition.node}
    kept: dict[str, Any] = {}
    inputs = []

    def add_input(name: str, like: Any) -> None:
        kept[name] = node = tf.compat.v1.NodeDef(name=name, op="Placeholder")
        node.attr["dtype"].type = like.dtype.as_datatype_enum
        node.attr["shape"].shape.CopyFrom(like.shape.as_proto())
        inputs.append(f"{name}:0")

    pending = [tensor.op for tensor in fetches]
    while pending:
        if (op := pending.pop()).name in kept:
            continue
        kept[op.name] = node = tf.compat.v1.NodeDef(name=op.name)
        if op.name in feeds:
            add_input(op.name, op.outputs[0])
        elif (source := _captured_source(trace, op, captured)) is None:
            node.CopyFrom(nodes[op.name])
            # The others only wait for assertions.
            node.input[:] = [name for name in node.input if not name.startswith("^")]
            node.attr.pop("_class", None)
            pending += [tensor.op for tensor in op.inputs]
        elif _is_only_gathered(result := op.outputs[0]):
            name = f"{source}_table"
            if name not in kept:
                add_input(name, result)
                tables[f"{name}:0"] = captured[source], result
            node.op, node.input[:] = "Identity", [name]
            node.attr["T"].type = result.dtype.as_datatype_enum
        else:
            node.op = "Const"
            node.attr["dtype"].type = result.dtype.as_datatype_enum
            value = _contents(captured[source], result)
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, result.dtype))
    del definition.node[:]
    definition.node.extend(kept.values())
    return definition, inputs


def _captured_source(trace: Trace, op: Any, captured: dict[str, Any]) -> str | None:
    """The name of the captured tensor that the op is, or of the variable that it reads."""
    resources = [x.op.name for x in op.inputs if x.dtype == tf.resource]
    if not resources:
        return op.name if op.name in captured else None
    if op.type != "ReadVariableOp" or resources[0] not in captured:
        raise ValueError(
            f"{op.type} in {trace.describe(op)} uses a lookup table or a variable in a way that "
            "ONNX does not have"
        )
    return str(resources[0])


def _is_only_gathered(tensor: Any) -> bool:
    return all(
        _is_only_gathered(op.outputs[0])
        if op.type == "Identity"
        else op.type == "GatherV2" and op.inputs[0] is tensor
        for op in tensor.consumers()
    )


def _contents(captured: Any, like: Any) -> Array:
    if captured.dtype == tf.resource:
        captured = tf.raw_ops.ReadVariableOp(resource=captured, dtype=like.dtype)
    return np.asarray(captured.numpy())


def _describe_nodes(trace: Trace, model: Any) -> None:
    """tf2onnx names a node after its op, and any others that the op needs after that node."""
    ops = {op.name: op for op in trace.graph.get_operations()}
    for node in model.graph.node:
        names = (
            x.partition(":")[0].rpartition("__")[0] or x.partition(":")[0] for x in node.output
        )
        if op := ops.get(node.name) or next((ops[x] for x in names if x in ops), None):
            for each in nested_nodes([node]):
                each.doc_string = trace.describe(op)


def _expand(formula: Callable[..., str], graph: Any, node: Any, name: str, _: Any) -> None:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(graph.get_dtype(node.input[0]))
    numbers = iter(range(100))

    def op(kind: str, *inputs: str | float, **attributes: int) -> str:
        operands = [
            x
            if isinstance(x, str)
            else graph.make_const(f"{name}__{next(numbers)}", np.array(x, dtype)).output[0]
            for x in inputs
        ]
        made = graph.make_node(kind, operands, attributes, name=f"{name}__{next(numbers)}")
        return str(made.output[0])

    if dtype.kind in "iu" and (dtype != np.uint64 or node.type not in _COMPARISONS):
        formula = _INTEGER_FORMULAS.get(node.type, formula)
    result = formula(op, *node.input)
    node.type = "Identity"
    graph.replace_inputs(node, [result])


def _log1p(op: Callable[..., str], x: str) -> str:
    """Corrects the logarithm for what the sum with 1 has rounded away."""
    total = op("Add", x, 1)
    lost = op("Div", op("Sub", x, op("Sub", total, 1)), total)
    return op("Add", op("Log", total), op("Where", op("IsNaN", lost), 0, lost))


def _expm1(op: Callable[..., str], x: str) -> str:
    """2 * exp(x / 2) * sinh(x / 2) keeps the digits of a small result."""
    half = op("Mul", x, 0.5)
    small = op("Mul", op("Mul", op("Exp", half), op("Sinh", half)), 2)
    return op("Where", op("Less", op("Abs", x), 1), small, op("Sub", op("Exp", x), 1))


def _floor_mod(op: Callable[..., str], x: str, y: str) -> str:
    rest = op("Mod", x, y, fmod=1)
    has_other_sign = op("Less", op("Mul", op("Sign", rest), op("Sign", y)), 0)
    return op("Where", has_other_sign, op("Add", rest, y), rest)


def _compare(kind: str, op: Callable[..., str], x: str, y: str) -> str:
    return op("Not", op("Equal", x, y)) if kind == "NotEqual" else op(kind, x, y)


def _compare_integers(kind: str, op: Callable[..., str], *inputs: str) -> str:
    """tf2onnx makes a loop's counter int64, and leaves its limit int32."""
    return _compare(kind, op, *(op("Cast", x, to=onnx.TensorProto.INT64) for x in inputs))


# tf2onnx would compare int32 as floats, and strings as integers.
_COMPARISONS = {
    **{name: name for name in ("Equal", "Greater", "Less", "NotEqual")},
    **{"GreaterEqual": "GreaterOrEqual", "LessEqual": "LessOrEqual"},
}
# For TensorFlow's ops that ONNX lacks, or that tf2onnx gives other results for.
_INTEGER_FORMULAS: dict[str, Callable[..., str]] = {
    "FloorDiv": lambda op, x, y: op("Div", op("Sub", x, op("Mod", x, y)), y),
    "FloorMod": lambda op, x, y: op("Mod", x, y),
    **{name: partial(_compare_integers, kind) for name, kind in _COMPARISONS.items()},
}
_FORMULAS: dict[str, Callable[..., str]] = {
    "Erfc": lambda op, x: op("Sub", 1, op("Erf", x)),
    "Expm1": _expm1,
    "FloorDiv": lambda op, x, y: op("Floor", op("Div", x, y)),
    "FloorMod": _floor_mod,
    "Log1p": _log1p,
    **{name: partial(_compare, kind) for name, kind in _COMPARISONS.items()},
    "TruncateMod": lambda op, x, y: op("Mod", x, y, fmod=1),
    # TensorFlow approximates this one, so it must not pass for IEEE's 1 / sqrt(x).
    "Rsqrt": lambda op, x: op("Pow", x, -0.5),
}
