"""Cuts a whole model's ONNX graph into the steps that go between ours."""

from collections.abc import Iterator, Mapping

import numpy as np

from .._dtypes import Array
from . import _onnx_rewrites, _onnx_rows
from ._onnx_context import ContextSplit, context_results
from ._onnx_graph import Graph, Key, Session, nested_nodes
from ._onnx_items import count_rows_of, values_to_cache
from ._onnx_regrouping import regroup
from ._plan import ANY, OnnxStep, Plan, Served, computed, difference
from ._requests import Batch, Requests


def make_steps(
    graph: Graph, plan: Plan, requests: Requests, examples: Batch
) -> Iterator[tuple[OnnxStep, Session]]:
    """Makes each value that the pipeline needs a step's result. `examples` are of the feeds.

    A step computes again what it needs of an earlier one.
    """
    bags = plan.bag_contents(graph.sources_of, with_offsets=True)
    for values in _stages(graph, plan.outputs):
        # One bag has a shape of its own, and needs no more than the graph as it is.
        one_bag = [
            x for x in values if x in bags and all(map(plan.is_context, graph.sources_of(x)))
        ]
        if one_bag:
            yield _make_step(graph, one_bag)
        if others := [x for x in values if x not in one_bag]:
            yield from _Stage(graph.copy(), plan, requests, examples, others).steps()


def _stages(graph: Graph, outputs: list[Served]) -> list[list[Served]]:
    """The graph's values that the pipeline needs, in as few groups as our steps between allow."""
    depths: dict[Key, int] = {}
    operands: set[Key] = set()
    for key in graph.ancestors(outputs):
        parents = graph.parents(key)
        operands.update(parents)
        depths[key] = max(map(depths.__getitem__, parents), default=0) + _is_computed(key)
    stages: dict[int, list[Served]] = {}
    last = max(depths.values())
    for key, depth in depths.items():
        if isinstance(key, Served) and _is_computed(key):
            stages.setdefault(depth if key in operands else last, []).append(key)
    return [stages[depth] for depth in sorted(stages)]


def _is_computed(key: Key) -> bool:
    return isinstance(key, Served) and key.op == "computed" and "step" not in key.fields


