"""Makes a whole model's bundle: cuts its ONNX graph into steps around ours, and checks them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from .._bundle import Bundle, Check
from .._dtypes import Array
from . import _onnx_rows
from ._onnx_exact import require_exact_decisions
from ._onnx_graph import DOMAINS, Graph, Key, Session, describe_node, nested_nodes, onnx
from ._onnx_tables import extract_tables
from ._plan import OnnxStep, Plan, Served, describe
from ._verify import PROBED_ROWS, Batch, Resize, add_check, other_sizes, probe_batches


@dataclass(frozen=True)
class Capture:
    """A model as our steps and one ONNX graph, and as its framework runs it."""

    graph: Any
    # What fills each of the graph's inputs. It may derive from the graph's own values.
    feeds: Mapping[str, Served]
    outputs: Mapping[str, Served]
    # The model as it is. It gives its results in the order of `outputs`.
    model: Callable[[Batch], list[Array]]
    # What the framework gives for each feed and output that is a step of ours. Any values of the
    # graph among them are compared too.
    values: Callable[[Batch], Mapping[Served, Array]]
    resize: Resize | None
    # Gives the contents of one of the graph's constants.
    read: Callable[[Any], Array] = onnx.numpy_helper.to_array


def whole_bundle(plan: Plan, capture: Capture) -> Bundle:
    """Raises ValueError for what a server cannot run, or would give other results for."""
    model = onnx.ModelProto() if capture.graph is None else capture.graph
    graph, outputs = Graph(model, capture.feeds, capture.read), list(capture.outputs.values())
    require_standard_operators(graph.nodes_of(graph.ancestors(outputs)))
    expected = capture.model(plan.examples)
    runner = _Runner(plan, capture)
    known = runner.given(plan.examples)
    examples = {name: known[x] for name, x in graph.feeds.items() if x in known}
    extract_tables(graph, outputs, examples)
    require_exact_decisions(graph, outputs)
    for values in _stages(graph, outputs):
        runner.add(*_make_step(graph, values, examples, plan.options.tolerance))

    for (name, served), result in zip(capture.outputs.items(), expected, strict=True):
        plan.output(name, served, result)
    bundle = plan.bundle(head=None)
    runner.compare(plan.examples, expected, "the examples")
    resized, failure = other_sizes(plan, capture.model, capture.resize)
    if failure:
        raise ValueError(
            f"the model fails for other numbers of rows than the examples have: {failure}"
        ) from failure
    for batch, results, subject in chain(resized, _probes(plan, capture)):
        runner.compare(batch, results, subject)
        add_check(bundle, Check(batch, dict(zip(capture.outputs, results, strict=True))))
    return bundle


def require_standard_operators(nodes: Iterable[Any]) -> None:
    for node in nested_nodes(nodes):
        domain = "" if node.domain == "ai.onnx" else node.domain
        if domain not in DOMAINS or not onnx.defs.has(node.op_type, domain):
            raise ValueError(f"{describe_node(node)} is not an operator of standard ONNX")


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


def _make_step(
    graph: Graph, values: list[Served], examples: Batch, tolerance: tuple[float, float]
) -> tuple[OnnxStep, Session]:
    """Makes the values the results of one step. It computes again what an earlier step has."""
    specs = {x.fields["name"]: x for x in values}
    part = graph.part(specs, specs)
    inputs = {each.name: graph.feeds[each.name] for each in part.graph.input}
    session = Session.of(part)
    batch = {name: examples[name] for name in inputs}
    dims = [each.type.tensor_type.shape.dim for each in [*part.graph.input, *part.graph.output]]
    is_independent = (
        all(each and not each[0].HasField("dim_value") for each in dims)
        and len(sizes := {len(x) for x in batch.values()}) == 1
        and 0 not in sizes
        and _onnx_rows.are_independent(graph, list(specs), batch)
        and _halves_agree(session, batch, tolerance)
    )
    # These hold paths on the user's machine.
    for node in nested_nodes(part.graph.node):
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    step = OnnxStep(part.SerializeToString(), inputs, is_independent)
    for x in values:
        name = x.fields["name"]
        sources = [inputs[each] for each in graph.values_behind([name]) if each in inputs]
        x.fields.update(step=step, input=sources, name=graph.output_name(name))
    return step, session


def _halves_agree(session: Session, batch: Batch, tolerance: tuple[float, float]) -> bool:
    size = len(next(iter(batch.values())))
    if size < 2:
        return True
    cuts = slice(size // 2), slice(size // 2, None)
    halves = [session.run({name: x[cut] for name, x in batch.items()}) for cut in cuts]
    return not any(
        _difference(np.concatenate([half[name] for half in halves]), whole, tolerance)
        for name, whole in session.run(batch).items()
    )


def _probes(plan: Plan, capture: Capture) -> Iterator[tuple[Batch, list[Array], str]]:
    def is_finite(results: list[Array]) -> bool:
        return all(np.isfinite(x).all() for x in results if x.dtype.kind == "f")

    def model(batch: Batch) -> list[Array]:
        # What becomes of an overflow depends on the order of a sum, and says nothing of the steps.
        if not is_finite(results := capture.model(batch)):
            raise OverflowError
        return results

    checked = model if is_finite(list(plan.features.values())) else capture.model
    for batch, results in probe_batches(plan, checked, capture.resize):
        yield batch, results, PROBED_ROWS


class _Runner:
    """Runs the ONNX steps that were made. The framework's own values stand in for our steps."""

    def __init__(self, plan: Plan, capture: Capture) -> None:
        self._plan, self._capture = plan, capture
        self._sessions: dict[OnnxStep, Session] = {}

    def add(self, step: OnnxStep, session: Session) -> None:
        self._sessions[step] = session

    def given(self, batch: Batch) -> dict[Served, Array]:
        inputs = {x: batch[name] for name, x in self._plan.inputs.items()}
        return {**self._capture.values(batch), **inputs}

    def compare(self, batch: Batch, expected: list[Array], subject: str) -> None:
        given = self.given(batch)
        results: dict[OnnxStep, dict[str, Array]] = {}

        def value(x: Served) -> Array:
            if x.op != "computed" or x.fields.get("step") not in self._sessions:
                return given[x] if x in given else _evaluate(x, value)
            if (step := x.fields["step"]) not in results:
                inputs = {name: value(each) for name, each in step.inputs.items()}
                results[step] = self._sessions[step].run(inputs)
            return results[step][x.fields["name"]]

        wanted = {
            x: (f"the input of a step, {x.label or x.fields['name']}", theirs)
            for x, theirs in given.items()
            if x.fields.get("step") in self._sessions
        }
        for (name, x), theirs in zip(self._capture.outputs.items(), expected, strict=True):
            wanted[x] = f"the output {name!r}", theirs
        for x, (name, theirs) in wanted.items():
            try:
                difference = _difference(value(x), theirs, self._plan.options.tolerance)
            except ValueError as error:
                raise ValueError(f"the converted model fails for {subject}: {error}") from error
            if difference:
                raise ValueError(f"for {subject}, {name} {difference}")


