"""Traces a module with torch.fx, and gives each node to the pipeline or to the head.

Every node also runs on the examples, so a check holds what PyTorch's own ops gave.
"""

import copy
import inspect
import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import fx, nn

from .._bundle import Bundle
from .._dtypes import STRING, Array
from .._tensors import as_tensor
from ._digest import head_digest
from ._plan import ANY, NO_SUCH_OP, Options, Plan, Served, Stays, unused
from ._torch_rules import (
    GLUE,
    JOINS,
    Call,
    Operand,
    Unfinished,
    dtype_of,
    find_function,
    find_module,
    snapshot,
)
from ._verify import Batch, Split, verify
from .torch_layers import check_features, to_tensor


def convert(module: Any, examples: Mapping[str, Any], options: Options) -> Bundle:
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"module is {type(module).__name__}, but needs to be a plain nn.Module")
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if tensor.device.type != "cpu":
            raise ValueError(f"{name} is on {tensor.device}, but the server matches only the CPU")
    arrays = {name: _example(name, examples[name], module) for name in examples}
    caller = _Caller(module, list(arrays))

    def original(batch: Batch) -> list[Array]:
        return _arrays(caller(_tensors(batch)))

    with _evaluating(module):
        # A lazy module has no weights to trace until it has been called.
        original(arrays)
        try:
            traced = fx.GraphModule(caller, _Tracer().trace(caller))
        # The model's own code runs on proxies, and can fail on them in any way.
        except Exception as error:
            raise ValueError(
                f"torch.fx cannot trace {type(module).__name__}: {error}. Move that code to a "
                "submodule without embeddings, which then stays in the head whole"
            ) from error
        splitter = _Splitter(traced, arrays, {})
        splitter.plan.options = options
        splitter.run(_tensors(arrays))
        head, digest = splitter.head()
        bundle = splitter.plan.bundle(head, digest)
        # Ragged inputs and their offsets have to keep their sizes.
        split = Split(original, splitter.features, lambda x: _arrays(head(x)), resize=None)
        verify(splitter.plan, bundle, split)
    return bundle


class _Caller(nn.Module):  # type: ignore[misc]
    """Calls a module with a dict of inputs, and takes the constants that tracing sets aside."""

    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self._names = names
        signature = inspect.signature(model.forward)
        try:
            signature.bind(**dict.fromkeys(names))
            self._by_keyword = True
        except TypeError as error:
            if len(signature.parameters) != 1:
                raise ValueError(
                    f"examples has {names}, which forward cannot take: {error}"
                ) from None
            self._by_keyword = False

    def forward(self, batch: Any) -> Any:
        inputs = {name: batch[name] for name in self._names}
        return self.model(**inputs) if self._by_keyword else self.model(inputs)


class _Tracer(fx.Tracer):  # type: ignore[misc]
    """Leaves a submodule whole if it has no table, and torch.fx cannot see into it."""

    def __init__(self, whole: set[Any] | None = None) -> None:
        super().__init__()
        self._whole = whole or set()
        self._failed: Any = None

    def is_leaf_module(self, module: Any, name: str) -> bool:
        return module in self._whole or bool(super().is_leaf_module(module, name))

    def call_module(self, module: Any, *call: Any) -> Any:
        try:
            return super().call_module(module, *call)
        except Exception:
            # The innermost one sees the error first.
            self._failed = module if self._failed is None else self._failed
            raise

    def trace(self, root: Any) -> Any:
        try:
            return super().trace(root)
        except Exception:
            failed = self._failed
            if failed is None or failed is root.model or failed in self._whole:
                raise
            if any(find_module(kind) for each in failed.modules() for kind in type(each).__mro__):
                raise
        return _Tracer(self._whole | {failed}).trace(root)


