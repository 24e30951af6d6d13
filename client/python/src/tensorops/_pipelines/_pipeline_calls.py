"""Runs pipelines, with their inputs converted to the dtypes that they declare.

A model's calls repeat their names, dtypes and shapes. So all that follows from those is worked out
once, as a _Plan for the request and a _Summary for the reply, and a call only moves the contents.
"""

import math
import operator
import time
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from grpc import StatusCode
from numpy.typing import ArrayLike

from .. import _contract
from .._dtypes import DTYPE_OF_NUMBER, NUMBER_OF_DTYPE, STRING, Array
from .._errors import Error
from .._head_digest import with_head_digest
from .._messages import _reply, _wire
from .._transport._channel import Channel
from .._transport._shared_memory import Regions
from .._transport._transport import Transport, time_left
from .._types import PipelineResult, TensorSpec
from .._values import _foreign
from .._values._tensors import as_tensor, cast_tensor
from ._pipeline import Pipeline

_RUN = _contract.RUN_PIPELINE
_Request = _contract.message_class(_RUN.request_type)
_Response = _contract.message_class(_RUN.response_type)
_INPUTS: int = _Request.INPUTS_FIELD_NUMBER
_PREFER_STORED: bytes = _Request(prefer_stored=True).SerializeToString()

_MAX_PIPELINES = 4096
_CACHED_PLANS = 256
_CACHE_LINE = 64
_LONGEST_SHARED_REPLY = 8 << 10
_ONLY_ARRAYS = {np.ndarray}
_DTYPE_AND_SHAPE = operator.attrgetter("dtype", "shape")
# After any other failure, the server may still be writing the call's outputs.
_FINAL_REFUSALS = (StatusCode.INVALID_ARGUMENT, StatusCode.NOT_FOUND)


async def list_pipelines(transport: Transport) -> dict[str, Pipeline]:
    reply = await transport.call(_contract.LIST_PIPELINES, {})
    pipelines = {info.name: Pipeline._from_message(info.pipeline) for info in reply.plain.pipelines}
    for name, pipeline in pipelines.items():
        transport.pipeline_inputs[name] = _Caller(pipeline, pipeline_name=name)
    return pipelines


async def run_inline(
    transport: Transport, pipeline: Pipeline, inputs: Mapping[str, ArrayLike]
) -> PipelineResult:
    return await _Caller(pipeline, pipeline=pipeline._message).run(transport, inputs)


async def run_named(
    transport: Transport, name: str, inputs: Mapping[str, ArrayLike], version: int = 0
) -> PipelineResult:
    """One call, unless the pipeline's inputs are not known yet or have changed."""
    deadline = time.monotonic() + (transport.timeout or math.inf)
    key = (name, version) if version else name
    refusal = None
    known: _Caller | None = transport.pipeline_inputs.get(key)
    if known is not None:
        try:
            return await known.run(transport, inputs)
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
        if len(transport.pipeline_inputs) >= _MAX_PIPELINES:
            transport.pipeline_inputs.clear()
        transport.pipeline_inputs[key] = caller
    return await caller.run(transport, inputs)


