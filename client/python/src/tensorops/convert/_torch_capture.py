"""Captures a model with torch.export, as a graph that is right for batches of any size.

An export follows one path through the model's code, and silently assumes whatever that path needs
of the sizes. So each such assumption is watched: an axis that it binds is declared with one size,
and one about the number of rows is refused. A head keeps a module whole, and so avoids both.
"""

import contextlib
import dataclasses
import io
import logging
import math
import re
import sys
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import sympy
import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind

from ._plan import ANY, Shape
from ._requests import Batch, Resize
from ._torch_calls import WholeCalls, is_whole_call, setting
from ._torch_inputs import Caller, Program, leaves, tensors
from ._torch_rules import find_module, is_lookup
from .torch_layers import row_splits

aten = torch.ops.aten

_TORCH, _OURS = str(Path(torch.__file__).parent) + "/", str(Path(__file__).parent) + "/"
_NOT_THE_USERS = (_TORCH, _OURS, contextlib.__file__, "<eval_with_key>")
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# A condition that has one answer at all these sizes is taken to have it at any.
_SIZES = (1, 2, 3, 4, 7, 64, 1000, 2**20 + 1, 2**31)
_ASSERTIONS = (
    aten._assert_tensor_metadata.default,
    aten._assert_scalar.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


@dataclasses.dataclass(frozen=True)
class Captured:
    """A graph whose placeholders have the names of their inputs in meta["input"]."""

    module: Any
    # The graph is right only if these symbols have these sizes.
    fixed: Mapping[Any, int]
    # A batch of the sizes that the export saw.
    batch: Batch

    def shape(self, node: Any) -> Shape:
        sizes = (expression(size).xreplace(self.fixed) for size in node.meta["val"].shape)
        return tuple(int(size) if sympy.sympify(size).is_number else ANY for size in sizes)


class _Site(NamedTuple):
    """A point in the model's code."""

    where: str
    # The modules and functions around it, from the innermost.
    callers: list[Any]


def capture(caller: Caller, resize: Resize | None, whole: bool) -> Captured:
    batch = _without_axes_of_one(caller.examples, resize)
    larger = resize(np.arange(2)) if resize else batch
    largest = resize(np.arange(67)) if resize else batch
    row_axes = {
        name: [axis for axis, size in enumerate(x.shape) if size != largest[name].shape[axis]]
        for name, x in larger.items()
    }
    kept = {x for x in caller.modules() if is_lookup(x) or (not whole and _is_builtin(x))}
    len_scopes: dict[int, dict[str, Any]] = {}
    while True:
        export = _Export(caller, whole, row_axes, kept, len_scopes)
        failure = None
        try:
            export.run(batch)
        # The model's own code runs on fake tensors, and can fail on them in any way.
        except Exception as error:
            failure = error
            export.add_failure(error)
        movable = [[x for x in site.callers if _can_stay(x, kept)] for site in export.sites]
        if export.new_len_scopes:
            len_scopes |= export.new_len_scopes
        elif not whole and any(movable):
            kept |= {callers[0] for callers in movable if callers}
        elif failure is None:
            return export.result(batch)
        else:
            advice = ". Move that code to a submodule without embeddings, which then stays whole"
            raise ValueError(
                f"torch.export cannot trace {export.sites[-1].where}: {reason_of(failure)}"
                + advice * (not whole)
            ) from failure


def location(node: Any) -> str:
    """The layer that a node came from, and the last line of the user's code on the way."""
    if " at " in (where := node.meta.get("custom", {}).get("where", "")):
        return str(where)
    # The user's code has not run if the model is an ExportedProgram.
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return _describe(path, str(kind).rpartition(".")[2], reversed(lines))


def expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, _SYMBOLIC) else sympy.Integer(size)


def is_size(node: Any) -> bool:
    """Whether a node is a number that follows from tensors' shapes alone."""
    return isinstance(node.meta.get("val"), _SYMBOLIC) and (
        node.target in (aten.sym_size.int, aten.sym_numel.default)
        or all(map(is_size, node.all_input_nodes))
    )


