"""Published pipelines on real servers: replicas, load, kills, and files that lose their maps."""

import itertools
import random
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
import tensorops
from harness import FIXTURES, ROOT, new_store, wait_until

SPEC = tensorops.MapSpec(tensorops.TensorSpec(np.int64), tensorops.TensorSpec(np.float32, [4]))
TABLES = ("users", "items", "tags")
IDS = np.arange(50)


@dataclass
class Server:
    process: subprocess.Popen
    address: str
    metrics: str
    log: Path

    def metric(self, series):
        with build_opener(ProxyHandler({})).open(f"http://{self.metrics}/metrics") as page:
            found = re.search(rf"^tensorops_{re.escape(series)} (.+)$", page.read().decode(), re.M)
        return found and float(found[1])


@contextmanager
def server(store, *flags):
    with tempfile.TemporaryDirectory() as directory:
        ready, log = Path(directory, "addresses"), Path(directory, "log")
        command = [ROOT / "build/bin/tensorops-server", "--store", store, "--address-file", ready]
        command += ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0", *flags]
        with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
            try:
                wait_until(lambda: ready.exists() or process.poll() is not None)
                assert ready.exists(), log.read_text()
                addresses = dict(line.split() for line in ready.read_text().splitlines())
                yield Server(process, addresses["grpc"], addresses["metrics"], log)
            finally:
                process.kill()


@pytest.fixture
def store(request, tmp_path):
    with new_store(request.param, tmp_path) as address:
        yield address


def rows(value):
    return np.full((len(IDS), 4), value, np.float32)


def stage(client, value):
    with client.stage_map(SPEC, digest=f"all {value}") as stream:
        stream.write(IDS, rows(value))
    return stream.info.map_id


def lookups(tables=TABLES):
    pipeline = tensorops.Pipeline()
    ids = pipeline.input("the ids", np.int64, [-1])
    for table in tables:
        pipeline.output(table, pipeline.open_map(table).batch_lookup(ids).values)
    return pipeline


def publish(client, version, stager=None):
    """Every element of a version's tables is its number."""
    maps = {table: stage(stager or client, version) for table in TABLES}
    checks = [({"the ids": IDS}, dict.fromkeys(TABLES, rows(version)))]
    client.publish_pipeline("rank", lookups(), checks=checks, maps=maps, version=version)


def whole_version(client, version=None):
    result = client.run_pipeline("rank", {"the ids": IDS}, version=version)
    assert {float(x) for table in TABLES for x in result.outputs[table].flat} == {result.version}
    return result.version


@pytest.mark.parametrize("store", ["memory", "dir", "redis"], indirect=True)
def test_republishing_and_rolling_back_fail_and_mix_no_reply(store):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(server(store, "--max-pipeline-versions", "2"))
            for _ in range(2 if store.startswith("redis") else 1)
        ]
        first, last, *readers = (
            stack.enter_context(tensorops.Client(servers[-i].address, max_attempts=1))
            for i in (0, 1, 0, 1)
        )
        publish(first, 1)
        seen, done = set(), threading.Event()

        def read(client):
            while not done.is_set():
                seen.add(whole_version(client))

        with ThreadPoolExecutor() as pool:
            reading = [pool.submit(read, client) for client in readers]
            try:
                for version in range(2, 12):
                    publish(first, version, stager=last)
                    assert whole_version(last) == version
                    wait_until(lambda v=version: v in seen or any(r.done() for r in reading))
                    assert last.rollback_pipeline("rank") == version - 1
                    assert whole_version(first) == version - 1
                    assert whole_version(first, version) == version
                    first.activate_pipeline("rank", version)
            finally:
                done.set()
            for reader in reading:
                reader.result()
        assert len(last.list_maps()) == 2 * len(TABLES)
        assert servers[-1].metric('pipeline_active_version{pipeline="rank"}') == 11
        assert servers[-1].metric('pipeline_versions{pipeline="rank"}') == 2
        assert servers[-1].metric('pipeline_runs_total{pipeline="rank",status="OK"}') >= 10


