"""`tensorops backup` and `tensorops restore`, against real servers with each kind of store."""

import hashlib
import itertools
import random
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorops
from harness import ROOT, command, new_store, scripted_server, wait_until
from tensorops._contract import message_class
from test_expiry import load_aged
from test_published_server import IDS, SPEC, TABLES, lookups, publish, rows, server
from test_published_server import whole_version as version_of_rank

FIXTURE = Path(__file__).with_name("backup_format_1")
KINDS = ["memory", "dir", "redis"]
PART = message_class("tensorops.v1.BackupResponse")
RESTORE = message_class("tensorops.v1.RestoreRequest")
WORDS = {b"": b"\xff\x00", b"apple": b"pomme"}
VECTORS = np.arange(200, dtype=np.float32).reshape(50, 4) / 7


@contextmanager
def serving(store, *flags):
    with server(store, *flags) as served, tensorops.Client(served.address) as client:
        yield served, client


@contextmanager
def fresh(kind, directory, *flags):
    directory.mkdir()
    with new_store(kind, directory) as store, serving(store, *flags) as (served, client):
        yield served, client


def fill(client):
    """One of everything that a backup holds. The fixture is a backup of this."""
    client.load_map("..", list(WORDS), list(WORDS.values()))
    client.load_map("int4", IDS, VECTORS, encoding="int4", position=2**64 - 1)
    client.load_map("aging", IDS, VECTORS, encoding="half", time_to_live=timedelta(days=36_000))
    client.empty_tensor_map("empty", SPEC)
    client.empty_tensor_map("untyped")
    client.open_map("untyped").update({7: [1.5, 2.5], "key": "text"})
    client.load_map("shared", IDS, rows(9))
    client.apply_changes({"shared": tensorops.Change(erase_keys=IDS[-1:])}, position=12)
    for version in 1, 2, 4, 6:
        publish(client, version)
    client.activate_pipeline("rank", 2)
    for version in 1, 6:
        client.delete_pipeline("rank", version)
    client.publish_pipeline("idle", lookups(["shared", "int4"]), activate=False)
    client.publish_pipeline("gone", lookups(["shared"]), version=3)
    client.delete_pipeline("gone", all_versions=True)


def state(client):
    """All that callers can see, but for the ids and the creation times of maps."""
    infos = client.list_maps()
    names = {info.map_id: info.name for info in infos}
    maps = {}
    for info in infos:
        items = client.open_map(info.name).items()
        entries = sorted((repr(key), np.asarray(value).tolist()) for key, value in items)
        maps[info.name] = info.spec, info.options, info.digest, info.position, entries
    versions = {}
    for name in client.list_pipelines():
        for number in client.get_pipeline(name).versions:
            one = client.get_pipeline(name, number)
            bound = {alias: names[map_id] for alias, map_id in one.maps.items()}
            versions[name, number] = one.active_version, bound, list(one.pipeline.inputs)
    return maps, versions


def assert_pipelines_live_on(client):
    assert (version_of_rank(client), version_of_rank(client, 4)) == (2, 4)
    idle = client.run_pipeline("idle", {"the ids": [0]}, version=1)
    assert idle.outputs["shared"].tolist() == [[9] * 4]
    assert idle.positions == {"shared": 12, "int4": 2**64 - 1}
    assert client.publish_pipeline("gone", lookups(["shared"])) == 4
    assert client.publish_pipeline("rank", lookups(["shared"])) == 7
    for name in "rank", "idle", "gone":
        client.delete_pipeline(name, all_versions=True)
    left = [info.name for info in client.list_maps()]
    assert left == ["..", "aging", "empty", "int4", "shared", "untyped"]


@pytest.fixture(scope="module")
def filled_state():
    with serving("memory") as (_, client):
        fill(client)
        return state(client)


@pytest.mark.parametrize(("source", "target"), [*itertools.pairwise([*KINDS, KINDS[0]])])
def test_everything_comes_back_in_another_kind_of_store(source, target, filled_state, tmp_path):
    folder, summary = tmp_path / "new/backup", "12 maps with 453 entries, and 2 pipelines\n"
    with fresh(source, tmp_path / "source") as (served, client):
        fill(client)
        assert command(served.address, "backup", folder) == "Backed up " + summary
    with new_store(target, tmp_path) as store:
        with serving(store) as (served, client):
            assert command(served.address, "restore", folder) == "Restored " + summary
            assert state(client) == filled_state
            wait_until(lambda: served.metric('calls_total{method="Restore",status="OK"}') == 1)
            if target == "memory":
                return assert_pipelines_live_on(client)
        with serving(store) as (_, client):
            assert state(client) == filled_state
            assert_pipelines_live_on(client)