def changes_its_input(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


@contextmanager
def quietly() -> Iterator[None]:
    """PyTorch's exporters print graphs and advice that are of no use to our callers."""
    with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        level = logging.root.manager.disable
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(level)


class _Root(nn.Module):  # type: ignore[misc]
    """What is exported: a function of tensors, which owns the model so that it has its weights."""

    def __init__(self, model: Any, function: Any) -> None:
        super().__init__()
        self.model, self._function = model, function

    def forward(self, inputs: list[Any]) -> Any:
        return self._function(inputs)


class _Export:
    """One attempt. `sites` are where the code depended on sizes."""

    def __init__(
        self,
        caller: Caller,
        whole: bool,
        row_axes: Mapping[str, list[int]],
        kept: Collection[Any],
        len_scopes: Mapping[int, dict[str, Any]],
    ) -> None:
        self.sites: list[_Site] = []
        # The globals of code whose `len` may have fixed a size, which _symbolic_len would not.
        self.new_len_scopes: dict[int, dict[str, Any]] = {}
        self._len_scopes = len_scopes
        self._caller, self._whole, self._row_axes = caller, whole, row_axes
        self._paths = {module: path for path, module in caller.named_modules()}
        self._calls = WholeCalls({*kept, *([] if whole else [row_splits])}, not whole)
        # Each symbol that the model's own code has bound, and where.
        self._bound: dict[Any, _Site] = {}
        self._sizes: dict[Any, int] = {}
        self._row_sizes: dict[Any, Any] = {}

    def run(self, batch: Batch) -> None:
        self._forward(tensors(batch))
        fixed_axes = getattr(self._caller.model, "fixed_axes", {})
        is_program = isinstance(self._caller.model, Program)
        shapes = [
            {
                axis: torch.export.Dim.AUTO
                for axis in range(x.ndim)
                if not (is_program and axis in fixed_axes.get(name, ()))
            }
            for name, x in batch.items()
        ]

        def forward(inputs: list[Any]) -> list[Any]:
            named = dict(zip(batch, inputs, strict=True))
            with self._watching(named, batch):
                self._results = self._forward(named)
            return [x for x in leaves(self._results) if isinstance(x, (torch.Tensor, *_SYMBOLIC))]

        root, inputs = _Root(self._caller.model, forward), list(tensors(batch).values())
        with quietly(), _hiding_packed_weights(root):
            self._program = torch.export.export(
                root, (inputs,), dynamic_shapes=(shapes,), strict=False
            )

    def result(self, batch: Batch) -> Captured:
        for symbol, site in self._bound.items():
            if symbol in self._row_sizes:
                raise ValueError(
                    f"{site.where} depends on the number of rows, by a branch or a loop, so it "
                    "would be right only for batches like the examples"
                )
        program, graph = self._program, fx.Graph()
        self._calls.restore(program.graph, self._paths)
        attributes = {path: module for module, path in self._paths.items()}
        stored = program.state_dict | program.constants
        specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        names, copies = iter(batch), dict[Any, Any]()
        for node in program.graph.nodes:
            if node.op == "output":
                results = iter(fx.map_arg(node.args[0], copies.__getitem__))
                graph.output(_rebuild(graph, self._results, results))
                break
            if node.target in _ASSERTIONS:
                continue
            if node.op != "placeholder":
                args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                name = getattr(node.target, "overloadpacket", node.target)
                name = getattr(name, "__name__", name if node.op == "call_method" else "module")
                twin = graph.create_node(node.op, node.target, args, kwargs, name)
                if node.op == "get_attr":
                    attributes[node.target] = getattr(program.graph_module, node.target)
            elif specs[node.name].kind == InputKind.USER_INPUT:
                twin = graph.placeholder(f"input_{len(copies)}")
                node.meta["input"] = next(names)
            else:
                target = specs[node.name].target
                attributes[target] = stored[target]
                twin = graph.create_node("get_attr", target, name="constant")
            twin.meta, copies[node] = node.meta, twin
        graph.eliminate_dead_code(_has_effects)
        return Captured(fx.GraphModule(attributes, graph), self._fixed(graph), batch)

    def add_failure(self, error: Exception) -> None:
        where, callers = self._site(_frames_of(error))
        function = self._calls.failures.get(id(error))
        self.sites.append(_Site(where, [function, *callers] if function else callers))

    def _site(self, frames: Iterable[FrameType]) -> _Site:
        functions = {each.__code__: each for _, _, each in self._calls.wrapped}
        callers, lines = {}, []
        for frame in frames:
            if frame.f_code is Caller.forward.__code__:
                break
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and owner in self._paths:
                callers[owner] = self._paths[owner]
            elif frame.f_code in functions:
                callers[functions[frame.f_code]] = ""
        else:
            # These frames are the export's own, and none of them is the model's.
            callers, lines = {}, []
        layer = next((x for x, path in callers.items() if path), self._caller.model)
        where = _describe(self._paths[layer], type(layer).__name__, lines)
        return _Site(where, [x for x in callers if x is not self._caller.model])

    def _forward(self, inputs: Mapping[str, Any]) -> Any:
        def splits_of(lengths: Any) -> Any:
            return row_splits(lengths) if self._whole else self._calls.call(row_splits, lengths)

        with self._calls.intercepting():
            return self._caller.forward(inputs, splits_of)

    @contextmanager
    def _watching(self, inputs: Mapping[str, Any], batch: Batch) -> Iterator[None]:
        for name, x in inputs.items():
            for axis, size in enumerate(x.shape):
                if isinstance(size, torch.SymInt):
                    self._sizes[expression(size)] = batch[name].shape[axis]
                    self._shapes = size.node.shape_env
                    if axis in self._row_axes[name]:
                        self._row_sizes[expression(size)] = size

        def watched(method: Any) -> Any:
            def convert(value: Any) -> Any:
                frame = sys._getframe(1)
                if (
                    _is_users(frame)
                    and not self._calls.is_inside
                    and self._varies(expression(value))
                ):
                    self._bind(expression(value).free_symbols)
                    if "len" in frame.f_code.co_names and "len" not in frame.f_globals:
                        self.new_len_scopes[id(frame.f_globals)] = frame.f_globals
                return method(value)

            return convert

        @contextmanager
        def around_operator() -> Iterator[None]:
            with fx.traceback.annotate({"where": self._site(_stack()).where}):
                yield
            if self._row_sizes and len(self._shapes.guards) > len(guards):
                guards[:] = self._shapes.guards
                rows = self._row_sizes.items()
                self._bind({symbol for symbol, size in rows if expression(size).is_number})

        guards: list[Any] = []
        self._calls.around_each_operator = around_operator
        with fx.traceback.preserve_node_meta(), ExitStack() as stack:
            for kind in _SYMBOLIC:
                for name in {"__bool__", "__float__", "__index__", "__int__"} & vars(kind).keys():
                    stack.enter_context(mock.patch.object(kind, name, watched(vars(kind)[name])))
            stack.enter_context(mock.patch.object(math, "sqrt", partial(_sqrt, math.sqrt)))
            stack.enter_context(mock.patch.object(torch.autocast, "__enter__", _refuse_autocast))
            stack.enter_context(mock.patch.object(torch.autocast, "__exit__", lambda *_: None))
            for scope in self._len_scopes.values():
                stack.enter_context(setting(scope, "len", _symbolic_len))
            yield

    def _varies(self, value: Any) -> bool:
        symbols = value.free_symbols
        # Code that compares two inputs' sizes checks that they belong together.
        is_check = isinstance(value, sympy.Eq | sympy.Ne) and len(symbols) > 1
        if not symbols <= self._sizes.keys() or is_check:
            return False
        others = ({**self._sizes, symbol: size} for symbol in symbols for size in _SIZES)
        return len({value.subs(sizes) for sizes in [self._sizes, *others]}) > 1

    def _bind(self, symbols: set[Any]) -> None:
        if symbols and (new := symbols - self._bound.keys()) | (symbols - self._row_sizes.keys()):
            self.sites.append(self._site(_stack()))
            self._bound |= dict.fromkeys(new, self.sites[-1])

    def _fixed(self, graph: Any) -> dict[Any, int]:
        """Operators bind an axis too, as a slice does by assuming which of two ends comes first."""
        if not self._sizes:
            return {}
        ranges = self._shapes.var_to_range
        limited = {x for x in self._sizes if ranges[x].lower > 2 or ranges[x].upper < sys.maxsize}
        if not self._whole:
            # A head's operators take any size, unless they are given one that rests on that.
            read = [expression(x.meta["val"]) for x in graph.nodes if is_size(x)]
            limited &= {symbol for size in read for symbol in size.free_symbols}
        symbols = (limited - self._row_sizes.keys()) | self._bound.keys()
        replaced = {self._shapes.replace(symbol): self._sizes[symbol] for symbol in symbols}
        return {symbol: size for symbol, size in replaced.items() if symbol.is_Symbol}


def _without_axes_of_one(examples: Batch, resize: Resize | None) -> Batch:
    """An export fixes every axis of 1, so the examples are repeated if that avoids one."""
    if resize is None or all(x.shape[:1] != (1,) for x in examples.values()):
        return examples
    return resize(np.tile(np.arange(max(len(x) for x in examples.values() if x.ndim)), 2))


@contextmanager
def _hiding_packed_weights(root: Any) -> Iterator[None]:
    """An export fails on a quantised module's weights, even if it does not look into the module."""
    with ExitStack() as stack:
        for attributes in map(vars, root.modules()):
            for name in [x for x in attributes if isinstance(attributes[x], torch.ScriptObject)]:
                stack.enter_context(setting(attributes, name, None))
        yield


def _is_builtin(module: Any) -> bool:
    """Some of these take other kernels while they are exported, which would change their bytes."""
    is_torch = type(module).__module__.startswith(("torch.nn", "torch.ao.nn"))
    return is_torch and not isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)


