"""An ONNX graph together with the steps of ours that feed it, or that it feeds."""

import copy
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

import numpy as np

from .._dtypes import STRING, Array, DType
from ._plan import ANY, Served, Shape, unused

# ONNX Runtime reads this when it is imported, and otherwise reports its use to its maker.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
try:
    import onnx
    import onnx.inliner
    import onnx.version_converter
    import onnxruntime as ort
except ImportError as error:
    raise ImportError(f"a whole model needs the packages onnx and onnxruntime: {error}") from error

__all__ = ["onnx", "ort"]

# What a converter exports with, and the newest that the server's ONNX Runtime reads.
OPSET, NEWEST_OPSET, IR_VERSION = 21, 23, 10
DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_LARGEST_FILE = 1 << 30

# A value of the ONNX graph, by its name, or a tensor of the pipeline.
Key: TypeAlias = str | Served


class Graph:
    """A model, which it changes in place, and what fills each of its inputs.

    `read` gives a constant's contents, which may be external data.
    """

    def __init__(
        self, model: Any, feeds: Mapping[str, Served], read: Callable[[Any], Array]
    ) -> None:
        self.read = read
        self.model = onnx.inliner.inline_local_functions(model) if model.functions else model
        self.feeds = dict(feeds)
        graph = self.model.graph
        # For some feeds, the sizes that the model fixes, or else 0.
        self._sizes = {
            x.name: [d.dim_value for d in x.type.tensor_type.shape.dim] for x in graph.input
        }
        self._names: set[str] = set()
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.producers: dict[str, Any] = {}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = node.attribute[0].t
            else:
                self.producers.update({name: node for name in node.output if name})

    def copy(self) -> Self:
        """One whose nodes and feeds can be replaced without a change to this one."""
        twin = copy.copy(self)
        twin.feeds, twin.constants = dict(self.feeds), dict(self.constants)
        twin.producers = dict(self.producers)
        return twin

    def new_name(self, hint: str) -> str:
        taken = self._names, self.producers, self.constants, self.feeds
        names = (f"{hint}~{number}" for number in itertools.count(len(self._names)))
        self._names.add(name := next(x for x in names if not any(x in each for each in taken)))
        return name

    def add(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        """Adds a node, which takes the place of any that gives `output`, and gives its value."""
        output = output or self.new_name(op)
        self.producers[output] = onnx.helper.make_node(op, inputs, [output], **attributes)
        return output

    def add_like(self, node: Any, inputs: Iterable[str], outputs: Iterable[str]) -> Any:
        """As `add`, for a copy of the node with other inputs and outputs."""
        twin = copy.deepcopy(node)
        twin.input[:], twin.output[:] = inputs, outputs
        twin.name = node.name and self.new_name(node.name)
        self.producers.update({name: twin for name in twin.output if name})
        return twin

    def constant(self, value: Any) -> str:
        name = self.new_name("constant")
        self.constants[name] = onnx.numpy_helper.from_array(np.asarray(value))
        return name

    def count_rows(self, name: str) -> str:
        """Adds the size of the value's first axis, as a vector of one element."""
        return self.add("Gather", self.add("Shape", name), self.constant([0]))

    def producer_of(self, name: str) -> Any:
        """None for a constant, and for a feed, even one that took a node's place."""
        return None if name in self.feeds else self.producers.get(name)

    def feed_one_row(self, x: Served, like: str = "") -> str:
        """Adds a feed with a first axis of 1, and with the other sizes of the feed `like`."""
        self.feeds[name := self.new_name(like or "context")] = x
        fixed = self._sizes.get(like, [])
        self._sizes[name] = [1, *(fixed[1:] if len(fixed) == x.rank else [0] * (x.rank - 1))]
        return name

    def sources_of(self, x: Served) -> list[Served]:
        """Its operands, or for a value of this graph the feeds that it needs."""
        if x.op != "computed" or "step" in x.fields:
            return list(x.operands())
        return [self.feeds[y] for y in self.values_behind([x.fields["name"]]) if y in self.feeds]

    def parents(self, key: Key) -> list[Key]:
        if isinstance(key, Served):
            return [key.fields["name"]] if key.op == "computed" else list(key.operands())
        if key in self.feeds:
            return [self.feeds[key]]
        return list(reads(self.producers[key])) if key in self.producers else []

    def ancestors(self, keys: Iterable[Key]) -> list[Key]:
        """The keys and all that they derive from, each after its parents."""
        return _postorder(keys, self.parents)

    def values_behind(self, names: Iterable[str]) -> list[str]:
        """The same, but only as far back as the feeds."""
        keys = _postorder(names, lambda key: [] if key in self.feeds else self.parents(key))
        return list(map(str, keys))

    def nodes_of(self, keys: Iterable[Key]) -> list[Any]:
        names = (key for key in keys if isinstance(key, str) and key not in self.feeds)
        nodes = (self.producers[name] for name in names if name in self.producers)
        return list({id(node): node for node in nodes}.values())

    def part(self, names: Iterable[str], specs: Mapping[str, Served] | None = None) -> Any:
        """A model of all that these values need, as far back as the feeds.

        A value that no node computes gets a copy, and the model's output then has the copy's name.
        """
        names = list(names)
        values = self.values_behind(names)
        self._require_size([name for name in values if name in self.constants])
        part = onnx.ModelProto(ir_version=IR_VERSION)
        graph = part.graph
        graph.name = "model"
        graph.node.extend(self.nodes_of(values))
        for name in values:
            if (feed := self.feeds.get(name)) is not None:
                shape = feed.shape
                if len(fixed := self._sizes.get(name, ())) == feed.rank:
                    shape = tuple(size or n for size, n in zip(fixed, shape, strict=True))
                graph.input.append(_declare(name, feed.dtype, shape))
            elif name in self.constants:
                if (tensor := self.constants[name]).external_data:
                    tensor = onnx.numpy_helper.from_array(self.read(tensor))
                graph.initializer.append(tensor)
                graph.initializer[-1].name = name
        for name in names:
            output = self.output_name(name)
            if output != name:
                graph.node.append(onnx.helper.make_node("Identity", [name], [output]))
            if specs:
                graph.output.append(_declare(output, specs[name].dtype, specs[name].shape))
            else:
                graph.output.add(name=output)
        part.opset_import.add(domain="", version=opset_of(self.model))
        if any(node.domain == "ai.onnx.ml" for node in nested_nodes(graph.node)):
            versions = (x.version for x in self.model.opset_import if x.domain == "ai.onnx.ml")
            part.opset_import.add(domain="ai.onnx.ml", version=max(versions, default=1))
        return part

    def output_name(self, name: str) -> str:
        if name in self.producers and name not in self.feeds:
            return name
        return unused(f"{name}_copy", {*self.producers, *self.feeds, *self.constants})

    def compute(self, names: list[str], feeds: Mapping[str, Array]) -> dict[str, Any]:
        """These values, for the given values of the feeds."""
        part = self.part(names)
        results = Session.of(part, optimize=False).run(feeds)
        return {name: results[self.output_name(name)] for name in names}

    def small_constant(self, name: str) -> Any:
        """A number or a nested list, or None if the value is no constant of a few elements."""
        if (node := self.producers.get(name)) and node.op_type == "Constant":
            return onnx.helper.get_attribute_value(node.attribute[0])
        tensor = self.constants.get(name)
        return None if tensor is None or math.prod(tensor.dims) > 64 else self.read(tensor).tolist()

    def _require_size(self, constants: list[str]) -> None:
        sizes = {name: bytes_of(self.constants[name]) for name in constants}
        if sum(sizes.values()) > _LARGEST_FILE:
            raise ValueError(
                f"the model's weights have {sum(sizes.values()):,} bytes outside its maps, but may "
                f"have {_LARGEST_FILE:,}. The largest is {max(sizes, key=sizes.__getitem__)}"
            )


def bytes_of(tensor: Any) -> int:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return int(math.prod(tensor.dims) * dtype.itemsize)


def _declare(name: str, dtype: DType, shape: Shape) -> Any:
    sizes = [None if size == ANY else size for size in shape]
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sizes
    )