class _Splitter(fx.Interpreter):  # type: ignore[misc]
    def __init__(self, traced: Any, examples: Batch, tables: dict[Any, Any]) -> None:
        super().__init__(traced, garbage_collect_values=False)
        self.plan = Plan()
        self._examples = examples
        self._tables = tables
        self._features: dict[str, Any] = {}
        self._inputs: set[Any] = set()
        self._constants: set[Any] = set()
        # What the server can compute, with its example and that tensor's version at the time.
        self._served: dict[Any, tuple[Served, Array, int]] = {}
        # Those of them that the head computes again if it needs them. That sends fewer bytes, and
        # keeps their strides, on which PyTorch's rounding can depend.
        self._glue: set[Any] = set()
        self._unfinished: dict[Any, Unfinished] = {}
        self._reasons: dict[Any, str] = {}

    def run_node(self, node: Any) -> Any:
        operands = {each: self._operand(each) for each in node.all_input_nodes}
        result = super().run_node(node)
        if node.op in ("placeholder", "output"):
            return result
        if any(each.op == "placeholder" for each in operands):
            name = node.args[1]
            example = self._examples[name]
            # Bags differ in length, but an axis of 1 is there to be squeezed.
            shape = (1 if axis and size == 1 else ANY for axis, size in enumerate(example.shape))
            served = self.plan.input(name, tuple(shape), example)
            self._served[node] = served, example, result._version
            self._inputs.add(node)
        elif node.op != "call_module" and self._constants.issuperset(operands):
            self._constants.add(node)
        else:
            try:
                self._move(node, operands, result)
            except Stays as reason:
                self._reasons[node] = str(reason)
        return result

    def features(self, batch: Batch) -> Batch:
        """What PyTorch's own ops give for the pipeline's outputs."""
        other = _Splitter(self.module, batch, self._tables)
        other.run(_tensors(batch))
        return {name: other._served[node][1] for name, node in self._features.items()}

    def head(self) -> tuple[Any, str]:
        """The head, and its digest."""
        graph = fx.Graph()
        tracer = fx.proxy.GraphAppendingTracer(graph)
        features = _call_whole(graph, check_features, graph.placeholder("features"), "")
        copies: dict[Any, Any] = {}
        reads: dict[Any, Any] = {}
        # What is in the head only if something there uses it.
        optional: list[Any] = []

        def read(node: Any) -> Any:
            reads[node] = graph.call_function(operator.getitem, (features, None))
            tensor = _call_whole(graph, to_tensor, reads[node])
            optional.extend([reads[node], tensor])
            return tensor

        for node in self.graph.nodes:
            if node in self._unfinished:
                finish, part = self._unfinished[node].finish, fx.Proxy(read(node), tracer)
                copies[node] = finish(part, lambda other: fx.Proxy(copies[other], tracer)).node
            elif node in self._served and node not in self._glue:
                copies[node] = read(node)
            elif node.op != "placeholder":
                copies[node] = graph.node_copy(node, copies.__getitem__)
                if node in self._glue or node in self._constants:
                    optional.append(copies[node])
        erased = set()
        for node in reversed(optional):
            if not node.users:
                graph.erase_node(node)
                erased.add(node)

        for node, reader in reads.items():
            if reader not in erased:
                name = unused(self._name(node), self.plan.features)
                reader.update_arg(1, name)
                self.plan.output(name, *self._served[node][:2])
                self._features[name] = node
        for node, twin in copies.items():
            if node in self._reasons:
                self.plan.stayed(self._name(node), self._kind(node), self._reasons[node])
            if (
                node in self._served
                and node not in self._inputs
                and (node not in self._glue or twin in erased)
            ):
                self.plan.moved(self._name(node), self._kind(node))
        digest = head_digest(fx.GraphModule(self.module, graph), _contents_of)
        features.update_arg(1, digest)
        return copy.deepcopy(fx.GraphModule(self.module, graph, "Head")).eval(), digest

    def _operand(self, node: Any) -> Any:
        """What a rule gets for a node, or else the reason for its user to stay."""
        value = self.env[node]
        if node in self._constants:
            return value
        if node not in self._served or node in self._unfinished:
            return Stays(f"its input comes from {self._name(node)}, which stayed")
        served, _, version = self._served[node]
        if value._version != version:
            return Stays(f"its input, {self._name(node)}, has been changed in place")
        return Operand(node, served, value)

    def _move(self, node: Any, operands: Mapping[Any, Any], result: Any) -> None:
        args, kwargs = fx.map_arg((node.args, node.kwargs), operands.__getitem__)
        if node.op == "call_module":
            module = self.fetch_attr(node.target)
            rule, args = find_module(type(module)), (module, *args)
            if rule and (module._forward_hooks or module._forward_pre_hooks):
                raise Stays("it has hooks")
        else:
            rule = find_function(node.target)
        if rule is None or not isinstance(result, torch.Tensor):
            raise Stays(NO_SUCH_OP)
        for operand in operands.values():
            if isinstance(operand, Stays):
                raise operand
        call = Call(result, self._tables)
        try:
            inspect.signature(rule).bind(call, *args, **kwargs)
        except TypeError:
            raise Stays("the server cannot match its arguments") from None

        served = rule(call, *args, **kwargs)
        if isinstance(served, Unfinished):
            self._unfinished[node], self._reasons[node] = served, served.reason
            result = served.example
            served = served.served
        self.plan.accept(self._name(node), served, dtype_of(result), result.shape)
        self._served[node] = served, snapshot(result), result._version
        joins_inputs = node.target in JOINS and all(map(self._is_plain, operands))
        if node.op != "call_module" and (node.target in GLUE or joins_inputs):
            self._glue.add(node)

    def _is_plain(self, node: Any) -> bool:
        """Whether it holds only the model's inputs, rearranged."""
        return node in self._inputs or (
            node in self._glue and all(map(self._is_plain, node.all_input_nodes))
        )

    def _name(self, node: Any) -> str:
        if node in self._inputs:
            return str(node.args[1])
        return str(node.target.removeprefix("model.") if node.op == "call_module" else node.name)

    def _kind(self, node: Any) -> str:
        if node.op == "call_module":
            return str(self.fetch_attr(node.target)._get_name())
        return str(getattr(node.target, "__name__", node.target))


def _example(name: str, value: Any, module: Any) -> Array:
    array = np.array(as_tensor(f"examples[{name!r}]", value), order="C")
    if array.dtype == STRING:
        raise TypeError(f"examples[{name!r}] holds strings, which PyTorch does not take")
    # NumPy's floats are float64 unless one takes care, which few modules accept.
    if array.dtype == np.float64 and not isinstance(value, torch.Tensor):
        state = [*module.parameters(), *module.buffers()]
        if all(tensor.dtype != torch.float64 for tensor in state):
            return array.astype(np.float32)
    return array


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        # Tensors from inference mode do not count their changes.
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for each, training in modes.items():
            each.training = training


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
    is_named = isinstance(item, torch.dtype | torch._ops.OpOverloadPacket | torch._ops.OpOverload)
    return str(item) if is_named else None


def _tensors(batch: Batch) -> dict[str, Any]:
    return {name: torch.tensor(array) for name, array in batch.items()}


def _arrays(results: Any) -> list[Array]:
    leaves: list[Any] = []
    fx.node.map_aggregate(results, leaves.append)
    tensors = (x for x in leaves if isinstance(x, torch.Tensor))
    return [snapshot(x.float() if x.dtype == torch.bfloat16 else x) for x in tensors]