class _Caller:
    """Calls one pipeline. Threads share it without a lock: a race can only lose a plan."""

    def __init__(self, pipeline: Pipeline, /, **source: Any) -> None:
        self.declared = pipeline.inputs
        self._context, self._stored = pipeline.context, pipeline.stored
        self._prefix = _Request(**source).SerializeToString()
        # Plans by the names, dtypes and shapes of arrays that need no conversion.
        self._plans: dict[Any, _Plan] = {}

    def takes_the_same(self, other: "_Caller") -> bool:
        ours = self.declared, self._context, self._stored
        return ours == (other.declared, other._context, other._stored)

    async def run(self, transport: Transport, inputs: Mapping[str, ArrayLike]) -> PipelineResult:
        is_frame = type(inputs) is _foreign.FrameColumns
        plan, arrays = self._prepare(self._from_frame(inputs) if is_frame else inputs)
        strings = plan.take_strings(arrays) if plan.string_inputs else b""
        # A newer version may store a column that the frame has.
        if is_frame:
            strings += _PREFER_STORED
        if (regions := transport.servers.regions) is None:
            request = plan.encode(self._prefix + strings, arrays)
            return _read(await transport.send(_RUN, request), None)

        async def send(channel: Channel, deadline: float) -> PipelineResult:
            prefix = self._prefix + strings
            # The second attempt is for a server that has restarted, or has freed an idle region.
            for _ in range(2):
                if result := await self._share(regions, channel, deadline, plan, prefix, arrays):
                    return result
            request = plan.encode(prefix, arrays)
            reply = await channel.call(_RUN.path, request, time_left(deadline))
            return _read(reply, None)

        return await transport.attempt(send, writes=False)

    def _from_frame(self, columns: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
        """Only what a caller must pass. A dict is sent whole, so that a typo is refused."""
        needed = self.declared.keys() - self._stored.keys()
        inputs = {name: column for name, column in columns.items() if name in needed}
        # A frame can only repeat the context in each row.
        for name in inputs.keys() & self._context:
            rows = _fit(name, inputs[name], self.declared[name])
            inputs[name] = rows[:1] if (rows == rows[:1]).all() else rows
        return inputs

    def _prepare(self, inputs: Mapping[str, ArrayLike]) -> tuple["_Plan", list[Any]]:
        names = tuple(inputs)
        arrays: list[Any] = list(inputs.values())
        if set(map(type, arrays)) == _ONLY_ARRAYS and (
            plan := self._plans.get((names, *map(_DTYPE_AND_SHAPE, arrays)))
        ):
            return plan, arrays
        if (expanded := _foreign.expand_keyed_jagged(inputs)) is not inputs:
            return self._prepare(expanded)
        given, arrays = arrays, list(map(_fit, names, arrays, map(self.declared.get, names)))
        # Arrays that only gained or lost an axis can be sent without conversion.
        as_given = all(
            type(before) is np.ndarray and before.dtype == after.dtype
            for before, after in zip(given, arrays, strict=True)
        )
        signature = names, *map(_DTYPE_AND_SHAPE, given if as_given else arrays)
        if (plan := self._plans.get(signature)) is None:
            if len(self._plans) >= _CACHED_PLANS:
                self._plans.clear()
            plan = self._plans[signature] = _Plan(names, arrays)
        return plan, arrays

    async def _share(
        self,
        regions: Regions,
        channel: Channel,
        deadline: float,
        plan: "_Plan",
        prefix: bytes,
        arrays: list[Array],
    ) -> PipelineResult | None:
        """Runs through shared memory. None if no region is available, or the server has lost it."""
        spans, outputs_offset, fields = plan.in_region
        size = outputs_offset + regions.output_bytes
        loan = regions.take(size) or await regions.add(size, channel, time_left(deadline))
        if loan is None:
            return None
        region, contents = loan
        memory = region.memory
        for span, array in zip(spans, arrays, strict=True):
            try:
                memory[span] = array  # type: ignore[call-overload]
            except ValueError:
                memory[span] = array.tobytes()
        request = prefix + fields + _region_field(region.key)
        try:
            reply = await channel.call(_RUN.path, request, time_left(deadline))
        except BaseException as error:
            if isinstance(error, Error) and error.reason == "REGION_ABSENT":
                regions.discard_lost(region)
                return None
            if not (isinstance(error, Error) and (error.reason or error.code in _FINAL_REFUSALS)):
                regions.discard(region)
            raise
        result = _read(reply, contents)
        # Outputs that do not fit the region come in the reply, so use a larger region next time.
        if len(reply) > _LONGEST_SHARED_REPLY:
            numbers = (array for array in result.outputs.values() if array.dtype != STRING)
            needed = sum(_round_to_cache_line(array.nbytes) for array in numbers)
            regions.output_bytes = max(needed, regions.output_bytes)
        return result


class _Plan:
    """How to send inputs of these names, dtypes and shapes."""

    def __init__(self, names: tuple[str, ...], arrays: list[Array]) -> None:
        self._numbers: list[tuple[str, Any, tuple[int, ...]]] = []
        # In descending order, so that removing one does not shift the indices of the others.
        self.string_inputs: list[tuple[int, str, tuple[int, ...]]] = []
        for index, (name, array) in enumerate(zip(names, arrays, strict=True)):
            if array.dtype.hasobject:
                self.string_inputs.insert(0, (index, name, array.shape))
            else:
                self._numbers.append((name, array.dtype, array.shape))

    def take_strings(self, arrays: list[Array]) -> bytes:
        """Removes the inputs of strings, and gives them encoded."""
        entries = []
        for index, name, shape in self.string_inputs:
            array = arrays.pop(index)
            items = array.ravel().tolist()
            if (types := set(map(type, items))) == {str}:
                items = list(map(str.encode, items))
            elif types != {bytes}:
                items = cast_tensor(name, array, STRING).ravel().tolist()
            entries.append(_wire.strings_entry(_INPUTS, name, shape, items))
        return b"".join(entries)

    def encode(self, prefix: bytes, arrays: list[Array]) -> bytes:
        pieces = self._pieces.copy()
        pieces[0] = prefix
        pieces[2::2] = arrays
        try:
            return b"".join(pieces)
        except TypeError:
            pieces[2::2] = map(np.ascontiguousarray, arrays)
            return b"".join(pieces)

    @cached_property
    def _pieces(self) -> list[Any]:
        pieces: list[Any] = [None] * (1 + 2 * len(self._numbers))
        pieces[1::2] = [_wire.entry_header(_INPUTS, *each) for each in self._numbers]
        return pieces

    @cached_property
    def in_region(self) -> tuple[list[slice], int, bytes]:
        """Each input's byte range, the offset of the outputs, and the encoded fields for both."""
        request = _Request()
        spans, offset = [], 0
        for name, dtype, shape in self._numbers:
            number = NUMBER_OF_DTYPE[dtype]
            request.shared.inputs.add(name=name, dtype=number, shape=shape, offset=offset)
            spans.append(slice(offset, offset + dtype.itemsize * math.prod(shape)))
            offset = _round_to_cache_line(spans[-1].stop)
        request.shared.outputs_offset = offset
        return spans, offset, request.SerializeToString()


def _round_to_cache_line(size: int) -> int:
    return size + -size % _CACHE_LINE


@lru_cache(_CACHED_PLANS)
def _region_field(name: str) -> bytes:
    """The encoded region name. Protobuf merges it with the plan's part of the same field."""
    encoded: bytes = _Request(shared={"region": name}).SerializeToString()
    return encoded


def _fit(name: str, value: ArrayLike, spec: TensorSpec | None) -> Array:
    if spec is None:
        return as_tensor(name, value)
    # Strings are checked as they are encoded.
    if type(value) is np.ndarray and value.dtype == spec.dtype:
        array = value
    else:
        array = cast_tensor(name, value, spec.dtype)
    # An empty list cannot show the shape of its rows.
    if array.shape == (0,) and len(spec.shape) > 1:
        return array.reshape(0, *(max(size, 0) for size in spec.shape[1:]))
    return array


class _Summary(NamedTuple):
    map_ids: dict[str, int]
    version: int
    positions: dict[str, int]
    shared_outputs: _reply.Views
    head_digest: str


@lru_cache(_CACHED_PLANS)
def _summarise(plain: bytes) -> _Summary:
    response = _Response.FromString(plain)
    contents = {
        each.name: (DTYPE_OF_NUMBER[each.dtype], tuple(each.shape), each.offset)
        for each in response.shared_outputs
    }
    return _Summary(
        dict(response.map_ids),
        response.version,
        dict(response.positions),
        _reply.Views(contents),
        response.head_digest,
    )


def _read(data: bytes, region: Array | None) -> PipelineResult:
    reply = _reply.decode(_RUN.response_type, data)
    outputs = reply.named_tensors("outputs")
    try:
        map_ids, version, positions, shared_outputs, digest = _summarise(reply.plain_bytes)
        if region is not None:
            outputs.update(shared_outputs.of(region))
    except (KeyError, TypeError, ValueError) as error:
        raise _reply.malformed_reply(f"a shared output is wrong: {error}") from error
    return PipelineResult(
        outputs=with_head_digest(outputs, digest) if digest else outputs,
        map_ids=map_ids.copy(),
        version=version,
        positions=positions.copy(),
        head_digest=digest,
    )
