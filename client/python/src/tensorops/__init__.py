"""The client of a tensorops server.

>>> with tensorops.serve() as server, tensorops.Client(server.address) as client:
...     client.bucketize([-5.0, 150.0], [0, 10, 100])
array([0, 3], dtype=int32)

Arrays that come from the server are read-only, because they are views of its reply.
"""

import importlib
from typing import TYPE_CHECKING

from . import _keras_hook
from ._async_client import AsyncClient
from ._blocking import Client, ImportStream, Map
from ._errors import (
    AccessDeniedError,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    KeyAbsentError,
    MapAbsentError,
    MapExistsError,
    MapIdMismatchError,
    PositionMismatchError,
    ResourceExhaustedError,
    UnavailableError,
)
from ._maps._async_map import AsyncMap
from ._maps._import_stream import AsyncImportStream
from ._messages._pipeline_values import LookupValues, Value
from ._pipelines._bundle import Bundle
from ._pipelines._pipeline import Pipeline, PipelineMap
from ._pipelines._publishing import PipelineInfo
from ._serve import Server, serve
from ._transport._options import Tls
from ._types import (
    Change,
    DedupVectors,
    LookupResult,
    MapEntries,
    MapInfo,
    MapOptions,
    MapSpec,
    PipelineResult,
    ServerInfo,
    ShuffleResult,
    SwapPair,
    TableInfo,
    TensorSpec,
)

__all__ = [
    "AccessDeniedError",
    "AsyncClient",
    "AsyncImportStream",
    "AsyncMap",
    "Bundle",
    "Change",
    "Client",
    "DeadlineExceededError",
    "DedupVectors",
    "Error",
    "ImportStream",
    "InvalidArgumentError",
    "KeyAbsentError",
    "LookupResult",
    "LookupValues",
    "Map",
    "MapAbsentError",
    "MapEntries",
    "MapExistsError",
    "MapIdMismatchError",
    "MapInfo",
    "MapOptions",
    "MapSpec",
    "Pipeline",
    "PipelineInfo",
    "PipelineMap",
    "PipelineResult",
    "PositionMismatchError",
    "ResourceExhaustedError",
    "Server",
    "ServerInfo",
    "ShuffleResult",
    "SwapPair",
    "TableInfo",
    "TensorSpec",
    "Tls",
    "UnavailableError",
    "Value",
    "serve",
]

# Tracebacks and pickles then carry the public names, which leaves the modules free to move.
for _name in __all__:
    globals()[_name].__module__ = __name__

_keras_hook.install()

if TYPE_CHECKING:
    from . import convert as convert
else:

    def __getattr__(name: str) -> object:
        # Most processes only call a server, and need not load the converters.
        if name == "convert":
            return importlib.import_module(".convert", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
