"""Tables and followed maps in every store: under load, after a restart and through a backup."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import tensorops
from harness import FIXTURES, command, new_store, real_server
from ranking import FILMS, PAD, assert_films, film_pipeline
from tensorops import Change

KEYS = np.arange(200)


@pytest.fixture(params=["memory", "dir", "redis", "mirror"])
def servers(request, tmp_path):
    """A writer's and a reader's, which are two where they can share a store."""
    kind = "redis" if request.param == "mirror" else request.param
    flags = ("--redis-mirror", "*") if request.param == "mirror" else ()
    with ExitStack() as stack:
        store = stack.enter_context(new_store(kind, tmp_path))
        count = 2 if kind == "redis" else 1
        started = [stack.enter_context(real_server("--store", store, *flags)) for _ in range(count)]
        yield [stack.enter_context(tensorops.Client(started[i])) for i in (0, -1)]


def numbered(number):
    return {"id": KEYS, **{name: np.full(len(KEYS), number) for name in "abc"}}


def reader_of_columns():
    pipeline = tensorops.Pipeline()
    key = pipeline.input("id", np.int64, [-1, 1])
    columns = [
        pipeline.stored_input(name, np.int64, [-1, 1], table="t", key=key, default_value=-1)
        for name in "abc"
    ]
    pipeline.output("rows", pipeline.concat(columns))
    return pipeline


@contextmanager
def repeating(*calls):
    stop = threading.Event()

    def repeat(call):
        while not stop.is_set():
            call()

    with ThreadPoolExecutor(len(calls)) as pool:
        running = [pool.submit(repeat, call) for call in calls]
        try:
            yield running
        finally:
            stop.set()
        for each in running:
            each.result()


def test_no_reply_mixes_two_loads_or_changes(servers):
    writer, reader = servers
    writer.load_table("t", numbered(1), key="id", position=1)
    writer.publish_pipeline("p", reader_of_columns())
    reader.get_pipeline("p")
    seen = set()

    def read():
        result = reader.run_pipeline("p", {"id": KEYS})
        (number,) = {*result.outputs["rows"].flat, *result.positions.values()}
        seen.add(number)

    with repeating(read, read) as readers:
        for number in itertools.count(2):
            if number % 3:
                writer.apply_changes({"t": numbered(number)}, position=number)
            else:
                writer.load_table("t", numbered(number), key="id", replace=True, position=number)
            if (number > 30 and len(seen) > 10) or any(each.done() for each in readers):
                break


def test_a_partial_change_never_outlives_an_erase(servers):
    writer, other = servers
    writer.load_table("t", numbered(0), key="id")
    target = [0]

    def update():
        with suppress(tensorops.KeyAbsentError):
            other.apply_changes({"t": {"id": target, "a": [1]}})

    with repeating(update, update):
        for target[0] in KEYS[:100].tolist():
            writer.apply_changes({"t": Change(erase_keys=np.array(target))})
    assert [info.size for info in writer.list_maps()] == [100] * 3


def follower():
    pipeline = tensorops.Pipeline()
    keys = pipeline.input("id", np.int64, [-1])
    pipeline.output("row", pipeline.open_map("rows").batch_lookup(keys).values)
    return pipeline


def row_of(client):
    return client.run_pipeline("follower", {"id": [1]}).outputs["row"].item()


def test_a_followed_map_is_written_replaced_and_swapped(servers):
    client, _ = servers
    client.load_map("live", [1], [10])
    client.publish_pipeline("follower", follower(), follow={"rows": "live"})
    info = client.get_pipeline("follower")
    assert (info.maps, info.followed) == ({}, {"rows": "live"})
    client.open_map("live")[1] = 11
    assert row_of(client) == 11
    client.load_map("live", [1], [12], replace=True)
    assert row_of(client) == 12
    client.load_map("next", [1], [13])
    client.swap_maps([("next", "live")])
    assert row_of(client) == 13
    for change in [
        lambda: client.delete_map("live"),
        lambda: client.load_map("live", [1], [1.5], replace=True, allow_spec_change=True),
    ]:
        with pytest.raises(tensorops.Error, match='follows map "live"') as refusal:
            change()
        assert refusal.value.reason == "MAP_IN_USE"
    with pytest.raises(tensorops.MapAbsentError, match='"gone"'):
        client.publish_pipeline("follower", follower(), follow={"rows": "gone"})
    client.delete_pipeline("follower", all_versions=True)
    client.delete_map("live")


def fill(client):
    client.load_table("films", FILMS, key="film", pad=PAD)
    client.publish_pipeline("films", film_pipeline())
    client.load_map("live", [1], [10])
    client.publish_pipeline("follower", follower(), follow={"rows": "live"})


def assert_filled(client):
    assert_films(client)
    assert client.get_table("films").fills == {"tags": "0", "cast": ""}
    client.load_table("films", FILMS, key="film", replace=True)
    assert_films(client)
    assert row_of(client) == 10
    client.load_map("live", [1], [12], replace=True)
    assert row_of(client) == 12
    with pytest.raises(tensorops.Error, match="follows"):
        client.load_map("live", [1], [1.5], replace=True, allow_spec_change=True)


@pytest.mark.parametrize(("first", "second"), [("dir", "redis"), ("redis", "dir")])
def test_they_outlast_a_restart_and_go_through_a_backup(first, second, tmp_path):
    with new_store(first, tmp_path) as store:
        with real_server("--store", store) as address, tensorops.Client(address) as client:
            fill(client)
        with real_server("--store", store) as address, tensorops.Client(address) as client:
            command(address, "backup", tmp_path / "backup")
            assert_filled(client)
    with (
        new_store(second, tmp_path) as store,
        real_server("--store", store) as address,
        tensorops.Client(address) as client,
    ):
        client.load_table("films", {"film": [1], "other": [2]}, key="film")
        assert "already a table" in command(address, "restore", tmp_path / "backup", status=1)
        command(address, "restore", tmp_path / "backup", "--replace")
        assert_filled(client)
        assert len(client.list_maps()) == 5


@pytest.mark.parametrize("kind", ["dir", "redis", "backup"])
def test_the_first_stored_tables_still_open(kind, tmp_path):
    """The fixtures stand for users' stores, and must never be regenerated."""
    shutil.copytree(FIXTURES / "format-3-tables", tmp_path / "maps")
    shutil.copy(FIXTURES / "redis-layout-3-tables.rdb", tmp_path / "appendonly.aof")
    with (
        new_store("memory" if kind == "backup" else kind, tmp_path) as store,
        real_server("--store", store) as address,
        tensorops.Client(address) as client,
    ):
        if kind == "backup":
            command(address, "restore", Path(__file__).parent / "backup_tables")
        assert_filled(client)
