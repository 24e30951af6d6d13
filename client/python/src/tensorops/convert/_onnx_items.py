"""Cuts from an ONNX graph the costly part that depends on the items' stored inputs alone.

That part becomes a step of its own, whose rows the server computes once for each item.
"""

import numpy as np

from ._onnx_graph import Graph, onnx, reads
from ._onnx_regrouping import FEWEST_STORED_COLUMNS
from ._onnx_rows import FEW, Trace

# A wider value would crowd the cache, and take about as long to read as to compute.
_MOST_ROW_BYTES = 8 << 10
_LAYERS = ("Conv", "Einsum", "GRU", "LSTM", "RNN")
_REPEATING = ("Expand", "Tile")


def values_to_cache(graph: Graph, trace: Trace, alone: set[str], outputs: list[str]) -> list[str]:
    """The last costly values of `alone`, on the way to the outputs."""
    costly: set[str] = set()
    for name in filter(alone.__contains__, trace.order):
        if name in graph.feeds:
            is_costly = "combiner" in graph.feeds[name].fields
        elif name in trace.rows:
            node = graph.producers[name]
            is_costly = _is_costly(node, trace) or not costly.isdisjoint(reads(node))
        else:
            continue
        costly.update([name] if is_costly else [])

    def can_be_cached(name: str) -> bool:
        if name not in costly or not trace.are_independent([name]):
            return False
        node, value = graph.producers.get(name), trace.few[name]
        # A node's other results would keep it, and so this name, in the rest of the graph.
        if node and (len(node.output) > 1 or node.op_type in _REPEATING):
            return False
        return value.dtype.kind in "biuf" and value.nbytes <= FEW * _MOST_ROW_BYTES

    chosen, seen, pending = [], set(trace.row_counts), outputs[::-1]
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if can_be_cached(name):
            chosen.append(name)
        elif node := graph.producer_of(name):
            pending += reads(node)[::-1]
    return chosen


def _is_costly(node: onnx.NodeProto, trace: Trace) -> bool:
    if node.op_type in ("Gemm", "MatMul") and node.input[0] in trace.rows:
        return bool(trace.few[node.input[0]].shape[-1] >= FEWEST_STORED_COLUMNS)
    return node.op_type in _LAYERS or node.op_type.startswith(("Reduce", "TreeEnsemble"))


def count_rows_of(graph: Graph, trace: Trace, feed: str) -> None:
    """Has the graph take the number of rows from this feed, so that it needs no other for that."""
    count = graph.count_rows(feed)
    for name in sorted(trace.row_counts):
        if len(graph.producers[name].output) == 1:
            like = trace.few[name]
            cast = graph.add("Cast", count, to=onnx.helper.np_dtype_to_tensor_dtype(like.dtype))
            graph.add("Reshape", cast, graph.constant(np.array(like.shape, np.int64)), output=name)
