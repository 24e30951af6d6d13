"""Tables of features: loading them from frames, changing them, and reading them in pipelines."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorops
from grpc import StatusCode
from harness import assert_same, command, real_server, scrape, server_process
from ranking import FILMS, PAD, assert_films, film_pipeline, read_films
from tensorops import Change, TensorSpec


@pytest.fixture
def address():
    with real_server() as address:
        yield address


@pytest.fixture
def films(blocking):
    blocking.load_table("films", FILMS, key="film", pad=PAD)
    blocking.publish_pipeline("films", film_pipeline())
    return blocking


def reader_of(columns):
    table = pa.table(columns)
    return pa.RecordBatchReader.from_batches(table.schema, table.to_batches(max_chunksize=1))


SOURCES = {
    "dict": dict,
    "pandas": pd.DataFrame,
    "index": lambda columns: pd.DataFrame(columns).set_index("film"),
    "arrow-backed": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "arrays": lambda columns: pa.table(columns).to_pandas(),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "reader": reader_of,
}


@pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)
def test_every_kind_of_frame_gives_the_same_table(client, make):
    info = client.load_table("films", make(FILMS), key="film", pad=PAD)
    assert (info.key, info.size, info.fills) == ("film", 3, {"tags": "0", "cast": ""})
    assert info.columns == {
        "price": TensorSpec(np.float64),
        "title": TensorSpec(str),
        "tags": TensorSpec(np.int64, [3]),
        "cast": TensorSpec(str, [2]),
    }
    assert client.list_tables() == [info] == [client.get_table("films")]
    client.publish_pipeline("films", film_pipeline())
    assert_films(client)


REFUSED = {
    "long list": ({"tags": [[1], [1, 2, 3, 4], []]}, r'row 1 .* "tags" has 4 elements'),
    "null list": ({"tags": [[1], [2], None]}, r'row 2 .* "tags" is null'),
    "null element": (
        {"tags": [[1], [], [2, None]]},
        r'row 2 .* "tags" has an element that is null',
    ),
    "null number": ({"price": [1.0, None, 2.0]}, r'row 1 .* "price" is (null|missing)'),
    "null string": ({"title": ["a", "b", None]}, r'row 2 .* "title" is (null|missing)'),
    "repeated key": ({"film": [5, 6, 5]}, r"row 2 .* repeats the key .*5"),
    "other kind": ({"price": ["a", "b", "c"]}, r'row 0 .* "price" has "a"'),
}


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pa.table, pl.DataFrame])
@pytest.mark.parametrize(("columns", "message"), REFUSED.values(), ids=REFUSED)
def test_a_bad_row_is_named_and_changes_nothing(films, make, columns, message):
    with pytest.raises(ValueError, match=message):
        films.load_table("films", make(FILMS | columns), key="film", replace=True)
    assert_films(films)
    assert len(films.list_maps()) == 4


def test_a_fault_in_a_later_batch_has_its_own_row(blocking):
    keys = [f"key {i}" for i in range(70_000)]
    with pytest.raises(ValueError, match=r"row 70000 .* repeats the key .*key 3\b"):
        blocking.load_table("t", {"k": [*keys, "key 3"], "v": np.arange(70_001)}, key="k")
    with pytest.raises(ValueError, match="row 69999 "):
        blocking.load_table("t", {"k": keys, "v": [1] * 69_999 + [None]}, key="k")
    assert blocking.list_maps() == []


def test_a_reload_keeps_types_and_padding(films):
    before = films.get_table("films")
    whole = FILMS | {"price": [1, 2, 3], "film": np.int32(FILMS["film"])}
    assert films.load_table("films", whole, key="film", replace=True) == before
    assert_same(read_films(films)["price"], np.float32([3, 1]))
    with pytest.raises(tensorops.MapExistsError):
        films.load_table("films", FILMS, key="film")
    with pytest.raises(ValueError, match="allow_empty"):
        films.load_table("films", {name: [] for name in FILMS}, key="film", replace=True)


def test_columns_that_a_version_reads_stay(films):
    fewer = {"key": "film", "columns": ["title", "tags", "cast"], "replace": True, "pad": PAD}
    films.empty_tensor_map("other", tensorops.MapSpec(TensorSpec(np.int64), TensorSpec(str)))
    for reason, change in [
        ("SPEC_CHANGE", lambda: films.load_table("films", FILMS, **fewer)),
        ("MAP_IN_USE", lambda: films.load_table("films", FILMS, **fewer, allow_spec_change=True)),
        ("MAP_IN_USE", lambda: films.delete_table("films")),
        ("MAP_IN_USE", lambda: films.delete_map("films.price")),
        ("MAP_IN_USE", lambda: films.swap_maps([("films.price", "moved")])),
        ("MAP_IN_USE", lambda: films.swap_maps([("films.price", "other")], allow_spec_change=True)),
    ]:
        with pytest.raises(tensorops.Error) as refusal:
            change()
        assert refusal.value.reason == reason
    assert_films(films)
    films.delete_pipeline("films", all_versions=True)
    films.delete_table("films")
    assert [info.name for info in films.list_maps()] == ["other"]


def test_a_table_is_recorded_and_not_inferred_from_names(blocking):
    blocking.load_map("taken", [1], [2])
    blocking.load_map("films.extra", [1], [2])
    blocking.load_table("films", FILMS, key="film", pad=PAD)
    for refused in [
        lambda: blocking.load_table("taken", FILMS, key="film", pad=PAD),
        lambda: blocking.load_map("films", [1], [2]),
        lambda: blocking.load_table(
            "films", FILMS | {"extra": [1, 2, 3]}, key="film", replace=True
        ),
    ]:
        with pytest.raises(tensorops.Error) as refusal:
            refused()
        assert refusal.value.code == StatusCode.ALREADY_EXISTS
    pipeline = tensorops.Pipeline()
    key = pipeline.input("film", np.int64, [-1])
    pipeline.output("x", pipeline.stored_input("extra", np.int64, [-1], table="films", key=key))
    with pytest.raises(tensorops.MapAbsentError, match='"extra", which table "films" lacks'):
        blocking.publish_pipeline("p", pipeline)
    blocking.delete_table("films")
    assert [info.name for info in blocking.list_maps()] == ["films.extra", "taken"]


def test_columns_may_have_any_name(blocking):
    names = ["a b", "a_b", "a/b", "größe", "=1+1", "x" * 500]
    columns = {name: [i] for i, name in enumerate(names)}
    info = blocking.load_table("t", {"the id": ["é"], **columns}, key="the id")
    # Stores hold these names.
    assert (info.maps["a_b"], info.maps["a b"]) == ("t.a_b", "t.a_b-e63f991904833892")
    pipeline = tensorops.Pipeline()
    key = pipeline.input("the id", str, [-1])
    for name in names:
        pipeline.output(name, pipeline.stored_input(name, np.int64, [-1], table="t", key=key))
    outputs = blocking.run_pipeline(pipeline, {"the id": ["é"]}).outputs
    assert {name: x.tolist() for name, x in outputs.items()} == columns


def test_changes_add_update_and_erase_rows(client):
    client.load_table("films", FILMS, key="film", pad=PAD)
    client.publish_pipeline("films", film_pipeline())
    new = {"film": [40], "price": [4], "title": ["Up"], "tags": [[9]], "cast": [[]]}
    client.apply_changes({"films": pd.DataFrame(new)}, position=7)
    client.apply_changes({"films": Change(rows={"film": [10], "price": [0.5]}, erase_keys=[20])})
    client.apply_changes({"films": Change(erase_keys=np.array([30]))})
    rows = read_films(client, [40, 10])
    assert rows["price"].tolist() == [4, 0.5]
    assert rows["tags"].tolist() == [[9, 0, 0], [1, 2, 0]]
    assert {(info.size, info.position) for info in client.list_maps()} == {(2, 7)}


def test_a_change_cannot_leave_a_row_incomplete(films):
    for change in [
        {"film": [10, 99], "price": [1.0, 2.0]},
        Change(rows={"film": [10], "price": [1.0]}, erase_keys=[10]),
    ]:
        with pytest.raises(tensorops.KeyAbsentError, match="needs every column"):
            films.apply_changes({"films": change})
    with pytest.raises(ValueError, match='no column "prize"'):
        films.apply_changes({"films": {"film": [10], "prize": [1.0]}})
    assert_films(films)


def test_only_a_dict_overrides_a_stored_input(films):
    given = {"film": [30, 10], "price": [8.0, 9.0]}
    assert films.run_pipeline("films", given).outputs["price"].tolist() == [8, 9]
    assert films.run_pipeline("films", pd.DataFrame(given)).outputs["price"].tolist() == [3.25, 1.5]


def test_a_frame_does_not_override_what_a_newer_version_stores(films, address):
    older = tensorops.Pipeline()
    older.input("film", np.int64, [-1])
    older.output("price", older.input("price", np.float32, [-1]))
    frame = pd.DataFrame({"film": [10], "price": [9.0]})
    films.publish_pipeline("films", older)
    assert films.run_pipeline("films", frame).outputs["price"].tolist() == [9]
    command(address, "pipeline", "rollback", "films")
    assert films.run_pipeline("films", frame).outputs["price"].tolist() == [1.5]


def test_an_unknown_id_takes_the_default_or_fails_and_is_counted():
    with server_process("--metrics-listen", "127.0.0.1:0") as (address, process):
        with tensorops.Client(address) as client:
            client.load_table("films", FILMS, key="film", pad=PAD)
            defaults = {"price": -1, "title": "?", "tags": [7, 8, 9], "cast": "nobody"}
            rows = client.run_pipeline(film_pipeline(defaults), {"film": [77, 20]}).outputs
            assert {name: x[0].tolist() for name, x in rows.items() if name != "title"} == {
                "price": -1,
                "tags": [7, 8, 9],
                "cast": [b"nobody"] * 2,
            }
            assert rows["title"].tolist() == [b"?", b"Heat, 1995"]
            with pytest.raises(tensorops.KeyAbsentError, match=r'table "films" has no key 88,'):
                client.run_pipeline(film_pipeline(), {"film": [10, 88, 99]})
        metrics = scrape(process)
    counts = [metrics[f'map_{x}_total{{map="films.price"}}'] for x in ("misses", "refused_keys")]
    assert counts == [3, 2]


@pytest.mark.parametrize(
    ("dtype", "shape", "column", "message"),
    [
        (np.int64, [-1], "price", "DT_DOUBLE"),
        (np.float32, [-1], "title", "DT_STRING"),
        (np.int64, [-1, 4], "tags", r"DT_INT64.*\[3\]"),
    ],
)
def test_a_publish_verifies_each_stored_column(films, dtype, shape, column, message):
    pipeline = tensorops.Pipeline()
    key = pipeline.input("film", np.int64, [-1])
    pipeline.output("x", pipeline.stored_input(column, dtype, shape, table="films", key=key))
    with pytest.raises(ValueError, match=f'column "{column}" of table "films" is {message}'):
        films.publish_pipeline("p", pipeline)


def test_one_tables_column_is_anothers_key(films):
    films.load_table("users", {"user": ["ann"], "seen": [[30, 10]], "age": [41]}, key="user")
    pipeline = tensorops.Pipeline()
    user = pipeline.input("user", str, [1, 1], context=True)
    seen = pipeline.stored_input("seen", np.int32, [1, 2], table="users", key=user)
    paid = pipeline.stored_input(
        "paid", np.float32, [1, 2], table="films", column="price", key=seen
    )
    film = pipeline.input("film", np.int32, [-1, 1])
    price = pipeline.stored_input("price", np.float32, [-1, 1], table="films", key=film)
    pipeline.output("joined", pipeline.concat([paid, price]))
    films.publish_pipeline("p", pipeline)
    joined = films.run_pipeline("p", {"user": ["ann"], "film": [20, 10]}).outputs["joined"]
    assert joined.tolist() == [[3.25, 1.5, 2], [3.25, 1.5, 1.5]]
