"""Builds a Pipeline message from calls that read like the client's."""

import itertools
import os
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from google.protobuf import json_format, text_format
from numpy.typing import ArrayLike, DTypeLike

from .._contract import fields_of, is_repeated, message_class
from .._dtypes import wire_dtype
from .._messages import _op_arguments, _ops, _wire
from .._messages._map_messages import decode_tensor_spec, encode_tensor_spec
from .._messages._op_arguments import (
    MERGE_SPECS,
    Arithmetic,
    Combiner,
    EncodeMode,
    RngAlgorithm,
    TextSplit,
    lookup_specs,
)
from .._messages._ops import NO_SPECS, Specs, given
from .._messages._pipeline_values import (
    LookupValues,
    Operand,
    Value,
    ValueList,
    reference_in,
    sort_operands,
)
from .._types import MapSpec, TensorSpec
from .._values._tensors import cast_tensor
from . import _onnx

_Pipeline = message_class("tensorops.v1.Pipeline")
_Output = message_class("tensorops.v1.Pipeline.Output")
_TensorSpec = message_class("tensorops.v1.TensorSpec")

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_]")
_NAME = re.compile(r"[A-Za-z0-9_]{1,128}")
# A numeric suffix must still fit within the server's limit on names.
_LONGEST_STEM = 100