def _postorder(roots: Iterable[Key], parents: Callable[[Key], list[Key]]) -> list[Key]:
    done: dict[Key, None] = {}
    opened: set[Key] = set()
    pending = list(roots)[::-1]
    while pending:
        if (key := pending[-1]) in opened:
            done[pending.pop()] = None
        else:
            opened.add(key)
            pending += [each for each in parents(key)[::-1] if each not in opened]
    return list(done)


def subgraphs(node: Any) -> list[Any]:
    return [each.g for each in node.attribute if each.HasField("g")]


def nested_nodes(nodes: Iterable[Any]) -> Iterator[Any]:
    """The nodes, and those in their branches and loops."""
    for node in nodes:
        yield node
        for body in subgraphs(node):
            yield from nested_nodes(body.node)


def reads(node: Any) -> list[str]:
    """Its inputs, and the outer values that its branches and loops read."""
    names = [name for name in node.input if name]
    for body in subgraphs(node):
        own = {each.name for each in [*body.input, *body.initializer]}
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in reads(inner)]
        names += [name for name in [*used, *(x.name for x in body.output)] if name not in own]
    return names


def attribute(node: Any, name: str, default: Any = None) -> Any:
    found = (onnx.helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


def describe_node(node: Any) -> str:
    """A converter puts the layer, and the line of the user's code, in a node's doc_string."""
    where = node.doc_string.strip().partition("\n")[0] or node.name or node.output[0]
    return f"{node.op_type} in {where}"


def element_types(model: Any) -> dict[str, int]:
    """By name, for each value whose type can be inferred, in branches and loops too."""
    typed = onnx.shape_inference.infer_shapes(model).graph
    types = {}
    for graph in typed, *(body for node in nested_nodes(typed.node) for body in subgraphs(node)):
        for value in *graph.input, *graph.value_info, *graph.output:
            types[value.name] = value.type.tensor_type.elem_type
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return types


def opset_of(model: Any) -> int:
    versions = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    return int(max(versions, default=OPSET))


class Session:
    """Runs a model on one thread. Its errors are ValueError, and describe the node at fault."""

    def __init__(self, file: bytes | str, nodes: Iterable[Any], *, optimize: bool = True) -> None:
        self._nodes = {node.name: describe_node(node) for node in nested_nodes(nodes) if node.name}
        options = ort.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = False
        if not optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        with self._explained("load"):
            self._session = ort.InferenceSession(file, options, ["CPUExecutionProvider"])

    @classmethod
    def of(cls, model: Any, *, optimize: bool = True) -> Self:
        return cls(model.SerializeToString(), model.graph.node, optimize=optimize)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        """All outputs by name. It takes from `feeds` only what it needs."""
        names = [each.name for each in self._session.get_outputs()]
        inputs = {x.name: _recode(feeds[x.name], bytes) for x in self._session.get_inputs()}
        with self._explained("run"):
            results = self._session.run(names, inputs)
        return {name: _recode(x, str) for name, x in zip(names, results, strict=True)}

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        # The runtime's errors have no common class.
        except Exception as error:
            named = max((name for name in self._nodes if name in str(error)), key=len, default="")
            subject = self._nodes.get(named, "the model")
            raise ValueError(f"ONNX Runtime cannot {verb} {subject}: {error}") from error


def _recode(array: Any, kind: type) -> Any:
    """Our strings are bytes, and the runtime's are str. Turns those of `kind` into the other."""
    if getattr(array, "dtype", None) != STRING:
        return array
    result = array.copy()
    result.reshape(-1)[:] = [x.decode() if kind is bytes else x.encode() for x in array.flat]
    return result
