"""Finds the values of a model in which each row depends only on the same row of its inputs.

It runs the model at two batch sizes, which shows the axis that holds the rows in every value. It
then follows that axis through the graph. An operator that it does not know counts as mixing rows.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from .._dtypes import Array
from ._onnx_graph import Graph, attribute, opset_of, reads
from ._plan import ANY

FEW, _MORE = 3, 7
# Exporters write "to the end" as a number at least this large.
_TO_THE_END = 10**9

_ELEMENTWISE = {
    *("Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "BitShift"),
    *("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "Cast", "CastLike", "Ceil", "Celu"),
    *("Clip", "Cos", "Cosh", "DequantizeLinear", "Div", "Dropout", "Elu", "Equal", "Erf", "Exp"),
    *("Floor", "Gelu", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity"),
    *("IsInf", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Max", "Mean", "Min", "Mish"),
    *("Mod", "Mul", "Neg", "Not", "Or", "PRelu", "Pow", "QuantizeLinear", "Reciprocal", "Relu"),
    *("Round", "Selu", "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Sub"),
    *("Sum", "Tan", "Tanh", "ThresholdedRelu", "Where", "Xor"),
}
# If one of these mixes rows, its result has no axis that grows with the batch, or has two.
_SHOWN_BY_SHAPE = {
    *("ArgMax", "ArgMin", "Expand", "Gather", "Gemm", "MatMul", "MatMulInteger", "OneHot"),
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Squeeze", "Transpose"),
    "Unsqueeze",
}
# These take each index of the first axis alone.
_BY_FIRST_AXIS = {
    *("ArrayFeatureExtractor", "AveragePool", "BatchNormalization", "Binarizer", "CategoryMapper"),
    *("Conv", "FeatureVectorizer", "GlobalAveragePool", "GlobalMaxPool", "GroupNormalization"),
    *("Imputer", "InstanceNormalization", "LabelEncoder", "LinearClassifier", "LinearRegressor"),
    *("MaxPool", "Normalizer", "OneHotEncoder", "SVMClassifier", "SVMRegressor", "Scaler"),
    *("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"),
}
# These work along their `axis`, which has this default.
_ALONG_AXIS = {
    **dict.fromkeys(["Hardmax", "LogSoftmax", "LpNormalization", "Softmax", "TopK"], -1),
    **dict.fromkeys(["Concat", "GatherElements", "Split"], 0),
}
_SHAPED_BY_SECOND_INPUT = ("Expand", "Reshape", "Tile")
# These take sizes apart, and put them together, without changing any.
_SELECTING = ("Gather", "Shape", "Slice", "Split")
_JOINING = ("Cast", "Concat", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class Rows(NamedTuple):
    """The rows lie along `axis`, which is `groups` runs of all the rows, each in order."""

    axis: int
    groups: int = 1


class _MixesRows(Exception):
    pass


@dataclass
class Trace:
    """What two runs have shown of some values, and of all that they need.

    Attributes:
        order: Their names, each after those that it needs.
        few: Each node's results and each feed, for FEW rows. `more` has them for a larger batch.
        rows: Where the rows lie, in each value that keeps them apart.
        mixed: The values that depend on the batch in some other way.
        row_counts: Those whose one element is the number of rows.
    """

    order: list[str]
    few: dict[str, Any]
    more: dict[str, Any]
    rows: dict[str, Rows]
    mixed: set[str] = field(default_factory=set)
    row_counts: set[str] = field(default_factory=set)

    @classmethod
    def of_feeds(cls, graph: Graph, outputs: list[str], feeds: Mapping[str, Array]) -> Self:
        """Knows only that these feeds have rows."""
        few, more = (_resized(feeds, size) for size in (FEW, _MORE))
        order = graph.values_behind(outputs)
        return cls(order, few, more, dict.fromkeys(feeds, Rows(0)), set(order) - set(feeds))

    def are_independent(self, names: list[str]) -> bool:
        return all(self.rows.get(x) == Rows(0) and len(self.few[x]) == FEW for x in names)

    def computable_from(self, graph: Graph, feeds: Collection[str]) -> set[str]:
        """The values that can be computed for one row from these feeds alone. Constants are too."""
        found = set(feeds)
        for name in self.order:
            if name in graph.feeds or name in self.mixed:
                continue
            node = graph.producers.get(name)
            # Without axes, Squeeze would drop that of a single row.
            drops_rows = (
                node and node.op_type == "Squeeze" and len(node.input) + len(node.attribute) < 2
            )
            if (
                name in self.row_counts
                or not node
                or (found.issuperset(reads(node)) and not drops_rows)
            ):
                found.add(name)
        return found


def trace(graph: Graph, outputs: list[str], examples: Mapping[str, Array]) -> Trace | None:
    """`examples` has a value for each feed. None unless those have rows, and other numbers run."""
    lengths = {x.shape[:1] for x in examples.values()}
    if len(lengths) != 1 or not lengths.isdisjoint([(), (0,)]):
        return None
    order = graph.values_behind(outputs)
    nodes = graph.nodes_of(order)
    names = [name for node in nodes for name in node.output if name]
    runs = []
    for size in FEW, _MORE:
        feeds = _resized(examples, size)
        try:
            runs.append({**feeds, **graph.compute(names, feeds)} if names else feeds)
        except ValueError:
            return None
    # A node's other results need a place in the order too.
    order = list(dict.fromkeys([*examples, *(x for x in order if x in graph.constants), *names]))
    found = Trace(order, runs[0], runs[1], dict.fromkeys(examples, Rows(0)))
    tracker = _Tracker(graph, found.few, found.more, found.rows)
    for node in nodes:
        try:
            _require(found.mixed.isdisjoint(reads(node)) and not node.op_type.startswith("Random"))
            tracker.visit(node)
        except _MixesRows:
            found.mixed.update(filter(None, node.output))
            for name in node.output:
                found.rows.pop(name, None)
    # The rows times an axis of any size would pass for the rows, if that is 1 in the examples.
    sizes = (zip(graph.feeds[k].shape[1:], x.shape[1:], strict=False) for k, x in examples.items())
    if not any((ANY, 1) in pairs for pairs in sizes):
        found.row_counts = tracker.row_counts() - found.mixed
    return found


def _resized(feeds: Mapping[str, Array], size: int) -> dict[str, Array]:
    return {name: x[np.arange(size) % len(x)] for name, x in feeds.items()}


def _require(condition: object) -> None:
    if not condition:
        raise _MixesRows


class _Tracker:
    """A value holds rows, or sizes that depend on their number, or is the same for every batch."""

    def __init__(
        self, graph: Graph, few: dict[str, Any], more: dict[str, Any], rows: dict[str, Rows]
    ) -> None:
        self._graph, self._few, self._more = graph, few, more
        self.rows = rows
        self._sizes: set[str] = set()
        # Sizes such as `rows // 1000`, which two batches may agree on though others do not.
        self._derived: set[str] = set()

    def visit(self, node: Any) -> None:
        op, outputs = node.op_type, list(filter(None, node.output))
        # It gives only the dtype of its second input.
        inputs = node.input[:1] if op == "CastLike" else reads(node)
        with_rows = [name for name in inputs if name in self.rows]
        with_sizes = [name for name in inputs if name in self._sizes]
        if not with_rows and not with_sizes:
            return
        _require(all(isinstance(self._few[name], np.ndarray) for name in outputs))
        if op in ("Shape", "Size") or not with_rows:
            self._visit_sizes(node, outputs)
            return
        _require(not with_sizes or (op in _SHAPED_BY_SECOND_INPUT and with_sizes == inputs[1:]))
        _require(len({self.rows[name].groups for name in with_rows}) == 1)
        for name in outputs:
            axis = self._growing_axis(name)
            self.rows[name] = Rows(axis, self._groups(node, with_rows, name, axis))

    def row_counts(self) -> set[str]:
        def is_count(name: str) -> bool:
            few, more = self._few[name].ravel().tolist(), self._more[name].ravel().tolist()
            return bool((few, more) == ([FEW], [_MORE]))

        return set(filter(is_count, self._sizes - self._derived))

    def _visit_sizes(self, node: Any, outputs: list[str]) -> None:
        op = node.op_type
        is_derived = (
            op not in _SELECTING + _JOINING
            or self._derived.intersection(node.input)
            or (op in _SELECTING and self._sizes.intersection(node.input[1:]))
        )
        for name in outputs:
            few, more = self._few[name], self._more[name]
            if few.shape != more.shape:
                # A constant that is repeated for each row.
                is_fill = op in ("Expand", "Tile") and node.input[0] not in self._sizes
                _require(is_fill or op == "ConstantOfShape")
                self.rows[name] = Rows(self._growing_axis(name))
            elif is_derived or op not in _SELECTING or (few != more).any():
                self._sizes.add(name)
                self._derived.update([name] if is_derived else [])

    def _growing_axis(self, name: str) -> int:
        few, more = self._few[name].shape, self._more[name].shape
        _require(len(few) == len(more))
        axes = [axis for axis in range(len(few)) if few[axis] != more[axis]]
        _require(len(axes) == 1 and few[axes[0]] * _MORE == more[axes[0]] * FEW)
        return axes[0]

    def _groups(self, node: Any, with_rows: list[str], output: str, axis: int) -> int:
        """Raises _MixesRows unless the node keeps the rows apart."""
        op, first = node.op_type, with_rows[0]
        rows, before, after = self.rows[first], self._few[first].shape, self._few[output].shape
        if op in ("Flatten", "Reshape"):
            outer = math.prod(before[: rows.axis]) * rows.groups
            groups, rest = divmod(outer, math.prod(after[:axis]) or 1)
            _require(groups and not rest and after[axis] % (groups * FEW) == 0)
            return int(groups)
        _require(after[axis] == before[rows.axis])
        if op not in _ELEMENTWISE and op not in _SHOWN_BY_SHAPE:
            _require(self._spares_rows(node, with_rows))
        # Indices that depend on the batch could take any row's data.
        _require(op != "Gather" or len(with_rows) == 1)
        return rows.groups

    def _spares_rows(self, node: Any, with_rows: list[str]) -> bool:
        op, first = node.op_type, with_rows[0]
        axis, rank = self.rows[first].axis, self._few[first].ndim
        if op == "Einsum":
            terms = attribute(node, "equation").decode().replace(" ", "").split("->")[0].split(",")
            pairs = zip(terms, node.input, strict=True)
            return len({self._label(term, name) for term, name in pairs if name in self.rows}) == 1
        if op in ("GRU", "LSTM", "RNN"):
            return bool(first == node.input[0] and axis == 1 - attribute(node, "layout", 0))
        if op in _ALONG_AXIS:
            if "max" in op and opset_of(self._graph.model) < 13:
                return bool(axis < attribute(node, "axis", 1) % rank)
            is_aligned = all(self.rows[name].axis == axis for name in with_rows)
            return is_aligned and axis != attribute(node, "axis", _ALONG_AXIS[op]) % rank
        if op == "GatherND" and first == node.input[0]:
            indices, shared = node.input[1], attribute(node, "batch_dims", 0)
            if indices in self.rows:
                return bool(axis < shared)
            constant = self._graph.constants.get(indices)
            depth = constant.dims[-1] if constant else self._few[indices].shape[-1]
            return not shared <= axis < shared + depth
        if with_rows != node.input[:1] and op != "FeatureVectorizer":
            return bool(op == "GatherND" and axis < rank - 1)
        if op in _BY_FIRST_AXIS:
            takes_last = op == "ArrayFeatureExtractor" and rank == 1
            return axis == 0 and not takes_last and not attribute(node, "training_mode")
        if op in ("LayerNormalization", "RMSNormalization"):
            return bool(axis < attribute(node, "axis", -1) % rank)
        if op == "CumSum":
            return bool(axis != np.ravel(self._argument(node, 1))[0] % rank)
        if op == "Pad":
            pads = self._argument(node, 1, "pads")
            axes = self._argument(node, 3, default=range(rank))
            return all(not pads[i] for i, each in enumerate(axes) if each % rank == axis)
        if op == "Slice":
            starts, ends = self._argument(node, 1, "starts"), self._argument(node, 2, "ends")
            axes = self._argument(node, 3, "axes", range(len(starts)))
            steps = self._argument(node, 4, default=[1] * len(starts))
            return all(
                (starts[i], steps[i]) == (0, 1) and ends[i] >= _TO_THE_END
                for i, each in enumerate(axes)
                if each % rank == axis
            )
        return bool(op == "Tile" or (op == "Trilu" and axis < rank - 2))

    def _argument(self, node: Any, index: int, name: str = "", default: Any = None) -> Any:
        """A constant input, or the attribute that older opsets have for it."""
        if not (source := node.input[index] if index < len(node.input) else ""):
            return attribute(node, name, default)
        value = self._few[source] if source in self._few else self._graph.small_constant(source)
        _require(value is not None)
        return value

    def _label(self, term: str, name: str) -> str:
        """The letter that an Einsum gives the axis of a value's rows."""
        left, _, right = term.partition("...")
        axis, rank = self.rows[name].axis, self._few[name].ndim
        return str(left + "." * (rank - len(left) - len(right)) + right)[axis]
