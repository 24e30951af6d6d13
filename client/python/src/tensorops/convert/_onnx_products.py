"""Finds a dot interaction: a choice among the dot products of each pair of a row's features."""

from typing import NamedTuple

import numpy as np

from .._dtypes import Array
from ._onnx_graph import Graph, attribute, onnx
from ._onnx_rows import FEW, Trace
from ._plan import ANY, computed

# These move elements of their first input, by positions that the other inputs give.
_MOVING = {
    *("ArrayFeatureExtractor", "Flatten", "Gather", "GatherND", "Identity", "Reshape", "Slice"),
    *("Squeeze", "Transpose", "Unsqueeze"),
}
# float32 counts exactly up to the square of this.
_MOST_FEATURES = 1024


class Products(NamedTuple):
    """Element i of a row is the product of features[left[i]] and features[right[i]]."""

    # It is [rows, features, width].
    features: str
    left: Array
    right: Array


def find_products(graph: Graph, trace: Trace, name: str) -> Products | None:
    """None unless the value, which has one row for each example, is a dot interaction."""
    square = name
    while (node := graph.producer_of(square)) and node.op_type in _MOVING:
        if any(x in trace.rows for x in node.input[1:]):
            return None
        square = node.input[0]
    if not node or node.op_type != "MatMul" or not trace.are_independent([square, node.input[0]]):
        return None
    features, turned = node.input[0], graph.producer_of(node.input[1])
    if not turned or (turned.op_type, turned.input[0]) != ("Transpose", features):
        return None
    example = trace.few[square]
    if attribute(turned, "perm") != [0, 2, 1] or (count := example.shape[1]) > _MOST_FEATURES:
        return None
    # Numbering the products shows where each one goes.
    numbered = graph.copy()
    numbered.feeds[square] = computed(square, example.dtype, [ANY] * 3)
    numbers = np.tile(np.arange(count**2, dtype=example.dtype).reshape(count, count), (FEW, 1, 1))
    picked = numbered.compute([name], {**trace.few, square: numbers})[name][0]
    return Products(features, *np.divmod(picked.ravel().astype(np.int64), count))


def has_fixed_rows(graph: Graph, names: list[str]) -> bool:
    """Whether the number of rows is the only size of these values that a call can change."""
    feeds = (graph.feeds[x] for x in graph.values_behind(names) if x in graph.feeds)
    if not any(ANY in x.shape[1:] for x in feeds):
        return True
    typed = onnx.shape_inference.infer_shapes(graph.part(dict.fromkeys(names)), data_prop=True)
    shapes = [x.type.tensor_type.shape.dim for x in typed.graph.output]
    return all(shape and all(x.HasField("dim_value") for x in shape[1:]) for shape in shapes)