@pytest.mark.parametrize("store", ["dir", "redis"], indirect=True)
def test_a_kill_leaves_each_version_whole_or_absent(store):
    draw, acknowledged = random.Random(1), 0
    for _ in range(8):
        with (
            server(store, "--max-pipeline-versions", "3") as victim,
            tensorops.Client(victim.address, max_attempts=1) as client,
        ):
            if acknowledged:
                info = client.get_pipeline("rank")
                assert info.active_version == info.versions[-1]
                assert info.active_version - acknowledged in (0, 1)
                acknowledged = info.active_version
                assert [whole_version(client, v) for v in info.versions] == list(info.versions)
                assert {(m.name, m.digest) for m in client.list_maps()} == {
                    (f"rank.{v}.{table}", f"all {v}") for v in info.versions for table in TABLES
                }
            start = time.monotonic()
            publish(client, acknowledged := acknowledged + 1)
            # The kill falls anywhere in the next few publishes.
            delay = 3 * (time.monotonic() - start) * draw.random()
            killer = threading.Timer(delay, victim.process.kill)
            killer.start()
            with suppress(tensorops.UnavailableError):
                for version in itertools.count(acknowledged + 1):
                    publish(client, version)
                    acknowledged = version
            killer.join()


@pytest.mark.parametrize("kind", ["dir", "redis"])
def test_stored_version_2_opens_whole(tmp_path, kind):
    """The fixtures are as a killed server left them, and must never be regenerated."""
    shutil.copytree(FIXTURES / "format-2", tmp_path / "maps")
    shutil.copy(FIXTURES / "redis-layout-2.rdb", tmp_path / "appendonly.aof")
    with (
        new_store(kind, tmp_path) as store,
        server(store) as one,
        tensorops.Client(one.address) as client,
    ):
        encodings = ("half", "bfloat16", "int8", "int4")
        assert {m.name: (m.digest, m.options.encoding) for m in client.list_maps()} == {
            "rank.2.items": ("all 2", None),
            "rank.3.items": ("", None),
            **{name: ("", name) for name in encodings},
        }
        for name in encodings:
            values = client.open_map(name).batch_lookup([7, -1]).values
            assert values.tolist() == [[0, 85, 170, 255], [-255, 0, -170, -85]]
        info = client.get_pipeline("rank")
        assert (info.versions, info.active_version) == ((2, 3), 2)
        for version, expected in ((None, [2, 2]), (3, [9, 3])):
            outputs = client.run_pipeline("rank", {"the ids": [0, 1]}, version=version).outputs
            assert outputs["items"][:, 0].tolist() == expected
        assert client.publish_pipeline("deleted", lookups(["half"])) == 6
        with pytest.raises(tensorops.Error, match="version 6 of pipeline"):
            client.delete_map("half")
        client.delete_pipeline("rank", all_versions=True)
        assert len(client.list_maps()) == len(encodings)


def test_a_staged_map_that_nobody_takes_is_freed():
    with (
        server("memory", "--staged-timeout", "0.1") as one,
        tensorops.Client(one.address) as client,
    ):
        staged = stage(client, 1)
        wait_until(lambda: one.metric("store_bytes") == 0)
        with pytest.raises(tensorops.MapAbsentError, match="--staged-timeout"):
            client.publish_pipeline("rank", lookups(["items"]), maps={"items": staged})


def test_a_file_that_loses_its_map_or_its_name_is_reported(tmp_path):
    files, store = tmp_path / "pipelines", f"dir:{tmp_path}/maps"
    files.mkdir()
    lookups(["items"]).save(files / "file.json")
    ready, skipped = 'pipeline_ready{pipeline="file"}', 'pipeline_skipped{pipeline="rank"}'
    with server(store, "--pipelines", files) as one, tensorops.Client(one.address) as client:
        assert one.metric(ready) == 0
        client.empty_tensor_map("items", SPEC)
        wait_until(lambda: one.metric(ready) == 1)
        client.delete_map("items")
        wait_until(lambda: one.metric(ready) == 0)
        complaint = 'pipeline file is not ready: there is no map named "items"'
        wait_until(lambda: one.log.read_text().count(complaint) == 2)

        publish(client, 7)
        lookups(["items"]).save(files / "rank.json")
        one.process.send_signal(signal.SIGHUP)
        wait_until(lambda: one.metric(skipped) == 1)
        assert whole_version(client) == 7
    with server(store, "--pipelines", files) as one, tensorops.Client(one.address) as client:
        assert (whole_version(client), one.metric(skipped)) == (7, 1)
        wait_until(lambda: "skipping the file for pipeline rank" in one.log.read_text())