class Pipeline:
    """Ops that a server runs in one round trip. Give it to Client.run_pipeline, or `save` it.

    Its ops take the client's arguments, with a Value wherever a tensor or a list of numbers is not
    a constant. Each adds a step, whose `name` is what the server's errors call it. Threads may run
    a pipeline together once it is built.
    """

    def __init__(self) -> None:
        self._message = _Pipeline()
        self._inputs: dict[str, TensorSpec] = {}
        # The files of its `onnx` steps by map name, for those that were added here.
        self._models: dict[str, bytes] = {}

    @classmethod
    def _from_message(cls, message: Any) -> Self:
        pipeline = cls()
        pipeline._message.CopyFrom(message)
        for name in sorted(message.inputs):
            pipeline._inputs[pipeline._external(name)] = decode_tensor_spec(message.inputs[name])
        return pipeline

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """What a caller must pass."""
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, TensorSpec | None]:
        """What a caller gets, with the spec of each output that declares one."""
        return {
            self._external(name): decode_tensor_spec(output.spec)
            if output.HasField("spec")
            else None
            for name, output in sorted(self._message.outputs.items())
        }

    @property
    def head_digest(self) -> str:
        """Identifies the head that a converter made for these outputs. It is empty for none."""
        return str(self._message.head_digest)

    @property
    def context(self) -> list[str]:
        """The inputs that are sent once for all items."""
        return sorted(map(self._external, self._message.context))

    @property
    def stored(self) -> dict[str, tuple[str, str]]:
        """The inputs that need not be passed, each with its table and column."""
        stored = sorted(self._message.stored.items())
        return {self._external(name): (each.table, each.column) for name, each in stored}

    def input(
        self, name: str, dtype: DTypeLike, shape: Iterable[int] = (), *, context: bool = False
    ) -> Value:
        """Declares a tensor that each run is given. A dimension of -1 takes any size.

        Its name may be any text, and so may an output's. With `context`, it has one row or one
        ragged bag for all items. What derives from context alone is computed once, and is repeated
        where it meets items.
        """
        if name in self._inputs:
            raise ValueError(f"the pipeline has an input {name!r} already")
        spec = TensorSpec(dtype, shape)
        inner = self._inner_name(name, self._names())
        self._message.inputs[inner].CopyFrom(_TensorSpec(**encode_tensor_spec(spec)))
        self._inputs[name] = spec
        if context:
            self._message.context.append(inner)
        return Value(self, inner)

    def stored_input(
        self,
        name: str,
        dtype: DTypeLike,
        shape: Iterable[int],
        *,
        table: str,
        key: Value,
        column: str | None = None,
        default_value: ArrayLike | None = None,
    ) -> Value:
        """An input that is read from a table, unless the caller passes it.

        Args:
            key: The input that holds the ids. If that is context, so is this one.
            column: By default, `name`.
            default_value: The row for an id that the table lacks, which otherwise fails the call.
        """
        if (keys := reference_in(self, "key", key)) not in self._message.inputs:
            raise ValueError(f"key is {key!r}, but needs to be an input")
        fields: dict[str, Any] = {"table": table, "column": column or name, "key": keys}
        if default_value is not None:
            fields["default_value"] = cast_tensor("default_value", default_value, wire_dtype(dtype))
        value = self.input(name, dtype, shape, context=keys in self._message.context)
        stored = self._message.stored[reference_in(self, name, value)]
        stored.MergeFromString(_wire.encode("tensorops.v1.Pipeline.Stored", fields))
        return value

    def output(self, name: str, value: Value, spec: TensorSpec | None = None) -> None:
        """Has each run give `value`. The server checks it against `spec`, and publishes that."""
        if name in map(self._external, self._message.outputs):
            raise ValueError(f"the pipeline has an output {name!r} already")
        output = {
            "reference": reference_in(self, f"output {name!r}", value),
            "spec": spec and encode_tensor_spec(spec),
        }
        self._message.outputs[self._inner_name(name, ())].CopyFrom(_Output(**output))

    def open_map(self, name: str, spec: MapSpec | None = None) -> "PipelineMap":
        """The map that has this name at each run. Python constants take the dtypes of `spec`."""
        return PipelineMap(self, name, spec)

    def op(self, op: str, /, *, name: str | None = None, **fields: Any) -> dict[str, Any]:
        """As Client.op, with a Value for each tensor of the response. Index a repeated one."""
        return self._add_step(op, name, given(**fields))

    def bucketize(self, input: Operand, boundaries: Operand, *, name: str | None = None) -> Value:
        """As Client.bucketize."""
        return self._output_of("bucketize", name, {"input": input, "boundaries": boundaries})

    def bucketize_columns(
        self, input: Operand, boundaries: Iterable[Operand], *, name: str | None = None
    ) -> Value:
        """As Client.bucketize_columns."""
        if not (columns := list(boundaries)):
            raise ValueError("boundaries is empty, but needs a list for each column")
        return self._output_of("bucketize", name, {"input": input, "column_boundaries": columns})

    def stateless_shuffle(
        self,
        value: Operand,
        *,
        seed: Operand | None = None,
        key: Operand | None = None,
        counter: Operand | None = None,
        alg: RngAlgorithm = "philox",
        name: str | None = None,
    ) -> Value:
        """As Client.stateless_shuffle."""
        fields = {"value": value, "alg": alg, **given(seed=seed, key=key, counter=counter)}
        return self._output_of("stateless_shuffle", name, fields)

    def stateless_shuffle_with_permutation(
        self,
        value: Operand,
        *,
        seed: Operand | None = None,
        key: Operand | None = None,
        counter: Operand | None = None,
        alg: RngAlgorithm = "philox",
        name: str | None = None,
    ) -> tuple[Value, Value]:
        """As Client.stateless_shuffle_with_permutation."""
        stream = given(seed=seed, key=key, counter=counter)
        fields = {"value": value, "alg": alg, "return_permutation": True, **stream}
        results = self._add_step("stateless_shuffle", name, fields)
        return results["output"], results["permutation"]

    def merge_dedup_data(
        self,
        integer_tensor: Operand,
        float_tensor: Operand,
        tuple_mask: ArrayLike,
        *,
        spmd_cores: int | None = None,
        name: str | None = None,
    ) -> list[Value]:
        """As Client.merge_dedup_data. The mask is a constant, as it is in TensorFlow."""
        fields = _op_arguments.merge_dedup_data(
            integer_tensor, float_tensor, tuple_mask, spmd_cores
        )
        output = self._add_step("merge_dedup_data", name, fields, MERGE_SPECS)["output"]
        return [output[i] for i in range(fields["tuple_mask"].size // 2 * (spmd_cores or 1))]

    def split_dedup_data(
        self,
        input: Iterable[Operand],
        tuple_mask: ArrayLike,
        *,
        spmd_cores: int | None = None,
        integer_type: DTypeLike | None = None,
        float_type: DTypeLike | None = None,
        name: str | None = None,
    ) -> tuple[Value, Value]:
        """As Client.split_dedup_data. The mask is a constant, as it is in TensorFlow."""
        fields = _op_arguments.split_dedup_data(
            input, tuple_mask, spmd_cores, integer_type, float_type
        )
        results = self._add_step("split_dedup_data", name, fields)
        return results["integer_tensor"], results["float_tensor"]

    def hash(
        self,
        input: Operand,
        num_bins: int,
        *,
        mask_value: Operand | None = None,
        salt: int | Sequence[int] | None = None,
        modulo: bool = False,
        name: str | None = None,
    ) -> Value:
        """As Client.hash."""
        fields = _op_arguments.hash(input, num_bins, mask_value, salt, modulo)
        return self._output_of("hash", name, fields)

    def cross(self, input: Iterable[Operand], num_bins: int, *, name: str | None = None) -> Value:
        """As Client.cross."""
        return self._output_of("cross", name, {"input": input, "num_bins": num_bins})

    def normalize(
        self, input: Operand, mean: Operand, variance: Operand, *, name: str | None = None
    ) -> Value:
        """As Client.normalize."""
        fields = {"input": input, "mean": mean, "variance": variance}
        return self._output_of("normalize", name, fields)

    def rescale(
        self, input: Operand, scale: Operand, offset: Operand = 0.0, *, name: str | None = None
    ) -> Value:
        """As Client.rescale."""
        return self._output_of("rescale", name, {"input": input, "scale": scale, "offset": offset})

    def encode(
        self,
        input: Operand,
        num_tokens: int,
        mode: EncodeMode = "multi_hot",
        *,
        name: str | None = None,
    ) -> Value:
        """As Client.encode."""
        fields = {"input": input, "num_tokens": num_tokens, "mode": mode}
        return self._output_of("encode", name, fields)

    def tokenize(
        self,
        input: Operand,
        *,
        lower: bool = False,
        strip_punctuation: bool = False,
        split: TextSplit | None = None,
        ngrams: Sequence[int] = (),
        length: int = 0,
        name: str | None = None,
    ) -> Value:
        """As Client.tokenize."""
        fields = _op_arguments.tokenize(input, lower, strip_punctuation, split, ngrams, length)
        return self._output_of("tokenize", name, fields)

    def concat(
        self, input: Iterable[Operand], *, flatten: bool = False, name: str | None = None
    ) -> Value:
        """As Client.concat."""
        return self._output_of("concat", name, {"input": input, "flatten": flatten})

    def cast(self, input: Operand, dtype: DTypeLike, *, name: str | None = None) -> Value:
        """As Client.cast."""
        return self._output_of("cast", name, {"input": input, "dtype": dtype})

    def onnx(
        self,
        model: _onnx.Model,
        inputs: Mapping[str, Value],
        *,
        independent_rows: bool = False,
        name: str | None = None,
    ) -> dict[str, Value]:
        """Runs an ONNX model, and gives its outputs by name. The pipeline has to be published.

        Args:
            model: The path or the bytes of a file without external data.
            inputs: By the model's own names.
            independent_rows: Promises that each row of the outputs depends only on the same row of
                the inputs, so that the server may split a batch between its threads.
        """
        file = _onnx.read(model)
        outputs = _onnx.tensor_outputs(file)
        name = self._unused_name("onnx") if name is None else name
        self._check_new_name(name)
        bind = {
            f"input.{i}": reference_in(self, f"input {each!r}", value)
            for i, (each, value) in enumerate(inputs.items())
        }
        step = {
            "map_name": f"{name}.onnx",
            "input_names": list(inputs),
            "output_names": outputs,
            "independent_rows": independent_rows,
        }
        self._message.steps.add(name=name, bind=bind, onnx=step)
        self._models[f"{name}.onnx"] = file
        return {each: Value(self, f"{name}.output.{i}") for i, each in enumerate(outputs)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes NAME.json or NAME.txtpb for a server's --pipelines directory.

        The file is replaced in one step, so a server that is reloading never reads half of it.
        """
        path = Path(path)
        if path.suffix == ".json":
            text = json_format.MessageToJson(
                self._message, preserving_proto_field_name=True, sort_keys=True
            )
        elif path.suffix == ".txtpb":
            text = text_format.MessageToString(self._message, use_short_repeated_primitives=True)
        else:
            raise ValueError(f"{path} needs to end in .json or .txtpb")
        temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
        try:
            temporary.write_text(text.rstrip() + "\n", encoding="utf-8")
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)

    def __repr__(self) -> str:
        return f"<tensorops.Pipeline {list(self.inputs)} -> {list(self.outputs)}>"

    def _add_step(
        self, op: str, name: str | None, operands: _wire.Fields, specs: Specs = NO_SPECS
    ) -> dict[str, Any]:
        references, constants = sort_operands(self, op, operands)
        method, request = _ops.request(op, constants, specs)
        if name is None:
            name = self._unused_name(f"{op}_{request['map_name']}" if "map_name" in request else op)
        self._check_new_name(name)
        step = _wire.encode("tensorops.v1.Step", {"name": name, "bind": references, op: request})
        self._message.steps.add().MergeFromString(step)
        return {
            field.name: (ValueList if is_repeated(field) else Value)(self, f"{name}.{field.name}")
            for field in fields_of(method.response_type)
            if field.message_type and field.message_type.full_name == _wire.TENSOR
        }

    def _output_of(self, op: str, name: str | None, operands: _wire.Fields) -> Value:
        output: Value = self._add_step(op, name, operands)["output"]
        return output

    def _model_names(self) -> set[str]:
        """The names of the maps that hold its models."""
        return {step.onnx.map_name for step in self._message.steps if step.HasField("onnx")}

    def _names(self) -> set[str]:
        return {*self._message.inputs, *(step.name for step in self._message.steps)}

    def _external(self, inner: str) -> str:
        return str(self._message.external_names.get(inner, inner))

    def _inner_name(self, name: str, taken: Container[str]) -> str:
        """What the message calls a new input or output: `name` itself where it can be."""
        if not name:
            raise ValueError("the name of an input or output cannot be empty")
        aliases = self._message.external_names
        if _NAME.fullmatch(name) and name not in taken and name not in aliases:
            return name
        # An alias holds for an input and an output alike, so it must be new to both.
        inner = self._unused_name(name, self._message.outputs)
        aliases[inner] = name
        return inner

    def _unused_name(self, hint: str, also_used: Iterable[str] = ()) -> str:
        stem, used = _NOT_IN_A_NAME.sub("_", hint[:_LONGEST_STEM]), self._names().union(also_used)
        names = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
        return next(name for name in names if name not in used)

    def _check_new_name(self, name: str) -> None:
        if not name or _NOT_IN_A_NAME.search(name):
            raise ValueError(f"the name {name!r} needs to be made of A-Z, a-z, 0-9 and _")
        if name in self._names():
            raise ValueError(f"the pipeline has an input or a step {name!r} already")


class PipelineMap:
    """A map's reads, as steps of a pipeline. Get one from Pipeline.open_map."""

    def __init__(self, pipeline: Pipeline, name: str, spec: MapSpec | None) -> None:
        self._pipeline = pipeline
        self._name = name
        self._specs = lookup_specs(spec)

    def lookup(self, key: Operand, *, name: str | None = None) -> Value:
        """The key's value, also spelled `map[key]`. If it has none, the run fails."""
        value: Value = self._add_step("tensor_map_lookup", name, key=key)["value"]
        return value

    def __getitem__(self, key: Operand) -> Value:
        return self.lookup(key)

    # Python would otherwise iterate, and test membership, by adding steps for ever.
    __iter__ = None

    def batch_lookup(
        self,
        keys: Operand,
        *,
        default_value: Operand | None = None,
        combiner: Combiner | None = None,
        row_splits: Operand | None = None,
        skip_key: Operand | None = None,
        weights: Operand | None = None,
        arithmetic: Arithmetic = "tensorflow",
        offsets: Operand | None = None,
        include_last_offset: bool = False,
        name: str | None = None,
    ) -> LookupValues:
        """As Map.batch_lookup."""
        options = given(
            default_value=default_value,
            combiner=combiner,
            skip_key=skip_key,
            weights=weights,
            **_op_arguments.pooling(arithmetic, row_splits, offsets, include_last_offset),
        )
        results = self._add_step("batch_lookup", name, keys=keys, **options)
        return LookupValues(results["values"], results["found"])

    def _add_step(self, op: str, name: str | None, **fields: Any) -> dict[str, Any]:
        return self._pipeline._add_step(op, name, {"map_name": self._name, **fields}, self._specs)

    def __repr__(self) -> str:
        return f"<tensorops.PipelineMap {self._name!r}>"
