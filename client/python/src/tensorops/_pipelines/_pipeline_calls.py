"""Runs pipelines, with their inputs converted to the dtypes that they declare."""

import math
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .. import _contract
from .._dtypes import Array
from .._head_digest import with_head_digest
from .._messages import _reply
from .._messages._wire import Fields
from .._transport._transport import Transport
from .._types import PipelineResult, TensorSpec
from .._values import _foreign
from .._values._tensors import as_tensor, cast_tensor
from .._values._text import as_text
from ._pipeline import Pipeline

_RUN = _contract.RUN_PIPELINE
_Response = _contract.message_class(_RUN.response_type)

_MAX_PIPELINES = 4096
_CACHED_SUMMARIES = 256


async def list_pipelines(transport: Transport) -> dict[str, Pipeline]:
    reply = await transport.call(_contract.LIST_PIPELINES, {})
    pipelines = {info.name: Pipeline._from_message(info.pipeline) for info in reply.plain.pipelines}
    for name, pipeline in pipelines.items():
        transport.servers.pipeline_inputs[name, 0] = _Caller(pipeline, pipeline_name=name)
    return pipelines


async def run_inline(
    transport: Transport, pipeline: Pipeline, inputs: Mapping[str, ArrayLike], options: Fields
) -> PipelineResult:
    return await _Caller(pipeline, pipeline=pipeline._message).run(transport, inputs, options)


async def run_named(
    transport: Transport, name: str, inputs: Mapping[str, ArrayLike], version: int, options: Fields
) -> PipelineResult:
    """One call, unless the pipeline's inputs are not known yet or have changed."""
    deadline = time.monotonic() + (transport.limits.timeout or math.inf)
    key = name, version
    refusal = None
    known: _Caller | None = transport.servers.pipeline_inputs.get(key)
    if known is not None:
        try:
            return await known.run(transport, inputs, options)
        # These cover both our own conversion and the server's InvalidArgumentError.
        except (TypeError, ValueError) as error:
            refusal = error

    transport = transport.with_deadline(deadline)
    source = {"pipeline_name": name, "version": version}
    listed = (await transport.call(_contract.LIST_PIPELINES, source)).plain.pipelines
    found = [Pipeline._from_message(info.pipeline) for info in listed if info.name == name]
    # If there is no such pipeline, the server's refusal of the run says so.
    caller = _Caller(found[0] if found else Pipeline(), **source)
    if known and refusal and caller.takes_the_same(known):
        raise refusal
    if found:
        if len(transport.servers.pipeline_inputs) >= _MAX_PIPELINES:
            transport.servers.pipeline_inputs.clear()
        transport.servers.pipeline_inputs[key] = caller
    return await caller.run(transport, inputs, options)


class _Caller:
    """Calls one pipeline, which `source` gives as fields of the request."""

    def __init__(self, pipeline: Pipeline, /, **source: Any) -> None:
        self.declared = pipeline.inputs
        self._context, self._stored = pipeline.context, pipeline.stored
        self._source = source
        self._numbers = {
            name: spec.dtype for name, spec in self.declared.items() if not spec.dtype.hasobject
        }

    def takes_the_same(self, other: "_Caller") -> bool:
        ours = self.declared, self._context, self._stored
        return ours == (other.declared, other._context, other._stored)

    async def run(
        self, transport: Transport, inputs: Mapping[str, ArrayLike], options: Fields
    ) -> PipelineResult:
        """`options` are further fields of the request."""
        request = {**self._source, **options}
        if type(inputs) is _foreign.FrameColumns:
            inputs = self._from_frame(inputs)
            # A newer version may store a column that the frame has.
            request["prefer_stored"] = True
        request["inputs"] = self._convert(inputs)
        reply = await transport.call(_RUN, request)
        outputs = reply.named_tensors("outputs")
        map_ids, version, positions, digest = _summarise(reply.plain_bytes)
        return PipelineResult(
            outputs=with_head_digest(outputs, digest) if digest else outputs,
            map_ids=map_ids.copy(),
            version=version,
            positions=positions.copy(),
            head_digest=digest,
            profile=[(each.name, each.seconds) for each in reply.plain.profile] if options else [],
        )

    def _from_frame(self, columns: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
        """Only what a caller must pass. A dict is sent whole, so that a typo is refused."""
        needed = self.declared.keys() - self._stored.keys()
        inputs = {name: column for name, column in columns.items() if name in needed}
        # A frame can only repeat the context in each row.
        for name in inputs.keys() & self._context:
            rows = _fit(name, inputs[name], self.declared[name])
            inputs[name] = rows[:1] if (rows == rows[:1]).all() else rows
        return inputs

    def _convert(self, inputs: Mapping[str, ArrayLike]) -> Mapping[str, ArrayLike]:
        dtype_of, ndarray = self._numbers.get, np.ndarray
        for name, value in inputs.items():
            if type(value) is not ndarray or not value.size:
                break
            # An array that was unpickled has an equal dtype of its own.
            dtype = dtype_of(name)
            if value.dtype is not dtype and (dtype is None or value.dtype != dtype):
                break
        else:
            return inputs
        return {
            name: _operand(name, value, self.declared.get(name))
            for name, value in _foreign.expand_keyed_jagged(inputs).items()
        }


def _operand(name: str, value: ArrayLike, spec: TensorSpec | None) -> ArrayLike:
    text = as_text(value) if spec is not None and spec.dtype.hasobject else None
    return _fit(name, value, spec) if text is None else text


def _fit(name: str, value: ArrayLike, spec: TensorSpec | None) -> Array:
    if spec is None:
        return as_tensor(name, value)
    array = cast_tensor(name, value, spec.dtype)
    # An empty list cannot show the shape of its rows.
    if array.shape == (0,) and len(spec.shape) > 1:
        return array.reshape(0, *(max(size, 0) for size in spec.shape[1:]))
    return array


# A model's replies repeat all but their outputs, and its dicts take long to read from a message.
@lru_cache(_CACHED_SUMMARIES)
def _summarise(plain: bytes) -> tuple[dict[str, int], int, dict[str, int], str]:
    response = _reply.parse(_Response, plain)
    return dict(response.map_ids), response.version, dict(response.positions), response.head_digest
