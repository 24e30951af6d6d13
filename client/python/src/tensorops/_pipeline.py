"""Builds a Pipeline message from calls that read like the client's."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from google.protobuf import json_format, text_format
from numpy.typing import ArrayLike, DTypeLike

from . import _op_arguments, _ops, _wire
from ._contract import fields_of, is_repeated, message_class
from ._map_messages import decode_tensor_spec, encode_tensor_spec
from ._op_arguments import MERGE_SPECS, Combiner, RngAlgorithm, lookup_specs
from ._ops import NO_SPECS, Specs, given
from ._pipeline_values import LookupValues, Operand, Value, ValueList, reference_in, sort_operands
from ._types import MapSpec, TensorSpec

_Pipeline = message_class("tensorops.v1.Pipeline")
_Output = message_class("tensorops.v1.Pipeline.Output")
_TensorSpec = message_class("tensorops.v1.TensorSpec")

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_]")
# Leaves room for a number within the server's limit on names.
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

    @classmethod
    def _from_message(cls, message: Any) -> Self:
        pipeline = cls()
        pipeline._message.CopyFrom(message)
        for name in sorted(message.inputs):
            pipeline._inputs[name] = decode_tensor_spec(message.inputs[name])
        return pipeline

    @property
    def inputs(self) -> Mapping[str, TensorSpec]:
        """What a caller must pass."""
        return MappingProxyType(self._inputs)

    @property
    def outputs(self) -> Mapping[str, TensorSpec | None]:
        """What a caller gets, with the spec of each output that declares one."""
        return {
            name: decode_tensor_spec(output.spec) if output.HasField("spec") else None
            for name, output in sorted(self._message.outputs.items())
        }

    def input(self, name: str, dtype: DTypeLike, shape: Iterable[int] = ()) -> Value:
        """Declares a tensor that each run is given. A dimension of -1 takes any size."""
        self._check_new_name(name)
        spec = TensorSpec(dtype, shape)
        self._message.inputs[name].CopyFrom(_TensorSpec(**encode_tensor_spec(spec)))
        self._inputs[name] = spec
        return Value(self, name)

    def output(self, name: str, value: Value, spec: TensorSpec | None = None) -> None:
        """Has each run give `value`. The server checks it against `spec`, and publishes that."""
        if name in self._message.outputs:
            raise ValueError(f"the pipeline has an output {name!r} already")
        output = {
            "reference": reference_in(self, f"output {name!r}", value),
            "spec": spec and encode_tensor_spec(spec),
        }
        self._message.outputs[name].CopyFrom(_Output(**output))

    def open_map(self, name: str, spec: MapSpec | None = None) -> "PipelineMap":
        """Whichever map has this name at each run. Python constants take the dtypes of `spec`."""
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
        draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
        try:
            draft.write_text(text.rstrip() + "\n", encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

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

    def _names(self) -> set[str]:
        return {*self._inputs, *(step.name for step in self._message.steps)}

    def _unused_name(self, hint: str) -> str:
        stem, used = _NOT_IN_A_NAME.sub("_", hint[:_LONGEST_STEM]), self._names()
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
        name: str | None = None,
    ) -> LookupValues:
        """As Map.batch_lookup."""
        options = given(
            default_value=default_value, combiner=combiner, row_splits=row_splits, skip_key=skip_key
        )
        results = self._add_step("batch_lookup", name, keys=keys, **options)
        return LookupValues(results["values"], results["found"])

    def _add_step(self, op: str, name: str | None, **fields: Any) -> dict[str, Any]:
        return self._pipeline._add_step(op, name, {"map_name": self._name, **fields}, self._specs)

    def __repr__(self) -> str:
        return f"<tensorops.PipelineMap {self._name!r}>"
