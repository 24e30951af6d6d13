"""Each way to store rows in a map: writes, imports, and loads of files and of tables."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from measure import Array

from cases.interfaces import saved

MAP, TABLE = "written", "features"


@dataclass(frozen=True)
class Write:
    name: str
    # Takes a Python client of either kind.
    call: Callable[[Any], Any]
    # The arguments with which the command does the same.
    command: list[str | Path]
    # What cpp_caller calls it, if the C++ client has it.
    cpp: str | None = None
    # For a file: the usual library's reading of it, which the peer and the floor include.
    read: Callable[[], object] = lambda: None
    is_table: bool = False


def writes(keys: Array, values: Array, folder: Path) -> Iterator[Write]:
    key_file, value_file = saved(keys, folder / "keys"), saved(values, folder / "values")
    yield Write(
        "Write",
        lambda client: client.apply_changes({MAP: (keys, values)}),
        ["map", "insert", MAP, key_file, value_file],
        "write",
    )
    yield Write(
        "Import",
        lambda client: client.load_map(MAP, keys, values, replace=True),
        ["map", "load", MAP, "--keys", key_file, "--values", value_file, "--replace"],
        "import",
    )

    def load(name: str, path: Path, read: Callable[[Path], object]) -> Write:
        return Write(
            f"Load {name}",
            lambda client: client.load_file(MAP, path, replace=True, quiet=True),
            ["map", "load", MAP, path, "--replace"],
            read=partial(read, path),
        )

    np.savez(
        npz := folder / "m.npz",
        keys=keys.astype(bytes) if keys.dtype.hasobject else keys,
        values=values,
    )
    yield load(".npz", npz, lambda path: dict(np.load(path)))
    columns = {f"x{i}": column for i, column in enumerate(values.T)}
    pyarrow.csv.write_csv(pa.table({"id": keys, **columns}), csv := folder / "m.csv")
    yield load("CSV", csv, pyarrow.csv.read_csv)
    lists = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    pq.write_table(pa.table({"id": keys, "v": lists}), parquet := folder / "m.parquet")
    yield load("Parquet", parquet, pq.read_table)
    yield Write(
        "Load a table from Parquet",
        lambda client: client.load_table(TABLE, parquet, key="id", replace=True, quiet=True),
        ["table", "load", TABLE, parquet, "--key", "id", "--replace"],
        read=partial(pq.read_table, parquet),
        is_table=True,
    )