def test_a_backup_in_format_1_restores(filled_state):
    with serving("memory") as (served, client):
        command(served.address, "restore", FIXTURE)
        assert state(client) == filled_state
        assert_pipelines_live_on(client)


def test_one_map_loads_from_its_file(address, blocking):
    lines = map(str.split, (FIXTURE / "MANIFEST").read_text().splitlines())
    (file,) = (words[2] for words in lines if words[3:] == [".."])
    command(address, "map", "load", "words", FIXTURE / file)
    assert dict(blocking.open_map("words").items()) == WORDS


def test_an_empty_store_has_a_backup(tmp_path):
    with serving("memory") as (served, _):
        command(served.address, "backup", tmp_path)
        assert "0 maps with 0 entries" in command(served.address, "restore", tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_a_restore_overwrites_only_when_told_to(kind, filled_state, tmp_path):
    with fresh(kind, tmp_path / "store") as (served, client):

        def refusal(*flags):
            before = state(client)
            message = command(served.address, "restore", FIXTURE, *flags, status=1)
            assert state(client) == before
            return message

        client.load_map("mine", IDS, rows(1))
        client.load_map("int4", ["of another type"], [1])
        assert 'already a map named "int4"' in refusal()
        client.publish_pipeline("mine", lookups(["int4"]))
        assert 'pipeline "mine" is bound to map "int4"' in refusal("--replace")
        client.delete_pipeline("mine", all_versions=True)
        publish(client, 2)
        publish(client, 9)
        assert 'already a pipeline named "rank"' in refusal()

        for _ in range(2):
            command(served.address, "restore", FIXTURE, "--replace")
            maps, versions = state(client)
            assert len(maps.pop("mine")[-1]) == len(IDS)
            assert (maps, versions) == filled_state
        assert client.publish_pipeline("rank", lookups(["mine"])) == 10


def test_a_restore_that_cannot_fit_leaves_nothing(large_backup, tmp_path):
    (tmp_path / "pipelines").mkdir()
    lookups().save(tmp_path / "pipelines/rank.json")
    for flags, folder, cause in [
        (["--max-maps", "5"], FIXTURE, "--max-maps"),
        (["--pipelines", tmp_path / "pipelines"], FIXTURE, "a file of --pipelines"),
        (["--max-map-bytes", "12000000"], large_backup, "--max-map-bytes"),
    ]:
        with serving("memory", *flags) as (served, client):
            assert cause in command(served.address, "restore", folder, status=1)
            assert client.list_maps() == []
            wait_until(lambda served=served: served.metric("store_bytes") == 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_backup_amid_changes_is_of_one_position(kind, tmp_path):
    keys, done = np.arange(3000), threading.Event()

    def change(client):
        for position in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
            values = np.full((len(keys), 4), position, np.float32)
            client.apply_changes(dict.fromkeys(TABLES, (keys, values)), position=position)

    with fresh(kind, tmp_path / "source") as (served, client), ThreadPoolExecutor() as pool:
        for table in TABLES:
            client.empty_tensor_map(table, SPEC)
        writer = pool.submit(change, client)
        try:
            for i in range(4):
                before = client.get_map("users").position
                wait_until(lambda before=before: client.get_map("users").position > before)
                command(served.address, "backup", tmp_path / str(i))
        finally:
            done.set()
        writer.result()
    positions = []
    with serving("memory") as (served, client):
        for i in range(4):
            command(served.address, "restore", tmp_path / str(i), "--replace")
            result = client.run_pipeline(lookups(), {"the ids": keys})
            seen = np.unique([*result.outputs.values()]).tolist()
            assert [result.positions[table] for table in TABLES] == seen * 3
            positions += seen
    assert positions == sorted(set(positions))


@pytest.mark.parametrize("kind", KINDS)
def test_rows_expire_on_time_across_a_backup(kind, tmp_path):
    with fresh(kind, tmp_path / "store") as (served, client):
        load_aged(client, "recent", [0, 3599, 7200])
        command(served.address, "backup", tmp_path / "backup")
        wait_until(lambda: 1 not in client.open_map("recent"))
        client.delete_map("recent")
        command(served.address, "restore", tmp_path / "backup")
        recent = client.open_map("recent")
        assert recent.batch_lookup([0, 1, 2], default_value=0).found.tolist() == [1, 0, 0]
        assert list(recent) == [0]


def test_any_damage_to_any_file_is_refused_by_name_before_a_server_is_asked(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "backup")
    nobody, draw = f"unix:{tmp_path}/nobody", random.Random(15)
    assert "Would restore 12 maps" in command(nobody, "restore", folder, "--dry-run")
    for file in sorted(folder.iterdir()):
        whole = file.read_bytes()
        flipped = bytearray(whole)
        flipped[draw.randrange(len(whole))] ^= 1 << draw.randrange(8)
        cuts = [0, draw.randrange(len(whole)), whole.rfind(b"\n", 0, -1) + 1]
        for damaged in None, flipped, whole + b"\n", *(whole[:size] for size in cuts):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            assert file.name in command(nobody, "restore", folder, status=1)
        file.write_bytes(whole)
    assert "No such file" in command(nobody, "restore", tmp_path / "absent", status=1)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("backup 1", "backup 2", "upgrade"),
        ("\n", "\r\n", "line ends"),
        (" map-0.pb", " ../backup/map-0.pb", "a file's name"),
    ],
)
def test_a_manifest_that_is_whole_but_not_ours_is_refused(old, new, cause, tmp_path):
    manifest = shutil.copytree(FIXTURE, tmp_path / "backup") / "MANIFEST"
    text = manifest.read_text().rpartition("end ")[0].replace(old, new).encode()
    manifest.write_bytes(text + f"end sha256:{hashlib.sha256(text).hexdigest()}\n".encode())
    assert cause in command(f"unix:{tmp_path}/nobody", "restore", manifest.parent, status=1)


