"""Tables of features from CSV, JSON Lines and Parquet, as their tools write them."""

import gzip
import json
import os

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorops
from harness import ROOT, command, real_server
from ranking import FILMS, PAD, assert_films, film_pipeline

FLAGS = "--key", "film", "--pad", "tags=3,0", "--pad", "cast=2,"
FRAME = pd.DataFrame(FILMS)
CSV = FRAME.to_csv(index=False)
LINES = FRAME.to_json(orient="records", lines=True, force_ascii=False)


@pytest.fixture
def address(monkeypatch):
    monkeypatch.setenv("PATH", f"{ROOT / 'build/bin'}{os.pathsep}{os.environ['PATH']}")
    with real_server() as address:
        yield address


def with_lists(write):
    return FRAME.assign(tags=FRAME.tags.map(write), cast=FRAME.cast.map(write))


TEXTS = {
    "pandas.csv": CSV.encode(),
    "index.csv": FRAME.to_csv().encode(),
    "excel.csv": FRAME.to_csv(index=False, sep=";", lineterminator="\r\n").encode("utf-8-sig"),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t").encode(),
    "numpy.csv": with_lists(lambda x: str(np.array(x))).to_csv(index=False).encode(),
    "json.csv": with_lists(json.dumps).to_csv(index=False).encode(),
    "bars.csv": with_lists(lambda x: "|".join(map(str, x)) or "[]").to_csv(index=False).encode(),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "rows.jsonl": LINES.encode(),
    "rows.json": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
}
PARQUET = {
    "pandas": FRAME.to_parquet,
    "index": FRAME.set_index("film").to_parquet,
    "shuffled": FRAME.iloc[[2, 0, 1]].to_parquet,
    "polars": pl.DataFrame(FILMS).write_parquet,
    "partitions": lambda path: pq.write_to_dataset(pa.table(FILMS), path, ["film"]),
}


def assert_loads(client, address, path):
    assert client.load_table("films", path, key="film", pad=PAD, quiet=True).size == 3
    client.publish_pipeline("films", film_pipeline())
    assert_films(client)
    # The table has recorded its padding.
    command(address, "table", "load", "films", path, "--key", "film", "--replace")
    assert_films(client)
    assert "Loaded other: 3 rows by film: int64" in command(
        address, "table", "load", "other", path, *FLAGS
    )


@pytest.mark.parametrize("name", TEXTS)
def test_text_files_give_the_same_table(blocking, address, tmp_path, name):
    (tmp_path / name).write_bytes(TEXTS[name])
    assert_loads(blocking, address, tmp_path / name)


@pytest.mark.parametrize("write", PARQUET.values(), ids=PARQUET)
def test_parquet_gives_the_same_table(blocking, address, tmp_path, write):
    write(tmp_path / "films.parquet")
    assert_loads(blocking, address, tmp_path / "films.parquet")


REFUSED = [
    ("csv", "film,tags\n1,[1]\n2,[1 2 3 4]\n", 'line 3, column "tags" has 4 elements'),
    ("csv", "film,tags,x\n1,[1],5\n2,[1],\n", r'line 3, column 3 \("x"\) has no value'),
    ("csv", "film,tags,x\n1,,5\n", 'line 2, column "tags" has no value'),
    ("csv", 'film,tags\n1,"[1, None]"\n', "without nulls"),
    ("csv", 'film,tags\n1,"a,b"\n', "needs to be a list"),
    ("csv", "film,tags\n1,[1]\n1,[2]\n", "row 1 .* repeats the key"),
    ("csv", "film,tags,x\n1,[1],[1 2]\n2,[1],[1 2 3]\n", 'line 3, column "x" .*--pad'),
    ("csv", "film,tags,x,x\n1,[1],2,3\n", 'several columns are named "x"'),
    ("csv", "id,tags\n1,[1]\n", 'no column "film"; it has "id", "tags"'),
    ("csv", "film,tag\n1,[1]\n", '"tags", which is not a column'),
    ("csv", "film,tags\n", "has no rows"),
    ("jsonl", '{"film":1,"tags":[1]}\n{"film":2}\n', 'line 2, column "tags" has no value'),
    ("jsonl", '{"film":1,"tags":[1],"x":null}\n', 'line 1, column "x".*null'),
    ("jsonl", '{"film":1,"tags":[1]}\n{"film":2,"tags":[],"x":1}\n', 'line 2 has "x"'),
    ("jsonl", '{"film":1,"tags":[1]}\n{"film":2,"ta', "line 2"),
    ("jsonl", '[{"film":1,"tags":[1]}]\n', "line 1 is not an object"),
]


@pytest.mark.parametrize(("suffix", "text", "message"), REFUSED)
def test_a_bad_file_is_refused_with_its_cause(blocking, tmp_path, suffix, text, message):
    (path := tmp_path / f"films.{suffix}").write_text(text)
    with pytest.raises(tensorops.Error, match=message):
        blocking.load_table("films", path, key="film", pad={"tags": (3, 0)}, quiet=True)
    assert blocking.list_maps() == []


def test_the_command_chooses_lists_runs_and_deletes(blocking, address, tmp_path):
    (path := tmp_path / "films.csv").write_text(CSV)
    chosen = "--column", "price", "--column", "title", "--type", "price=float64"
    command(address, "table", "load", "few", path, "--key", "film", *chosen, "--position", "9")
    (listed,) = json.loads(command(address, "table", "list", "--format", "json"))
    assert (listed["size"], listed["position"], listed["key"]) == (3, "9", "film")
    assert listed["columns"] == {"price": "float64", "title": "string"}
    command(address, "table", "delete", "few")
    assert blocking.list_tables() == []

    command(address, "table", "load", "films", path, *FLAGS)
    blocking.publish_pipeline("films", film_pipeline())
    assert "3.25" in command(address, "pipeline", "run", "films", "film=30,10", "--select", "price")
    report = command(address, "load", "--pipeline", "films", "-d", "0.2s", "--json", "-")
    assert json.loads(report)["steps"][0]["checked"] > 0
