"""Replaces the operators that the server's ONNX Runtime computes wrongly for int64.

Its minimum, maximum and sign go wrong for some numbers of more than 31 bits, such as hashed ids,
and its truncating remainder passes through a double. Its comparisons and divisions are right.
"""

from collections.abc import Callable
from functools import partial, reduce
from itertools import count
from typing import Any

import numpy as np

from ._onnx_graph import attribute, element_types, onnx, subgraphs

_TYPES = onnx.TensorProto
# Adds a node, given its operator, inputs and attributes, and gives the name of its result.
_Add = Callable[..., str]


def replace_int64_operators(model: Any) -> None:
    _replace(model.graph, element_types(model))


def _replace(graph: Any, types: dict[str, int]) -> None:
    nodes: list[Any] = []
    for node in graph.node:
        for body in subgraphs(node):
            _replace(body, types)
        is_int64 = _TYPES.INT64 in (types.get(name) for name in [*node.input[:1], *node.output])
        is_right = node.op_type == "Mod" and not attribute(node, "fmod")
        if node.op_type in _FORMULAS and is_int64 and not is_right:
            nodes += _expand(node)
        else:
            nodes.append(onnx.NodeProto())
            nodes[-1].CopyFrom(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _expand(node: Any) -> list[Any]:
    nodes: list[Any] = []
    names = (f"{node.output[0]}/int64_{number}" for number in count())

    def add(op: str, *inputs: str | float, **attributes: Any) -> str:
        operands = [x if isinstance(x, str) else add("Constant", value=_tensor(x)) for x in inputs]
        nodes.append(onnx.helper.make_node(op, operands, [name := next(names)], **attributes))
        return name

    result = _FORMULAS[node.op_type](add, node)
    return [*nodes, onnx.helper.make_node("Identity", [result], node.output, node.name)]


def _tensor(number: float) -> Any:
    return onnx.numpy_helper.from_array(np.array(number, "i8" if type(number) is int else "f8"))


def _choose(comparison: str, add: _Add, x: str, y: str) -> str:
    return add("Where", add(comparison, x, y), x, y) if y else x


def _clip(add: _Add, node: Any) -> str:
    x, low, high = [*node.input, "", ""][:3]
    return _choose("Less", add, _choose("Greater", add, x, low), high)


def _sign(add: _Add, node: Any) -> str:
    x = node.input[0]
    return add("Where", add("Less", x, 0), -1, add("Where", add("Greater", x, 0), 1, 0))


def _remainder(add: _Add, node: Any) -> str:
    x, y = node.input
    return add("Sub", x, add("Mul", add("Div", x, y), y))


def _reduce(add: _Add, node: Any) -> str:
    """Finds the extreme's upper 32 bits, and then its lower ones among the numbers with those."""
    x, *axes = node.input
    given = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}

    def extreme(values: str, **attributes: int) -> str:
        return add(node.op_type, values, *axes, **given | attributes)

    low = add("Mod", x, 2**32)
    high = add("Cast", add("Div", add("Sub", x, low), 2**32), to=_TYPES.INT32)
    is_candidate = add("Equal", high, extreme(high, keepdims=1))
    loser = 0.0 if node.op_type == "ReduceMax" else 2.0**32
    lows = add("Where", is_candidate, add("Cast", low, to=_TYPES.DOUBLE), loser)
    upper, lower = (add("Cast", extreme(each), to=_TYPES.INT64) for each in (high, lows))
    return add("Add", add("Mul", upper, 2**32), lower)


_FORMULAS: dict[str, Callable[[_Add, Any], str]] = {
    "Clip": _clip,
    "Max": lambda add, node: reduce(partial(_choose, "Greater", add), node.input),
    "Min": lambda add, node: reduce(partial(_choose, "Less", add), node.input),
    "Mod": _remainder,
    "ReduceMax": _reduce,
    "ReduceMin": _reduce,
    "Sign": _sign,
}