def test_a_backup_destroys_nothing_and_a_failed_one_leaves_nothing(address, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "backup")
    assert "has a backup already" in command(address, "backup", folder, status=1)
    assert "is not empty" in command(address, "backup", tmp_path, status=1)
    assert "cannot write" in command(address, "backup", folder / "MANIFEST", status=1)
    command(address, "restore", folder, "--dry-run")
    command(f"unix:{tmp_path}/nobody", "backup", tmp_path / "other", status=1)
    assert list(tmp_path.iterdir()) == [folder]


@contextmanager
def running(address, *arguments):
    with subprocess.Popen([ROOT / "build/bin/tensorops", "-a", address, *arguments]) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("end", ["command killed", "stream broken", "stream short"])
def test_a_backup_that_is_cut_off_is_not_taken_for_one(end, tmp_path):
    folder, go_on = tmp_path / "backup", threading.Event()

    def half_a_backup(_, context):
        yield PART(contents={"maps": [{"name": "m", "size": 2}]}).SerializeToString()
        yield PART(entries={}).SerializeToString()
        go_on.wait(60)
        if end == "stream broken":
            context.abort(grpc.StatusCode.UNAVAILABLE, "gone")

    with (
        scripted_server(Backup=grpc.unary_stream_rpc_method_handler(half_a_backup)) as address,
        running(address, "backup", folder) as backup,
    ):
        wait_until((folder / "map-0.pb").exists)
        if end == "command killed":
            backup.kill()
        go_on.set()
        assert backup.wait(60) != 0
        assert folder.exists() == (end == "command killed")
        if folder.exists():
            assert "cut off" in command(address, "restore", folder, status=1)


