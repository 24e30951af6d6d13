"""Exports what stayed as one ONNX graph, which the tables are not part of."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import fx

from .._dtypes import Array
from .._pipelines._bundle import Bundle
from ._onnx_graph import OPSET
from ._plan import ANY, Served, output_names
from ._requests import Batch, Resize
from ._torch_capture import changes_its_input, location, quietly, reason_of
from ._torch_inputs import Caller, leaves, plain, tensors
from ._torch_rewrites import rewrite
from ._torch_rules import is_lookup
from ._torch_split import Rest, Splitter
from ._whole import Capture, whole_bundle

aten = torch.ops.aten


def onnx_bundle(splitter: Splitter, caller: Caller, resize: Resize | None) -> Bundle:
    graph = fx.Graph()
    reads: dict[Any, Any] = {}
    writes_in_place = any(map(changes_its_input, splitter.graph.nodes))

    def read(node: Any) -> Any:
        with graph.inserting_before():
            reads[node] = graph.placeholder(f"feed_{len(reads)}")
        reads[node].meta["val"] = node.meta["val"]
        return _clone(graph, reads[node]) if writes_in_place else reads[node]

    rest, results = Rest(splitter, graph, read), {}
    for node in splitter.graph.nodes:
        for operand, served in splitter.computed.get(node, {}).items():
            if served not in results:
                results[served] = _clone(graph, rest.copies[operand])
        if node.op != "output":
            rest.add(node)
    graph.output(list(results.values()))
    rewrite(graph)
    live = set(graph.nodes)
    fed = [node for node in reversed(reads) if reads[node] in live]
    for node in splitter.served.keys() - splitter.inputs - splitter.glue:
        splitter.plan.moved(splitter.label(node), splitter.kind(node))

    def values(batch: Batch) -> Mapping[Served, Array]:
        return splitter.values(batch, splitter.served.keys() - splitter.glue)

    feeds = {reads[node].name: splitter.served[node] for node in fed}
    model = None
    if results:
        examples = values(splitter.captured.batch)
        inputs = {name: (examples[x], x.shape) for name, x in feeds.items()}
        notes = {
            x: splitter.reasons[node] for node, x in rest.copies.items() if node in splitter.reasons
        }
        model = _export(fx.GraphModule(splitter.module, graph), inputs, list(results), notes)
    returned = plain(caller(tensors(caller.examples)))
    named = zip(output_names(returned), leaves(returned), strict=True)
    names = [name for name, x in named if isinstance(x, torch.Tensor)]
    outputs = dict(zip(names, splitter.results, strict=True))

    def original(batch: Batch) -> list[Array]:
        # A model that ends in squeeze() drops the axis of a single row, which a pipeline keeps.
        pairs = zip(caller.results(batch), outputs.values(), strict=True)
        return [x[None] if x.ndim == served.rank - 1 else x for x, served in pairs]

    return whole_bundle(splitter.plan, Capture(model, feeds, outputs, original, values, resize))


def _export(
    module: Any, inputs: Mapping[str, Any], results: list[Served], reasons: Mapping[Any, str]
) -> Any:
    """`inputs` has each input's example and shape, and `reasons` why nodes stayed."""
    lookups = {}
    for node in module.graph.nodes:
        where = location(node)
        target = module.get_submodule(node.target) if node.op == "call_module" else node.target
        if is_lookup(target) and node in reasons:
            lookups[where] = reasons[node]
        # This one field reaches the ONNX nodes that are made of it.
        node.meta = {"stack_trace": where}
    examples = tuple(torch.from_numpy(example) for example, _ in inputs.values())
    shapes = [
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(shape) if size == ANY}
        for _, shape in inputs.values()
    ]
    try:
        with quietly(), _keeping_small_constants():
            program = torch.export.export(module, examples, dynamic_shapes=shapes, strict=False)
            exported = torch.onnx.export(
                program,
                input_names=list(inputs),
                output_names=[served.fields["name"] for served in results],
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    # The exporters' errors have no common class.
    except Exception as error:
        raise ValueError(_explain(module.graph, error, lookups)) from error
    for node in exported.model.graph:
        node.doc_string = node.metadata_props.get("pkg.torch.onnx.stack_trace")
    return exported.model_proto


def _keeping_small_constants() -> AbstractContextManager[Any]:
    """The exporter's optimiser takes 1e-8 for 0, and so would drop the epsilon of a division."""
    from onnxscript import rewriter
    from onnxscript.rewriter.rules.common import _no_op

    rules = tuple(x for x in rewriter._DEFAULT_REWRITE_RULES if x not in _no_op.rules)
    return mock.patch.object(rewriter, "_DEFAULT_REWRITE_RULES", rules)


def _explain(graph: Any, error: BaseException, lookups: Mapping[str, str]) -> str:
    """Each pass of the exporters has the node that it works on in a local variable."""
    causes, known = list(_causes(error)), {x.meta["stack_trace"] for x in graph.nodes}
    frames = (frame for each in causes for frame, _ in traceback.walk_tb(each.__traceback__))
    nodes = (x for frame in frames for x in frame.f_locals.values() if isinstance(x, fx.Node))
    found = [x.meta["stack_trace"] for x in nodes if x.meta.get("stack_trace") in known]
    where = found[-1] if found else "the model"
    why = f". It is no map, because {lookups[where]}" if where in lookups else ""
    return f"{where} cannot be exported to ONNX: {reason_of(causes[-1])}{why}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _clone(graph: Any, node: Any) -> Any:
    """Keeps the value of this moment. It costs nothing in ONNX, which overwrites nothing."""
    twin = graph.call_function(aten.clone.default, (node,))
    twin.meta = dict(node.meta)
    return twin
