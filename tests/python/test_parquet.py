"""Loading and exporting Parquet, on files that pandas and pyarrow write."""

import decimal
import json
import os
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorops
from harness import IS_WHEEL, ROOT, assert_same, command
from tensorops import MapSpec, TensorSpec

pytestmark = pytest.mark.usefixtures("command_on_path")

IDS = np.array([101, 7, 2**62 + 1])
ROWS = np.array([[0.5, 1.5], [2.5, np.nan], [-0.0, 5.5]], np.float32)
X, Y = ROWS.T
NUMBERS = np.arange(3)


def vectors(rows=ROWS, type=None):
    return pa.array(list(rows), type)


def write(path, table, **options):
    """A dict is written by pyarrow, and a DataFrame by pandas."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(table, pd.DataFrame):
        table.to_parquet(path, **options)
    else:
        pq.write_table(pa.table(table), path, **options)
    return path


def assert_holds(client, keys, values, name="m"):
    table = client.open_map(name)
    assert (table.info().size, table.spec.key) == (
        len(keys),
        TensorSpec(keys.dtype, keys.shape[1:]),
    )
    assert_same(table.batch_lookup(keys).values, values)


def words(*texts):
    return np.array([text.encode() for text in texts], object)


def spark_vectors(kinds=(1, 1, 1)):
    fields = {"type": pa.array(kinds, pa.int8()), "size": pa.nulls(3, pa.int32())}
    fields |= {"indices": pa.nulls(3, pa.list_(pa.int32())), "values": vectors(ROWS.astype(float))}
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def bigquery_lists():
    type = pa.struct([("list", pa.list_(pa.struct([("element", pa.float32())])))])
    return pa.array([{"list": [{"element": float(x)} for x in row]} for row in ROWS], type)


def decimals(*numbers, scale=0):
    return pa.array(map(decimal.Decimal, numbers), pa.decimal128(38, scale))


PRICES = decimals("19.99", "1.15", "-0.07", scale=2).cast(pa.decimal128(10, 2))
FRAME = pd.DataFrame({"id": IDS, "v": list(ROWS)})
TOKENS = ['"', "nan", " 007\0"]
DOUBLES = {"id": IDS, "v": vectors(ROWS.astype(float))}
CUBES = np.arange(12, dtype=np.int16).reshape(3, 2, 2)

# A table, the options, and the keys and values that it must give.
READINGS = {
    "list": ({"id": IDS, "v": vectors()}, {}, IDS, ROWS),
    "list first": ({"v": vectors(), "item": IDS}, {}, IDS, ROWS),
    "large list": ({"id": IDS, "v": vectors(type=pa.large_list(pa.float32()))}, {}, IDS, ROWS),
    "fixed list": ({"id": IDS, "v": vectors(type=pa.list_(pa.float32(), 2))}, {}, IDS, ROWS),
    "lists of lists": ({"id": IDS, "v": CUBES.tolist()}, {}, IDS, CUBES.astype(int)),
    "tensors": (
        {"id": IDS, "v": pa.FixedShapeTensorArray.from_numpy_ndarray(CUBES)},
        {},
        IDS,
        CUBES,
    ),
    "halves": ({"id": IDS, "v": vectors(ROWS.astype("f2"))}, {}, IDS, ROWS.astype("f2")),
    "lone list": ({"v": vectors()}, {}, NUMBERS, ROWS),
    "columns": ({"id": IDS, "x": X, "y": Y}, {}, IDS, ROWS),
    "id last": ({"x": X, "y": Y, "item_id": IDS}, {}, IDS, ROWS),
    "named key": ({"value": NUMBERS, "key": IDS}, {}, IDS, NUMBERS),
    "dots in names": ({"a.b": IDS, "a.c": vectors()}, {}, IDS, ROWS),
    "vocabulary": ({"token": TOKENS, "index": NUMBERS}, {}, words(*TOKENS), NUMBERS),
    "flags": ({"id": IDS, "on": [True, False, True]}, {}, IDS, np.array([True, False, True])),
    "spark vector": (
        {"word": TOKENS, "vector": spark_vectors()},
        {},
        words(*TOKENS),
        ROWS.astype(float),
    ),
    "bigquery list": ({"id": IDS, "v": bigquery_lists()}, {}, IDS, ROWS),
    "decimal ids": ({"id": [decimal.Decimal(int(n)) for n in IDS], "x": X}, {}, IDS, X),
    "prices": ({"id": IDS, "p": PRICES}, {}, IDS, np.array([19.99, 1.15, -0.07])),
    "rounded prices": (
        {"id": IDS, "p": PRICES},
        {"value_type": "float32"},
        IDS,
        np.float32([19.99, 1.15, -0.07]),
    ),
    "lists of prices": (
        {"id": IDS, "p": pa.FixedSizeListArray.from_arrays(PRICES, 1)},
        {},
        IDS,
        np.array([[19.99], [1.15], [-0.07]]),
    ),
    "unsigned decimal ids": (
        {"id": decimals(1, 2**63, 2**64 - 1), "x": X},
        {"key_type": "uint64"},
        np.uint64([1, 2**63, 2**64 - 1]),
        X,
    ),
    "decimal ids with zeros": (
        {"id": decimals(*map(int, IDS), scale=9), "x": X},
        {"key_type": "int64"},
        IDS,
        X,
    ),
    "decimal ids as text": (
        {"id": decimals(0, 7, 10**25), "x": X},
        {"key_type": "string"},
        words("0", "7", str(10**25)),
        X,
    ),
    "pandas": (FRAME.assign(v=list(np.nan_to_num(ROWS))), {}, IDS, np.nan_to_num(ROWS)),
    "index": (pd.DataFrame({"n": NUMBERS, "id": IDS}).set_index("id"), {}, IDS, NUMBERS),
    "range index": (
        pd.DataFrame({"x": X}, pd.RangeIndex(10, 25, 5, name="id")),
        {},
        NUMBERS * 5 + 10,
        X,
    ),
    "unnamed range": (pd.DataFrame({"x": X}, pd.RangeIndex(1, 4)), {}, NUMBERS + 1, X),
    "index of words": (pd.DataFrame({0: X, 1: X}, TOKENS), {}, words(*TOKENS), np.stack([X, X], 1)),
    "filtered frame": (pd.DataFrame({"id": IDS, "x": X}, [5, 0, 9]), {}, IDS, X),
    "once a csv": ({"Unnamed: 0": NUMBERS, "id": IDS, "n": NUMBERS}, {}, IDS, NUMBERS),
    "categories": (pd.DataFrame({"k": pd.Categorical(TOKENS), "x": X}), {}, words(*TOKENS), X),
    "numbered rows": ({"x": X, "y": Y}, {"key_columns": 0}, NUMBERS, ROWS),
    "chosen": (
        {"n": NUMBERS, "y": Y, "x": X, "i": IDS},
        {"key_columns": "i", "value_columns": ["x", 2]},
        IDS,
        ROWS,
    ),
    "range": (
        {"id": IDS, "s": TOKENS, "x": X, "y": Y},
        {"key_columns": 1, "value_columns": "3-4"},
        IDS,
        ROWS,
    ),
    "range of names": ({"id": IDS, "0": X, "1": X, "2": Y}, {"value_columns": "1-2"}, IDS, ROWS),
    "numbers are not names": (
        {"0": IDS, "1": X},
        {"key_columns": 1, "value_columns": "1"},
        IDS,
        X,
    ),
    "commas in names": ({"id": IDS, "x, y ": X, "x": Y}, {"value_columns": ["x, y "]}, IDS, X),
    "narrow integers": (
        {"id": IDS, "a": np.uint8([255, 0, 1]), "b": np.int8([-128, 0, 1])},
        {},
        IDS,
        np.int16([[255, -128], [0, 0], [1, 1]]),
    ),
    "flags as numbers": (
        {"id": IDS, "on": NUMBERS > 0},
        {"value_type": "int8"},
        IDS,
        np.int8([0, 1, 1]),
    ),
    "two keys": (
        {"a": IDS, "b": NUMBERS, "x": X},
        {"key_columns": "a, b"},
        np.stack([IDS, NUMBERS], 1),
        X,
    ),
    "doubles": (DOUBLES, {}, IDS, ROWS.astype(float)),
    "rounded": (
        DOUBLES,
        {"value_type": "bfloat16[1,2]"},
        IDS,
        ROWS.astype(ml_dtypes.bfloat16)[:, None],
    ),
    "whole floats": (
        {"id": [3.0, 1, 2], "x": X},
        {"key_columns": 1, "key_type": np.int32},
        np.int32([3, 1, 2]),
        X,
    ),
    "ids as text": ({"id": IDS, "x": X}, {"key_type": "string"}, words(*map(str, IDS)), X),
    "text as ids": ({"id": list(map(str, IDS)), "x": X}, {"key_type": "int64"}, IDS, X),
}


@pytest.mark.parametrize("case", READINGS)
def test_a_table_is_read(blocking, tmp_path, case):
    table, options, keys, values = READINGS[case]
    blocking.load_file("m", write(tmp_path / "t.parquet", table, row_group_size=2), **options)
    assert_holds(blocking, keys, values)


def lists(*rows):
    return {"id": NUMBERS, "v": pa.array(rows, pa.list_(pa.float32()))}


ROW_2 = r"row 2 \(counting from 0\) of the column "
REFUSALS = {
    "null id": (pd.DataFrame({"id": pd.array([1, 2, None]), "x": X}), {}, ROW_2 + '"id" is null'),
    "null token": ({"k": ["a", "b", None], "x": X}, {}, ROW_2 + '"k" is null'),
    "null number": ({"id": IDS, "x": [1.0, 2, None]}, {}, ROW_2 + '"x" is null'),
    "null list": (lists([1], [2], None), {}, ROW_2 + '"v" is null'),
    "null element": (lists([1, 2], [3, 4], [5, None]), {}, ROW_2 + '"v" has a null element'),
    "ragged": (
        lists([1, 2], [3, 4], [5]),
        {},
        ROW_2 + '"v" has 1 elements, but the first row has 2',
    ),
    "ragged inside": (
        {"id": IDS, "v": [[[1, 2]], [[3, 4]], [[5]]]},
        {},
        ROW_2 + '"v" has a list of 1 elements',
    ),
    "empty inside": ({"id": IDS, "v": [[[1]], [[3]], [[]]]}, {}, ROW_2 + '"v" has an empty list'),
    "null inside": ({"id": IDS, "v": [[[1]], [[3]], [None]]}, {}, ROW_2 + '"v" has a null element'),
    "empty lists": (lists([], [], []), {}, "row 0 .* has no elements"),
    "floats as text": ({"id": IDS, "x": X}, {"value_type": "string"}, "only integers"),
    "ragged alike": (lists([1, 2], [3], [4, 5, 6]), {}, "row 1 .* has 1 elements"),
    "sparse": ({"id": IDS, "v": spark_vectors([1, 1, 0])}, {}, ROW_2 + '"v" is a sparse vector'),
    "overflow": (
        {"id": IDS, "x": [1, np.inf, 1e39]},
        {"value_type": "float32"},
        ROW_2 + '"x" is 1e.39',
    ),
    "large id": (
        {"id": IDS, "x": X},
        {"key_type": "int32"},
        ROW_2 + '"id" is 4611686018427387905',
    ),
    "fraction": ({"key": [1, 2, 2.5], "x": X}, {"key_type": "int64"}, ROW_2 + '"key" is 2.5'),
    "lost digits": ({"key": [1, 2, 2.0**53], "x": X}, {"key_type": "int64"}, ROW_2 + '"key" is 9'),
    "leading zero": (
        {"key": ["1", "2", "03"], "x": X},
        {"key_type": "int64"},
        ROW_2 + '"key" is "03"',
    ),
    "large decimal": (
        {"id": decimals(1, 2, 2**64 - 1), "x": X},
        {},
        ROW_2 + '"id" is "18446744073709551615", which int64 cannot.*uint64',
    ),
    "decimal fraction": (
        {"id": decimals(1, 2, "3.00000000000000000001", scale=20), "x": X},
        {"key_type": "int64"},
        ROW_2 + '"id" is "3.00000000000000000001"',
    ),
    "float ids": ({"key": X, "x": X}, {}, "holds floats.*--key-type int64"),
    "ids with a point": ({"id": X, "x": X}, {}, "holds floats.*--key-type int64"),
    "id second": ({"index": NUMBERS, "id": IDS, "n": NUMBERS}, {}, "could be any of"),
    "only floats": ({"x": X, "y": Y}, {}, "no column is plainly the key.*--key-columns 0"),
    "label": ({"x": X, "label": NUMBERS}, {}, "no column is plainly the key"),
    "two ids": (
        {"user": IDS, "item": IDS, "v": vectors()},
        {},
        '"item" .int64., "v".*--value-columns',
    ),
    "id in floats": (
        {"user": NUMBERS, "item": IDS, "x": X},
        {"value_type": "float32"},
        "--value-columns",
    ),
    "two keys": (
        {"a": IDS, "b": IDS, "x": X},
        {"value_columns": "x"},
        'any of "a", "b"; .*--key-columns',
    ),
    "two lists": ({"id": IDS, "a": vectors(), "b": vectors()}, {}, "--value-columns"),
    "unnamed index": (
        pd.DataFrame({"n": IDS, "x": X}, [5, 0, 9]),
        {},
        "unnamed index; name it with --key-c",
    ),
    "no value": ({"token": TOKENS}, {}, "no column is left for the value"),
    "no such column": (
        {"id": IDS, "x": X},
        {"key_columns": "sku"},
        '"sku", but the 2 columns are "id", "x"',
    ),
    "same name": (
        pa.Table.from_arrays([IDS, X, X], ["id", "x", "x"]),
        {},
        'several columns are named "x"',
    ),
    "times": (
        {"id": IDS, "t": NUMBERS.astype("M8[ms]")},
        {},
        '"t" is timestamp.ms., which a map cannot',
    ),
    "durations": ({"id": IDS, "t": NUMBERS.astype("m8[s]")}, {}, '"t" is duration.s., which'),
    "mixed": (
        {"id": IDS, "n": NUMBERS, "x": X},
        {"value_columns": "n,x"},
        "differ in type.*--value-type",
    ),
    "shape": (DOUBLES, {"value_type": "float32[3]"}, "each row has 2"),
    "empty": (pa.table({"id": IDS, "x": X}).slice(0, 0), {}, "no entries; give --allow-empty"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_names_its_cause_and_changes_nothing(blocking, tmp_path, case):
    table, options, message = REFUSALS[case]
    before = blocking.load_map("m", IDS, ROWS)
    path = write(tmp_path / "t.parquet", table, row_group_size=2)
    with pytest.raises(ValueError, match=f"t.parquet.*{message}"):
        blocking.load_file("m", path, replace=True, allow_spec_change=True, **options)
    assert blocking.list_maps() == [before]


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_many_batches_arrive_in_any_compression(client, tmp_path, compression):
    random = np.random.default_rng(0)
    keys, rows = words(*map(str, random.permutation(1000))), random.random((1000, 700), np.float32)
    # BigQuery's files have no extension.
    path = tmp_path / "000000000000"
    write(path, {"k": keys, "v": vectors(rows)}, compression=compression, row_group_size=300)
    assert client.load_file("m", path).size == 1000
    assert_holds(client, keys, rows)


def test_a_folder_is_read_in_the_order_of_its_parts(blocking, tmp_path):
    for number, row in zip([1, 2, 10], ROWS, strict=True):
        write(tmp_path / f"part.{number}.snappy.parquet", {"v": vectors([row])})
    write(tmp_path / "part.0.parquet", {"v": pa.nulls(0)})
    for name in ("_SUCCESS", ".part.1.snappy.parquet.crc", "_common_metadata"):
        (tmp_path / name).write_text("")
    blocking.load_file("m", tmp_path)
    assert_holds(blocking, NUMBERS, ROWS)


def test_partitions_are_read_but_never_taken_for_rows_without_keys(blocking, tmp_path):
    frame = pd.DataFrame({"id": IDS, "v": list(np.nan_to_num(ROWS))})
    frame.assign(day=[1, 1, 2]).to_parquet(tmp_path / "days", partition_cols=["day"], index=False)
    blocking.load_file("m", tmp_path / "days")
    assert_holds(blocking, IDS, np.nan_to_num(ROWS))
    frame.to_parquet(tmp_path / "ids", partition_cols=["id"], index=False)
    with pytest.raises(ValueError, match="the key may be in the folders' names"):
        blocking.load_file("n", tmp_path / "ids")


@pytest.mark.parametrize(
    ("shops", "keys"),
    [(IDS, IDS), (["a/b c", "007", "é=1"], words("a/b c", "007", "é=1"))],
)
@pytest.mark.parametrize("name", ["shop_id", "shop", "_shop"])
def test_a_partitions_column_can_be_the_key(blocking, tmp_path, name, shops, keys):
    pq.write_to_dataset(pa.table({name: shops, "clicks": NUMBERS, "ctr": X}), tmp_path, [name])
    for options in ({}, {"value_columns": "ctr"}):
        with pytest.raises(ValueError, match=f'names, which hold "{name}".*--key-columns'):
            blocking.load_file("m", tmp_path, **options)
    blocking.load_file("m", tmp_path, key_columns=name, value_columns="ctr")
    assert_holds(blocking, keys, X)


def test_partitions_may_be_a_part_of_the_key_or_the_value(blocking, tmp_path):
    table = pa.table({"shop_id": NUMBERS, "item_id": [7, 7, 7], "ctr": X})
    pq.write_to_dataset(table, tmp_path, ["shop_id"])
    with pytest.raises(ValueError, match="the key may be in the folders' names"):
        blocking.load_file("m", tmp_path)
    blocking.load_file("m", tmp_path, key_columns=["shop_id", "item_id"])
    assert_holds(blocking, np.stack([NUMBERS, [7, 7, 7]], 1), X)
    blocking.load_file("n", tmp_path, key_columns=0, value_columns="shop_id", value_type="float32")
    assert_holds(blocking, NUMBERS, np.float32(NUMBERS), "n")
    write(tmp_path / "shop_id=__HIVE_DEFAULT_PARTITION__/a.parquet", table.drop(["shop_id"]))
    with pytest.raises(ValueError, match='"shop_id" is null'):
        blocking.load_file("o", tmp_path, key_columns="shop_id", value_columns="ctr")


@pytest.mark.parametrize("folder", ["", "data", "data/day=1", "data/day=1/hour=2"])
@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("_delta_log/0.json", "Delta table"),
        (".hoodie/hoodie.properties", "Hudi table"),
        ("_spark_metadata/0", "Spark stream"),
        ("metadata/v1.metadata.json", "Iceberg table"),
        ("data/_temporary/0", "has not finished"),
    ],
)
def test_no_folder_of_a_table_with_a_log_is_loaded(blocking, tmp_path, folder, marker, message):
    write(tmp_path / "data/day=1/hour=2/a.parquet", {"id": IDS, "x": X})
    (tmp_path / marker).parent.mkdir()
    (tmp_path / marker).touch()
    with pytest.raises(ValueError, match=message):
        blocking.load_file("m", tmp_path / folder)


def test_only_the_parts_that_databricks_committed_are_loaded(blocking, tmp_path):
    replaced, live, uncommitted = (f"part-00000-tid-{job}-c000.parquet" for job in (1, 2, 3))
    for job, name in enumerate([replaced, live, uncommitted], 1):
        write(tmp_path / name, {"id": IDS + job, "x": X})
        (tmp_path / f"_started_{job}").touch()
    (tmp_path / "_committed_1").write_text(json.dumps({"added": [replaced], "removed": []}))
    (tmp_path / "_committed_2").write_text(json.dumps({"added": [live], "removed": [replaced]}))
    blocking.load_file("m", tmp_path)
    assert_holds(blocking, IDS + 2, X)

    (tmp_path / live).rename(tmp_path / "stray.parquet")
    with pytest.raises(ValueError, match=f"it lacks .*{live}"):
        blocking.load_file("n", tmp_path)
    write(tmp_path / live, {"id": IDS, "x": X})
    with pytest.raises(ValueError, match=r"stray\.parquet: no _committed_ file lists it"):
        blocking.load_file("n", tmp_path)
    (tmp_path / "_committed_3").write_text('{"add')
    with pytest.raises(ValueError, match="_committed_3: it does not list"):
        blocking.load_file("n", tmp_path)


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("b.parquet", {"id": IDS, "y": X}, 'b.parquet: it lacks the column "x" of a.parquet'),
        ("b.parquet", {"id": TOKENS, "x": X}, '"id" is string, but in a.parquet it is int64'),
        ("b.parquet", {"id": IDS, "x": vectors()}, '"x" is list of float32, but in a.parquet'),
        ("b.parquet", {"id": IDS, "x": X, "y": X}, 'it has "y", which a.parquet lacks'),
        ("b.parquet", {"id": [1, None], "x": X[:2]}, "b.parquet: row 1 "),
        ("b.csv", None, "b.csv: it is not Parquet"),
        ("_delta_log", None, "Delta table"),
        ("_temporary", None, "has not finished"),
    ],
)
def test_a_folder_needs_parts_that_are_alike(blocking, tmp_path, name, table, message):
    write(tmp_path / "a.parquet", {"id": IDS, "x": X})
    write(tmp_path / name, table) if table else (tmp_path / name).write_text("id,x\n")
    with pytest.raises(ValueError, match=message):
        blocking.load_file("m", tmp_path)
    assert blocking.list_maps() == []


def test_a_damaged_file_is_refused_or_read_rightly(blocking, tmp_path):
    path = write(tmp_path / "t.parquet", {"id": IDS, "v": vectors()}, write_page_checksum=True)
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for place in random.integers(len(whole), size=150):
        rest = bytes([whole[place] ^ 1 << random.integers(8)]) + whole[place + 1 :]
        path.write_bytes(whole[:place] + (rest if place % 5 else b""))
        try:
            blocking.load_file("m", path, quiet=True)
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            assert blocking.open_map("m").export().values.size == ROWS.size
            blocking.delete_map("m")
    assert 30 < refused < 150


@pytest.mark.parametrize(
    ("rows", "encoding"),
    [([[1, 2, 3]] * 40, "DELTA_BINARY_PACKED"), ([TOKENS] * 40, "DELTA_LENGTH_BYTE_ARRAY")],
)
def test_a_page_with_too_few_values_is_refused(blocking, tmp_path, rows, encoding):
    options = {"use_dictionary": False, "column_encoding": {"v.list.element": encoding}}
    path = write(tmp_path / "t.parquet", {"v": rows}, compression="none", **options)
    # The encoding's header has a block's size, its four parts, and the count of 120 values.
    damaged, count = re.subn(rb"(\x80[\x01\x02]\x04)\x78", b"\\1\x04", path.read_bytes())
    assert count == 1
    path.write_bytes(damaged)
    with pytest.raises(ValueError, match="fewer values than its levels"):
        blocking.load_file("m", path)


def test_bombs_are_refused(address, tmp_path):
    def refusal(table, **options):
        path = write(tmp_path / "t.parquet", table, compression="zstd", **options)
        return command(address, "map", "load", "m", path, "--dry-run", status=1)

    zeros = np.zeros(17_000_000, np.int64)
    whole = {"row_group_size": len(zeros), "max_rows_per_page": len(zeros)}
    assert "the limit is 1000 times" in refusal({"id": zeros, "n": zeros}, **whole)
    # The footer does not show that each of these rows takes 1 MB.
    text = pa.DictionaryArray.from_arrays(zeros[:100_000], ["x" * 1_000_000])
    copies = {"n": zeros[:100_000], "k": text}
    assert "the limit is 1000 times" in refusal(copies, store_schema=False)
    assert "a row takes" in refusal({"v": pa.ListArray.from_arrays([0, len(zeros)], zeros)})
    one_long = pa.ListArray.from_arrays([0, len(zeros) - 2, len(zeros) - 1, len(zeros)], zeros)
    assert 'row 0 (counting from 0) of the column "v" takes more' in refusal({"v": one_long})


@pytest.mark.parametrize("seed", range(12))
def test_any_layout_of_pages_gives_the_same_rows(blocking, tmp_path, seed):
    random = np.random.default_rng(seed)
    count = int(random.integers(1, 3000))
    shape = tuple(random.integers(1, 12, random.integers(0, 4)))
    values = random.integers(0, 100, (count, *shape)).astype(["i1", "u8", "f4", "O"][seed % 4])
    if values.dtype == object:
        values *= b"ab"
    # Long enough that the keys fill a batch before the values do.
    keys = words(*(str(n) + "x" * 9000 * (n % 3 // 2) for n in range(count)))
    column = pa.array(values.ravel())
    for size in reversed(shape):
        column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size), column)
    path = write(
        tmp_path / "t.parquet",
        {"key": pa.array(keys), "value": column},
        row_group_size=int(random.integers(1, 4000)),
        data_page_size=int(random.integers(100, 50_000)),
        data_page_version=random.choice(["1.0", "2.0"]),
        use_dictionary=bool(random.integers(2)),
    )
    blocking.load_file("m", path)
    assert_holds(blocking, keys, values)


def test_a_replacement_takes_the_maps_types_and_encoding(client, tmp_path):
    path = write(tmp_path / "t.parquet", {"id": NUMBERS, "v": vectors(np.ones((3, 2)))})
    first = client.load_file("m", path, key_type="int32", encoding="half")
    with pytest.raises(tensorops.MapExistsError, match="give replace=True"):
        client.load_file("m", path)
    second = client.load_file("m", path, replace=True, expected_map_id=first.map_id)
    assert second.spec == first.spec == MapSpec(TensorSpec(np.int32), TensorSpec(np.float32, [2]))
    assert second.options.encoding == "half"
    with pytest.raises(tensorops.MapIdMismatchError):
        client.load_file("m", path, replace=True, expected_map_id=first.map_id)
    write(path, {"id": NUMBERS[:0], "v": pa.array([], pa.list_(pa.float64()))})
    assert client.load_file("m", path, replace=True, allow_empty=True).spec == first.spec


@pytest.mark.parametrize(
    ("keys", "values"),
    [
        (IDS, ROWS),
        (IDS.astype(np.uint64) * 2, CUBES),
        (words(*TOKENS), ROWS.astype(ml_dtypes.bfloat16)),
        (np.array([b"a", b"\xff\0", b""], object), ROWS.astype(np.float16)),
        (X, words("a", "é", "=1")[:, None]),
        (CUBES[:, 0], np.array([True, False, True])),
        (IDS[:0], ROWS[:0]),
    ],
)
def test_an_export_loads_back_the_same(client, tmp_path, keys, values):
    spec = MapSpec(*(TensorSpec(array.dtype, array.shape[1:]) for array in (keys, values)))
    client.load_map("source", keys, values, spec=spec)
    assert client.export_parquet("source", tmp_path / "t.parquet").size == len(keys)
    assert client.load_file("m", tmp_path / "t.parquet").spec == spec
    assert_holds(client, keys, values)
    assert os.listdir(tmp_path) == ["t.parquet"]


def test_pandas_reads_an_export_and_a_failed_one_leaves_the_file(blocking, tmp_path):
    path = tmp_path / "t.parquet"
    blocking.load_map("m", ["é"], [[0.5, 1.5]])
    blocking.export_parquet("m", path)
    blocking.load_map("complex", [1], [1j])
    blocking.empty_tensor_map("untyped")
    for name, message in [("complex", "cannot hold"), ("untyped", "typed map"), ("none", "no map")]:
        with pytest.raises((ValueError, tensorops.MapAbsentError), match=message):
            blocking.export_parquet(name, path)
    frame = pd.read_parquet(path)
    assert (frame.key.tolist(), frame.value[0].tolist()) == (["é"], [0.5, 1.5])
    assert os.listdir(tmp_path) == ["t.parquet"]


def test_only_a_side_with_other_bytes_is_exported_as_binary(blocking, tmp_path):
    texts, other = ["é", "a"], [b"a", b"\xff"]
    for keys, values in [(texts, other), (other, texts), (other, other)]:
        blocking.load_map("m", keys, values, replace=True)
        blocking.export_parquet("m", tmp_path / "t.parquet")
        rows = pq.read_table(tmp_path / "t.parquet").to_pydict()
        assert dict(zip(*rows.values(), strict=True)) == dict(zip(keys, values, strict=True))


def test_an_export_describes_the_map_that_it_wrote(blocking, tmp_path):
    info = blocking.load_map("m", IDS, ROWS, position=2**63 + 1, encoding="half", time_to_live=90)
    assert blocking.export_parquet("m", tmp_path / "t.parquet") == info


def test_the_module_is_the_command(address, tmp_path):
    path = write(tmp_path / "t.parquet", {"id": [1, 7, 1], "v": vectors()})
    arguments = [sys.executable, "-m", "tensorops", "map", "load", "m", path, "-a", address]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert done.stdout == (
        "Loaded m: 2 entries, int64 -> float32[2]\n"
        "1 row repeated a key; the last of each was kept.\n"
    )
    assert done.stderr.splitlines() == [
        f"Reading {path} as Parquet",
        '  key:   int64, from column "id"',
        '  value: float32[2], from column "v"',
    ]


def test_importing_the_module_runs_no_command():
    script = "import tensorops.__main__; print('still here')"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "still here\n"


def test_the_commands_options(address, blocking, tmp_path):
    path = write(tmp_path / "t.parquet", {"a": TOKENS, "b\x1b": IDS, "v": vectors()})
    error = command(address, "map", "load", "m", path, status=1)
    assert error.startswith(f"tensorops: {path}: ") and "\x1b" not in error
    assert error.endswith("choose with --value-columns or --key-columns\n")

    load = [address, "map", "load", "m", path, "--key-columns=a", "--value-columns=3"]
    assert "Would load m: 3 entries, string -> float32[2]" in command(*load, "--dry-run")
    assert blocking.list_maps() == []
    command(*load)
    command(address, "map", "export", "m", "-o", tmp_path / "out.parquet")
    assert sorted(pd.read_parquet(tmp_path / "out.parquet").key) == sorted(TOKENS)
    command(address, "map", "load", "n", "--values", path, "--value-columns=v")
    assert_holds(blocking, NUMBERS, ROWS, "n")


def test_a_dry_run_finds_what_a_load_would(address, blocking, tmp_path):
    path = write(tmp_path / "t.parquet", {"id": IDS, "x": X}, row_group_size=1)
    dry_run = [address, "map", "load", "m", path, "--dry-run", "--replace"]
    command(*dry_run)
    blocking.load_map("m", np.int32([1]), X[:1])
    assert "row 2 (counting from 0)" in command(*dry_run, status=1)


def test_attributes_that_are_not_json_do_not_hide_the_index(blocking, tmp_path):
    frame = pd.DataFrame({"n": NUMBERS}, pd.Index(IDS, name="item"))
    frame.attrs["mean"] = np.nan
    blocking.load_file("m", write(tmp_path / "t.parquet", frame))
    assert_holds(blocking, IDS, NUMBERS)


def test_other_formats_are_read_as_by_the_command(client, tmp_path, monkeypatch):
    path = tmp_path / "t.csv"
    path.write_text("1,a,0.5\n2,b,1.5\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    if not IS_WHEEL:
        with pytest.raises(FileNotFoundError, match=f"tensorops map load --replace -- m {path}"):
            client.load_file("m", path, replace=True)
        monkeypatch.setenv("PATH", str(ROOT / "build/bin"))
    monkeypatch.setenv("TENSOROPS_TLS", "1")
    options = {"key_columns": [2], "value_type": np.float16, "command_options": ["--no-header"]}
    assert client.load_file("m", path, value_columns=3, **options).size == 2
    assert_holds(client, words("a", "b"), np.float16([0.5, 1.5]))
    with pytest.raises(tensorops.InvalidArgumentError, match=r"t.csv.*column"):
        client.load_file("n", path, value_columns=9, **options)


def test_an_export_of_the_first_release_keeps_its_types(blocking):
    blocking.load_file("m", ROOT / "tests/python/export_0.1.parquet")
    assert_holds(blocking, X.astype(np.float16), ROWS.astype(ml_dtypes.bfloat16))
