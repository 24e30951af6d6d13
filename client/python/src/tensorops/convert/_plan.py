"""What the converters share: tensors that a server can compute, and the bundle that they make."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._dtypes import STRING, Array, DType, wire_dtype
from .._messages._pipeline_values import Value
from .._pipelines._bundle import Bundle, Check, Table
from .._pipelines._pipeline import Pipeline
from .._values._tensors import cast_tensor
from ._options import Options, names_input

Shape = tuple[int, ...]
# The size of an axis that differs from call to call.
ANY = -1
NO_SUCH_OP = "the server has no such op"


class Stays(Exception):
    """The server cannot match a layer exactly. The message completes "It stayed because ..."."""


@dataclass(eq=False)
class Served:
    """A tensor that a pipeline can compute. It becomes a step only if an output depends on it."""

    # A step's op, or else "input", "column" or "computed".
    op: str
    dtype: DType
    shape: Shape
    fields: dict[str, Any] = field(default_factory=dict)
    # The layer that it came from, after which a server's errors then call it.
    label: str = ""

    @property
    def rank(self) -> int:
        return len(self.shape)

    def operands(self) -> Iterator["Served"]:
        for value in self.fields.values():
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, Served):
                    yield item

    def fits(self, dtype: DType, shape: Sequence[int]) -> bool:
        sizes = zip(self.shape, shape, strict=False)
        return (dtype, len(shape)) == (self.dtype, self.rank) and all(
            ours in (ANY, theirs) for ours, theirs in sizes
        )


@dataclass(frozen=True, eq=False)
class OnnxStep:
    file: bytes
    inputs: Mapping[str, Served]
    independent_rows: bool


def computed(name: str, dtype: DTypeLike, shape: Iterable[int]) -> Served:
    """The value `name` of an ONNX graph. It gets its `step` and `input` once the graph is cut."""
    return step("computed", dtype, shape, name=name)


def onnx_step(
    file: bytes,
    inputs: Mapping[str, Served],
    outputs: Mapping[str, tuple[DType, Shape]],
    *,
    independent_rows: bool = False,
) -> dict[str, Served]:
    """The outputs of a model that needs no cutting."""
    fields = {"step": OnnxStep(file, inputs, independent_rows), "input": list(inputs.values())}
    return {name: step("computed", *spec, name=name, **fields) for name, spec in outputs.items()}


def step(op: str, dtype: DTypeLike, shape: Iterable[int], /, **fields: Any) -> Served:
    given = {name: value for name, value in fields.items() if value is not None}
    return Served(op, wire_dtype(dtype), tuple(shape), given)


def cast(x: Served, dtype: DTypeLike) -> Served:
    if (dtype := wire_dtype(dtype)) == x.dtype:
        return x
    if {x.dtype.kind, dtype.kind} & {"O", "c"}:
        raise Stays(f"the server does not cast {describe(x.dtype)} to {describe(dtype)}")
    return step("cast", dtype, x.shape, input=x, dtype=dtype)


def column(x: Served, index: int) -> Served:
    if x.rank < 2 or (index < 0 and x.shape[-1] == ANY):
        raise Stays("the server takes only numbered columns of the last axis")
    if x.op == "column":
        # A reference takes one column at most.
        x = step("concat", x.dtype, x.shape, input=[x])
    index = index + x.shape[-1] if index < 0 else index
    return step("column", x.dtype, x.shape[:-1], input=x, index=index)


def select(x: Served, key: Any) -> Served:
    """`x[key]`, where the key picks a column of the last axis, or a range of a matrix's columns."""
    *leading, last = key if isinstance(key, tuple | list) and key else [key]
    if leading == [...] or leading == [slice(None)] * (x.rank - 1):
        if type(last) is int:
            return column(x, last)
        if isinstance(last, slice) and x.rank == 2:
            ends = [last.start or 0, last.stop]
            if all(end is None or type(end) is int for end in ends) and last.step is None:
                is_known = x.shape[1] != ANY or (last.stop is not None and min(ends) >= 0)
                width = last.stop if x.shape[1] == ANY else x.shape[1]
                if is_known and 0 < len(columns := range(width)[last]) <= 64:
                    return flatten(*(column(x, i) for i in columns))
    raise Stays("the server takes only columns of the last axis, up to 64 of them")


def concat(parts: Sequence[Served], axis: int) -> Served:
    first = parts[0]
    if axis not in (-1, first.rank - 1):
        raise Stays("the server joins only along the last axis")
    if len(parts) == 1:
        return first
    # Parts that are joins or flattenings themselves need no step, and no copy, of their own.
    inner = [x for part in parts for x in (part.operands() if part.op == "concat" else [part])]
    if any(part.fields.get("flatten") for part in parts):
        return flatten(*inner)
    shape = (*first.shape[:-1], _total([part.shape[-1] for part in parts]))
    return step("concat", first.dtype, shape, input=inner)


