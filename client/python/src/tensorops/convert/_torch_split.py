"""Gives each node of a captured graph to our steps, or leaves it for a head or for ONNX.

Every node also runs on the examples, so a check holds what PyTorch's own ops gave.
"""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import fx

from .._dtypes import Array
from ._monotone import move_boundaries
from ._plan import ANY, NO_SUCH_OP, Plan, Served, Stays, cast, computed
from ._requests import Batch
from ._torch_capture import Captured, changes_its_input, expression, is_size, location
from ._torch_inputs import tensors
from ._torch_rules import (
    GLUE,
    JOINS,
    ROW_READS,
    Call,
    Operand,
    Unfinished,
    dtype_of,
    find_function,
    find_module,
    snapshot,
)
from .torch_layers import row_splits

aten = torch.ops.aten


class Splitter(fx.Interpreter):  # type: ignore[misc]
    """After `split`, its attributes say what became of each node."""

    def __init__(self, captured: Captured, plan: Plan, examples: Batch, whole: bool) -> None:
        super().__init__(captured.module, garbage_collect_values=False)
        self.extra_traceback = False
        self.captured, self.plan = captured, plan
        self.inputs: set[Any] = set()
        self.constants: set[Any] = set()
        self.served: dict[Any, Served] = {}
        # Those of them that the rest computes again if it needs them. That sends fewer bytes, and
        # keeps their strides, on which PyTorch's rounding can depend.
        self.glue: set[Any] = set()
        self.unfinished: dict[Any, Unfinished] = {}
        self.reasons: dict[Any, str] = {}
        # In a whole model, the operands that ONNX computes for a served node, and the results.
        self.computed: dict[Any, dict[Any, Served]] = {}
        self.results: list[Served] = []
        self._examples, self._whole = examples, whole
        self._tables: dict[Any, Any] = {}
        self._steps: dict[Any, Served | Unfinished] = {}
        self._versions: dict[Any, int] = {}
        self._computed: dict[tuple[Any, int], Served] = {}
        # What depends on the inputs' values, and not only on their shapes.
        self._dependent: set[Any] = set()
        # The storages of constants into which the model writes something of its inputs.
        self._overwritten: set[int] = set()

    def split(self) -> None:
        self.run(*tensors(self._examples).values())

    def run_node(self, node: Any) -> Any:
        operands = {each: self._operand(each) for each in node.all_input_nodes}
        result = super().run_node(node)
        if isinstance(result, torch.Tensor):
            self._versions[node] = result._version
        if not is_size(node) and not self._dependent.isdisjoint(operands):
            self._dependent.add(node)
        if node.op == "placeholder":
            self._declare(node)
        elif node.op == "output":
            self._finish(node)
        elif is_size(node):
            pass
        elif node.op != "call_module" and self.constants.issuperset(operands):
            self.constants.add(node)
        else:
            if changes_its_input(node) and isinstance(self.env.get(node.args[0]), torch.Tensor):
                self._overwritten.add(self.env[node.args[0]].untyped_storage().data_ptr())
            try:
                self._move(node, operands, result)
            except Stays as reason:
                self.reasons[node] = str(reason)
        return result

    def values(self, batch: Batch, nodes: Collection[Any]) -> dict[Served, Array]:
        """What PyTorch gives for these served nodes, and for all that ONNX computes for them."""
        found: dict[Served, Array] = {}
        interpreter = fx.Interpreter(self.module, garbage_collect_values=False)
        interpreter.args_iter = iter(tensors({x: batch[x] for x in self._examples}).values())
        env = interpreter.env
        for node in self.graph.nodes:
            for operand, served in self.computed.get(node, {}).items():
                found[served] = snapshot(env[operand])
            env[node] = interpreter.run_node(node)
            if node in nodes:
                part = (
                    self.unfinished[node].start(env.get) if node in self.unfinished else env[node]
                )
                found[self.served[node]] = snapshot(part)
        return found

    def label(self, node: Any) -> str:
        if node in self.inputs:
            return str(node.meta["input"])
        if node.op == "call_module":
            return str(node.target.removeprefix("model."))
        # An ExportedProgram has no modules, but its weights have their paths.
        paths = [x.target for x in node.all_input_nodes if x.op == "get_attr"]
        if node.name.startswith("embedding") and paths and paths[0].startswith("model.program."):
            return str(paths[0].removeprefix("model.program.").removesuffix(".weight"))
        return str(node.name)

    def kind(self, node: Any) -> str:
        if node.op == "call_module":
            return str(self.fetch_attr(node.target)._get_name())
        function = getattr(node.target, "overloadpacket", node.target)
        return str(getattr(function, "__name__", function))

    def _declare(self, node: Any) -> None:
        name, shape = node.meta["input"], self.captured.shape(node)
        # A head may be given more rows of an input that was broadcast in the examples.
        if shape[:1] == (1,) and not self._whole:
            shape = (ANY, *shape[1:])
        self.served[node] = self.plan.input(name, shape, self._examples[name])
        self.inputs.add(node)
        self._dependent.add(node)

    def _operand(self, node: Any) -> Any:
        """What a rule gets for a node, or else the reason for its user to stay."""
        value = self.env[node]
        is_tensor = isinstance(value, torch.Tensor)
        if node in self.constants:
            is_dense = is_tensor and value.layout == torch.strided
            if is_dense and value.untyped_storage().data_ptr() in self._overwritten:
                return Stays("the model writes into one of its constants")
            return value
        if node not in self.served or node in self.unfinished:
            return Stays(f"its input comes from {self.label(node)}, which stayed")
        if value._version != self._versions[node]:
            return Stays(f"its input, {self.label(node)}, has been changed in place")
        return Operand(node, self.served[node], value)

    def _move(self, node: Any, operands: dict[Any, Any], result: Any) -> None:
        modules = [self.fetch_attr(node.target)] if node.op == "call_module" else []
        rule = self._find_rule(node, *modules)
        if rule is None or not isinstance(result, torch.Tensor):
            raise Stays(NO_SUCH_OP)
        is_bucketize = node.target is aten.bucketize.Tensor
        if self._whole and is_bucketize and self._move_boundaries(node, result):
            return
        is_join = node.target in JOINS
        is_glue = node.target in GLUE or (
            is_join and (self._whole or all(map(self._is_plain, operands)))
        )
        from_onnx = {}
        if self._whole and node.target in (aten.reshape.default, aten.view.default):
            # Their rule goes by the result's shape.
            operands |= {each: ANY for each in operands if is_size(each)}
        if self._whole and not is_glue:
            if node not in self._dependent:
                raise Stays("it reads the same rows for every input")
            for each, operand in operands.items():
                is_tensor = isinstance(self.env[each], torch.Tensor) and each not in self.constants
                if is_tensor and isinstance(operand, Stays):
                    from_onnx[each] = self._compute(each)
                    operands[each] = Operand(each, from_onnx[each], self.env[each])
        for operand in operands.values():
            if isinstance(operand, Stays):
                raise operand

        def identity(each: Any) -> Any:
            if isinstance(operand := operands[each], Operand):
                return id(operand.served), operand.example.stride()
            return each.name, getattr(operand, "_version", None)

        args, kwargs = fx.map_arg((node.args, node.kwargs), operands.__getitem__)
        call = Call(result, self.captured.shape(node), _keeps_rows(node), self._tables)
        try:
            inspect.signature(rule).bind(call, *modules, *args, **kwargs)
        except TypeError:
            raise Stays("the server cannot match its arguments") from None
        # Models often look the same ids up once for each of their parts.
        key = node.target, call.keeps_rows, repr(fx.map_arg((node.args, node.kwargs), identity))
        if key not in self._steps:
            self._steps[key] = rule(call, *modules, *args, **kwargs)
        served = self._steps[key]
        if isinstance(served, Unfinished):
            self.unfinished[node], self.reasons[node] = served, served.reason
            served = served.served
        self.plan.accept(self.label(node), served, dtype_of(result), result.shape)
        self.served[node] = served
        self.computed[node] = from_onnx
        if is_glue:
            self.glue.add(node)

    def _move_boundaries(self, node: Any, result: Any) -> bool:
        """Serves a bucketize together with the monotone operators before it, if there are any."""
        chain = [node]
        while source := self._only_variable(chain[0]):
            chain.insert(0, source)
            if torch.Tag.pointwise not in getattr(source.target, "tags", ()):
                break
        for first, source in enumerate(chain[:-2]):
            if self.env[source].dtype != torch.float32:
                continue
            edges = np.arange(1, len(self.env[node.args[1]]) + 1)
            try:
                moved = move_boundaries(partial(self._run_chain, chain[first:]), edges)
            except Stays:
                continue
            if isinstance(operand := self._operand(source), Operand):
                x = operand.served
            else:
                x = self.computed.setdefault(node, {})[source] = self._compute(source)
            served = cast(moved.apply(x), dtype_of(result))
            self.plan.accept(self.label(node), served, served.dtype, result.shape)
            self.served[node] = served
            return True
        return False

    def _only_variable(self, node: Any) -> Any:
        """A node's one tensor that is no constant, if all its elements are treated alike."""
        variables = [x for x in node.all_input_nodes if x not in self.constants]
        constants = [self.env[x] for x in node.all_input_nodes if x in self.constants]
        is_alike = node.target is aten.bucketize.Tensor or all(np.ndim(x) == 0 for x in constants)
        if variables != list(node.args[:1]) or not is_alike or changes_its_input(node):
            return None
        (source,) = variables
        is_current = (
            source in self._versions and self._versions[source] == self.env[source]._version
        )
        return source if is_current else None

    def _run_chain(self, chain: list[Any], numbers: Array) -> Array:
        """The bucket of each number as a float, or NaN where that is what is bucketized."""
        values = {**self.env, chain[0]: torch.tensor(numbers)}
        for node in chain[1:]:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs)
        return snapshot(values[chain[-1]].where(~values[chain[-2]].isnan(), torch.nan))

    def _find_rule(self, node: Any, module: Any = None) -> Callable[..., Any] | None:
        if module is not None:
            rule = find_module(type(module))
            if rule and (module._forward_hooks or module._forward_pre_hooks):
                raise Stays("it has hooks")
            return rule
        if node.target is row_splits:
            return lambda _, lengths: self._row_splits[lengths.node.meta["input"]]
        return find_function(node.target) or (ROW_READS.get(node.target) if self._whole else None)

    def _compute(self, node: Any) -> Served:
        """Has ONNX compute a tensor, as it is at this moment."""
        value = self.env[node]
        if (key := (node, value._version)) not in self._computed:
            name = f"{node.name}_value_{len(self._computed)}"
            self._computed[key] = computed(name, dtype_of(value), self.captured.shape(node))
        return self._computed[key]

    def _finish(self, output: Any) -> None:
        found = self.computed[output] = {}
        for node in _nodes_in(output.args) if self._whole else ():
            if isinstance(self._operand(node), Operand) and node not in self.glue:
                self.results.append(self.served[node])
            elif isinstance(self.env[node], torch.Tensor):
                try:
                    found[node] = self._compute(node)
                except Stays as reason:
                    raise ValueError(f"{location(node)} gives a result, but {reason}") from None
                self.results.append(found[node])

    @cached_property
    def _row_splits(self) -> Mapping[str, Served]:
        """By the name of their lengths: one step for the context's keys, and one for the others."""
        from ._row_splits import row_splits_step

        nodes = [x.args[0] for x in self.graph.find_nodes(op="call_function", target=row_splits)]
        groups: dict[bool, dict[str, Served]] = {}
        for x in nodes:
            groups.setdefault(self.plan.is_context(self.served[x]), {})[self.label(x)] = (
                self.served[x]
            )
        return {name: x for each in groups.values() for name, x in row_splits_step(each).items()}

    def _is_plain(self, node: Any) -> bool:
        """Whether it holds only the model's inputs, rearranged."""
        return node in self.inputs or (
            node in self.glue and all(map(self._is_plain, node.all_input_nodes))
        )


