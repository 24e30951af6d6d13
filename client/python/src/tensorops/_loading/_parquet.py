"""Reads and writes a map's entries as Parquet, by pyarrow, a few MiB at a time."""

import itertools
import json
import os
import re
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._dtypes import STRING, Array, DType
from .._errors import RowError
from .._types import MapEntries, MapSpec, TensorSpec
from .._values import _arrow
from .._values._tensors import FLOAT32, INT64, is_float
from . import _columns, _parquet_folders
from ._columns import ROW_NUMBERS, Choices, Column, Type, listed, quoted

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    raise ImportError(f"Parquet needs pyarrow: pip install pyarrow ({error})") from None

_BATCH_BYTES = 4 << 20
_ROW_GROUP_BYTES = 32 << 20
_READ_BUFFER_BYTES = 64 << 10
# About what a string costs besides its text, once it is a Python object.
_STRING_OVERHEAD = 48

# A file may decode to this multiple of its size, or to a fixed number of bytes if that is more.
_GREATEST_EXPANSION = 1000
_ALWAYS_ALLOWED_BYTES = 256 << 20
_LARGEST_ROW_BYTES = 64 << 20

# In a field's metadata: the dtype that the exported map had.
_RECORDED_DTYPE = b"tensorops.dtype"
# "Unnamed: 0" is what pandas calls an index that has been through CSV.
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0")

# The values in the names of the folders above a part, by column.
Partition: TypeAlias = dict[str, str | None]


class Side(NamedTuple):
    """How a map's key, or its value, is read from the columns."""

    columns: list[Column]
    # The shape of a row of each column.
    shapes: list[tuple[int, ...] | None]
    spec: TensorSpec

    def __str__(self) -> str:
        count = len(self.columns)
        source = f"column {listed(self.columns)}"
        if count > 1:
            source = f"the {count} columns {listed(self.columns)}"
        elif self.columns[0] is ROW_NUMBERS:
            source = "the row's number, from 0"
        elif self.columns[0].is_partition:
            source = f"the folders' names {listed(self.columns)}"
        elif self.columns[0].is_index:
            source = f"pandas's index {listed(self.columns)}"
        own = {column.recorded or column.dtype for column in self.columns} - {self.spec.dtype}
        was = " and ".join(sorted(str(Type(dtype)) for dtype in own if dtype))
        return f"{Type(self.spec.dtype, self.spec.shape)}, from {source}" + (was and f" ({was})")


class Reader:
    """A file, or a folder of parts, as entries. Making one checks every part's footer.

    Raises ValueError, with the file's name, for whatever cannot be loaded.
    """

    def __init__(
        self, path: Path, choices: Choices, expected_key: Type | None, expected_value: Type | None
    ) -> None:
        self._paths = _parquet_folders.find_parts(path)
        if not self._paths:
            raise ValueError(f"{path}: the folder has no committed parts")
        self.part_count = len(self._paths)
        counts = []
        for each in self._paths:
            with Part.open(each) as part:
                counts.append(part.rows)
        self.rows = sum(counts)
        # A part without rows may be without types too.
        self._paths = [
            p for p, count in zip(self._paths, counts, strict=True) if count
        ] or self._paths[:1]
        self._partitions = [_parquet_folders.partitions(path, each) for each in self._paths]
        in_names = partition_columns(self._partitions)

        with Part.open(self._paths[0]) as part:
            stored = {column.name for column in part.columns}
            in_names = [column for column in in_names if column.name not in stored]
            has_folders = bool(in_names) or len({each.parent for each in self._paths}) > 1
            keys, values = _columns.choose([*part.columns, *in_names], choices, has_folders)
            part.check_size([*keys, *values])
            self.key = part.side("key", keys, expected_key, choices)
            self.value = part.side("value", values, expected_value, choices)
            names = {column.name for column in part.columns if not column.is_index}
        for each in self._paths[1:]:
            with Part.open(each) as part:
                self._check_same_columns(part, names, choices)
                part.check_size([*keys, *values])
        self.spec = MapSpec(self.key.spec, self.value.spec)

    def _check_same_columns(self, part: "Part", names: set[str], choices: Choices) -> None:
        first = self._paths[0].name
        own = {column.name: column for column in part.columns}
        for side, chosen in ((self.key, choices.key_type), (self.value, choices.value_type)):
            for column, shape in zip(side.columns, side.shapes, strict=True):
                if column is ROW_NUMBERS or column.is_partition:
                    continue
                if (other := own.get(column.name)) is None:
                    raise ValueError(f"it lacks the column {quoted(column.name)} of {first}")
                converts = other.dtype is not None and (chosen or other.dtype == column.dtype)
                if not converts or part.rank(other) != len(shape or ()):
                    raise ValueError(
                        f"its column {quoted(column.name)} is {other.type_name}, but in {first} it "
                        f"is {column.type_name}"
                    )
        extra = [c for c in part.columns if c.name not in names and not c.is_index]
        if extra and choices.value_columns is None:
            raise ValueError(
                f"it has {listed(extra)}, which {first} lacks; choose with "
                f"{choices.option('value_columns')}"
            )

    def batches(self) -> Generator[MapEntries, None, None]:
        done = 0
        for path, partition in zip(self._paths, self._partitions, strict=True):
            with Part.open(path) as part:
                start = 0
                for batch in part.batches([*self.key.columns, *self.value.columns]):
                    sides = self.key, self.value
                    yield MapEntries(*(part.cells(batch, s, start, done, partition) for s in sides))
                    start += batch.num_rows
                if start != part.rows:
                    raise ValueError(f"its footer counts {part.rows} rows, but it has {start}")
                done += start


