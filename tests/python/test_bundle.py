"""Bundles, saved and published. tests/frameworks has the tests of the converters."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorops
from harness import ROOT, assert_same, real_server
from tensorops import Bundle
from tensorops._pipelines import _bundle, _publish_bundle
from tensorops._pipelines._bundle import Table
from tensorops.convert import _plan

# What `make_bundle().save` wrote in format 1. It stands for users' folders, so it never changes.
SAVED = Path(__file__).with_name("bundle_format_1")
WORDS = np.array([[b"a\0", b"\xff"], [b"?", b"a\0"]], object)
BATCH = {"page title": WORDS}
SUMS = np.array([[8, 10], [4, 6]], np.float32)


def make_bundle(bias=0.0, expected=None):
    """Tokens go through a vocabulary, and are summed from a table of 8-bit rows."""
    plan = _plan.Plan()
    words = plan.input("page title", (-1, 2), WORDS)
    vocabulary = Table(np.array([1, 2]), np.array([b"a\0", b"\xff"], object))
    ids = _plan.lookup(vocabulary, words, default_value=np.array(0))
    plan.accept("Words", ids, ids.dtype, WORDS.shape)
    tails = np.array([[1, bias]] * 3, np.float32).view(np.uint8)
    rows = np.hstack([np.array([[1, 2], [3, 4], [5, 6]], np.uint8), tails])
    sums = _plan.lookup(Table(rows, encoding="int8", width=2), ids, combiner="sum")
    plan.accept("tower/rows", sums, SUMS.dtype, SUMS.shape)
    plan.moved("tower/rows", "Embedding")
    plan.output("sums", sums, SUMS + np.float32(2 * bias) if expected is None else expected)
    return plan.bundle(head=None)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def address():
    with real_server() as address:
        yield address


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAVED, tmp_path / "bundle")


@pytest.fixture
def staged(monkeypatch):
    """The ids of the maps that publishes have uploaded."""
    ids, stage = [], _publish_bundle._stage

    async def record(client, table):
        ids.append(await stage(client, table))
        return ids[-1]

    monkeypatch.setattr(_publish_bundle, "_stage", record)
    return ids


def test_a_saved_bundle_is_published_with_no_framework(client):
    assert client.publish("rank", SAVED) == 1
    assert_same(client.run_pipeline("rank", BATCH).outputs["sums"], SUMS)
    hashes = {hashlib.sha256(data).hexdigest() for data in contents(SAVED / "maps").values()}
    assert {info.digest for info in client.list_maps()} == {f"sha256:{each}" for each in hashes}
    assert "tower/rows (Embedding)" in str(Bundle.load(SAVED))


def test_a_last_axis_of_one_may_be_left_out_in_call_after_call(client):
    plan, ids = _plan.Plan(), np.array([[1], [2]])
    for name, example in {"ids": ids, "words": WORDS[:, :1]}.items():
        plan.output(name, plan.input(name, (-1, 1), example), example)
    plan.output("one", _plan.cast(plan.input("n", (-1,), ids[:, 0]), np.int32), np.int32([1, 2]))
    client.publish("rank", plan.bundle(head=None))
    for _ in range(2):
        batch = {"ids": ids[:, 0], "words": WORDS[:, 0], "n": ids}
        outputs = client.run_pipeline("rank", batch).outputs
        assert_same(outputs["ids"], ids)
        assert_same(outputs["words"], WORDS[:, :1])
        assert_same(outputs["one"], np.int32([1, 2]))


def test_the_command_publishes_it_too(blocking, address):
    command = [ROOT / "build/bin/tensorops", "--address", address, "pipeline", "publish", "rank"]
    subprocess.run([*command, SAVED], check=True, capture_output=True)
    assert_same(blocking.run_pipeline("rank", BATCH).outputs["sums"], SUMS)
    blocking.publish("rank", make_bundle())
    infos = blocking.list_maps()
    assert (len(infos), len({info.digest for info in infos})) == (4, 2)


def test_saving_is_repeatable_and_tables_keep_their_digests(tmp_path):
    make_bundle().save(tmp_path / "first")
    Bundle.load(tmp_path / "first").save(tmp_path / "second")
    Bundle.load(tmp_path / "second").save(tmp_path / "second")
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert contents(tmp_path / "first/maps") == contents(SAVED / "maps")


def test_only_changed_tables_are_sent(client, staged):
    client.publish("rank", make_bundle())
    assert client.publish("rank", make_bundle(bias=0.5), activate=False) == 2
    first, second = (client.get_pipeline("rank", version).maps for version in (1, 2))
    assert staged == [first["words"], first["tower_rows"], second["tower_rows"]]
    assert len(client.list_maps()) == 4
    assert_same(client.run_pipeline("rank", BATCH).outputs["sums"], SUMS)
    assert_same(client.run_pipeline("rank", BATCH, version=2).outputs["sums"], SUMS + 1)


def test_a_table_that_was_written_to_is_not_reused(blocking):
    blocking.publish("rank", make_bundle())
    blocking.open_map("rank.1.words")[b"?"] = 2
    blocking.publish("rank", make_bundle())
    assert_same(blocking.run_pipeline("rank", BATCH).outputs["sums"], SUMS)


def test_a_table_that_is_pruned_meanwhile_is_sent_after_all(blocking, monkeypatch):
    blocking.publish("other", make_bundle())
    list_maps = tensorops.AsyncClient.list_maps

    async def list_and_prune(client):
        maps = await list_maps(client)
        await client.delete_pipeline("other", all_versions=True)
        return maps

    monkeypatch.setattr(tensorops.AsyncClient, "list_maps", list_and_prune)
    blocking.publish("rank", make_bundle(bias=0.5))
    assert_same(blocking.run_pipeline("rank", BATCH).outputs["sums"], SUMS + 1)


def test_a_failed_check_or_upload_leaves_nothing(folder, staged):
    loaded = Bundle.load(folder)
    path = folder / "maps/words.pb"
    path.write_bytes(path.read_bytes().replace(b"a\0", b"b\0"))
    with real_server() as address, tensorops.Client(address) as client:
        with pytest.raises(tensorops.Error, match="sums"):
            client.publish("rank", make_bundle(expected=-SUMS))
        with pytest.raises(ValueError, match=r"words\.pb is not the file"):
            client.publish("rank", loaded)
        assert not client.list_maps() and not client.list_pipelines() and len(staged) == 3
        for map_id in staged:
            maps = {"words": map_id, "tower_rows": map_id}
            with pytest.raises(tensorops.MapAbsentError):
                client.publish_pipeline("rank", loaded.pipeline, maps=maps)


def test_large_and_equal_tables(blocking, tmp_path, staged):
    tokens = np.array([b"%d" % i * (1 + 3000 * (i % 100 == 0)) for i in range(40_000)], object)
    plan = _plan.Plan()
    keys = plan.input("keys", (-1,), tokens[::999])
    for name in ("a", "A"):
        table = Table(np.arange(len(tokens)), tokens)
        plan.accept(name, ids := _plan.lookup(table, keys), ids.dtype, [1])
        plan.output(name, ids, np.arange(0, len(tokens), 999))
    assert max(map(len, table.parts())) < 1 << 20 < sum(map(len, table.parts()))
    plan.bundle(head=None).save(tmp_path)
    blocking.publish("rank", tmp_path)
    assert [info.size for info in blocking.list_maps()] == [len(tokens)] * 2
    assert len(staged) == 1


@pytest.mark.parametrize("name", ["bundle.pb", "maps/words.pb"])
def test_a_file_that_is_cut_anywhere_is_refused(folder, name):
    whole = (folder / name).read_bytes()
    for size in range(len(whole)):
        (folder / name).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=name):
            Bundle.load(folder)
    (folder / name).unlink()
    with pytest.raises(ValueError, match=name):
        Bundle.load(folder)


def test_a_later_format_or_a_stray_name_is_refused(folder):
    whole = (folder / "bundle.pb").read_bytes()
    for data, message in [
        (whole + b"\x08\x02", "has format 2"),
        (whole.replace(b"words", b"../up"), "no map's name"),
    ]:
        (folder / "bundle.pb").write_bytes(data)
        with pytest.raises(ValueError, match=message):
            Bundle.load(folder)


def test_a_save_that_fails_keeps_the_older_bundle(folder, monkeypatch):
    def full_disk(_):
        yield b"some"
        raise OSError("no space left")

    monkeypatch.setattr(Bundle, "_manifest", full_disk)
    with pytest.raises(OSError, match="no space"):
        make_bundle(bias=1).save(folder)
    assert contents(folder) == contents(SAVED)


def test_a_save_replaces_a_bundle_and_nothing_else(folder):
    (folder / "head.keras").write_bytes(b"mine")
    plan = _plan.Plan()
    plan.output("y", _plan.cast(plan.input("x", (1,), np.array([1])), bool), np.array([True]))
    plan.bundle(head=None).save(folder)
    assert contents(folder).keys() == {"account.txt", "bundle.pb", "head.keras"}


def test_no_framework_is_imported_until_it_is_needed():
    program = "import sys, tensorops.convert; print({'keras', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_checks_may_have_typed_fields(folder, client):
    manifest = _bundle._read_manifest(folder)
    sums = manifest.checks[0].outputs["sums"]
    sums.ClearField("tensor_content")
    sums.float_val.extend(SUMS.ravel().tolist())
    (folder / "bundle.pb").write_bytes(manifest.SerializeToString())
    assert client.publish("rank", folder) == 1

    del sums.float_val[0]
    (folder / "bundle.pb").write_bytes(manifest.SerializeToString())
    with pytest.raises(ValueError, match=r"bundle\.pb has a malformed check"):
        Bundle.load(folder)