class _Stage:
    """Makes one step of some values, after those of what reads only context or stored items."""

    def __init__(
        self, graph: Graph, plan: Plan, requests: Requests, examples: Batch, values: list[Served]
    ) -> None:
        self._graph, self._plan, self._requests, self._values = graph, plan, requests, values
        self._names = [x.fields["name"] for x in values]
        self._examples = dict(examples)

    @property
    def _feeds(self) -> dict[str, Array]:
        behind = self._graph.values_behind(self._names)
        return {x: self._examples[x] for x in behind if x in self._graph.feeds}

    def steps(self) -> Iterator[tuple[OnnxStep, Session]]:
        graph, values = self._graph, self._values
        trace = self._trace()
        is_independent = trace is not None and self._confirm_independent(graph, trace, values)
        if trace is not None:
            _onnx_rewrites.pick_columns_in_one_pass(graph, trace)
        if trace is not None and (self._context() or self._stored()):
            context, stored = (
                trace.computable_from(graph, x) if x else ()
                for x in (self._context(), self._stored())
            )
            regroup(graph, trace, context, stored)
            trace = self._trace()
        if trace is not None and (step := self._cut_items(trace)):
            yield step
            trace = self._trace()
        if self._context():
            split = self._split_context(trace, self._context())
            once = [x for x in values if split.is_one_row(x.fields["name"])]
            values = [x for x in values if x not in once]
            for x in once:
                x.fields["name"] = split.single(x.fields["name"])
            if once := once + context_results(graph, [x.fields["name"] for x in values]):
                yield _make_step(graph, once)
        if values:
            yield _make_step(graph, values, independent_rows=is_independent)

    def _trace(self) -> _onnx_rows.Trace | None:
        return _onnx_rows.trace(self._graph, self._names, self._feeds)

    def _context(self) -> list[str]:
        feeds = {name: self._graph.feeds[name] for name in self._feeds}
        # A model may take its context as one row, and broadcast it by itself.
        return [k for k, x in feeds.items() if self._plan.is_context(x) and x.shape[:1] != (1,)]

    def _stored(self) -> list[str]:
        return [x for x in self._feeds if self._plan.is_of_stored_items(self._graph.feeds[x])]

    def _confirm_independent(
        self, graph: Graph, trace: _onnx_rows.Trace, values: list[Served]
    ) -> bool:
        specs = {x.fields["name"]: x for x in values}
        if not trace.are_independent(list(specs)):
            return False
        part = graph.part(specs, specs)
        dims = [each.type.tensor_type.shape.dim for each in [*part.graph.input, *part.graph.output]]
        if not all(each and not each[0].HasField("dim_value") for each in dims):
            return False
        return _halves_agree(Session.of(part), self._feeds, self._plan.options.tolerance)

    def _cut_items(self, trace: _onnx_rows.Trace) -> tuple[OnnxStep, Session] | None:
        """The step for the stored items, if it is worth having. Its results become feeds."""
        graph, stored, feeds = self._graph, self._stored(), self._feeds
        if len(stored) in (0, len(feeds)):
            return None
        names = values_to_cache(graph, trace, trace.computable_from(graph, stored), self._names)
        if not names:
            return None
        values = [computed(x, trace.few[x].dtype, [ANY] * trace.few[x].ndim) for x in names]
        of_items = graph.copy()
        count_rows_of(of_items, trace, stored[0])
        if not self._confirm_independent(of_items, trace, values):
            return None
        step, session = _make_step(of_items, values, independent_rows=True)
        results = session.run(feeds)
        for name, x in zip(names, values, strict=True):
            graph.producers.pop(name, None)
            graph.feeds[name], self._examples[name] = x, results[x.fields["name"]]
        count_rows_of(graph, trace, names[0])
        return step, session

    def _split_context(self, trace: _onnx_rows.Trace | None, context: list[str]) -> ContextSplit:
        graph, plan = self._graph, self._plan
        rows, bags = self._requests.count_rows(plan.examples), plan.bag_contents(graph.sources_of)
        with_rows = [
            name
            for name, example in self._feeds.items()
            if example.shape[:1] == (rows,) and graph.feeds[name] not in bags
        ]
        if ragged := [name for name in context if name not in with_rows]:
            raise ValueError(
                f"{graph.feeds[ragged[0]].label!r} is context without one row for each example, "
                "but the model uses it for more than a pooled lookup; pad it, or leave it out"
            )
        if trace is None:
            examples = {x: self._examples[x] for x in context}
            trace = _onnx_rows.Trace.of_feeds(graph, self._names, examples)
        items = next((name for name in with_rows if name not in context), None)
        if items is None:
            name = next(x for x in self._requests.row_inputs if not plan.options.is_context(x))
            graph.feeds[items := graph.new_name(name)] = plan.inputs[name]
        return ContextSplit(graph, trace, context, items)


def _make_step(
    graph: Graph, values: list[Served], *, independent_rows: bool = False
) -> tuple[OnnxStep, Session]:
    specs = {x.fields["name"]: x for x in values}
    part = graph.part(specs, specs)
    inputs = {each.name: graph.feeds[each.name] for each in part.graph.input}
    session = Session.of(part)
    # These hold paths on the user's machine.
    for node in nested_nodes(part.graph.node):
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    step = OnnxStep(part.SerializeToString(), inputs, independent_rows)
    for x in values:
        x.fields.update(
            input=graph.sources_of(x), step=step, name=graph.output_name(x.fields["name"])
        )
    return step, session


def _halves_agree(
    session: Session, batch: Mapping[str, Array], tolerance: tuple[float, float]
) -> bool:
    size = len(next(iter(batch.values())))
    if size < 2:
        return True
    cuts = slice(size // 2), slice(size // 2, None)
    halves = [session.run({name: x[cut] for name, x in batch.items()}) for cut in cuts]
    return not any(
        difference(np.concatenate([half[name] for half in halves]), whole, tolerance)
        for name, whole in session.run(batch).items()
    )