def flatten(*parts: Served) -> Served:
    """Joins the parts, each as [batch, all the rest]."""
    first = parts[0]
    if len(parts) == 1 and first.rank == 2:
        return first
    widths = [ANY if ANY in part.shape[1:] else math.prod(part.shape[1:]) for part in parts]
    shape = (first.shape[0], _total(widths))
    return step("concat", first.dtype, shape, input=list(parts), flatten=True)


def reshape(x: Served, shape: Shape) -> Served:
    """For a `shape` that has as many elements as x."""
    if shape[:1] == x.shape[:1] and ANY not in shape[1:] + x.shape[1:]:
        if shape == x.shape:
            return x
        if (*shape, 1) == x.shape:
            return column(x, 0)
        if shape[1:] == (math.prod(x.shape[1:]),):
            return flatten(x)
    raise Stays("the server only flattens a tensor, or drops a last axis of 1")


def lookup(table: Table, keys: Served, **options: Any) -> Served:
    """The rows of `keys`, or with a combiner one row for each bag."""
    value = table.spec.value
    if options.get("combiner") is None:
        dtype, batch = value.dtype, keys.shape
    else:
        dtype, batch = np.dtype(np.float32), keys.shape[:-1] or (ANY,)
    return step("batch_lookup", dtype, batch + value.shape, table=table, keys=keys, **options)


def _is_ragged(x: Served) -> bool:
    return "offsets" in x.fields or "row_splits" in x.fields


def _behind(roots: Iterable[Served], sources: Callable[[Served], Iterable[Served]]) -> set[Served]:
    found, pending = set[Served](), list(roots)
    while pending:
        if (x := pending.pop()) not in found:
            found.add(x)
            pending += sources(x)
    return found


def _total(sizes: Sequence[int]) -> int:
    return ANY if ANY in sizes else sum(sizes)


def describe(dtype: DType, shape: Shape = ()) -> str:
    return ("string" if dtype == STRING else dtype.name) + (str(list(shape)) if shape else "")


