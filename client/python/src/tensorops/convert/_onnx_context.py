"""Has an ONNX graph compute once, on a single row, all that depends on its context alone.

The graph's own values keep their names and their rows, and those of the context become copies of
that single row. A node that can broadcast takes the row itself, so most copies are never made.
"""

from collections.abc import Callable, Collection

import numpy as np

from ._onnx_graph import Graph, onnx
from ._onnx_rows import FEW, Rows, Trace
from ._plan import ANY, Served, computed

_BROADCASTING = {
    *("Add", "And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater"),
    *("GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod", "Mul", "Or", "Pow"),
    *("Sub", "Sum", "Where", "Xor"),
}


class ContextSplit:
    """Changes `graph`, which gets `feeds` with one row from now on.

    `items` is a feed that has a row for each item.
    """

    def __init__(self, graph: Graph, trace: Trace, feeds: Collection[str], items: str) -> None:
        self._graph, self._trace = graph, trace
        self._context = trace.computable_from(graph, feeds)
        self._nodes, self._feeds = dict(graph.producers), dict(graph.feeds)
        self._singles: dict[str, str] = {}
        self._shared: dict[str, str] = {}
        self._row_count = graph.count_rows(items)
        for node in graph.nodes_of(trace.order):
            if not self._context.issuperset(filter(None, node.output)):
                self._broadcast_inputs(node)
            elif node.op_type == "Shape" and node.input[0] in self._context & trace.rows.keys():
                self._scale_shape(node)
            elif all(map(self._can_repeat, filter(None, node.output))):
                for name in filter(None, node.output):
                    self._repeat(name)
        for name in feeds:
            if name in trace.rows:
                self._repeat(name)
                del graph.feeds[name]

    def is_one_row(self, name: str) -> bool:
        """Whether it is context that a pipeline's step can give, with a first axis of 1."""
        is_row = self._trace.rows.get(name) == Rows(0) and len(self._trace.few[name]) == FEW
        return is_row and name in self._context and self._needs_feeds(self.single(name))

    def single(self, name: str) -> str:
        """The value for one row, in the step that reads only context."""
        if name in self._feeds and name not in self._singles:
            self._singles[name] = self._graph.feed_one_row(self._feeds[name], like=name)
        return self._copy(name, self._singles, self.single)

    def _for_items(self, name: str) -> str:
        """The same, in the step that reads the items."""
        if name not in self._shared:
            if name in self._feeds:
                self._shared[name] = self.single(name)
            elif self.is_one_row(name):
                value = self._trace.few[name]
                result = computed(self.single(name), value.dtype, (1, *[ANY] * (value.ndim - 1)))
                self._shared[name] = self._graph.feed_one_row(result)
        return self._copy(name, self._shared, self._for_items)

    def _copy(self, name: str, copies: dict[str, str], copy_input: Callable[[str], str]) -> str:
        if name in copies or name not in self._nodes:
            return copies.get(name, name)
        if name in self._trace.row_counts:
            copies[name] = self._graph.constant(np.ones_like(self._trace.few[name]))
            return copies[name]
        node = self._nodes[name]
        inputs = [each and copy_input(each) for each in node.input]
        if inputs == list(node.input):
            return name
        twin = self._graph.add_like(
            node, inputs, [x and self._graph.new_name(x) for x in node.output]
        )
        copies.update(zip(node.output, twin.output, strict=True))
        return copies[name]

    def _needs_feeds(self, name: str) -> bool:
        return any(each in self._graph.feeds for each in self._graph.values_behind([name]))

    def _can_repeat(self, name: str) -> bool:
        return name in self._trace.rows and self._trace.rows[name].groups == 1

    def _factors(self, grows: Collection[bool]) -> str:
        one = self._graph.constant([1])
        return self._graph.add("Concat", *(self._row_count if x else one for x in grows), axis=0)

    def _repeat(self, name: str) -> None:
        axes = np.arange(self._trace.few[name].ndim) == self._trace.rows[name].axis
        self._graph.add("Tile", self._for_items(name), self._factors(axes), output=name)

    def _scale_shape(self, node: onnx.NodeProto) -> None:
        (name,) = node.output
        shape = self._graph.new_name(name)
        self._graph.add_like(node, [self._for_items(node.input[0])], [shape])
        if len(grows := self._trace.few[name] != self._trace.more[name]):
            self._graph.add("Mul", shape, self._factors(grows), output=name)

    def _broadcast_inputs(self, node: onnx.NodeProto) -> None:
        rows = self._trace.rows
        has_items = any(x in rows and x not in self._context for x in node.input)
        if not has_items or node.output[0] not in rows:
            return
        inputs = [
            self._for_items(name) if self._broadcasts(node, index) else name
            for index, name in enumerate(node.input)
        ]
        if inputs != list(node.input):
            self._graph.add_like(node, inputs, node.output)

    def _broadcasts(self, node: onnx.NodeProto, index: int) -> bool:
        if (name := node.input[index]) not in self._context or not self._can_repeat(name):
            return False
        axis, shape = self._trace.rows[name].axis, self._trace.few[name].shape
        return shape[axis] == FEW and (
            node.op_type in _BROADCASTING
            or (node.op_type == "MatMul" and axis < len(shape) - 2)
            or (node.op_type == "Gemm" and index == 2)
        )


def context_results(graph: Graph, names: Collection[str]) -> list[Served]:
    """What these values need from the step that reads only context."""
    feeds = (graph.feeds[x] for x in graph.values_behind(names) if x in graph.feeds)
    return [x for x in feeds if x.op == "computed" and "step" not in x.fields]
