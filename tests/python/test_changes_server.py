"""ApplyChanges on real servers: what replies report, what readers see, and what a kill leaves.

The calls are made from the contract alone. TENSOROPS_KILLS=1000 gives the long run of the kills.
"""

import itertools
import os
import random
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import grpc
import numpy as np
import pytest
import tensorops
import tritonclient.grpc as triton
from harness import FIXTURES, ROOT, new_store, server_process
from tensorops._contract import message_class
from tensorops._messages import _wire

TABLES = ("users", "items", "tags")
ROWS, WIDTH = 4_000, 64
KEYS = np.arange(ROWS)
KILLS = int(os.environ.get("TENSOROPS_KILLS", "10"))


class Calls:
    def __init__(self, channel):
        self._channel = channel

    def __call__(self, service, method, **fields):
        reply = message_class(f"tensorops.v1.{method}Response")
        call = self._channel.unary_unary(f"/tensorops.v1.{service}/{method}")
        request = _wire.encode(f"tensorops.v1.{method}Request", fields)
        return reply.FromString(call(request, timeout=120))

    def apply(self, changes, **place):
        self("MapService", "ApplyChanges", changes=changes, **place)

    def rank(self, ids):
        """Gives the rows of each table, and the positions."""
        reply = self("PipelineService", "RunPipeline", pipeline_name="rank", inputs={"ids": ids})
        rows = [np.frombuffer(reply.outputs[table].tensor_content, np.float32) for table in TABLES]
        return np.reshape(rows, (len(TABLES), -1, WIDTH)), dict(reply.positions)


@contextmanager
def serving(*flags):
    with (
        server_process(*flags) as (address, process),
        tensorops.Client(address, max_attempts=1, timeout=120) as client,
        grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel,
    ):
        yield client, Calls(channel), process, address


def lookups():
    """An absent row is all -1."""
    pipeline = tensorops.Pipeline()
    ids = pipeline.input("ids", np.int64, [-1])
    for table in TABLES:
        found = pipeline.open_map(table).batch_lookup(ids, default_value=np.float32(-1))
        pipeline.output(table, found.values)
    return pipeline


@pytest.fixture
def files(tmp_path):
    (tmp_path / "pipelines").mkdir()
    lookups().save(tmp_path / "pipelines/rank.json")
    return "--pipelines", tmp_path / "pipelines"


def load_zeros(client):
    for table in TABLES:
        client.load_map(table, KEYS, np.zeros((ROWS, WIDTH), np.float32))


def fill(keys, value, tables=TABLES):
    values = np.full((len(keys), WIDTH), value, np.float32)
    return [{"map_name": t, "erase_keys": keys, "keys": keys, "values": values} for t in tables]


def refusal(call):
    with pytest.raises(grpc.RpcError) as raised:
        call()
    return raised.value.code().name, raised.value.details()


def test_every_kind_of_reply_gives_the_positions(files):
    position = 2**64 - 1
    with serving(*files) as (client, calls, _, address):
        load_zeros(client)
        calls.apply(fill(KEYS[:1], 1, TABLES[:2]), position=position, expected_position=0)
        assert calls.rank(KEYS[:1])[1] == {"users": position, "items": position}
        for table, expected in (("users", position), ("tags", 0)):
            assert calls("MapService", "GetMap", map_name=table).info.position == expected
            batch = calls("MapService", "BatchLookup", map_name=table, keys=KEYS[:2])
            one = calls("MapService", "TensorMapLookup", map_name=table, key=np.array(0))
            assert (batch.position, one.position) == (expected, expected)
        ids = triton.InferInput("ids", [1], "INT64").set_data_from_numpy(KEYS[:1])
        with triton.InferenceServerClient(address) as models:
            parameters = models.infer("rank", [ids]).get_response().parameters
        assert {k: v.string_param for k, v in parameters.items() if k.startswith("position")} == {
            "position.users": str(position),
            "position.items": str(position),
        }


def test_a_refusal_says_what_to_change(address, blocking):
    load_zeros(blocking)
    with grpc.insecure_channel(address) as channel:
        apply = Calls(channel).apply
        apply(fill(KEYS[:1], 1), position=5)
        for changes, place, code, words in [
            (fill(KEYS[:1], 2), {"position": 5}, "ABORTED", "is at position 5"),
            (fill(KEYS[:1], 2), {"expected_position": 0}, "ABORTED", "0 was expected"),
            ([{"map_name": "tags", "expected_map_id": 1}], {}, "ABORTED", "the id 1"),
            ([{"map_name": "tags", "keys": KEYS}], {}, "INVALID_ARGUMENT", "changes[0]: give both"),
            ([], {}, "INVALID_ARGUMENT", "changes is empty"),
            ([{"map_name": "tags"}] * 1025, {}, "RESOURCE_EXHAUSTED", "may have 1024"),
        ]:
            status, message = refusal(lambda c=changes, p=place: apply(c, **p))
            assert status == code
            assert words in message
    assert blocking.open_map("tags").batch_lookup([0]).values[0, 0] == 1