@pytest.fixture(scope="module")
def large_backup(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    with serving("memory") as (served, client):
        for table in TABLES:
            client.load_map(table, np.arange(20_000), np.ones((20_000, 64), np.float32))
        client.publish_pipeline("rank", lookups())
        command(served.address, "backup", folder)
    return folder


@pytest.mark.parametrize("victim", ["command", "server"])
@pytest.mark.parametrize("kind", ["dir", "redis"])
def test_a_kill_leaves_a_restore_whole_or_absent(kind, victim, large_backup, tmp_path):
    draw = random.Random(15)

    def sizes(client):
        return [info.size for info in client.list_maps()], list(client.list_pipelines())

    absent, whole = ([], []), ([20_000] * 3, ["rank"])
    with new_store(kind, tmp_path) as store:
        for _ in range(3):
            with (
                serving(store) as (served, client),
                running(served.address, "restore", large_backup) as restore,
            ):
                calls = 'calls_in_flight{method="Restore"}'
                wait_until(lambda c=calls, s=served, r=restore: s.metric(c) or r.poll() == 0)
                time.sleep(0.15 * draw.random())
                (restore if victim == "command" else served.process).kill()
                restore.wait(60)
                if victim == "command":
                    wait_until(lambda c=calls, s=served: s.metric(c) == 0)
            with serving(store) as (served, client):
                assert sizes(client) in ([whole] if restore.returncode == 0 else [whole, absent])
                if sizes(client) == whole:
                    client.delete_pipeline("rank", all_versions=True)
                    for table in TABLES:
                        client.delete_map(table)
        with serving(store) as (served, client):
            command(served.address, "restore", large_backup)
            assert sizes(client) == whole


def restore_requests(address):
    """What would restore the server's store elsewhere."""
    with grpc.insecure_channel(address) as channel:
        stream = channel.unary_stream("/tensorops.v1.BackupService/Backup")(b"", timeout=60)
        first, *rest = stream
    header = RESTORE(header={"contents": PART.FromString(first).contents})
    return [header, *map(RESTORE.FromString, rest), RESTORE(commit={})]


def send_restore(address, requests):
    with grpc.insecure_channel(address) as channel:
        call = channel.stream_stream("/tensorops.v1.BackupService/Restore")
        list(call((request.SerializeToString() for request in requests), timeout=60))


@pytest.mark.parametrize("kind", ["dir", "redis"])
def test_a_restore_may_take_longer_than_the_staged_timeout(kind, tmp_path):
    def slowly(requests):
        yield from requests[:-2]
        time.sleep(3.5)
        yield from requests[-2:]

    with serving("memory") as (source, client):
        client.load_map("first", IDS, rows(1))
        client.load_map("second", IDS, rows(2))
        requests, expected = restore_requests(source.address), state(client)
    with fresh(kind, tmp_path / "store", "--staged-timeout", "2") as (served, client):
        send_restore(served.address, slowly(requests))
        assert state(client) == expected


@pytest.mark.parametrize("kind", ["memory", "dir"])
def test_a_name_that_is_taken_during_the_upload_fails_all_of_it(kind, large_backup, tmp_path):
    with serving("memory") as (source, _):
        command(source.address, "restore", large_backup)
        requests = restore_requests(source.address)
    with fresh(kind, tmp_path / "store") as (served, client):

        def overtaken():
            yield from requests[:-1]
            wait_until(lambda: served.metric("store_bytes") > 10**6)
            client.empty_tensor_map("users")
            yield requests[-1]

        with pytest.raises(grpc.RpcError, match='already a map named "users"'):
            send_restore(served.address, overtaken())
        assert [(info.name, info.size) for info in client.list_maps()] == [("users", 0)]
        assert client.list_pipelines() == {}
        wait_until(lambda: served.metric("store_bytes") < 10**6)


def test_a_stream_that_contradicts_itself_changes_nothing():
    def rank(requests):
        return requests[0].header.contents.pipelines[-1]

    def first_map(requests):
        return requests[0].header.contents.maps[0]

    faults = {
        "without a commit": lambda r: r.pop(),
        "the header next": lambda r: r.pop(0),
        "needs more entries": lambda r: r.pop(-2),
        "needs the commit": lambda r: r.insert(-1, r[-2]),
        "needs a definition": lambda r: r.pop(3),
        "is malformed": lambda r: setattr(r[1], "definition", b"\xff"),
        "more entries than": lambda r: setattr(first_map(r), "size", 1),
        "is negative": lambda r: setattr(first_map(r), "size", -1),
        "of the characters": lambda r: setattr(first_map(r), "name", "a/b"),
        "listed twice": lambda r: setattr(first_map(r), "name", "int4"),
        "do not ascend": lambda r: setattr(rank(r).versions[0], "number", 4),
        "active version": lambda r: setattr(rank(r), "active_version", 3),
        "its last": lambda r: setattr(rank(r), "last_version", 3),
        "not among": lambda r: setattr(rank(r).versions[0].maps["tags"], "map_name", "x"),
        "maps that it reads": lambda r: rank(r).versions[0].maps.pop("tags"),
    }
    with serving("memory") as (source, filled), serving("memory") as (target, client):
        fill(filled)
        for cause, spoil in faults.items():
            requests = restore_requests(source.address)
            spoil(requests)
            with pytest.raises(grpc.RpcError, match=cause) as raised:
                send_restore(target.address, requests)
            assert raised.value.code().name in ("INVALID_ARGUMENT", "ABORTED")
            assert state(client) == ({}, {})
        wait_until(lambda: target.metric("store_bytes") == 0)