def unused(name: str, taken: Collection[str]) -> str:
    candidates = chain([name], (f"{name}_{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def output_names(results: Any) -> list[str]:
    """What a whole model's pipeline calls each of its results, in their own order."""
    if isinstance(results, Mapping):
        names, parts = list(map(str, results)), list(results.values())
    elif isinstance(results, list | tuple):
        names, parts = [f"output_{i}" for i in range(len(results))], list(results)
    else:
        return ["output"]
    return [
        name + inner.removeprefix("output") if not isinstance(part, Mapping) else f"{name}.{inner}"
        for name, part in zip(names, parts, strict=True)
        for inner in output_names(part)
    ]


def same_bytes(first: Array, second: Array) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.dtype == STRING:
        return bool(first.tolist() == second.tolist())
    return first.tobytes() == second.tobytes()


def same_results(first: Sequence[Array], second: Sequence[Array]) -> bool:
    return len(first) == len(second) and all(map(same_bytes, first, second))


def difference(ours: Array, theirs: Array, tolerance: tuple[float, float]) -> str:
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


class Plan:
    """Gathers a model's inputs, the features that its head needs, and an account of its layers."""

    def __init__(self, options: Options | None = None) -> None:
        self.options = options or Options()
        self._inputs: dict[str, tuple[Served, Array]] = {}
        self._outputs: dict[str, tuple[Served, Array]] = {}
        self._moved: dict[str, None] = {}
        self._stayed: dict[str, dict[str, None]] = {}
        self._context: set[Served] = set()

    @property
    def examples(self) -> dict[str, Array]:
        return {name: example for name, (_, example) in self._inputs.items()}

    @property
    def inputs(self) -> dict[str, Served]:
        return {name: served for name, (served, _) in self._inputs.items()}

    @property
    def outputs(self) -> list[Served]:
        return [served for served, _ in self._outputs.values()]

    @property
    def features(self) -> dict[str, Array]:
        """What the framework gave for the examples."""
        return {name: example for name, (_, example) in self._outputs.items()}

    def is_context(self, x: Served) -> bool:
        """As the server will decide. A value of an ONNX graph is not, until it has its step."""
        if x.op == "input":
            return self.options.is_context(x.label)
        if x.op == "computed" and "step" not in x.fields:
            return False
        if x not in self._context:
            operands = list(
                x.fields["step"].inputs.values() if "step" in x.fields else x.operands()
            )
            if operands and all(map(self.is_context, operands)):
                self._context.add(x)
        return x in self._context

    def is_of_stored_items(self, x: Served) -> bool:
        """Whether the server will take each of its rows for a function of one stored item."""
        stored = self.options.stored
        items = {*stored, *(each.key for each in stored.values())}

        def qualifies(y: Served) -> bool:
            if y.op == "input":
                return y.label in items and not self.options.is_context(y.label)
            if y.op == "computed" and not (
                "step" in y.fields and y.fields["step"].independent_rows
            ):
                return False
            may_pad = y.op in ("computed", "tokenize") and ANY in y.shape[1:]
            return not may_pad and not _is_ragged(y)

        return all(map(qualifies, _behind([x], Served.operands)))

    def bag_contents(
        self,
        sources: Callable[[Served], Iterable[Served]] = Served.operands,
        *,
        with_offsets: bool = False,
    ) -> set[Served]:
        """The keys and weights of ragged bags, and the values that they come from."""
        fields = ["keys", "weights", *(["offsets", "row_splits"] if with_offsets else [])]
        ragged = [x for x in _behind(self.outputs, sources) if _is_ragged(x)]
        contents = (x.fields[name] for x in ragged for name in fields if name in x.fields)
        return _behind(contents, lambda x: () if _is_ragged(x) else sources(x))

    def input(self, name: str, shape: Shape, example: Array) -> Served:
        served = Served("input", example.dtype, shape, label=name)
        if not served.fits(example.dtype, example.shape):
            raise ValueError(
                f"examples[{name!r}] has the shape {list(example.shape)}, but the model takes "
                f"{list(shape)}"
            )
        if not example.size:
            raise ValueError(f"examples[{name!r}] is empty, so it would check nothing")
        self._inputs[name] = served, example
        return served

    def output(self, name: str, served: Served, example: Array) -> None:
        self._outputs[name] = served, example

    def accept(self, name: str, served: Served, dtype: DType, shape: Sequence[int]) -> None:
        """Names a layer's steps, if they give the dtype and shape that the framework did."""
        if not served.fits(dtype, shape):
            raise Stays(
                f"it gives {describe(dtype, tuple(shape))}, where the server would give "
                f"{describe(served.dtype, served.shape)}"
            )
        unnamed = [served]
        while unnamed:
            if not (each := unnamed.pop()).label:
                each.label = name
                unnamed += each.operands()

    def moved(self, name: str, kind: str) -> None:
        self._moved[f"{name} ({kind})"] = None

    def stayed(self, name: str, kind: str, reason: str) -> None:
        self._stayed.setdefault(reason, {})[f"{name} ({kind})"] = None

    def bundle(self, head: Any, head_digest: str = "") -> Bundle:
        self.check_names()
        self._require_whole_bags()
        writer = _Writer(self._declared_inputs(), self.options)
        is_idle = all(served.op == "input" for served in self.outputs) and not self.options.stored
        if is_idle and not self.options.whole:
            raise ValueError("nothing in the model can move to a server.\n" + self._account(writer))
        for name, (served, _) in self._outputs.items():
            writer.pipeline.output(name, writer.value(served))
        tables = {name: table for table, name in writer.map_names.items()}
        known = [*sorted(tables), *(f"{x.table}.{name}" for name, x in self.options.stored.items())]
        if unknown := [name for name in self.options.defaults if name not in known]:
            raise ValueError(f"defaults has {unknown}, but the model's maps are {known}")
        writer.pipeline._message.head_digest = head_digest
        check = Check(self.examples, self.features)
        account = self._account(writer)
        return Bundle._of(writer.pipeline, tables, [check], head, account, self.options.tolerance)

    def check_names(self) -> None:
        """Raises ValueError if `context` or `stored` has a name that is no input's."""
        names = list({**self._inputs, **self.options.keys})
        for name in self.options.context:
            if not any(names_input(name, each) for each in names):
                raise ValueError(f"context has {name!r}, but the inputs are {names}")
        for name in self.options.stored:
            if name not in names:
                raise ValueError(f"stored has {name!r}, but the inputs are {names}")

    def _declared_inputs(self) -> dict[str, tuple[Served, Shape]]:
        """Also the keys that the model has no use for."""
        bags = self.bag_contents(with_offsets=True)
        inputs = self.inputs
        for name, keys in self.options.keys.items():
            inputs.setdefault(name, Served("input", keys.dtype, (ANY, *keys.shape[1:]), label=name))
        return {
            name: (
                x,
                (1, *x.shape[1:]) if self.is_context(x) and x.rank and x not in bags else x.shape,
            )
            for name, x in inputs.items()
        }

    def _require_whole_bags(self) -> None:
        for x in filter(_is_ragged, _behind(self.outputs, Served.operands)):
            if len(set(map(self.is_context, x.operands()))) > 1:
                inputs = sorted(y.label for y in _behind([x], Served.operands) if y.op == "input")
                raise ValueError(
                    f"{inputs} make up the bags of {x.label}, so context needs all or none"
                )

    def _account(self, writer: "_Writer") -> str:
        def tensors(named: Mapping[str, tuple[Served, Array]]) -> list[str]:
            return [f"{name}: {describe(x.dtype, x.shape)}" for name, (x, _) in named.items()]

        def summary(table: Table) -> str:
            key, value = table.spec.key, table.spec.value
            types = f"{describe(key.dtype)} -> {describe(value.dtype, value.shape)}"
            return f"{len(table.values):,} rows, {types}" + f" as {table.encoding}" * bool(
                table.width
            )

        def model(step: OnnxStep) -> str:
            if step.inputs and all(map(self.is_context, step.inputs.values())):
                return f"{len(step.file):,} bytes, which read only the context"
            if step.independent_rows and all(map(self.is_of_stored_items, step.inputs.values())):
                return f"{len(step.file):,} bytes, which read only stored items and are cached"
            rows = "split between threads" if step.independent_rows else "run in one piece"
            return f"{len(step.file):,} bytes, whose rows are {rows}"

        outputs = "Outputs" if self.options.whole else "Outputs, which the head takes"
        sections: dict[str, Collection[str]] = {
            "Inputs": tensors(self._inputs),
            "Context, which is sent once": writer.pipeline.context,
            "Stored": [f"{k}, from {x.table} by {x.key}" for k, x in self.options.stored.items()],
            "Moved to the server": self._moved,
            "Maps": [f"{name}: {summary(table)}" for table, name in writer.map_names.items()],
            "ONNX steps": [model(step) for step in writer.models],
            outputs: tensors(self._outputs),
            **{f"Stayed in the head, because {why}": names for why, names in self._stayed.items()},
        }
        return "\n".join(
            "\n  ".join([f"{title}:", *lines]) for title, lines in sections.items() if lines
        )


def _default_row(name: str, value: Any, table: Table) -> Array:
    spec = table.spec.value
    row = cast_tensor(f"defaults[{name!r}]", value, spec.dtype)
    if row.shape not in ((), spec.shape):
        raise ValueError(
            f"defaults[{name!r}] has the shape {list(row.shape)}, but needs to be one number or "
            f"a row of {list(spec.shape)}"
        )
    return np.array(np.broadcast_to(row, spec.shape), order="C")


class _Writer:
    """Adds to a pipeline the steps that a tensor needs, each once."""

    def __init__(self, inputs: Mapping[str, tuple[Served, Shape]], options: Options) -> None:
        self.pipeline = Pipeline()
        self.models: dict[OnnxStep, dict[str, Value]] = {}
        self._inputs, self._options, self._defaults = inputs, options, options.defaults
        self.map_names: dict[Table, str] = {}
        self._values: dict[Served, Value] = {}
        for x, _ in inputs.values():
            self.value(x)

    def _declare(self, name: str) -> Value:
        x, shape = self._inputs[name]
        if name not in self._options.stored:
            return self.pipeline.input(name, x.dtype, shape, context=self._options.is_context(name))
        table, key = self._options.stored[name]
        return self.pipeline.stored_input(
            name,
            x.dtype,
            shape,
            table=table,
            key=self.value(self._inputs[key][0]),
            default_value=self._defaults.get(f"{table}.{name}"),
        )

    def value(self, x: Served) -> Value:
        if x not in self._values:
            self._values[x] = self._add(x)
        return self._values[x]

    def _add(self, x: Served) -> Value:
        if x.op == "input":
            return self._declare(x.label)
        if x.op == "computed":
            return self._outputs_of(x.fields["step"])[x.fields["name"]]
        fields = {name: self._operand(each) for name, each in x.fields.items()}
        if x.op == "column":
            source: Value = fields["input"]
            return source[..., fields["index"]]
        if table := fields.pop("table", None):
            if table not in self.map_names:
                # Lower case, since they name files. A server puts more in front of them.
                stem = re.sub(r"[^a-z0-9]+", "_", x.label.lower())[-48:].strip("_") or "table"
                self.map_names[table] = unused(stem, self.map_names.values())
            fields["map_name"] = name = self.map_names[table]
            if name in self._defaults:
                if "default_value" in fields:
                    raise ValueError(f"defaults has {name!r}, for which the model has its own")
                fields["default_value"] = _default_row(name, self._defaults[name], table)
        results = self.pipeline.op(
            x.op, name=self.pipeline._unused_name(f"{x.label}_{x.op}"), **fields
        )
        result: Value = results["values" if table else "output"]
        return result

    def _outputs_of(self, step: OnnxStep) -> dict[str, Value]:
        if step not in self.models:
            inputs = {name: self.value(x) for name, x in step.inputs.items()}
            self.models[step] = self.pipeline.onnx(
                step.file, inputs, independent_rows=step.independent_rows
            )
        return self.models[step]

    def _operand(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._operand(item) for item in value]
        return self.value(value) if isinstance(value, Served) else value
