"""Real servers that mirror one Redis: their flags, their threads and their metrics."""

import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorops
import tritonclient.grpc as triton
from harness import ROOT, real_server, scrape, server_process, wait_until
from redis_nodes import redis_node

KEYS = np.arange(4_000)
ROWS = np.random.default_rng(0).random((len(KEYS), 64), np.float32)
NAMES = ["a1", "a2", "b", "c"]


@pytest.fixture
def redis():
    with redis_node() as node:
        node.store = "--store", f"redis://{node.address}", "--redis-allow-volatile"
        with real_server(*node.store) as address, tensorops.Client(address) as client:
            for name in NAMES:
                client.load_map(name, KEYS, ROWS)
        yield node


def lookups(*names):
    pipeline = tensorops.Pipeline()
    ids = pipeline.input("ids", np.int64, [-1])
    for name in names:
        pipeline.output(name, pipeline.open_map(name).batch_lookup(ids).values)
    return pipeline


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--redis-mirror", "a"], "--redis-mirror needs --store"),
        (["--redis-mirror", "a b"], "needs a map's name"),
        (["--redis-mirror", ""], "--redis-mirror"),
        (["--redis-max-staleness", "0"], "--redis-max-staleness"),
    ],
)
def test_a_flag_that_cannot_work_is_refused(flags, words):
    command = [ROOT / "build/bin/tensorops-server", "--store", "memory", *flags]
    command += ["--listen", "127.0.0.1:0", "--metrics-listen", "off"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert words in result.stderr


def test_patterns_come_from_flags_a_variable_or_a_file(redis, tmp_path, monkeypatch):
    def mirrored(*flags):
        with server_process(*redis.store, *flags) as (_, process):
            return scrape(process)['mirror_maps{state="serving"}']

    assert mirrored() == 0
    assert mirrored("--redis-mirror", "a?", "--redis-mirror", "c") == 3
    assert mirrored("--redis-mirror", "[bc]") == 2
    config = tmp_path / "server.toml"
    config.write_text('redis-mirror = ["a*", "[bc]"]\n')
    assert mirrored("--config", config) == 4
    monkeypatch.setenv("TENSOROPS_REDIS_MIRROR", "b,c")
    assert mirrored("--config", config) == 2
    assert mirrored("--config", config, "--redis-mirror=a1") == 1


def test_calls_of_every_size_are_answered_while_others_wait_for_a_silent_redis(redis, tmp_path):
    (tmp_path / "pipelines").mkdir()
    lookups("a1", "a2").save(tmp_path / "pipelines/file.json")
    flags = ["--redis-mirror", "a*", "--redis-max-staleness", "600", "--redis-timeout", "600"]
    flags += ["--max-inflight-calls", "4", "--threads", "1", "--pipelines", tmp_path / "pipelines"]
    with (
        server_process(*redis.store, *flags) as (address, process),
        tensorops.Client(address, max_attempts=1, timeout=60) as client,
        triton.InferenceServerClient(address) as models,
        ThreadPoolExecutor() as pool,
    ):
        client.publish_pipeline("published", lookups("a1", "a2"))
        table, plain = client.open_map("a1"), client.open_map("b")

        def read_mirrors():
            assert 7 in table
            assert np.array_equal(table[7], ROWS[7])
            for keys in (KEYS[:2], KEYS, np.tile(KEYS, 20)):
                assert np.array_equal(table.batch_lookup(keys).values, ROWS[keys])
                for pipeline in ("file", "published", lookups("a2")):
                    outputs = client.run_pipeline(pipeline, {"ids": keys}).outputs
                    assert np.array_equal(outputs["a2"], ROWS[keys])
            ids = triton.InferInput("ids", [2], "INT64").set_data_from_numpy(KEYS[:2])
            assert np.array_equal(models.infer("published", [ids]).as_numpy("a1"), ROWS[:2])

        read_mirrors()
        redis.process.send_signal(signal.SIGSTOP)
        # These are as many as may wait. The largest is parsed on the one compute thread.
        batches = [KEYS[:1], KEYS, np.tile(KEYS, 20)]
        waiting = [pool.submit(plain.batch_lookup, keys) for keys in batches]
        wait_until(lambda: scrape(process)['calls_in_flight{method="BatchLookup"}'] == 3)
        read_mirrors()
        redis.process.send_signal(signal.SIGCONT)
        for keys, call in zip(batches, waiting, strict=True):
            assert np.array_equal(call.result().values, ROWS[keys])

        client.run_pipeline(lookups("a1", "b"), {"ids": KEYS})
        series = scrape(process)
        assert {name: n for name, n in series.items() if "mirror_fallbacks" in name and n} == {
            'mirror_fallbacks_total{cause="unmirrored"}': 1
        }
        assert series['map_hits_total{map="b"}'] == sum(map(len, batches)) + len(KEYS)


def test_a_client_that_starts_during_an_outage_is_served(redis):
    flags = "--redis-mirror", "a*", "--redis-max-staleness", "600"
    with server_process(*redis.store, *flags) as (address, _):
        with tensorops.Client(address) as client:
            client.publish_pipeline("published", lookups("a1", "a2"))
            before = client.get_map("a1")
        redis.kill()
        with tensorops.Client(address, max_attempts=1) as client:
            during = client.get_map("a1")
            assert (during.map_id, during.size) == (before.map_id, len(KEYS))
            assert np.array_equal(client.open_map("a1").batch_lookup(KEYS).values, ROWS)
            outputs = client.run_pipeline("published", {"ids": KEYS}).outputs
            assert np.array_equal(outputs["a2"], ROWS)
            for name in ("b", "absent"):
                with pytest.raises(tensorops.UnavailableError):
                    client.get_map(name)
        with triton.InferenceServerClient(address) as models:
            assert models.get_model_metadata("published").versions == ["1"]


def test_without_redis_a_stale_mirror_fails_and_the_metrics_say_so(redis):
    flags = "--redis-mirror", "a1", "--redis-max-staleness", "0.5"
    with (
        server_process(*redis.store, *flags) as (address, process),
        tensorops.Client(address, max_attempts=1) as client,
    ):
        table = client.open_map("a1")
        redis.kill()
        time.sleep(0.5)
        with pytest.raises(tensorops.UnavailableError) as raised:
            table.batch_lookup(KEYS)
        assert raised.value.reason == "STORE_UNAVAILABLE"
        series = scrape(process)
        assert series["mirror_lag_seconds"] >= 0.5
        assert series['mirror_fallbacks_total{cause="behind"}'] == 1
        for describe in (lambda: client.get_map("a1"), client.list_pipelines):
            with pytest.raises(tensorops.UnavailableError):
                describe()

        assert redis.start()
        wait_until(lambda: scrape(process)["mirror_reloads_total"] == 1)
        with pytest.raises(tensorops.MapAbsentError):
            table.batch_lookup(KEYS)
