"""Replaces nodes of an ONNX graph with others that give the same values in less time."""

import numpy as np

from .._dtypes import Array, DType
from ._onnx_graph import Graph, attribute
from ._onnx_rows import Trace


def pick_columns(graph: Graph, name: str, columns: Array, dtype: DType, output: str = "") -> str:
    """ONNX Runtime's Gather makes a call of memcpy for each element of a last axis."""
    indices = graph.constant(columns.astype(np.int64))
    if dtype != np.float32:
        return graph.add("Gather", name, indices, output=output, axis=-1)
    return graph.add("ArrayFeatureExtractor", name, indices, output=output, domain="ai.onnx.ml")


def pick_columns_in_one_pass(graph: Graph, trace: Trace) -> None:
    for node in graph.nodes_of(trace.order):
        if node.op_type != "Gather" or node.input[1] not in graph.constants:
            continue
        data, picked = trace.few.get(node.input[0]), graph.read(graph.constants[node.input[1]])
        if not isinstance(data, np.ndarray) or data.dtype != np.float32 or data.ndim < 2:
            continue
        is_last = attribute(node, "axis", 0) % data.ndim == data.ndim - 1
        if is_last and picked.ndim == 1 and len(picked) > 1 and picked.min() >= 0:
            pick_columns(graph, node.input[0], picked, data.dtype, node.output[0])
