"""Reads an ONNX file for from_onnx."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from .._dtypes import Array
from .._pipelines._bundle import Bundle
from .._values._tensors import cast_tensor
from ._onnx_graph import IR_VERSION, NEWEST_OPSET, Session, onnx, opset_of
from ._options import Options
from ._plan import ANY, Plan, Shape, computed
from ._requests import Batch
from ._verify import row_taker
from ._whole import Capture, require_standard_operators, whole_bundle


def convert(source: Any, examples: Mapping[str, Any], options: Options) -> Bundle:
    if not isinstance(source, bytes | bytearray | memoryview | str | os.PathLike):
        raise TypeError(
            f"model is {type(source).__name__}, but needs to be a path or the bytes of an ONNX file"
        )
    file = Path(source) if isinstance(source, str | os.PathLike) else bytes(source)
    path = file if isinstance(file, Path) else None
    model = _parse(file.read_bytes() if isinstance(file, Path) else file)
    graph = model.graph
    if not path and (external := [x.name for x in graph.initializer if x.external_data]):
        raise ValueError(f"the model's {external[0]!r} is external data; give the model's path")
    if not model.functions:
        require_standard_operators(graph.node)

    plan = Plan(options)
    constants = {tensor.name for tensor in graph.initializer}
    declared = [each for each in graph.input if each.name not in constants]
    if missing := [each.name for each in declared if each.name not in examples]:
        names = [each.name for each in declared]
        raise ValueError(f"examples lacks {missing}; the model's inputs are {names}")
    for each in declared:
        if not each.type.HasField("tensor_type"):
            raise ValueError(f"the model's input {each.name!r} is not a tensor")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type)
        example = np.array(cast_tensor(f"examples[{each.name!r}]", examples[each.name], dtype))
        plan.input(each.name, _shape(each, example.ndim), example)

    session = Session(str(file) if isinstance(file, Path) else file, graph.node, optimize=False)
    probabilities = {x.output[0]: x.input[0] for x in graph.node if x.op_type == "ZipMap"}

    def original(batch: Batch) -> list[Array]:
        results = session.run(batch)
        return [_tensor(name, x, name in probabilities, graph) for name, x in results.items()]

    outputs = {}
    for each, result in zip(graph.output, original(plan.examples), strict=True):
        # Exporters often declare an output's sizes wrongly, and the server infers them anyway.
        name = probabilities.get(each.name, each.name)
        outputs[each.name] = computed(name, result.dtype, [ANY] * result.ndim)
    takes_any_rows = all(x.shape[:1] == (ANY,) for x in plan.inputs.values())
    capture = Capture(
        graph=_for_the_server(model),
        feeds=plan.inputs,
        outputs=outputs,
        model=original,
        values=lambda _: {},
        resize=row_taker(plan.examples) if takes_any_rows else None,
        read=lambda tensor: _read(tensor, path),
    )
    return whole_bundle(plan, capture)


def _parse(file: bytes) -> Any:
    try:
        model = onnx.ModelProto.FromString(file)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output:
        raise ValueError("the model is not an ONNX file, or is cut short or damaged")
    return model


def _for_the_server(model: Any) -> Any:
    if (opset := opset_of(model)) <= NEWEST_OPSET:
        return model
    model.ir_version = max(model.ir_version, IR_VERSION)
    try:
        return onnx.version_converter.convert_version(model, NEWEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ValueError(
            f"the model has opset {opset}, but the server reads up to {NEWEST_OPSET}; export it "
            f"with that one: {error}"
        ) from error


def _shape(value: Any, rank: int) -> Shape:
    """As the model declares it, or else any shape of this rank."""
    if not value.type.tensor_type.HasField("shape"):
        return (ANY,) * rank
    return tuple(d.dim_value if d.dim_value > 0 else ANY for d in value.type.tensor_type.shape.dim)


def _tensor(name: str, result: Any, is_zipped: bool, graph: Any) -> Array:
    """A classifier's dicts of probabilities become a matrix, in the order of its classes."""
    if is_zipped:
        (labels,) = next(node for node in graph.node if name in node.output).attribute
        classes = list(labels.ints) or [each.decode() for each in labels.strings]
        return np.array([[row[each] for each in classes] for row in result], np.float32)
    if not isinstance(result, np.ndarray):
        raise ValueError(f"the model's output {name!r} is not a tensor")
    return result


def _read(tensor: Any, model: Path | None) -> Array:
    """Reads external data straight into an array, as it may be too large for a message."""
    if not tensor.external_data or model is None:
        array: Array = onnx.numpy_helper.to_array(tensor)
        return array
    # ONNX Runtime has refused by now a location that is missing, or outside the model's folder.
    entries = {each.key: each.value for each in tensor.external_data}
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    file, offset = model.parent / entries["location"], int(entries.get("offset", 0))
    return np.fromfile(file, dtype, math.prod(tensor.dims), offset=offset).reshape(tensor.dims)
