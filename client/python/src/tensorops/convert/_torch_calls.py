"""Has torch.export record some calls as one node each, and not look into them.

These are lookups, whose rules need their own arguments, and the modules that a head keeps as they
are. Such a call is exported as the operator tensorops::call, which `restore` then replaces.
"""

import operator
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from ._torch_inputs import leaves
from ._torch_resize import ids_and_offsets
from ._torch_rules import is_lookup

_LITERALS = (type(None), bool, int, float, str, torch.dtype, torch.device)


class _Slot(NamedTuple):
    """Stands for one of the operator's tensors or sizes."""

    is_size: bool
    number: int


class _Example(NamedTuple):
    """What a call took and gave on real tensors."""

    arguments: Any
    result: Any


@dataclass(eq=False)
class _Call:
    target: Any
    run: Callable[..., Any]
    # Its args and kwargs, with slots in them.
    arguments: Any
    example: _Example

    def bind(self, tensors: list[Any], sizes: list[Any]) -> Any:
        def fill(x: Any) -> Any:
            return (sizes if x.is_size else tensors)[x.number] if isinstance(x, _Slot) else x

        return _map(fill, self.arguments)


_CALLS: weakref.WeakValueDictionary[int, _Call] = weakref.WeakValueDictionary()

torch.library.define("tensorops::call", "(Tensor[] tensors, SymInt[] sizes, int call) -> Tensor[]")
_OPERATOR = fx.node.has_side_effect(torch.ops.tensorops.call.default)


@torch.library.register_fake("tensorops::call")  # type: ignore[untyped-decorator]
def _shapes_of_results(tensors: list[Any], sizes: list[Any], number: int) -> list[Any]:
    call, context = _CALLS[number], torch.library.get_ctx()
    args, kwargs = call.bind(tensors, sizes)
    examples = _tensors_in(call.example.result)
    if is_lookup(call.target):
        return [torch.empty(_lookup_shape(call, args, kwargs), dtype=examples[0].dtype)]
    # The module runs for real in the head, so the branches that it takes here bind nothing.
    with suppress(Exception), context._shape_env.suppress_guards():
        with context._shape_env.ignore_fresh_unbacked_symbols():
            results = _tensors_in(call.run(*args, **kwargs))
        is_alike = [(x.dtype, x.ndim) for x in results] == [(x.dtype, x.ndim) for x in examples]
        if is_alike and not fx.experimental.symbolic_shapes.free_unbacked_symbols(results):
            return [torch.empty(x.shape, dtype=x.dtype) for x in results]
    return [
        torch.empty([context.new_dynamic_size() for _ in x.shape], dtype=x.dtype) for x in examples
    ]


def _lookup_shape(call: _Call, args: Any, kwargs: Any) -> list[Any]:
    ids, offsets = ids_and_offsets(args, kwargs)
    real_ids, real_offsets = ids_and_offsets(*call.example.arguments)
    shape = call.example.result.shape
    if len(shape) > ids.ndim and offsets is None:
        return [*ids.shape, *shape[ids.ndim :]]
    bags, real_bags = (ids, real_ids) if offsets is None else (offsets, real_offsets)
    return [bags.shape[0] - (len(real_bags) - shape[0]), *shape[1:]]


