"""The frames and columns of pandas, polars and Arrow, as arguments."""

import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorops
from harness import assert_same
from tensorops._values._tensors import as_tensor

ROWS = np.arange(6, dtype=np.float32).reshape(3, 2)
IDS = np.array([2**62 + 1, 7, 9])
WORDS = np.array([b"a\0", "é".encode(), b""], object)
TEXT = [word.decode() for word in WORDS]
LISTS = pa.array(list(ROWS))


class Stream:
    """A frame of some other library: it has only Arrow's stream, which can be read once."""

    def __init__(self, columns):
        table = pa.table(columns)
        self._reader = pa.RecordBatchReader.from_batches(table.schema, iter(table.to_batches(2)))

    def __arrow_c_stream__(self, requested_schema=None):
        return self._reader.__arrow_c_stream__(requested_schema)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (pd.Series(IDS, dtype="Int64"), IDS),
        (pd.Series(IDS, dtype="int64[pyarrow]"), IDS),
        (pd.Series(IDS, dtype="category"), IDS),
        (pd.Index(IDS), IDS),
        (pd.MultiIndex.from_arrays([IDS, IDS]), np.stack([IDS, IDS], 1)),
        (pd.Series(TEXT), WORDS),
        (pd.Series(TEXT, dtype=object), WORDS),
        (pd.Series([1.5, None]), np.array([1.5, np.nan])),
        (pd.Series([1.5, np.nan], dtype=object), np.float32([1.5, np.nan])),
        (pd.Series(list(ROWS), index=[5, 3, 1]), ROWS),
        (pd.Series(list(ROWS)).to_numpy(), ROWS),
        (pd.Series(ROWS.tolist()), ROWS),
        (pd.Series(LISTS, dtype=pd.ArrowDtype(LISTS.type)), ROWS),
        (pd.DataFrame(ROWS), ROWS),
        (pd.DataFrame({"v": list(ROWS)}), ROWS),
        (pd.DataFrame({"id": IDS}), IDS[:, None]),
        (pd.DataFrame({"a": pd.array(IDS), "b": IDS}), np.stack([IDS, IDS], 1)),
        (pd.DataFrame({"on": [True], "x": [0.5]}), np.float32([[1, 0.5]])),
        (pa.array(IDS)[1:], IDS[1:]),
        (pa.array([1.5, None]), np.array([1.5, np.nan])),
        (pa.array(TEXT)[1:], WORDS[1:]),
        (pa.array(TEXT, pa.string_view()), WORDS),
        (pa.array(TEXT).dictionary_encode(), WORDS),
        (LISTS[1:], ROWS[1:]),
        (pa.array(list(ROWS), pa.list_(pa.float32(), 2))[1:], ROWS[1:]),
        (pa.chunked_array([LISTS[:1], LISTS[1:]]), ROWS),
        (pa.table({"x": ROWS[:, 0], "y": ROWS[:, 1]}), ROWS),
        (pa.record_batch({"v": LISTS}), ROWS),
        (pa.table({"x": IDS, "y": IDS}).slice(0, 0), np.empty((0, 2), np.int64)),
        (pa.array([Decimal("19.99"), Decimal("1.15")]), np.array([19.99, 1.15])),
        (pa.array([Decimal(2**64 - 1)]), np.uint64([2**64 - 1])),
        (pl.Series(IDS), IDS),
        (pl.concat([pl.Series(IDS[:1]), pl.Series(IDS[1:])], rechunk=False), IDS),
        (pl.Series(TEXT), WORDS),
        (pl.Series(TEXT * 2, dtype=pl.Categorical), np.tile(WORDS, 2)),
        (pl.Series(TEXT, dtype=pl.Enum(TEXT))[1:], WORDS[1:]),
        (pl.Series(TEXT, dtype=pl.Object), WORDS),
        (pl.Series([], dtype=pl.String), WORDS[:0]),
        (pl.Series([True, False]), np.array([True, False])),
        (pl.Series([1.5, None]), np.array([1.5, np.nan])),
        (pl.Series(ROWS)[1:], ROWS[1:]),
        (pl.Series(ROWS.tolist(), dtype=pl.List(pl.Float32))[1:], ROWS[1:]),
        (pl.DataFrame(ROWS), ROWS),
        (Stream({"x": ROWS[:, 0], "y": ROWS[:, 1]}), ROWS),
    ],
)
def test_a_table_or_column_is_a_tensor(value, expected):
    assert_same(as_tensor("x", value), expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (pd.Series([1, 2, None], dtype="Int64"), "keys: row 2 is missing"),
        (pd.Series([1, 2, None]), "keys: row 2 is missing"),
        (pd.Series([1, 2, None], dtype="category"), "keys: row 2 is missing"),
        (pd.Series(["a", None, "c"]), "keys: row 1 is missing"),
        (pd.Series(["a", np.nan, "c"], dtype=object), "keys: row 1 is missing"),
        (pd.DataFrame({"id": pd.array([1, None, 3])}), "column 'id', row 1 is missing"),
        (pd.DataFrame({"a": IDS, "b": IDS.astype(np.uint64)}), "would round their integers"),
        (pd.Series([[1, 2], [3, 4], [5]]), r"row 2 has the shape \(1,\), not \(2,\)"),
        (pl.Series([2**53 + 1, 2**53, None]), "keys: row 2 is null"),
        (pl.Series([1.0, 2.0, None]), "keys: row 2 is missing"),
        (pl.Series(["a", None, "c"], dtype=pl.Categorical), "keys: row 1 is null"),
        (pl.DataFrame({"id": [1, None, 3]}), "column 'id', row 1 is null"),
        (pl.DataFrame({"a": IDS, "b": ROWS[:, 0]}), "would round their integers"),
        (Stream({"id": [1, 2, None]}), "column 'id', row 2 is null"),
        (pa.array([1, None, 3]), "keys: row 1 is null"),
        (pa.chunked_array([[1], [2, None]]), "keys: row 2 is null"),
        (pa.array([[1, 2], [3, None], [5, 6]]), "keys: row 1 has a null element"),
        (pa.array([[1, 2], [3], [4, 5, 6]]), "keys: row 1 has 1 elements"),
    ],
)
def test_a_gap_or_a_ragged_row_is_named(blocking, keys, message):
    with pytest.raises(ValueError, match=message):
        blocking.load_map("m", keys, ROWS)
    assert blocking.list_maps() == []


