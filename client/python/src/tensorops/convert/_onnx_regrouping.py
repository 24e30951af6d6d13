"""Regroups joins and dense layers, so that more of their work has a narrower scope."""

import math
from collections.abc import Container, Iterator
from enum import IntEnum
from functools import cache, partial
from itertools import combinations_with_replacement, groupby
from typing import NamedTuple

import numpy as np

from .._dtypes import Array
from ._onnx_graph import Graph, attribute, onnx
from ._onnx_products import Products, find_products, has_fixed_rows
from ._onnx_rewrites import pick_columns
from ._onnx_rows import Trace

_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# A product with fewer takes less time than reading its result from a cache.
FEWEST_STORED_COLUMNS = 32


def regroup(graph: Graph, trace: Trace, context: Container[str], stored: Container[str]) -> None:
    """The two hold the values that need only the context, and only the items' stored inputs."""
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


class _Term(NamedTuple):
    """Some of a dense layer's input, and the rows of weights that it meets."""

    scope: _Scope
    name: str
    weights: Array


class _Regrouping:
    def __init__(
        self, graph: Graph, trace: Trace, context: Container[str], stored: Container[str]
    ) -> None:
        self._graph, self._trace, self._context, self._stored = graph, trace, context, stored
        self._products_of = cache(partial(find_products, graph, trace))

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
        terms = list(self._terms(source, weights.T if attribute(node, "transB") else weights))
        scopes = np.array([term.scope for term in terms])
        if (
            sum(len(x.weights) for x in terms if x.scope == _Scope.STORED_ITEM)
            < FEWEST_STORED_COLUMNS
        ):
            scopes[scopes == _Scope.STORED_ITEM] = _Scope.PAIR
        if (scopes == _Scope.PAIR).all():
            return
        alpha, beta = (attribute(node, name, 1.0) for name in ("alpha", "beta"))
        zero = graph.constant(np.zeros(1, x.dtype))

        def product(scope: _Scope, offset: str = zero, beta: float = 0.0) -> str:
            chosen = [term for term, each in zip(terms, scopes, strict=True) if each == scope]
            joined = self._join([term.name for term in chosen], x.ndim - 1)
            block = graph.constant(np.concatenate([term.weights for term in chosen]))
            if x.ndim > 2:
                return graph.add("MatMul", joined, block)
            return graph.add("Gemm", joined, block, offset, alpha=alpha, beta=beta)

        first, *others = (scope for scope in _Scope if scope in scopes)
        total = product(first, next(filter(None, bias), zero), beta)
        for scope in others:
            if scope == _Scope.PAIR and x.ndim == 2:
                total = product(scope, total, 1.0)
            else:
                total = graph.add("Add", product(scope), total)
        graph.add_like(graph.producers[total], graph.producers[total].input, node.output)

    def _terms(self, source: str, weights: Array) -> Iterator[_Term]:
        x = self._trace.few[source]
        is_flat = x.ndim == 2 and self._trace.are_independent([source])
        parts = self._columns_of(source, is_flat)
        widths = np.array([self._trace.few[part].size for part in parts]) // (x.size // x.shape[-1])
        for part, block in zip(parts, np.split(weights, widths.cumsum()[:-1]), strict=True):
            if is_flat and (products := self._separable_products(part)):
                yield from self._terms_of_products(products, block)
            else:
                yield _Term(self.scope_of(part), self._flatten(part) if is_flat else part, block)

    def _separable_products(self, name: str) -> Products | None:
        """Those of a dot interaction, if whole features of it have a narrower scope."""
        if self.scope_of(name) != _Scope.PAIR or not (products := self._products_of(name)):
            return None
        parts, few = self._columns_of(products.features, is_flat=True), self._trace.few
        are_whole = all(few[x][0].size % few[products.features].shape[2] == 0 for x in parts)
        can_gain = are_whole and min(map(self.scope_of, parts)) != _Scope.PAIR
        return products if can_gain and has_fixed_rows(self._graph, parts) else None

    def _terms_of_products(self, products: Products, weights: Array) -> Iterator[_Term]:
        """Multiplies the features of each two scopes by themselves."""
        graph, few = self._graph, self._trace.few
        parts, width = self._columns_of(products.features, True), few[products.features].shape[2]
        scopes = np.repeat(
            list(map(self.scope_of, parts)), [few[x][0].size // width for x in parts]
        )
        stacks, places = {}, np.empty(len(scopes), np.int64)
        for scope in sorted(set(map(self.scope_of, parts))):
            count = np.count_nonzero(scopes == scope)
            places[scopes == scope] = np.arange(count)
            joined = self._join([self._flatten(x) for x in parts if self.scope_of(x) == scope], 1)
            stacks[scope] = graph.add("Reshape", joined, graph.constant([-1, count, width]))
        # With the narrower scope on the right, the context's one row is one matrix for all items.
        is_turned = scopes[products.left] < scopes[products.right]
        left, right = np.where(is_turned, products[:0:-1], products[1:])
        for narrow, wide in combinations_with_replacement(stacks, 2):
            if not (chosen := (scopes[left] == wide) & (scopes[right] == narrow)).any():
                continue
            turned = graph.add("Transpose", stacks[narrow], perm=[0, 2, 1])
            name = graph.add("Flatten", graph.add("MatMul", stacks[wide], turned), axis=1)
            heights = [np.count_nonzero(scopes == scope) for scope in (wide, narrow)]
            wanted = np.ravel_multi_index((places[left[chosen]], places[right[chosen]]), heights)
            columns, targets = np.unique(wanted, return_inverse=True)
            if len(columns) < math.prod(heights):
                name = pick_columns(graph, name, columns, weights.dtype)
            block = np.zeros((len(columns), weights.shape[1]), weights.dtype)
            np.add.at(block, targets, weights[chosen])
            yield _Term(narrow if narrow == wide else _Scope.PAIR, name, block)

    def _columns_of(self, name: str, is_flat: bool) -> list[str]:
        """Values that make up this one along its last axis, or if `is_flat` once all are flat."""
        node = self._graph.producer_of(name)
        if not node or self.scope_of(name) != _Scope.PAIR:
            return [name]
        shape, parts = self._trace.few[name].shape, []
        if node.op_type == "Concat":
            axis = attribute(node, "axis") % len(shape)
            if math.prod(shape[1:axis]) == 1 if is_flat else axis == len(shape) - 1:
                parts = list(node.input)
        elif node.op_type == "Identity" or (is_flat and node.op_type in _RESHAPING):
            parts = [node.input[0]]
        if not (
            self._trace.are_independent(parts) if is_flat else self._trace.rows.keys() >= {*parts}
        ):
            return [name]
        columns = [each for part in parts for each in self._columns_of(part, is_flat)]
        can_gain = any(
            self.scope_of(x) != _Scope.PAIR or (is_flat and self._separable_products(x))
            for x in columns
        )
        return columns if can_gain else [name]

    def _flatten(self, name: str) -> str:
        return name if self._trace.few[name].ndim == 2 else self._graph.add("Flatten", name, axis=1)

    def _join(self, names: list[str], axis: int) -> str:
        return names[0] if len(names) == 1 else self._graph.add("Concat", *names, axis=axis)