def _can_stay(caller: Any, kept: Collection[Any]) -> bool:
    if caller in kept or not isinstance(caller, nn.Module):
        return caller not in kept
    return not any(find_module(kind) for each in caller.modules() for kind in type(each).__mro__)


def _has_effects(node: Any) -> bool:
    """What was not looked into may write into its arguments."""
    if is_whole_call(node):
        return node.target is not row_splits
    return node.op != "call_module" and bool(node.is_impure())


def _symbolic_len(value: Any) -> Any:
    """Python's own gives an int, which would fix the size."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _sqrt(original: Any, value: Any) -> Any:
    return torch.sym_sqrt(value) if isinstance(value, _SYMBOLIC) else original(value)


def _refuse_autocast(block: Any) -> None:
    """One that is off, or for another device, changes nothing and is left out."""
    if block._enabled and block.device == "cpu":
        raise NotImplementedError("autocast is on")


def _rebuild(graph: Any, result: Any, nodes: Iterator[Any]) -> Any:
    """A model's result, with nodes in place of its tensors."""
    if isinstance(result, (torch.Tensor, *_SYMBOLIC)):
        return next(nodes)
    if isinstance(result, Mapping):
        return {key: _rebuild(graph, each, nodes) for key, each in result.items()}
    if dataclasses.is_dataclass(result) or hasattr(result, "_fields"):
        names = getattr(result, "_fields", None) or [x.name for x in dataclasses.fields(result)]
        fields = {name: _rebuild(graph, getattr(result, name), nodes) for name in names}
        return graph.call_function(type(result), kwargs=fields)
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(
            _rebuild(graph, each, nodes) for each in result
        )
    if result is None or isinstance(result, str | int | float):
        return result
    raise TypeError(
        f"the model returns a {type(result).__name__}, but needs to return tensors, or sequences, "
        "dicts or dataclasses of them"
    )


def _is_users(frame: FrameType) -> bool:
    """The guards that torch.cond generates are in no file of PyTorch's."""
    code = frame.f_code
    is_guard = (code.co_filename, code.co_name) == ("<string>", "guard")
    return not is_guard and not code.co_filename.startswith(_TORCH)


def _stack() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()))


def _frames_of(error: BaseException) -> list[FrameType]:
    """From the innermost, like _stack."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


def reason_of(error: BaseException) -> str:
    if isinstance(error, fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        return "which code runs there depends on the values of a tensor"
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0].rstrip(".")


def _describe(path: str, kind: str, lines: Iterable[tuple[str, Any]]) -> str:
    """`lines` are from the innermost."""
    name = re.sub(r"^model(\.program)?\.?", "", path)
    layer = f"{name} ({kind})" if name else kind
    own = (f"{file}:{line}" for file, line in lines if not file.startswith(_NOT_THE_USERS))
    return " at ".join(filter(None, [layer, next(own, "")])) or "the model"