def test_a_frames_doubles_are_rounded_for_a_map_of_floats(client):
    frame = pd.DataFrame({"id": IDS, "v": list(ROWS), "x": [0.1, 0.2, 0.3], "y": 1.0})
    client.load_map("m", frame.id, frame.v)
    table = client.open_map("m")
    table.batch_insert(frame.id[:1], frame[["x", "y"]][:1])
    assert_same(table.batch_lookup(frame.id).values, np.float32([[0.1, 1], *ROWS[1:]]))


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table, pl.DataFrame, Stream])
def test_a_table_is_a_pipelines_inputs(client, make):
    p = tensorops.Pipeline()
    p.output("words", p.input("the words", str, [-1]))
    p.output("v", p.input("v", np.float32, [-1, 2]))
    columns = {"the words": TEXT, "label": [1, None, 0], "v": ROWS.tolist()}
    with pytest.raises(ValueError, match="label"):
        client.run_pipeline(p, columns | {"label": [1, 1, 0]})
    with pytest.raises(ValueError, match='"v"'):
        client.run_pipeline(p, make({"the words": TEXT, "w": ROWS.tolist()}))
    outputs = client.run_pipeline(p, make(columns)).outputs
    assert_same(outputs["words"], WORDS)
    assert_same(outputs["v"], ROWS)


def test_a_frame_with_a_column_twice_is_refused(blocking):
    with pytest.raises(ValueError, match="several columns are named 'v'"):
        blocking.run_pipeline("rank", pa.Table.from_arrays([IDS, IDS], ["v", "v"]))


def test_a_polars_string_is_hashed_with_its_trailing_nul(blocking):
    assert blocking.hash(pl.Series(["a\0", "a"]), 1000).tolist() == [180, 939]


def test_a_frame_that_needs_pyarrow_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match="polars's data is read by pyarrow: pip install"):
        as_tensor("x", pl.Series(IDS))


def test_the_package_imports_none_of_these_libraries():
    program = (
        "import sys, tensorops; tensorops.convert; "
        "tensorops._values._tensors.as_tensor('x', [[1]]); "
        "print({'pandas', 'polars', 'pyarrow', 'torch', 'tensorflow', 'keras'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
