"""Makes a head of what stayed, and checks that it and the features give the model's bytes."""

import copy
import operator
from typing import Any

import torch
from torch import fx, nn

from .._pipelines._bundle import Bundle
from ._digest import head_digest
from ._plan import unused
from ._requests import Batch, Resize
from ._torch_capture import changes_its_input
from ._torch_inputs import Caller, arrays
from ._torch_rules import snapshot
from ._torch_split import Rest, Splitter
from ._verify import Split, verify
from .torch_layers import check_features, to_tensor

# Their names say all about them.
_NAMED = (
    torch.dtype,
    torch.layout,
    torch.memory_format,
    torch._ops.OpOverload,
    torch._ops.OpOverloadPacket,
)


def split_bundle(splitter: Splitter, caller: Caller, resize: Resize | None) -> Bundle:
    plan, graph = splitter.plan, fx.Graph()
    checked = _call_whole(graph, check_features, graph.placeholder("features"), "")
    reads: dict[Any, Any] = {}

    def read(node: Any) -> Any:
        reads[node] = graph.call_function(operator.getitem, (checked, None))
        return _call_whole(graph, to_tensor, reads[node])

    rest = Rest(splitter, graph, read)
    for node in splitter.graph.nodes:
        rest.add(node)
    stayed = {rest.copies[node] for node in splitter.reasons}
    graph.eliminate_dead_code(
        lambda x: x in stayed or x is checked or x.op == "output" or changes_its_input(x)
    )
    live = set(graph.nodes)

    nodes: dict[str, Any] = {}
    for node, reader in reads.items():
        if reader in live:
            nodes[name := unused(splitter.label(node), nodes)] = node
            reader.update_arg(1, name)

    def features(batch: Batch) -> Batch:
        values = splitter.values(batch, set(nodes.values()))
        return {name: values[splitter.served[node]] for name, node in nodes.items()}

    for name, example in features(caller.examples).items():
        plan.output(name, splitter.served[nodes[name]], example)
    for node, twin in rest.copies.items():
        if node in splitter.reasons:
            plan.stayed(splitter.label(node), splitter.kind(node), splitter.reasons[node])
        is_repeated = node in splitter.glue and twin in live
        if node in splitter.served and node not in splitter.inputs and not is_repeated:
            plan.moved(splitter.label(node), splitter.kind(node))

    digest = head_digest(fx.GraphModule(splitter.module, graph), _contents_of)
    checked.update_arg(1, digest)
    head = copy.deepcopy(fx.GraphModule(splitter.module, graph, "Head")).eval()
    bundle = plan.bundle(head, digest)
    verify(plan, bundle, Split(caller.results, features, lambda x: arrays(head(x)), resize))
    return bundle


def _call_whole(graph: Any, function: Any, *args: Any) -> Any:
    node = graph.call_function(function, args)
    # Loading a saved head traces it again, which must not enter this function.
    node.meta["is_wrapped"] = True
    return node


def _contents_of(item: Any) -> Any:
    """For head_digest."""
    if isinstance(item, torch.Tensor):
        dense = item.dequantize() if item.is_quantized else item.detach().to_dense()
        is_narrow = dense.is_floating_point() and dense.element_size() < 4
        return str(item.dtype), snapshot(dense.float() if is_narrow else dense)
    if isinstance(item, fx.GraphModule):
        calls = [
            (node.op, node.target, node.args, node.kwargs)
            if node.op not in ("call_module", "get_attr")
            else (operator.attrgetter(node.target)(item), node.args, node.kwargs)
            for node in item.graph.nodes
        ]
        return list(zip(item.graph.nodes, calls, strict=True))
    if isinstance(item, nn.Module):
        own = {name: vars(item)[name] for name in vars(item).keys() - vars(nn.Module()).keys()}
        hooks = [*item._forward_pre_hooks.values(), *item._forward_hooks.values()]
        # Only state_dict shows a quantised module's weights.
        return own, hooks, item._buffers, item.state_dict(), list(item.children())
    if isinstance(item, fx.Node):
        return item.name
    return str(item) if isinstance(item, _NAMED) else None