def _evaluate(x: Served, value: Callable[[Served], Array]) -> Array:
    """One of the steps that extract_tables makes, of which the framework knows nothing."""
    if x.op == "batch_lookup":
        return np.asarray(x.fields["table"].values[value(x.fields["keys"])])
    parts = [value(each) for each in x.operands()]
    if x.op == "cast":
        return parts[0].astype(x.dtype)
    if x.op == "column":
        return np.array(parts[0][..., x.fields["index"]])
    assert x.op == "concat", x.op
    if x.fields.get("flatten"):
        parts = [part.reshape(len(part), -1) for part in parts]
    return np.concatenate(parts, axis=-1)


def _difference(ours: Array, theirs: Array, tolerance: tuple[float, float]) -> str:
    """How they differ, by the rule of the server's checks. It is empty if they do not."""
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return (
            f"is {describe(ours.dtype, ours.shape)}, where the model gives "
            f"{describe(theirs.dtype, theirs.shape)}"
        )
    is_float = ours.dtype.kind in "fV"
    if is_float:
        is_close = np.isclose(ours.astype(float), theirs.astype(float), *tolerance, equal_nan=True)
    else:
        is_close = np.asarray(ours == theirs)
    if is_close.all():
        return ""
    index = tuple(map(int, np.argwhere(~is_close)[0]))
    limit = f", which is beyond tolerance={tolerance}" * is_float
    return f"has {ours[index]} at {list(index)}, where the model gives {theirs[index]}{limit}"
