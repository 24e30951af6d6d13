"""The blocking classes, which run the asynchronous ones over connections that never suspend."""

import functools
from collections.abc import (
    AsyncGenerator,
    Callable,
    Coroutine,
    Generator,
    ItemsView,
    Iterator,
    MutableMapping,
    Sequence,
    ValuesView,
)
from types import TracebackType
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from numpy.typing import ArrayLike

from ._async_client import AsyncClient
from ._maps._async_map import AsyncMap
from ._maps._import_stream import AsyncImportStream
from ._messages._encodings import Encoding
from ._messages._map_messages import TimeToLive
from ._transport._connection import run_now
from ._transport._options import (
    DEFAULT_ADDRESS,
    DEFAULT_MAX_ATTEMPTS,
    DEFAULT_TIMEOUT,
    ChannelSettings,
    Tls,
)
from ._transport._transport import Servers, Transport
from ._types import MapEntries, MapInfo, MapSpec

P = ParamSpec("P")
T = TypeVar("T")


def _iterate(generator: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            yield run_now(generator.asend(None))
    except StopAsyncIteration:
        return
    finally:
        run_now(generator.aclose())


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    """A method with the same signature and docstring, which runs `method` on `self._inner`."""

    @functools.wraps(method)
    def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_now(method(self._inner, *args, **kwargs))

    return run


class ImportStream:
    """Uploads a map, which no reader sees until the `with` block ends.

    A block that ends with an exception changes nothing. Get one from Client.import_map.
    """

    def __init__(self, inner: AsyncImportStream) -> None:
        self._inner = inner

    write = _blocking(AsyncImportStream.write)
    write_encoded = _blocking(AsyncImportStream.write_encoded)

    @property
    def info(self) -> MapInfo:
        """The map as it was published, once the block has ended."""
        return self._inner.info

    def __enter__(self) -> Self:
        run_now(self._inner.__aenter__())
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        run_now(self._inner.__aexit__(error_type, error, traceback))


class Map(MutableMapping[ArrayLike, Any]):
    """The map that has a name now, as a mutable mapping. Get one from Client.open_map.

    Each operation is a call to the server; for many keys, use the batch methods. Python values take
    the dtypes of the spec, and arrays are sent in the dtype that they have. Thread-safe.
    """

    def __init__(self, inner: AsyncMap) -> None:
        self._inner = inner

    info = _blocking(AsyncMap.info)
    stack_keys = _blocking(AsyncMap.stack_keys)
    batch_lookup = _blocking(AsyncMap.batch_lookup)
    batch_insert = _blocking(AsyncMap.batch_insert)
    batch_erase = _blocking(AsyncMap.batch_erase)
    load = _blocking(AsyncMap.load)
    export = _blocking(AsyncMap.export)
    clear = _blocking(AsyncMap.clear)

    @property
    def name(self) -> str:
        return self._inner.name

    @property
    def spec(self) -> MapSpec | None:
        """The map's spec when it was opened; None for an untyped map."""
        return self._inner.spec

    def with_timeout(self, timeout: float | None) -> Self:
        """The same map, with another `timeout` on its calls."""
        return type(self)(self._inner.with_timeout(timeout))

    def with_deadline(self, deadline: float) -> Self:
        """The same map, with calls that also end at this `time.monotonic()`."""
        return type(self)(self._inner.with_deadline(deadline))

    def export_batches(self, *, encoded: bool = False) -> Generator[MapEntries, None, None]:
        """Streams the map as it was at one moment: in batches if it is typed, else by the entry."""
        return _iterate(self._inner.export_batches(encoded=encoded))

    def __getitem__(self, key: ArrayLike) -> Any:
        return run_now(self._inner.lookup(key))

    def __setitem__(self, key: ArrayLike, value: ArrayLike) -> None:
        run_now(self._inner.insert(key, value))

    def __delitem__(self, key: ArrayLike) -> None:
        run_now(self._inner.erase(key))

    def __contains__(self, key: Any) -> bool:
        return run_now(self._inner.has_key(key))

    def __len__(self) -> int:
        return run_now(self._inner.size())

    def __iter__(self) -> Iterator[Any]:
        return _iterate(self._inner.keys())

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def __repr__(self) -> str:
        return f"<tensorops.Map {self.name!r}>"


# The standard views would make a call for each key, and fail on one that was erased meanwhile.
class _Items(ItemsView[Any, Any]):
    _mapping: Map

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return _iterate(self._mapping._inner.items())


class _Values(ValuesView[Any]):
    _mapping: Map

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._mapping.items())


