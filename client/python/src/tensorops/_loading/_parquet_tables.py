"""Reads a table of features from Parquet, a few MiB at a time."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from . import _parquet_folders
from ._columns import Column, convert, listed, quoted
from ._parquet import Part, Partition, partition_columns


def table_batches(path: Path, key: str, chosen: Sequence[str] | None) -> Iterator[dict[str, Any]]:
    """The key and the chosen columns, or else all but an index of pandas's that is not the key.

    Raises ValueError, with the file's name, if the parts differ in their columns.
    """
    if not (paths := _parquet_folders.find_parts(path)):
        raise ValueError(f"{path}: the folder has no committed parts")
    partitions = [_parquet_folders.partitions(path, each) for each in paths]
    in_names = partition_columns(partitions)
    first: list[Column] = []
    for each, partition in zip(paths, partitions, strict=True):
        with Part.open(each) as part:
            if not part.rows:
                continue
            stored = {column.name for column in part.columns}
            present = [*part.columns, *(c for c in in_names if c.name not in stored)]
            columns = _choose(present, key, chosen)
            first = first or columns
            if {column.name for column in columns} != {column.name for column in first}:
                raise ValueError(f"it has {listed(columns)}, but the first has {listed(first)}")
            part.check_size(columns)
            start = 0
            for batch in part.batches(columns):
                yield {c.name: _cells(part, batch, c, start, partition) for c in columns}
                start += batch.num_rows
            if start != part.rows:
                raise ValueError(f"its footer counts {part.rows} rows, but it has {start}")


def _choose(present: list[Column], key: str, chosen: Sequence[str] | None) -> list[Column]:
    others = chosen or [column.name for column in present if not column.is_index]
    columns = []
    for name in dict.fromkeys([key, *others]):
        if len(found := [column for column in present if column.name == name]) != 1:
            count = "several columns are named" if found else "there is no column"
            raise ValueError(f"{count} {quoted(name)}; it has {listed(present)}")
        columns += found
    return columns


def _cells(part: Part, batch: Any, column: Column, start: int, partition: Partition) -> Any:
    if column.is_partition:
        if (text := partition.get(column.name)) is None:
            raise ValueError(f"its folder gives the column {quoted(column.name)} no value")
        value = convert(np.array([text.encode()], object), np.dtype(column.dtype))
        return value.repeat(batch.num_rows)
    if numbers := part.ranges.get(column.name):
        return np.arange(start, start + batch.num_rows) * numbers.step + numbers.start
    return batch.column(column.name)
