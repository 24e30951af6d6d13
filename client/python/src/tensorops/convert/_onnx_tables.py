"""Takes out of an ONNX graph the tables that it gathers rows from, and looks them up in maps."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from .._dtypes import Array, DType
from .._pipelines._bundle import Table
from . import _plan
from ._onnx_graph import Graph, Key, attribute, bytes_of, onnx, subgraphs
from ._plan import ANY, Served, Stays

# A table of fewer bytes is not worth a step of its own.
_SMALLEST_TABLE = 1024


def extract_tables(graph: Graph, outputs: list[Served], examples: dict[str, Array]) -> None:
    """Makes a feed of each Gather's result, if it takes a table's rows by the model's inputs.

    `examples` has a value for each feed, and gets the new ones.
    """
    _hoist_gathers(graph)
    tables: dict[str, Table] = {}
    while gathers := _first_gathers(graph, outputs):
        names = list(dict.fromkeys(node.input[1] for node in gathers))
        found = graph.compute(names, examples)
        for node in gathers:
            source, name = _through_identities(graph, node.input[0]), node.input[1]
            if source not in tables:
                tables[source] = Table(graph.read(graph.constants[source]))
            ids, rows = found[name], tables[source].values
            if (ids < 0).any():
                name = _count_from_end(graph, name, len(rows), ids.dtype)
            keys = _exact_steps(graph, name) or _plan.computed(name, ids.dtype, [ANY] * ids.ndim)
            graph.feeds[node.output[0]] = lookup = _plan.lookup(tables[source], keys)
            lookup.label = graph.constants[source].doc_string or source.removesuffix(".weight")
            examples[node.output[0]] = np.asarray(rows[ids])


def _first_gathers(graph: Graph, outputs: list[Served]) -> list[Any]:
    """Those whose ids need no other of them."""
    from_inputs: set[Key] = set()
    behind_gather: set[Key] = set()
    gathers = []
    for key in graph.ancestors(outputs):
        node, parents = next(iter(graph.nodes_of([key])), None), graph.parents(key)
        is_size = node is not None and node.op_type in ("Shape", "Size")
        if key in graph.feeds or (not is_size and from_inputs.intersection(parents)):
            from_inputs.add(key)
        if behind_gather.intersection(parents):
            behind_gather.add(key)
        elif node is not None and _gathers_rows(graph, node) and node.input[1] in from_inputs:
            behind_gather.add(key)
            gathers.append(node)
    return gathers


def _hoist_gathers(graph: Graph) -> None:
    """Gathers before a loop what its body gathers slice by slice, as for PyTorch's EmbeddingBag."""
    for loop in graph.nodes_of(list(graph.producers)):
        for body in subgraphs(loop) if loop.op_type == "Loop" else []:
            inner = Graph(onnx.helper.make_model(body), {}, graph.read)
            for node in body.node:
                ids = _gathers_rows(graph, node) and inner.producers.get(node.input[1])
                if not ids or ids.op_type != "Slice" or len(ids.input) < 4:
                    continue
                is_outer = ids.input[0] in graph.producers or ids.input[0] in graph.feeds
                if is_outer and [0] in (x.small_constant(ids.input[3]) for x in (graph, inner)):
                    rows = _plan.unused(f"{node.output[0]}_rows", graph.producers)
                    inputs = [node.input[0], ids.input[0]]
                    graph.producers[rows] = onnx.helper.make_node("Gather", inputs, [rows])
                    inputs = [rows, *ids.input[1:]]
                    node.CopyFrom(onnx.helper.make_node("Slice", inputs, node.output, node.name))


def _gathers_rows(graph: Graph, node: Any) -> bool:
    if node.op_type != "Gather":
        return False
    tensor = graph.constants.get(_through_identities(graph, node.input[0]))
    if tensor is None or attribute(node, "axis", 0) not in (0, -len(tensor.dims)):
        return False
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return dtype.kind in "biuf" and bytes_of(tensor) >= _SMALLEST_TABLE


def _through_identities(graph: Graph, name: str) -> str:
    while (node := graph.producers.get(name)) and node.op_type == "Identity":
        name = node.input[0]
    return name


def _count_from_end(graph: Graph, ids: str, rows: int, dtype: DType) -> str:
    """Adds nodes that give a negative id the row that Gather gives it."""

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        name = _plan.unused(f"{ids}_{op}", graph.producers)
        graph.producers[name] = onnx.helper.make_node(op, inputs, [name], **attributes)
        return name

    zero, size = (
        add("Constant", value=onnx.numpy_helper.from_array(np.array(x, dtype))) for x in (0, rows)
    )
    return add("Where", add("Less", ids, zero), add("Add", ids, size), ids)


def _exact_steps(graph: Graph, name: str) -> Served | None:
    """Our own steps for a value that only casts, reshapes or takes columns of a feed."""
    if name in graph.feeds:
        return graph.feeds[name]
    node = graph.producers.get(name)
    if node is None or node.op_type not in _RULES:
        return None
    arguments = [graph.small_constant(each) for each in node.input[1:]]
    if None in arguments or (x := _exact_steps(graph, node.input[0])) is None:
        return None
    with suppress(Stays):
        result = _RULES[node.op_type](node, x, *arguments)
        for each in result, *result.operands():
            each.label = each.label or name
        return result
    return None


def _require_last(axes: Any, rank: int) -> None:
    if axes not in ([-1], [rank - 1]) or rank < 2:
        raise Stays("the server takes only columns of the last axis")


def _cast(node: Any, x: Served) -> Served:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(attribute(node, "to"))
    if dtype not in (np.int32, np.int64):
        raise Stays("it gives no ids")
    return _plan.cast(x, dtype)


def _gather(node: Any, x: Served, index: Any) -> Served:
    _require_last([attribute(node, "axis", 0)], x.rank)
    return _plan.select(x, (..., index))


def _slice(node: Any, x: Served, starts: Any = (), ends: Any = (), *more: Any) -> Served:
    axes, steps = (*more, [1])[:2] if more else ([0], [1])
    _require_last(axes, x.rank)
    if steps != [1] or x.shape[-1] == ANY:
        raise Stays("the server takes only a fixed range of columns")
    return _plan.select(x, (..., slice(starts[0], ends[0])))


def _squeeze(node: Any, x: Served, axes: Any = None) -> Served:
    _require_last(axes or attribute(node, "axes"), x.rank)
    return _plan.reshape(x, x.shape[:-1])


def _unsqueeze(node: Any, x: Served, axes: Any = None) -> Served:
    _require_last(axes or attribute(node, "axes"), x.rank + 1)
    return _plan.reshape(x, (*x.shape, 1))


_RULES: dict[str, Callable[..., Served]] = {
    "Cast": _cast,
    "Gather": _gather,
    "Identity": lambda _, x: x,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
}
