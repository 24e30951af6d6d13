"""Refuses a model in which a float that may be off by its last bit decides something discrete.

That bit could choose another bucket or row, and so change a score by any amount. Integer and IEEE
arithmetic are the same everywhere. Functions such as `log`, and long sums, are not.
"""

from typing import Any

import numpy as np

from ._onnx_graph import Graph, Key, describe_node, element_types, onnx, reads, subgraphs
from ._plan import Served

_TYPES = onnx.TensorProto
_NARROW_FLOATS = {_TYPES.FLOAT16, _TYPES.BFLOAT16}
# A value whose type is not known may be a float.
_FLOATS = {_TYPES.FLOAT, _TYPES.DOUBLE, _TYPES.UNDEFINED, *_NARROW_FLOATS}

# These give some of their inputs' elements, or constants.
_COPYING = {
    *("ArrayFeatureExtractor", "Clip", "Compress", "Concat", "Constant", "ConstantOfShape"),
    *("Dropout", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Imputer", "LabelEncoder", "Max", "Min", "OneHot", "OneHotEncoder", "Pad", "ReduceMax"),
    *("ReduceMin", "Relu", "Reshape", "Slice", "Split", "Squeeze", "Tile", "TopK", "Transpose"),
    *("Trilu", "Unsqueeze", "Where", "Abs", "Neg", "Sign", "Binarizer", "FeatureVectorizer"),
}
_CASTS = {"Cast", "CastLike"}
_ROUNDING = {"Ceil", "Floor", "Round"}
_IEEE = {"Add", "Div", "Mod", "Mul", "Reciprocal", "Scaler", "Sqrt", "Sub", *_CASTS, *_ROUNDING}
# These are exact, in any order, for small whole numbers such as those of a mask.
_SUMMING = {"Add", "CumSum", "Mul", "ReduceSum", "Sub", "Sum", *_CASTS}
_LARGEST_COUNT = 1024

# The input by which an operator chooses something.
_DECIDING_INPUT = {
    **dict.fromkeys(["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"], 1),
    **dict.fromkeys(["TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor"], 0),
    **dict.fromkeys(["Binarizer", "CategoryMapper", "LabelEncoder", "OneHot", "OneHotEncoder"], 0),
    **dict.fromkeys(_ROUNDING, 0),
}
_DECIDING_STEPS = {
    "bucketize": "a bucket",
    "cross": "a hash",
    "encode": "an index",
    "hash": "a hash",
}


def require_exact_decisions(graph: Graph, outputs: list[Served]) -> None:
    keys = graph.ancestors(outputs)
    names = [x.fields["name"] for x in keys if isinstance(x, Served) and x.op == "computed"]
    analysis = _Analysis(graph, element_types(graph.part(dict.fromkeys(names))))
    for key in keys:
        if isinstance(key, Served):
            analysis.visit_step(key)
        for node in graph.nodes_of([key]):
            analysis.visit_node(node)
        if isinstance(key, Served) or key in graph.feeds:
            analysis.inherit(key, graph.parents(key))


class _Analysis:
    def __init__(self, graph: Graph, types: dict[str, int]) -> None:
        self._graph = graph
        # For each value that may differ from the framework's, the first operator that it can in.
        self._causes: dict[Key, str] = {}
        self._counts: set[str] = set()
        self._types = types

    def inherit(self, key: Key, parents: list[Any]) -> None:
        if cause := self._cause_among(parents):
            self._causes.setdefault(key, cause)

    def visit_step(self, step: Served) -> None:
        if step.op in _DECIDING_STEPS:
            self._require(list(step.operands()), f"{_DECIDING_STEPS[step.op]} in {step.label}")
        elif step.op == "cast" and step.dtype.kind in "iu":
            self._require([step.fields["input"]], f"a cast to an integer in {step.label}")
        elif step.op == "batch_lookup":
            keys = [step.fields.get(name) for name in ("keys", "offsets", "row_splits")]
            self._require(keys, f"a key of {step.label}")

    def visit_node(self, node: Any) -> None:
        op = node.op_type
        if op in ("Shape", "Size"):
            return
        if op in _DECIDING_INPUT:
            self._require([node.input[_DECIDING_INPUT[op]]], describe_node(node))
        elif op in _CASTS and self._is_float(node.input[0]) and self._is_integer(node.output[0]):
            self._require([node.input[0]], f"the integer of {describe_node(node)}")
        sources = reads(node)
        for body in subgraphs(node):
            self._visit_body(node, body)
        inner = [x.name for body in subgraphs(node) for x in body.output]
        is_count = op in _COPYING | _SUMMING and all(map(self._is_count, self._data_of(node)))
        for name in filter(None, node.output):
            if inner and not self._is_float(name):
                self.inherit(name, [x for x in sources + inner if not self._is_float(x)])
                continue
            self.inherit(name, sources)
            if is_count:
                self._counts.add(name)
            elif not self._is_exact(op, name):
                self._causes.setdefault(name, describe_node(node))

    def _is_exact(self, op: str, output: str) -> bool:
        if not self._is_float(output) or op in _COPYING:
            return True
        # The runtime keeps in float32 what a framework rounds to 16 bits after each operator.
        return op in _IEEE and self._types.get(output) not in _NARROW_FLOATS

    def _visit_body(self, node: Any, body: Any) -> None:
        for each in body.input:
            if self._is_float(each.name):
                self._causes[each.name] = describe_node(node)
            else:
                self.inherit(each.name, [x for x in node.input if not self._is_float(x)])
        for inner in body.node:
            self.visit_node(inner)

    def _data_of(self, node: Any) -> list[str]:
        """Its inputs, without the axes, shapes and indices that follow the first."""
        is_variadic = node.op_type in ("Add", "Concat", "Max", "Min", "Mul", "Sub", "Sum", "Where")
        return [
            x for i, x in enumerate(node.input) if x and (not i or is_variadic or self._is_float(x))
        ]

    def _is_count(self, name: str) -> bool:
        if name in self._counts or self._types.get(name) == _TYPES.BOOL:
            return True
        if (constant := self._graph.small_constant(name)) is None:
            return False
        return bool(np.isin(constant, np.arange(-_LARGEST_COUNT, _LARGEST_COUNT)).all())

    def _is_float(self, name: str) -> bool:
        return self._types.get(name, _TYPES.UNDEFINED) in _FLOATS

    def _is_integer(self, name: str) -> bool:
        return not self._is_float(name) and self._types[name] != _TYPES.BOOL

    def _cause_among(self, keys: list[Any]) -> str | None:
        return next((self._causes[key] for key in keys if key in self._causes), None)

    def _require(self, keys: list[Any], decision: str) -> None:
        if cause := self._cause_among(keys):
            raise ValueError(
                f"{cause} decides {decision}, but the server cannot compute it to the last bit, "
                "and that bit could change the result by any amount. Compute it before the model, "
                "and pass it as an input"
            )
