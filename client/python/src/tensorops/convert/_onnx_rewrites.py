"""Replaces nodes of an ONNX graph with others that give the same values in less time."""

import math
from collections.abc import Container
from enum import IntEnum
from itertools import groupby

import numpy as np

from ._onnx_graph import Graph, attribute, onnx
from ._onnx_rows import FEW, Rows, Trace

_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# A product with fewer takes less time than reading its result from a cache.
FEWEST_STORED_COLUMNS = 32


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


def regroup(graph: Graph, trace: Trace, context: Container[str], stored: Container[str]) -> None:
    """Regroups joins and dense layers, so that more of their work reads only one of the two."""
    regrouping = _Regrouping(graph, trace, context, stored)
    nodes = [x for x in graph.nodes_of(trace.order) if x.output[0] in trace.rows]
    nodes = [x for x in nodes if regrouping.scope_of(x.output[0]) == _Scope.PAIR]
    for node in nodes:
        if node.op_type in ("Gemm", "MatMul"):
            regrouping.split_dense(node)
    for node in nodes:
        if node.op_type == "Concat":
            regrouping.join_neighbours(node)


class _Scope(IntEnum):
    """What a value has to be computed for."""

    CONTEXT = 0
    STORED_ITEM = 1
    PAIR = 2


class _Regrouping:
    def __init__(
        self, graph: Graph, trace: Trace, context: Container[str], stored: Container[str]
    ) -> None:
        self._graph, self._trace, self._context, self._stored = graph, trace, context, stored

    def scope_of(self, name: str) -> _Scope:
        if name in self._context:
            return _Scope.CONTEXT
        return _Scope.STORED_ITEM if name in self._stored else _Scope.PAIR

    def join_neighbours(self, node: onnx.NodeProto) -> None:
        inputs: list[str] = []
        for scope, run in groupby(node.input, self.scope_of):
            names = list(run)
            inputs += (
                names if scope == _Scope.PAIR else [self._join(names, attribute(node, "axis"))]
            )
        self._graph.add_like(node, inputs, node.output)

    def split_dense(self, node: onnx.NodeProto) -> None:
        """[a, b] @ W is a @ W[:k] + b @ W[k:], which gives each scope a product of its own."""
        graph, (source, kernel, *bias) = self._graph, node.input
        if not graph.constants.keys() >= {kernel, *filter(None, bias)} or attribute(node, "transA"):
            return
        x, weights = self._trace.few[source], graph.read(graph.constants[kernel])
        if weights.ndim != 2 or x.ndim < 2 or x.dtype not in (np.float32, np.float64):
            return
        is_flat = x.ndim == 2 and self._has_one_row_each(source)
        parts = self._columns_of(source, is_flat)
        widths = np.array([self._trace.few[y].size for y in parts]) // (x.size // x.shape[-1])
        scopes = np.array([self.scope_of(part) for part in parts])
        if widths[scopes == _Scope.STORED_ITEM].sum() < FEWEST_STORED_COLUMNS:
            scopes[scopes == _Scope.STORED_ITEM] = _Scope.PAIR
        if (scopes == _Scope.PAIR).all():
            return
        weights = weights.T if attribute(node, "transB") else weights

        def operands(scope: _Scope) -> list[str]:
            names = [part for part, each in zip(parts, scopes, strict=True) if each == scope]
            if is_flat:
                names = [self._flatten(name) for name in names]
            block = weights[scopes.repeat(widths) == scope]
            return [self._join(names, x.ndim - 1), graph.constant(block)]

        first, *others = (scope for scope in _Scope if scope in scopes)
        alpha, beta = (attribute(node, name, 1.0) for name in ("alpha", "beta"))
        zero = graph.constant(np.zeros(1, x.dtype))

        def product(scope: _Scope, offset: str = zero, beta: float = 0.0) -> str:
            if x.ndim > 2:
                return graph.add("MatMul", *operands(scope))
            return graph.add("Gemm", *operands(scope), offset, alpha=alpha, beta=beta)

        total = product(first, next(filter(None, bias), zero), beta)
        for scope in others:
            if scope == _Scope.PAIR and x.ndim == 2:
                total = product(scope, total, 1.0)
            else:
                total = graph.add("Add", product(scope), total)
        graph.add_like(graph.producers[total], graph.producers[total].input, node.output)

    def _columns_of(self, name: str, is_flat: bool) -> list[str]:
        """Values that make up this one along its last axis, or if `is_flat` once all are flat."""
        node = self._graph.producers.get(name)
        if not node or self.scope_of(name) != _Scope.PAIR or name in self._graph.feeds:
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
        return columns if any(self.scope_of(x) != _Scope.PAIR for x in columns) else [name]

    def _has_one_row_each(self, name: str) -> bool:
        return self._trace.rows.get(name) == Rows(0) and len(self._trace.few[name]) == FEW

    def _flatten(self, name: str) -> str:
        return name if self._trace.few[name].ndim == 2 else self._graph.add("Flatten", name, axis=1)

    def _join(self, names: list[str], axis: int) -> str:
        return names[0] if len(names) == 1 else self._graph.add("Concat", *names, axis=axis)