class Client:
    """A client whose calls block. Thread-safe: make one and keep it.

    It does not wait for a server. One that cannot be reached shows as UnavailableError from a call,
    and is used as soon as it is back.

    Args:
        addresses: Each is HOST:PORT or unix:PATH. Calls go round-robin to the reachable ones,
            and among the IP addresses of each HOST. Servers share maps only through Redis, so with
            several addresses a server that has no Redis refuses writes.
        tls: Without it, nothing is encrypted.
        token: Sent as a bearer token. It needs `tls`, except on loopback or a Unix socket.
        timeout: Seconds for each call, retries included, and for each step of an import or export.
        max_attempts: How often a call may be sent. A read is repeated after any UnavailableError; a
            write only if the server was overloaded, which proves that it had no effect.
        shared_memory: The --shared-memory-prefix of the server, such as "/rank". run_pipeline then
            passes its tensors through shared memory. It needs the Linux wheel, and one address,
            on this machine.
        allow_plaintext_tokens: Sends the token to other machines without TLS. For when a service
            mesh or a tunnel encrypts.
    """

    def __init__(
        self,
        addresses: str | Sequence[str] = DEFAULT_ADDRESS,
        *,
        tls: Tls | None = None,
        token: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        max_attempts: int = DEFAULT_MAX_ATTEMPTS,
        shared_memory: str | None = None,
        allow_plaintext_tokens: bool = False,
    ) -> None:
        settings = ChannelSettings(
            addresses, tls, token, max_attempts, shared_memory, allow_plaintext_tokens
        )
        self._inner = AsyncClient._over(Transport(Servers(settings, blocks=True), timeout))

    op = _blocking(AsyncClient.op)
    bucketize = _blocking(AsyncClient.bucketize)
    bucketize_columns = _blocking(AsyncClient.bucketize_columns)
    stateless_shuffle = _blocking(AsyncClient.stateless_shuffle)
    stateless_shuffle_with_permutation = _blocking(AsyncClient.stateless_shuffle_with_permutation)
    merge_dedup_data = _blocking(AsyncClient.merge_dedup_data)
    split_dedup_data = _blocking(AsyncClient.split_dedup_data)
    hash = _blocking(AsyncClient.hash)
    cross = _blocking(AsyncClient.cross)
    normalize = _blocking(AsyncClient.normalize)
    rescale = _blocking(AsyncClient.rescale)
    encode = _blocking(AsyncClient.encode)
    tokenize = _blocking(AsyncClient.tokenize)
    concat = _blocking(AsyncClient.concat)
    cast = _blocking(AsyncClient.cast)

    run_pipeline = _blocking(AsyncClient.run_pipeline)
    list_pipelines = _blocking(AsyncClient.list_pipelines)
    get_pipeline = _blocking(AsyncClient.get_pipeline)
    publish = _blocking(AsyncClient.publish)
    publish_pipeline = _blocking(AsyncClient.publish_pipeline)
    activate_pipeline = _blocking(AsyncClient.activate_pipeline)
    rollback_pipeline = _blocking(AsyncClient.rollback_pipeline)
    delete_pipeline = _blocking(AsyncClient.delete_pipeline)
    prune_pipeline = _blocking(AsyncClient.prune_pipeline)
    discard_staged_maps = _blocking(AsyncClient.discard_staged_maps)

    empty_tensor_map = _blocking(AsyncClient.empty_tensor_map)
    load_map = _blocking(AsyncClient.load_map)
    load_file = _blocking(AsyncClient.load_file)
    export_parquet = _blocking(AsyncClient.export_parquet)
    apply_changes = _blocking(AsyncClient.apply_changes)
    copy_map = _blocking(AsyncClient.copy_map)
    swap_maps = _blocking(AsyncClient.swap_maps)
    get_map = _blocking(AsyncClient.get_map)
    list_maps = _blocking(AsyncClient.list_maps)
    delete_map = _blocking(AsyncClient.delete_map)

    load_table = _blocking(AsyncClient.load_table)
    get_table = _blocking(AsyncClient.get_table)
    list_tables = _blocking(AsyncClient.list_tables)
    delete_table = _blocking(AsyncClient.delete_table)

    get_server_info = _blocking(AsyncClient.get_server_info)
    is_serving = _blocking(AsyncClient.is_serving)
    close = _blocking(AsyncClient.close)

    def open_map(self, name: str) -> Map:
        """The map of this name, to read and write. Raises MapAbsentError if there is none."""
        return Map(run_now(self._inner.open_map(name)))

    def import_map(
        self,
        name: str,
        spec: MapSpec | None,
        *,
        replace: bool = False,
        expected_map_id: int | None = None,
        allow_spec_change: bool = False,
        encoding: Encoding | None = None,
        time_to_live: TimeToLive | None = None,
        position: int = 0,
    ) -> ImportStream:
        stream = self._inner.import_map(
            name,
            spec,
            replace=replace,
            expected_map_id=expected_map_id,
            allow_spec_change=allow_spec_change,
            encoding=encoding,
            time_to_live=time_to_live,
            position=position,
        )
        return ImportStream(stream)

    import_map.__doc__ = AsyncClient.import_map.__doc__

    def stage_map(
        self,
        spec: MapSpec | None,
        *,
        encoding: Encoding | None = None,
        time_to_live: TimeToLive | None = None,
        position: int = 0,
        digest: str = "",
        read_only: bool = False,
    ) -> ImportStream:
        stream = self._inner.stage_map(
            spec,
            encoding=encoding,
            time_to_live=time_to_live,
            position=position,
            digest=digest,
            read_only=read_only,
        )
        return ImportStream(stream)

    stage_map.__doc__ = AsyncClient.stage_map.__doc__

    def with_timeout(self, timeout: float | None) -> Self:
        """A client on the same connections with another `timeout`."""
        return self._around(self._inner.with_timeout(timeout))

    def with_deadline(self, deadline: float) -> Self:
        """A client on the same connections whose calls also end at this `time.monotonic()`."""
        return self._around(self._inner.with_deadline(deadline))

    @classmethod
    def _around(cls, inner: AsyncClient) -> Self:
        client = object.__new__(cls)
        client._inner = inner
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