def partition_columns(partitions: Sequence[Partition]) -> list[Column]:
    """int64 where every folder's value is written as that type would print it, and else strings."""
    columns = []
    for name in dict.fromkeys(itertools.chain(*partitions)):
        texts = [text for each in partitions if (text := each.get(name)) is not None]
        dtype = INT64
        try:
            _columns.convert(np.array([text.encode() for text in texts], object), dtype)
        except RowError:
            dtype = STRING
        columns.append(Column(name, dtype, is_partition=True, type_name=str(Type(dtype))))
    return columns


class Part:
    """One open file."""

    def __init__(self, path: Path, source: Any) -> None:
        self.path = path
        self._source = source
        self._file = self._reader()
        self.rows: int = self._file.metadata.num_rows
        self._allowed_bytes = max(_ALWAYS_ALLOWED_BYTES, _GREATEST_EXPANSION * source.size())
        self._schema = self._file.schema_arrow
        # pandas keeps an index of evenly spaced numbers only as a description.
        self.ranges: dict[str, range] = {}
        self.columns = self._find_columns()

    @classmethod
    @contextmanager
    def open(cls, path: Path) -> Iterator["Part"]:
        """Opens a part. An error inside the block becomes a ValueError that names the file."""
        try:
            if not path.is_file():
                raise ValueError("Parquet is read from its end, so it needs a regular file")
            with pa.OSFile(os.fsencode(path)) as source:
                if source.read(4) not in (b"PAR1", b"PARE"):
                    raise ValueError("it is not Parquet; `tensorops map load` reads other formats")
                yield cls(path, source)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(
                f"{path}: it cannot be read as Parquet: {str(error).strip()}"
            ) from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def _reader(self, **options: Any) -> Any:
        # By default pyarrow reads a whole row group at once, which may be the whole file.
        return pq.ParquetFile(
            self._source,
            buffer_size=_READ_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
            **options,
        )

    def _find_columns(self) -> list[Column]:
        stored, described = set(), []
        try:
            pandas = json.loads((self._schema.metadata or {}).get(b"pandas", b"{}"))
            for index in pandas.get("index_columns", ()):
                if isinstance(index, str):
                    stored.add(index)
                    continue
                numbers, name = range(index["start"], index["stop"], index["step"]), index["name"]
                label = "__index_level_0__" if name is None else str(name)
                # Tools that filter rows copy the index's description, although it is then wrong.
                holds_keys = name is not None or numbers != range(self.rows)
                if holds_keys and len(numbers) == self.rows and label not in self._schema.names:
                    self.ranges[label] = numbers
                    index = {"is_index": True, "is_named": name is not None, "type_name": "int64"}
                    described.append(Column(label, np.dtype(np.int64), **index))
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError):
            raise ValueError("its pandas metadata is damaged") from None
        return [
            *(self._describe(field, field.name in stored) for field in self._schema),
            *described,
        ]

    def _describe(self, field: Any, is_index: bool) -> Column:
        dtype, shape = _arrow.describe(field.type)
        recorded = (field.metadata or {}).get(_RECORDED_DTYPE)
        is_unnamed = bool(_UNNAMED_INDEX.fullmatch(field.name))
        return Column(
            field.name,
            dtype,
            is_list=bool(shape),
            is_index=is_index or is_unnamed,
            is_named=not is_unnamed,
            recorded=Type.parse(recorded.decode()).dtype if recorded else None,
            type_name="list of " * len(shape) + str(Type(dtype)) if dtype else str(field.type),
        )

    def rank(self, column: Column) -> int:
        return (
            len(_arrow.describe(self._schema.field(column.name).type)[1]) if column.is_list else 0
        )

    def side(
        self, side: str, columns: list[Column], expected: Type | None, choices: Choices
    ) -> Side:
        shapes = [self._row_shape(column) if column.is_list else () for column in columns]
        return Side(columns, shapes, _columns.spec_of(side, columns, shapes, expected, choices))

    def _row_shape(self, column: Column) -> tuple[int, ...] | None:
        shape: Any = _arrow.describe(self._schema.field(column.name).type)[1]
        if None not in shape:
            return tuple(shape)
        for batch in self._file.iter_batches(1, columns=[column.name], use_threads=False):
            with _naming_row(column, 0):
                return _arrow.to_numpy(batch.column(column.name)).shape[1:]
        return None

    def _leaves(self, columns: Sequence[Column]) -> list[int]:
        """The numbers of the stored columns that these are made of."""
        names = set(self._stored_names(columns))
        paths = (self._file.schema.column(i).path for i in range(len(self._file.schema)))
        return [
            leaf
            for leaf, path in enumerate(paths)
            if names.intersection(itertools.accumulate(path.split("."), "{}.{}".format))
        ]

    def _stored_names(self, columns: Sequence[Column]) -> list[str]:
        names = (
            column.name
            for column in columns
            if column is not ROW_NUMBERS and not column.is_partition
        )
        return [name for name in dict.fromkeys(names) if name not in self.ranges]

    def _decoded_bytes(self, group: int, leaves: list[int]) -> int:
        """A row group's size by the footer, which counts a dictionary's strings only once."""
        chunks = map(self._file.metadata.row_group(group).column, leaves)
        return sum(
            max(
                chunk.total_uncompressed_size,
                chunk.num_values * _WIDTHS.get(chunk.physical_type, 4),
            )
            for chunk in chunks
        )

    def check_size(self, columns: Sequence[Column]) -> None:
        leaves, total = self._leaves(columns), 0
        for group in range(self._file.num_row_groups):
            total += (size := self._decoded_bytes(group, leaves))
            self._check_expansion(total)
            self._check_row(size // max(1, self._file.metadata.row_group(group).num_rows))

    def _check_expansion(self, size: int) -> None:
        if size > self._allowed_bytes:
            raise ValueError(
                f"its {self._source.size()} bytes would expand to {size} or more, but the limit is "
                f"{_GREATEST_EXPANSION} times; if that is right, write it in smaller parts"
            )

    def _check_row(self, size: int) -> None:
        if size > _LARGEST_ROW_BYTES:
            raise ValueError(f"a row takes {size} bytes, but the limit is {_LARGEST_ROW_BYTES}")

    def batches(self, columns: Sequence[Column]) -> Iterator[Any]:
        names, leaves, total = self._stored_names(columns), self._leaves(columns), 0
        for group in range(self._file.num_row_groups):
            if not (rows := self._file.metadata.row_group(group).num_rows):
                continue
            row_bytes = self._decoded_bytes(group, leaves) // rows
            row_bytes += sum(self._longest_text(group, leaf) for leaf in leaves)
            self._check_row(row_bytes)
            size = _BATCH_BYTES // (row_bytes + 8) + 1
            for batch in self._file.iter_batches(size, [group], names, use_threads=False):
                self._check_expansion(total := total + batch.get_total_buffer_size())
                yield batch

    def _longest_text(self, group: int, leaf: int) -> int:
        """The most bytes that a row's dictionary-encoded strings can take.

        Reading the first row loads the whole dictionary, which has the longest string.
        """
        metadata = self._file.metadata.row_group(group)
        if (chunk := metadata.column(leaf)).physical_type != "BYTE_ARRAY":
            return 0
        longest = 0
        if chunk.has_dictionary_page:
            column = [chunk.path_in_schema]
            file = self._reader(metadata=self._file.metadata, read_dictionary=column)
            for batch in file.iter_batches(1, [group], column, use_threads=False):
                longest = max(map(_longest_entry, batch.columns))
                break
        return (longest + _STRING_OVERHEAD) * int(chunk.num_values // metadata.num_rows)

    def cells(self, batch: Any, side: Side, start: int, before: int, partition: Partition) -> Array:
        """The keys or values of a batch at row `start` of a part that follows `before` rows."""
        arrays, rows = [], batch.num_rows
        for column, shape in zip(side.columns, side.shapes, strict=True):
            with _naming_row(column, start):
                if column is ROW_NUMBERS:
                    array = np.arange(before + start, before + start + rows)
                elif column.is_partition:
                    if (text := partition.get(column.name)) is None:
                        raise RowError(0, "is null")
                    value = np.array([text.encode()], object)
                    if side.spec.dtype.kind not in "iuO":
                        value = _columns.convert(value, np.dtype(column.dtype))
                    array = _columns.convert(value, side.spec.dtype).repeat(rows)
                elif numbers := self.ranges.get(column.name):
                    array = np.arange(start, start + rows) * numbers.step + numbers.start
                else:
                    array = _arrow.to_numpy(
                        batch.column(column.name), row_shape=shape, wanted=side.spec.dtype
                    )
                if array.shape[1:] != shape:
                    raise RowError(0, f"has the shape {array.shape[1:]}, but the first has {shape}")
                arrays.append(_columns.convert(array, side.spec.dtype).reshape(rows, -1))
        joined = np.concatenate(arrays, axis=1) if len(arrays) > 1 else arrays[0]
        return joined.reshape(rows, *side.spec.shape)


_WIDTHS = {"BOOLEAN": 1, "INT64": 8, "DOUBLE": 8}


@contextmanager
def _naming_row(column: Column, start: int) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        location = f"row {start + error.row} (counting from 0) of the column {quoted(column.name)}"
        raise ValueError(f"{location} {error.fault}") from None


def _longest_entry(column: Any) -> int:
    while not hasattr(column, "dictionary"):
        if hasattr(column, "values"):
            column = column.values
        elif pa.types.is_struct(column.type):
            column = column.field(0)
        else:
            return 0
    if not len(entries := column.dictionary):
        return 0
    is_large = pa.types.is_large_string(entries.type) or pa.types.is_large_binary(entries.type)
    offsets = np.frombuffer(entries.buffers()[1], "i8" if is_large else "i4", len(entries) + 1)
    return int(np.diff(offsets).max())


class NotText(Exception):
    """A string is not UTF-8, so its column must be written as binary."""

    def __init__(self, side: str) -> None:
        self.side = side


class Writer:
    """Writes the columns "key" and "value". The strings of the sides in `binary` are not text."""

    def __init__(self, file: Any, spec: MapSpec, binary: set[str]) -> None:
        self._schema = pa.schema(
            _field(side, getattr(spec, side), side in binary) for side in ("key", "value")
        )
        self._writer = pq.ParquetWriter(
            file, self._schema, use_dictionary=False, write_page_checksum=True
        )
        self._pending: list[Any] = []
        self._pending_bytes = 0
        # A cancelled task closes the writer while its thread may still be writing.
        self._lock = threading.Lock()

    def write(self, entries: MapEntries) -> None:
        columns = [_column(*pair) for pair in zip(self._schema, entries, strict=True)]
        self._pending.append(batch := pa.record_batch(columns, schema=self._schema))
        self._pending_bytes += batch.nbytes
        if self._pending_bytes >= _ROW_GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            with self._lock:
                self._writer.write_table(pa.Table.from_batches(self._pending))
        self._pending, self._pending_bytes = [], 0

    def close(self) -> None:
        with self._lock:
            self._writer.close()


def _stored_dtype(dtype: DType) -> DType:
    # Parquet has no bfloat16, and few of its readers know float16.
    return FLOAT32 if is_float(dtype) and dtype.itemsize < 4 else dtype


def _field(name: str, spec: TensorSpec, binary: bool) -> Any:
    if spec.dtype.kind == "c" or 0 in spec.shape:
        raise ValueError(f"Parquet cannot hold a {name} of {Type(spec.dtype, spec.shape)}; use .pb")
    if spec.dtype == STRING:
        type = pa.binary() if binary else pa.string()
    else:
        type = pa.from_numpy_dtype(_stored_dtype(spec.dtype))
    for size in reversed(spec.shape):
        type = pa.list_(type, size)
    return pa.field(name, type, metadata={_RECORDED_DTYPE: str(Type(spec.dtype))})


def _column(field: Any, array: Array) -> Any:
    type = field.type
    for _ in array.shape[1:]:
        type = type.value_type
    try:
        column = pa.array(array.astype(_stored_dtype(array.dtype), copy=False).ravel(), type)
    except pa.ArrowInvalid:
        if type != pa.string():
            raise
        raise NotText(field.name) from None
    for size in reversed(array.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column
