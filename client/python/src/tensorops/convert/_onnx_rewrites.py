"""Replaces nodes of an ONNX graph with others that give the same values in less time."""

import math
from collections.abc import Container
from itertools import groupby

import numpy as np

from ._onnx_graph import Graph, attribute, onnx
from ._onnx_rows import FEW, Rows, Trace

_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def pick_columns_in_one_pass(graph: Graph, trace: Trace) -> None:
    """ONNX Runtime's Gather makes a call of memcpy for each element of a last axis."""
    for node in graph.nodes_of(trace.order):
        if node.op_type != "Gather" or node.input[1] not in graph.constants:
            continue
        data, picked = trace.few.get(node.input[0]), graph.read(graph.constants[node.input[1]])
        if not isinstance(data, np.ndarray) or data.dtype != np.float32 or data.ndim < 2:
            continue
        is_last = attribute(node, "axis", 0) % data.ndim == data.ndim - 1
        if is_last and picked.ndim == 1 and len(picked) > 1 and picked.min() >= 0:
            columns = graph.constant(picked.astype(np.int64))
            graph.add(
                "ArrayFeatureExtractor",
                node.input[0],
                columns,
                output=node.output[0],
                domain="ai.onnx.ml",
            )


def gather_context(graph: Graph, trace: Trace, context: Container[str]) -> None:
    """Regroups joins and dense layers, so that more of their work reads only the context."""
    regrouping = _Regrouping(graph, trace, context)
    nodes = [x for x in graph.nodes_of(trace.order) if x.output[0] in trace.rows]
    for node in nodes:
        if node.op_type in ("Gemm", "MatMul") and node.output[0] not in context:
            regrouping.split_dense(node)
    for node in nodes:
        if node.op_type == "Concat" and node.output[0] not in context:
            regrouping.join_neighbours(node)


class _Regrouping:
    def __init__(self, graph: Graph, trace: Trace, context: Container[str]) -> None:
        self._graph, self._trace, self._context = graph, trace, context

    def join_neighbours(self, node: onnx.NodeProto) -> None:
        inputs: list[str] = []
        for is_context, run in groupby(node.input, self._context.__contains__):
            names = list(run)
            inputs += [self._join(names, attribute(node, "axis"))] if is_context else names
        self._graph.add_like(node, inputs, node.output)

    def split_dense(self, node: onnx.NodeProto) -> None:
        """[context, items] @ W is context @ W[:k] + items @ W[k:]."""
        graph, (source, kernel, *bias) = self._graph, node.input
        if not graph.constants.keys() >= {kernel, *filter(None, bias)} or attribute(node, "transA"):
            return
        x, weights = self._trace.few[source], graph.read(graph.constants[kernel])
        if weights.ndim != 2 or x.ndim < 2 or x.dtype not in (np.float32, np.float64):
            return
        is_flat = x.ndim == 2 and self._has_one_row_each(source)
        parts = self._columns_of(source, is_flat)
        is_context = np.array([part in self._context for part in parts])
        if not is_context.any():
            return
        widths = [self._trace.few[part].size // (x.size // x.shape[-1]) for part in parts]
        weights = weights.T if attribute(node, "transB") else weights

        def operands(chosen: bool) -> list[str]:
            names = [part for part, each in zip(parts, is_context, strict=True) if each == chosen]
            if is_flat:
                names = [self._flatten(name) for name in names]
            block = weights[is_context.repeat(widths) == chosen]
            return [self._join(names, x.ndim - 1), graph.constant(block)]

        if x.ndim > 2:
            products = (graph.add("MatMul", *operands(chosen)) for chosen in (False, True))
            graph.add("Add", *products, output=node.output[0])
            return
        alpha, beta = (attribute(node, name, 1.0) for name in ("alpha", "beta"))
        offset = next(filter(None, bias), None) or graph.constant(np.zeros(1, x.dtype))
        shared = graph.add("Gemm", *operands(True), offset, alpha=alpha, beta=beta)
        graph.add("Gemm", *operands(False), shared, output=node.output[0], alpha=alpha)

    def _columns_of(self, name: str, is_flat: bool) -> list[str]:
        """Values that make up this one along its last axis, or if `is_flat` once all are flat."""
        node = self._graph.producers.get(name)
        if not node or name in self._context or name in self._graph.feeds:
            return [name]
        shape, parts = self._trace.few[name].shape, []
        if node.op_type == "Concat":
            axis = attribute(node, "axis") % len(shape)
            if math.prod(shape[1:axis]) == 1 if is_flat else axis == len(shape) - 1:
                parts = list(node.input)
        elif node.op_type == "Identity" or (is_flat and node.op_type in _RESHAPING):
            parts = [node.input[0]]
        if not all(
            map(self._has_one_row_each if is_flat else self._trace.rows.__contains__, parts)
        ):
            return [name]
        columns = [each for part in parts for each in self._columns_of(part, is_flat)]
        return columns if any(each in self._context for each in columns) else [name]

    def _has_one_row_each(self, name: str) -> bool:
        return self._trace.rows.get(name) == Rows(0) and len(self._trace.few[name]) == FEW

    def _flatten(self, name: str) -> str:
        return name if self._trace.few[name].ndim == 2 else self._graph.add("Flatten", name, axis=1)

    def _join(self, names: list[str], axis: int) -> str:
        return names[0] if len(names) == 1 else self._graph.add("Concat", *names, axis=axis)
