"""The versions of published pipelines."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from grpc import StatusCode
from numpy.typing import ArrayLike

from .. import _contract
from .._dtypes import Array
from .._errors import Error
from .._messages._reply import Reply
from .._messages._wire import Fields
from .._transport._transport import Transport
from .._values import _foreign
from .._values._tensors import as_tensor, cast_tensor
from ._pipeline import Pipeline

# Inputs, and the outputs that they must give.
Check: TypeAlias = tuple[Mapping[str, ArrayLike], Mapping[str, ArrayLike]]
# rtol and atol.
DEFAULT_TOLERANCE = (1e-4, 1e-5)


@dataclass(frozen=True, kw_only=True, eq=False)
class PipelineInfo:
    """One version of a named pipeline.

    Attributes:
        versions: All that the name has, in ascending order.
        active_version: The one that answers callers who name none, if any does.
        maps: The id that each map name in `pipeline` is bound to.
        followed: For each of its other map names, the name that it follows.
    """

    name: str
    pipeline: Pipeline
    version: int
    versions: tuple[int, ...]
    active_version: int | None
    maps: dict[str, int]
    followed: dict[str, str] = field(default_factory=dict)


async def describe(transport: Transport, name: str, version: int | None = None) -> PipelineInfo:
    request = {"pipeline_name": name, "version": version}
    for info in (await transport.call(_contract.LIST_PIPELINES, request)).plain.pipelines:
        if info.name == name:
            return PipelineInfo(
                name=name,
                pipeline=Pipeline._from_message(info.pipeline),
                version=info.version,
                versions=tuple(info.versions),
                active_version=info.active_version or None,
                maps=dict(info.maps),
                followed=dict(info.followed),
            )
    which = f"version {version} of a " if version else ""
    raise Error(f"there is no {which}pipeline {name!r}", StatusCode.NOT_FOUND)


def encode_version(
    pipeline: Pipeline, checks: Iterable[Check], tolerance: tuple[float, float]
) -> dict[str, Any]:
    """The `pipeline` and the `checks` of a request to publish."""
    margins = encode_tolerance(pipeline, tolerance)
    encoded = [{**_encode_check(pipeline, *check), **margins} for check in checks]
    return {"pipeline": pipeline._message, "checks": encoded}


def encode_tolerance(pipeline: Pipeline, tolerance: tuple[float, float]) -> Fields:
    """Fields of a check. They mean nothing without a model, and are then left out."""
    rtol, atol = map(float, tolerance)
    return {"rtol": rtol, "atol": atol} if pipeline._model_names() else {}


async def publish(transport: Transport, name: str, fields: Fields) -> int:
    return int((await change(transport, _contract.PUBLISH_PIPELINE, name, fields)).plain.version)


async def roll_back(transport: Transport, name: str) -> int:
    # Two callers who roll back at once go back one version between them.
    fields = {"expected_active_version": (await describe(transport, name)).active_version}
    return int((await change(transport, _contract.ROLLBACK_PIPELINE, name, fields)).plain.version)


async def prune(transport: Transport, name: str, keep: int) -> list[int]:
    if keep < 0:
        raise ValueError(f"keep is {keep}, but needs to be 0 or more")
    reply = await change(transport, _contract.PRUNE_PIPELINE, name, {"keep": keep})
    return list(reply.plain.deleted_versions)


async def discard_staged(transport: Transport, map_ids: Iterable[int]) -> None:
    await transport.call(_contract.DISCARD_STAGED_MAPS, {"map_ids": list(map_ids)})


async def change(
    transport: Transport, method: _contract.Method, name: str, fields: Fields
) -> Reply:
    return await transport.call(method, {"pipeline_name": name, **fields})


def _encode_check(
    pipeline: Pipeline, inputs: Mapping[str, ArrayLike], outputs: Mapping[str, ArrayLike]
) -> Fields:
    def fit(name: str, value: ArrayLike) -> Array:
        spec = pipeline.inputs.get(name)
        return cast_tensor(name, value, spec.dtype) if spec else as_tensor(name, value)

    # An expected array keeps its dtype, which is part of what the server checks.
    specs = pipeline.outputs
    inputs = _foreign.expand_keyed_jagged(_foreign.by_name(inputs))
    return {
        "inputs": {name: fit(name, value) for name, value in inputs.items()},
        "outputs": {
            name: as_tensor(name, value, spec.dtype if (spec := specs.get(name)) else None)
            for name, value in _foreign.by_name(outputs).items()
        },
    }
