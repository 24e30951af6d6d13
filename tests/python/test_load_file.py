"""What `load_file` and `tensorops map load` do with a file, beyond reading its rows."""

import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import assert_same, command

IDS = np.arange(2)
ROWS = np.float32([[0.5, 1.5], [2.5, 3.5]])

pytestmark = pytest.mark.usefixtures("command_on_path")


@pytest.mark.parametrize(("chosen", "expected"), [(None, 41), (0, 0), (7, 7)])
def test_an_export_loads_at_its_position(address, blocking, tmp_path, chosen, expected):
    blocking.load_map("m", IDS, ROWS, position=41)
    command(address, "map", "export", "m", "-o", path := tmp_path / "m.pb")
    assert blocking.load_file("copy", path, position=chosen).position == expected
    options = [] if chosen is None else [f"--position={chosen}"]
    command(address, "map", "load", "m", path, "--replace", *options)
    assert blocking.get_map("m").position == expected


def test_a_cut_export_replaces_nothing(address, blocking, tmp_path):
    before = blocking.load_map("m", [1], [1.25])
    (path := tmp_path / "m.csv").write_text(
        command(address, "map", "export", "m", "-f", "csv")[:-2]
    )
    assert "cut short" in command(address, "map", "load", "m", path, "--replace", status=1)
    assert blocking.list_maps() == [before]


def test_spaces_in_keys_are_kept_when_asked(address, blocking, tmp_path):
    (path := tmp_path / "m.csv").write_text('the,0\n the,1\n",",2\n')
    assert "--keep-spaces" in command(address, "map", "load", "m", path, status=1)
    command(address, "map", "load", "m", path, "--keep-spaces")
    assert_same(blocking.open_map("m").batch_lookup(["the", " the", ","]).values, np.arange(3))


@pytest.mark.parametrize(
    ("name", "kept", "row"), [("m.vec", "first", 0), ("m.csv", "last", 1), ("m.parquet", "last", 1)]
)
def test_repeated_keys_are_reported(blocking, tmp_path, capsys, name, kept, row):
    (tmp_path / "m.vec").write_text("2 2\na 0.5 1.5\na 2.5 3.5\n")
    (tmp_path / "m.csv").write_text("a,0.5,1.5\na,2.5,3.5\n")
    pq.write_table(pa.table({"k": ["a", "a"], "v": list(ROWS)}), tmp_path / "m.parquet")
    blocking.load_file("m", tmp_path / name)
    assert f"1 row repeated a key; the {kept} of each was kept" in capsys.readouterr().err
    assert_same(blocking.open_map("m")["a"], ROWS[row])


@pytest.mark.parametrize("name", ["", "model.safetensors.index.json"])
def test_a_sharded_model_gives_the_named_tensor(address, blocking, tmp_path, name):
    blocking.load_map("m", IDS[:1], ROWS[:1])
    command(address, "map", "export", "m", "-o", tmp_path / "1.safetensors")
    index = {"weight_map": {"values": "1.safetensors", "head": "2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    blocking.load_file("a", tmp_path / name, value_columns="values")
    command(address, "map", "load", "b", "--values", tmp_path / name, "--value-columns=values")
    for loaded in "ab":
        assert_same(blocking.open_map(loaded)[0], ROWS[0])


def test_a_large_deflated_archive_loads_whole_or_not_at_all(blocking, tmp_path):
    random = np.random.default_rng(0)
    ids, rows = random.permutation(600_000), random.integers(4, size=(600_000, 4), dtype=np.int32)
    np.savez_compressed(path := tmp_path / "m.npz", ids=ids, rows=rows)
    blocking.load_file("m", path)
    assert_same(blocking.open_map("m").batch_lookup(ids).values, rows)

    with zipfile.ZipFile(path) as archive:
        checksum = archive.getinfo("rows.npy").CRC.to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(checksum, bytes(4)))
    with pytest.raises(ValueError, match="damaged"):
        blocking.load_file("n", path)
    assert [info.name for info in blocking.list_maps()] == ["m"]
