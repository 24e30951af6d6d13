"""The messages and methods of proto/, from the descriptor set that the build compiled.

Generated modules would tie the package to one range of protobuf releases, and would claim
grpc.health.v1 in the process-wide pool, where the user's own stubs need it. A private pool does
neither.
"""

from dataclasses import dataclass
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def _load_pool() -> Any:
    pool: Any = descriptor_pool.DescriptorPool()
    compiled = resources.files(__package__).joinpath("contract.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.AddSerializedFile(file.SerializeToString())
    return pool


_POOL = _load_pool()


def message_class(full_name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(full_name))


def fields_of(full_name: str) -> Any:
    return _POOL.FindMessageTypeByName(full_name).fields


def is_repeated(field: Any) -> bool:
    # No one attribute marks a repeated field in both old and new releases of protobuf.
    return isinstance(field.default_value, list)


def enum_number(enum: str, name: str) -> int:
    return int(_POOL.FindEnumTypeByName(f"tensorops.v1.{enum}").values_by_name[name].number)


@dataclass(frozen=True, eq=False)
class Method:
    path: str
    request_type: str
    response_type: str
    # Whether a call can change the server, which decides when it may be repeated.
    writes: bool


def _describe(method: Any, *, writes: bool = False) -> Method:
    path = f"/{method.containing_service.full_name}/{method.name}"
    return Method(path, method.input_type.full_name, method.output_type.full_name, writes)


def _method(service: str, name: str, *, writes: bool = False) -> Method:
    return _describe(_POOL.FindServiceByName(service).methods_by_name[name], writes=writes)


# Each field of Step's `op` is an op. Its RPC is the method that takes the field's message.
OPS = {
    op.name: _describe(method)
    for op in _POOL.FindMessageTypeByName("tensorops.v1.Step").oneofs_by_name["op"].fields
    for service in op.message_type.file.services_by_name.values()
    for method in service.methods
    if method.input_type.full_name == op.message_type.full_name
}

_MAPS = "tensorops.v1.MapService"
EMPTY_MAP = _method(_MAPS, "EmptyTensorMap", writes=True)
INSERT = _method(_MAPS, "TensorMapInsert", writes=True)
LOOKUP = OPS["tensor_map_lookup"]
ERASE = _method(_MAPS, "TensorMapErase", writes=True)
HAS_KEY = _method(_MAPS, "TensorMapHasKey")
SIZE = _method(_MAPS, "TensorMapSize")
STACK_KEYS = _method(_MAPS, "TensorMapStackKeys")
BATCH_INSERT = _method(_MAPS, "BatchInsert", writes=True)
BATCH_LOOKUP = OPS["batch_lookup"]
BATCH_ERASE = _method(_MAPS, "BatchErase", writes=True)
APPLY_CHANGES = _method(_MAPS, "ApplyChanges", writes=True)
IMPORT_MAP = _method(_MAPS, "ImportMap", writes=True)
EXPORT_MAP = _method(_MAPS, "ExportMap")
COPY_MAP = _method(_MAPS, "CopyMap", writes=True)
SWAP_MAPS = _method(_MAPS, "SwapMaps", writes=True)
GET_MAP = _method(_MAPS, "GetMap")
LIST_MAPS = _method(_MAPS, "ListMaps")
DELETE_MAP = _method(_MAPS, "DeleteMap", writes=True)

_TABLES = "tensorops.v1.TableService"
LOAD_TABLE = _method(_TABLES, "LoadTable", writes=True)
LIST_TABLES = _method(_TABLES, "ListTables")
DELETE_TABLE = _method(_TABLES, "DeleteTable", writes=True)

_PIPELINES = "tensorops.v1.PipelineService"
RUN_PIPELINE = _method(_PIPELINES, "RunPipeline")
LIST_PIPELINES = _method(_PIPELINES, "ListPipelines")
PUBLISH_PIPELINE = _method(_PIPELINES, "PublishPipeline", writes=True)
FIND_CHECK_KEYS = _method(_PIPELINES, "FindCheckKeys")
ACTIVATE_PIPELINE = _method(_PIPELINES, "ActivatePipeline", writes=True)
ROLLBACK_PIPELINE = _method(_PIPELINES, "RollbackPipeline", writes=True)
DELETE_PIPELINE = _method(_PIPELINES, "DeletePipeline", writes=True)
PRUNE_PIPELINE = _method(_PIPELINES, "PrunePipeline", writes=True)
DISCARD_STAGED_MAPS = _method(_PIPELINES, "DiscardStagedMaps", writes=True)

GET_SERVER_INFO = _method("tensorops.v1.InfoService", "GetServerInfo")
HEALTH_CHECK = _method("grpc.health.v1.Health", "Check")