class WholeCalls(TorchFunctionMode):  # type: ignore[misc]
    """Intercepts the calls of a real run, and then those of an export on the same shapes.

    A call is looked into after all if it takes or gives what a graph cannot hold.
    """

    def __init__(self, targets: Collection[Any], keeps_custom_operators: bool) -> None:
        """`targets` are modules, PyTorch's functions, and those given to torch.fx.wrap."""
        super().__init__()
        self.is_inside = False
        # The function of PyTorch's that raised each error, by the error's id.
        self.failures: dict[int, Any] = {}
        self.around_each_operator: Callable[[], AbstractContextManager[None]] = nullcontext
        self._targets = targets
        # While it exports, PyTorch has wrappers of its own under these names.
        self.wrapped = [
            (scope, name, scope[name])
            for (_, name), scope in fx._symbolic_trace._wrapped_fns_to_patch.items()
            if isinstance(scope.get(name), FunctionType)
        ]
        self._keeps_custom_operators = keeps_custom_operators
        self._examples: dict[Any, deque[_Example | None]] = defaultdict(deque)
        self._calls: list[_Call] = []

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with ExitStack() as stack:
            for target in self._targets:
                if isinstance(target, nn.Module):
                    # A module's hooks are inside _call_impl, and so inside the node.
                    stub = partial(self._intercept, target, target._call_impl)
                    stack.enter_context(setting(vars(target), "_call_impl", stub))
            for scope, name, target in self.wrapped:
                if target in self._targets:
                    stub = partial(self._intercept, target, target)
                    stack.enter_context(setting(scope, name, stub))
            with self:
                yield

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # torch.cond compiles its branches, and this method with them.
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        # An export would put a block with another setting into a graph of its own.
        if function is torch._C._set_grad_enabled:
            return None
        is_custom = isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and (
            not str(function).startswith(("aten.", "tensorops."))
        )
        is_kept = function in self._targets or (is_custom and self._keeps_custom_operators)
        if is_kept or is_lookup(function):
            return self.call(function, *args, **kwargs)
        try:
            with self.around_each_operator():
                return function(*args, **kwargs)
        except Exception as error:
            self.failures[id(error)] = function
            raise

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._intercept(function, function, *args, **kwargs)

    def _intercept(self, target: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_inside or torch.compiler.is_dynamo_compiling():
            return run(*args, **kwargs)
        if not _holds_only((args, kwargs), torch.SymInt, *_LITERALS):
            return run(*args, **kwargs)

        def run_inside(*args: Any, **kwargs: Any) -> Any:
            with setting(vars(self), "is_inside", True):
                return run(*args, **kwargs)

        examples = self._examples[target]
        if not torch.compiler.is_exporting():
            result = run_inside(*args, **kwargs)
            fits = _holds_only(result, type(None)) and _tensors_in(result)
            examples.append(_Example((args, kwargs), result) if fits else None)
            return result if fits else run(*args, **kwargs)
        if not examples or (example := examples.popleft()) is None:
            return run(*args, **kwargs)

        tensors: list[Any] = []
        sizes: list[Any] = []

        def take(x: Any) -> Any:
            if not isinstance(x, torch.Tensor | torch.SymInt):
                return x
            (taken := sizes if (is_size := isinstance(x, torch.SymInt)) else tensors).append(x)
            return _Slot(is_size, len(taken) - 1)

        call = _Call(target, run_inside, _map(take, (args, kwargs)), example)
        self._calls.append(call)
        _CALLS[id(call)] = call
        with self.around_each_operator():
            results = iter(_OPERATOR(tensors, sizes, id(call)))
        return _map(lambda x: None if x is None else next(results), example.result)

    def restore(self, graph: Any, paths: Mapping[Any, str]) -> None:
        """Replaces each tensorops::call with the call that it stands for."""
        for node in graph.find_nodes(op="call_function", target=_OPERATOR):
            tensors, sizes, number = node.args
            call = _CALLS[number]
            with graph.inserting_before(node):
                if isinstance(call.target, nn.Module):
                    twin = graph.create_node("call_module", paths[call.target], name="module")
                elif getattr(torch.Tensor, name := call.target.__name__, None) is call.target:
                    twin = graph.create_node("call_method", name)
                else:
                    twin = graph.create_node("call_function", call.target)
                twin.args, twin.kwargs = call.bind(tensors, sizes)
                twin.meta = node.meta | {"val": None, "is_whole": not is_lookup(call.target)}
                # Loading a saved head traces it again, which must not enter the function.
                twin.meta["is_wrapped"] = any(twin.target is x for _, _, x in self.wrapped)
                parts = list(_parts(graph, twin, call.example.result))
            for part, value in zip(parts, node.meta["val"], strict=True):
                part.meta = node.meta | part.meta | {"val": value}
            for user in list(node.users):
                user.replace_all_uses_with(parts[user.args[1]])
                graph.erase_node(user)
            graph.erase_node(node)


def is_whole_call(node: Any) -> bool:
    return bool(node.meta.get("is_whole"))


def _parts(graph: Any, node: Any, result: Any) -> Iterator[Any]:
    """A node for each tensor of a result."""
    if isinstance(result, torch.Tensor):
        yield node
    elif result is not None:
        for key in result if isinstance(result, dict) else range(len(result)):
            yield from _parts(
                graph, graph.call_function(operator.getitem, (node, key)), result[key]
            )


@contextmanager
def setting(attributes: Any, name: str, value: Any) -> Iterator[None]:
    """Gives an entry of a dict another value for a while."""
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Goes only into plain containers, which a graph can build again."""
    if isinstance(value, dict) and type(value) in (dict, fx.immutable_collections.immutable_dict):
        return {key: _map(function, each) for key, each in value.items()}
    if type(value) in (list, fx.immutable_collections.immutable_list):
        return [_map(function, each) for each in value]
    if type(value) in (tuple, torch.Size):
        return tuple(_map(function, each) for each in value)
    return function(value)


def _holds_only(value: Any, *kinds: type) -> bool:
    found: list[Any] = []
    _map(found.append, value)
    return all(isinstance(x, (torch.Tensor, *kinds)) for x in found)


def _tensors_in(value: Any) -> list[Any]:
    return [x for x in leaves(value) if isinstance(x, torch.Tensor)]
