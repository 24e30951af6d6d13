"""Changes a graph so that its ONNX is exact where PyTorch's exporter is not, and is faster."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ._torch_capture import changes_its_input, expression

aten = torch.ops.aten

_JOINS = (aten.cat.default, aten.concat.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


def rewrite(graph: Any) -> None:
    """Also drops what nothing uses."""
    _join_with_fewer_operators(graph)
    graph.eliminate_dead_code(lambda x: x.op == "output" or changes_its_input(x))
    _divide_exactly(graph)
    _squeeze_fixed_axes(graph)
    for node in graph.find_nodes(op="call_function", target=torch.sym_sqrt):
        node.target, node.args = operator.pow, (*node.args, 0.5)


def _squeeze_fixed_axes(graph: Any) -> None:
    """ONNX would drop the axis of a single row too, and fail on a named axis that is not 1."""
    for node in graph.nodes:
        if node.target in (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims):
            x, *named = node.args
            sizes = x.meta["val"].shape
            axes = np.ravel(named or range(len(sizes))).tolist() if sizes else []
            axes = [axis for axis in axes if expression(sizes[axis]) == 1]
            node.target = aten.squeeze.dims if axes else aten.alias.default
            node.args = (x, axes) if axes else (x,)


def _divide_exactly(graph: Any) -> None:
    """The exporter divides some integers as floats, and rounds a float's quotient before its floor.

    Either would choose another row for an id that is large or lies near a multiple.
    """
    for node in graph.nodes:
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
        mode = node.kwargs.get("rounding_mode")
        if function := _DIVISIONS.get((name.removesuffix("_"), mode)):
            node.target, node.kwargs = _promoting(function, changes_its_input(node)), {}


def _promoting(function: Callable[[Any, Any], Any], is_in_place: bool) -> Callable[[Any, Any], Any]:
    def divide(*operands: Any) -> Any:
        dtype = torch.result_type(*operands)
        a, b = (
            x.to(dtype) if isinstance(x, torch.Tensor) else torch.scalar_tensor(x, dtype=dtype)
            for x in operands
        )
        return operands[0].copy_(function(a, b)) if is_in_place else function(a, b)

    return divide


def _fmod(a: Any, b: Any) -> Any:
    if a.is_floating_point():
        return a.fmod(b)
    rest = a % b
    return torch.where((rest != 0) & ((a < 0) ^ (b < 0)), rest - b, rest)


def _remainder(a: Any, b: Any) -> Any:
    if not a.is_floating_point():
        return a % b
    rest = a.fmod(b)
    return torch.where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _floor_divide(a: Any, b: Any) -> Any:
    if not a.is_floating_point():
        return a // b
    rest = a.fmod(b)
    quotient = (a - rest) / b
    quotient = torch.where((rest != 0) & ((rest < 0) ^ (b < 0)), quotient - 1, quotient)
    floor = quotient.floor()
    return torch.where(b == 0, a / b, torch.where(quotient - floor > 0.5, floor + 1, floor))


def _trunc_divide(a: Any, b: Any) -> Any:
    return (a / b).trunc() if a.is_floating_point() else (a - _fmod(a, b)) // b


# By an operator's name and its rounding_mode.
_DIVISIONS: dict[tuple[str, str | None], Callable[[Any, Any], Any]] = {
    ("fmod", None): _fmod,
    ("remainder", None): _remainder,
    ("floor_divide", None): _floor_divide,
    **{(name, "floor"): _floor_divide for name in ("div", "divide")},
    **{(name, "trunc"): _trunc_divide for name in ("div", "divide")},
}


def _join_with_fewer_operators(graph: Any) -> None:
    """Models join a tensor for each table, and an operator for each costs more than the copy."""
    if any(map(changes_its_input, graph.nodes)):
        return
    for node in list(graph.nodes):
        if node.target not in (*_JOINS, aten.stack.default):
            continue
        parts, axis = node.args[0], (*node.args, node.kwargs.get("dim", 0))[1]
        if node.target in _JOINS and (source := _joined_again(parts, axis)):
            node.replace_all_uses_with(source)
            continue
        if node.target in _JOINS:
            if not all(x.target is aten.unsqueeze.default and x.args[1] == 1 for x in parts):
                continue
            parts = [x.args[0] for x in parts]
        shape = node.meta["val"].shape
        if axis == 1 and len(shape) == 3 and isinstance(shape[2], int):
            with graph.inserting_before(node):
                joined = graph.call_function(aten.cat.default, (parts, 1))
            joined.meta = dict(node.meta)
            node.target, node.kwargs = aten.reshape.default, {}
            node.args = joined, [-1, len(parts), shape[2]]


def _joined_again(parts: list[Any], axis: int) -> Any:
    """The tensor that was split into exactly these parts along this axis, if there is one."""
    split = parts[0].args[0] if parts[0].target is operator.getitem else None
    if split is None or split.target not in _SPLITS or (*split.args, 0)[2] != axis:
        return None
    every_part = [(operator.getitem, (split, i)) for i in range(len(split.meta["val"]))]
    return split.args[0] if [(x.target, x.args) for x in parts] == every_part else None