class Rest:
    """Copies into `graph` what our steps do not compute. `read` gives a node for a served one.

    Attributes:
        copies: The twin of each node, for as long as something uses it.
    """

    def __init__(self, splitter: Splitter, graph: Any, read: Callable[[Any], Any]) -> None:
        self.copies: dict[Any, Any] = {}
        self._splitter, self._graph, self._read = splitter, graph, read
        # The axes of tensors that the rest has anyway, by their sizes.
        self._axes: dict[Any, tuple[Any, int]] = {}

    def add(self, node: Any) -> None:
        """Takes the nodes in their order."""
        splitter = self._splitter
        if is_size(node):
            return
        if node in splitter.unfinished:
            tracer = fx.proxy.GraphAppendingTracer(self._graph)
            part = fx.Proxy(self._read(node), tracer)
            finish = splitter.unfinished[node].finish
            self.copies[node] = finish(part, lambda x: fx.Proxy(self.copies[x], tracer)).node
            self.copies[node].meta = dict(node.meta)
        elif node in splitter.served and node not in splitter.glue:
            self.copies[node] = self._read(node)
        else:
            own = {
                expression(size): (self.copies[each], axis)
                for each in node.all_input_nodes
                if isinstance(each.meta.get("val"), torch.Tensor)
                for axis, size in enumerate(each.meta["val"].shape)
            }
            if node in splitter.reasons:
                self._axes = own | self._axes
            axes = self._axes | own
            self.copies[node] = self._graph.node_copy(node, lambda x: self._argument(x, axes))

    def _argument(self, node: Any, axes: Mapping[Any, tuple[Any, int]]) -> Any:
        """An export reads each size from an input, which the rest would need for that alone."""
        if not is_size(node):
            return self.copies[node]
        if isinstance(node.meta["val"], torch.SymInt):
            if (size := expression(node.meta["val"])).is_number:
                return int(size)
            if size in axes:
                return self._graph.call_function(aten.sym_size.int, axes[size])
        return self._graph.node_copy(node, lambda x: self._argument(x, axes))


def _keeps_rows(node: Any) -> bool:
    """Whether a node's first axis is always that of its first operand."""
    values = [each.meta.get("val") for each in [node, *node.all_input_nodes[:1]]]
    if not all(isinstance(x, torch.Tensor) and x.ndim for x in values):
        return False
    return len({expression(x.shape[0]) for x in values}) == 1


def _nodes_in(arguments: Any) -> list[Any]:
    """In order, and with those inside a dataclass or a named tuple."""
    nodes: list[Any] = []
    fx.map_arg(arguments, nodes.append)
    parts = (_nodes_in(x.kwargs) if isinstance(x.target, type) else [x] for x in nodes)
    return [node for part in parts for node in part]