# A small call starts on an RPC thread. A large one needs most of its limit for each try.
@pytest.mark.parametrize("published", [False, True], ids=["file", "published"])
def test_no_reply_mixes_the_two_sides_of_a_change(files, published):
    flags = () if published else files
    with serving(*flags, "--max-message-bytes", "4000000") as (client, calls, _, _):
        load_zeros(client)
        if published:
            client.publish_pipeline("rank", lookups())
        done = threading.Event()
        seen = {20: set(), ROWS: set(), None: set()}

        def read(count):
            while not done.is_set():
                if count is None:
                    reply = calls("MapService", "BatchLookup", map_name="items", keys=KEYS)
                    rows = np.frombuffer(reply.values.tensor_content, np.float32)
                    positions = [reply.position]
                else:
                    rows, by_name = calls.rank(KEYS[:: ROWS // count])
                    positions = [by_name.get(table, 0) for table in TABLES]
                assert {rows.min(), rows.max(), *positions} == {positions[0]}
                seen[count].add(positions[0])

        with ThreadPoolExecutor() as pool:
            readers = [pool.submit(read, count) for count in seen]
            try:
                for position in itertools.count(1):
                    calls.apply(fill(KEYS, position), position=position)
                    if min(map(len, seen.values())) >= 25 or any(r.done() for r in readers):
                        break
            finally:
                done.set()
            for reader in readers:
                reader.result()


def step(position):
    """Random erases and inserts. Key 0 of each table gets the position."""
    draw = np.random.default_rng(position)
    changes = []
    for table in TABLES:
        erased, keys = (draw.integers(1, ROWS, draw.choice([0, 5, 1_500])) for _ in range(2))
        keys = np.append(np.unique(keys), 0)
        values = draw.random((len(keys), WIDTH), np.float32)
        values[-1] = position
        changes.append({"map_name": table, "erase_keys": erased, "keys": keys, "values": values})
    return changes


class Stream:
    """A consumer of `step`, a reader, and what the tables must hold."""

    def __init__(self):
        self.rows = np.zeros((len(TABLES), ROWS, WIDTH), np.float32)
        self.position = self.acknowledged = self.served = 0

    def resume(self, calls):
        rows, positions = calls.rank(KEYS)
        (position,) = {positions.get(table, 0) for table in TABLES}
        assert max(self.acknowledged, self.served) <= position <= self.acknowledged + 1
        for later in range(self.position + 1, position + 1):
            for table, change in zip(self.rows, step(later), strict=True):
                table[change["erase_keys"]] = -1
                table[change["keys"]] = change["values"]
        assert np.array_equal(rows, self.rows)
        self.position = self.acknowledged = position

    def write(self, calls):
        while True:
            at = self.acknowledged
            calls.apply(step(at + 1), position=at + 1, expected_position=at)
            self.acknowledged += 1

    def read(self, calls):
        while True:
            rows, positions = calls.rank(KEYS[:1])
            (self.served,) = {*rows.flat, *(positions.get(table, 0) for table in TABLES)}
            time.sleep(0.002)


def test_a_kill_leaves_each_change_whole_or_absent_with_its_position(tmp_path, files):
    draw, stream = random.Random(1), Stream()
    store = "--store", f"dir:{tmp_path}/maps"
    with serving(*store) as (client, *_):
        load_zeros(client)
    for kill in itertools.count():
        # A kill spares the system's cache, so it must not matter whether writes are synced.
        synced = f"--sync-writes={str(kill % 3 != 2).lower()}"
        with (
            serving(*store, *files, synced) as (_, calls, process, _),
            ThreadPoolExecutor() as pool,
        ):
            stream.resume(calls)
            if kill >= KILLS and stream.position >= KILLS:
                break
            callers = [pool.submit(work, calls) for work in (stream.write, stream.read)]
            time.sleep(0.15 * draw.random())
            process.kill()
            for caller in callers:
                assert refusal(caller.result)[0] == "UNAVAILABLE"
        if kill % 5 == 0:
            # This one falls somewhere in the next start.
            command = [ROOT / "build/bin/tensorops-server", *store, "--log-level", "error"]
            command += ["--listen", "127.0.0.1:0", "--metrics-listen", "off"]
            with subprocess.Popen(command) as starting:
                time.sleep(0.1 * draw.random())
                starting.kill()
    print(f"{kill} kills, {stream.position} changes")


@pytest.mark.parametrize("kind", ["dir", "redis"])
def test_the_positions_and_write_times_of_stored_version_2_open(kind, tmp_path):
    """The fixtures are as a killed server left them, and must never be regenerated."""
    shutil.copytree(FIXTURES / "format-2-changes", tmp_path / "maps")
    shutil.copy(FIXTURES / "redis-layout-2-changes.rdb", tmp_path / "appendonly.aof")
    with new_store(kind, tmp_path) as store, serving("--store", store) as (client, calls, _, _):
        for name, position, rows in [
            ("left", 2**63 + 1, {2: [2, 2], 3: [30, 31]}),
            ("right", 2**63 + 1, {1: [10, 11], 2: [2, 2]}),
            ("unchanged", 7, {1: [1, 1], 2: [2, 2]}),
        ]:
            assert calls("MapService", "GetMap", map_name=name).info.position == position
            table = client.open_map(name)
            assert table.info().size == len(rows)
            assert table.batch_lookup(list(rows)).values.tolist() == list(rows.values())
        # Key 1 was written in 1971, and key 2 in 2026.
        assert client.get_map("expiring").options.time_to_live == timedelta(days=50 * 365)
        rows = client.open_map("expiring").batch_lookup([1, 2], default_value=-1.0)
        assert rows.values.tolist() == [[-1, -1], [2, 2]]
