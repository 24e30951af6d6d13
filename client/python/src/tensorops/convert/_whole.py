"""Makes a whole model's bundle, and checks its steps against the model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from .._dtypes import Array
from .._pipelines._bundle import Bundle, Check
from ._onnx_exact import require_exact_decisions
from ._onnx_graph import DOMAINS, Graph, Session, describe_node, nested_nodes, onnx
from ._onnx_steps import make_steps
from ._onnx_tables import extract_tables
from ._plan import OnnxStep, Plan, Served, difference
from ._requests import Batch, Requests, Resize
from ._verify import PROBED_ROWS, add_check, other_sizes, probe_batches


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
    plan.check_names()
    for (name, served), result in zip(
        capture.outputs.items(), capture.model(plan.examples), strict=True
    ):
        plan.output(name, served, result)
    requests = Requests(plan, capture.resize, graph.sources_of)
    runner = _Runner(plan, capture, requests)
    known = runner.given(plan.examples)
    examples = {name: known[x] for name, x in graph.feeds.items() if x in known}
    extract_tables(graph, outputs, examples)
    require_exact_decisions(graph, outputs)
    for step, session in make_steps(graph, plan, requests, examples):
        runner.add(step, session)
    bundle = plan.bundle(head=None)

    def checked(batch: Batch, results: list[Array], subject: str) -> Check:
        runner.compare(batch, results, subject)
        return requests.check(batch, dict(zip(capture.outputs, results, strict=True)))

    by_user = [checked(*each, "the examples") for each in requests.examples(capture.model)]
    resized, failure = other_sizes(plan, capture.model, requests.resize)
    if failure:
        raise ValueError(
            f"the model fails for other numbers of rows than the examples have: {failure}"
        ) from failure
    for each in chain(resized, _probes(plan, capture, requests.resize)):
        add_check(bundle, checked(*each))
    bundle._checks[:1] = by_user
    return bundle


def require_standard_operators(nodes: Iterable[Any]) -> None:
    for node in nested_nodes(nodes):
        domain = "" if node.domain == "ai.onnx" else node.domain
        if domain not in DOMAINS or not onnx.defs.has(node.op_type, domain):
            raise ValueError(f"{describe_node(node)} is not an operator of standard ONNX")


def _probes(
    plan: Plan, capture: Capture, resize: Resize | None
) -> Iterator[tuple[Batch, list[Array], str]]:
    def is_finite(results: list[Array]) -> bool:
        return all(np.isfinite(x).all() for x in results if x.dtype.kind == "f")

    def model(batch: Batch) -> list[Array]:
        # What becomes of an overflow depends on the order of a sum, and says nothing of the steps.
        if not is_finite(results := capture.model(batch)):
            raise OverflowError
        return results

    checked = model if is_finite(list(plan.features.values())) else capture.model
    for batch, results in probe_batches(plan, checked, resize):
        yield batch, results, PROBED_ROWS


class _Runner:
    """Runs the ONNX steps that were made. The framework's own values stand in for our steps."""

    def __init__(self, plan: Plan, capture: Capture, requests: Requests) -> None:
        self._plan, self._capture, self._requests = plan, capture, requests
        self._sessions: dict[OnnxStep, Session] = {}

    def add(self, step: OnnxStep, session: Session) -> None:
        self._sessions[step] = session

    def given(self, batch: Batch) -> dict[Served, Array]:
        inputs = {x: batch[name] for name, x in self._plan.inputs.items()}
        return {**self._capture.values(batch), **inputs}

    def compare(self, batch: Batch, expected: list[Array], subject: str) -> None:
        given = {
            x: self._requests.once(array, batch) if self._plan.is_context(x) else array
            for x, array in self.given(batch).items()
        }
        results: dict[OnnxStep, dict[str, Array]] = {}

        def value(x: Served) -> Array:
            if x.op != "computed" or x.fields.get("step") not in self._sessions:
                return given[x] if x in given else _evaluate(x, value)
            if (step := x.fields["step"]) not in results:
                inputs = {name: value(each) for name, each in step.inputs.items()}
                results[step] = self._sessions[step].run(inputs)
            return results[step][x.fields["name"]]

        def as_given(x: Served) -> Array:
            """The server repeats an output that is context."""
            is_repeated = self._plan.is_context(x) and x in self._capture.outputs.values()
            return value(x).repeat(self._requests.count_rows(batch), 0) if is_repeated else value(x)

        wanted = {
            x: (f"the input of a step, {x.label or x.fields['name']}", theirs)
            for x, theirs in given.items()
            if x.fields.get("step") in self._sessions
        }
        for (name, x), theirs in zip(self._capture.outputs.items(), expected, strict=True):
            wanted[x] = f"the output {name!r}", theirs
        for x, (name, theirs) in wanted.items():
            try:
                fault = difference(as_given(x), theirs, self._plan.options.tolerance)
            except ValueError as error:
                raise ValueError(f"the converted model fails for {subject}: {error}") from error
            if fault:
                raise ValueError(f"for {subject}, {name} {fault}")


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
