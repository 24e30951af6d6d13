"""Versions keep their tables apart, and remember the order of their activations, in every store."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorops
from harness import FIXTURES, command, new_store, wait_until
from tensorops import _contract
from tensorops._pipelines import _bundle, _publish_bundle
from tensorops.convert import _plan
from test_published_server import server

KINDS = ["memory", "dir", "redis"]
IDS = np.arange(3)
ZEROS = np.zeros((3, 1), np.float32)
BIASES = ("item_bias", "user_bias")


def zero_biases():
    plan = _plan.Plan()
    ids = plan.input("ids", (-1,), IDS)
    for name in BIASES:
        rows = _plan.lookup(_bundle.Table(ZEROS.copy()), ids)
        plan.accept(name, rows, ZEROS.dtype, ZEROS.shape)
        plan.output(name, rows, ZEROS)
    return plan.bundle(head=None)


def biases_of_1(client, name, version=None):
    outputs = client.run_pipeline(name, {"ids": [1]}, version=version).outputs
    return [outputs[each].item() for each in BIASES]


def without_maps():
    pipeline = tensorops.Pipeline()
    pipeline.output("x", pipeline.input("x", np.int64, [-1]))
    return pipeline


def publish_each(client, *activated):
    for activate in activated:
        client.publish_pipeline("rank", without_maps(), activate=activate)


def all_rollbacks(client):
    versions = []
    while True:
        try:
            versions.append(client.rollback_pipeline("rank"))
        except tensorops.Error as error:
            assert "no version before" in str(error)
            return versions
        assert client.get_pipeline("rank").active_version == versions[-1]


@contextmanager
def opened(kind, directory, *flags):
    directory.mkdir(exist_ok=True)
    with (
        new_store(kind, directory) as store,
        server(store, *flags) as one,
        tensorops.Client(one.address) as client,
    ):
        yield one, client


@contextmanager
def opened_fixture(name, kind, directory):
    """The fixtures stand for users' stores, and must never be regenerated."""
    shutil.copytree(FIXTURES / f"format-2-{name}", directory / "maps")
    shutil.copy(FIXTURES / f"redis-layout-2-{name}.rdb", directory / "appendonly.aof")
    with opened(kind, directory) as both:
        yield both


@pytest.mark.parametrize("kind", KINDS)
def test_equal_tables_are_uploaded_once_and_stay_apart(kind, tmp_path):
    zero_biases().save(tmp_path / "bundle")
    with opened(kind, tmp_path / "store", "--max-maps", "1") as (one, client):
        client.load_map("mine", IDS, ZEROS)
        client.publish("prod", zero_biases())
        client.publish("prod", zero_biases(), activate=False)
        command(one.address, "pipeline", "publish", "staging", tmp_path / "bundle")
        versions = [("prod", 1), ("prod", 2), ("staging", 1)]
        names = [f"{name}.{number}.{table}" for name, number in versions for table in BIASES]
        assert [info.name for info in client.list_maps()] == ["mine", *names]
        wait_until(lambda: one.metric('calls_total{method="PublishPipeline",status="OK"}') == 3)
        assert one.metric('calls_total{method="ImportMap",status="OK"}') == 2

        expected = [0] * len(names)
        for i, name in enumerate(names):
            client.open_map(name)[1] = [i + 1.0]
            expected[i] = i + 1
            assert [x for each in versions for x in biases_of_1(client, *each)] == expected
        command(one.address, "backup", tmp_path / "backup")
    with opened(kind, tmp_path / "restored", "--max-maps", "1") as (one, client):
        command(one.address, "restore", tmp_path / "backup")
        assert [x for each in versions for x in biases_of_1(client, *each)] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_table_that_is_written_during_a_publish_is_uploaded(kind, tmp_path, monkeypatch):
    list_maps = _publish_bundle.list_maps

    async def list_and_write(*arguments):
        maps = await list_maps(*arguments)
        for info in maps:
            client.open_map(info.name).batch_insert([7], [[5.0]])
        return maps

    with opened(kind, tmp_path) as (_, client):
        client.publish("rank", zero_biases())
        monkeypatch.setattr(_publish_bundle, "list_maps", list_and_write)
        client.publish("rank", zero_biases())
        assert [client.get_map(f"rank.{n}.item_bias").size for n in (1, 2)] == [4, 3]


def test_a_map_is_shared_only_if_its_publisher_says_so(tmp_path):
    bundle = zero_biases()
    with opened("memory", tmp_path) as (one, client):
        client.publish("rank", bundle)
        maps = client.get_pipeline("rank").maps
        client.publish_pipeline("shared", bundle.pipeline, maps=maps)
        request = {"pipeline_name": "only_ids", "pipeline": bundle.pipeline._message, "maps": maps}
        message = _contract.message_class(_contract.PUBLISH_PIPELINE.request_type)(**request)
        with grpc.insecure_channel(one.address) as channel:
            channel.unary_unary(_contract.PUBLISH_PIPELINE.path)(message.SerializeToString())
        with pytest.raises(tensorops.InvalidArgumentError, match="no id for it"):
            client.publish_pipeline("bad", bundle.pipeline, digests={"user_bias": "digest"})
        client.open_map("rank.1.user_bias")[1] = [5.0]
        assert biases_of_1(client, "shared") == [0, 5]
        assert biases_of_1(client, "only_ids", 1) == [0, 0]


def test_a_failed_check_leaves_no_copy(tmp_path):
    bundle = zero_biases()
    with opened("memory", tmp_path) as (one, client):
        client.publish("rank", bundle)
        before = one.metric("store_bytes")
        bundle._checks = [_bundle.Check({"ids": IDS}, {"user_bias": ZEROS + 1})]
        with pytest.raises(tensorops.Error, match="was expected"):
            client.publish("rank", bundle)
        assert one.metric("store_bytes") == before > 0


@pytest.mark.parametrize("kind", ["dir", "redis"])
def test_a_store_with_merged_tables_opens_as_it_is(kind, tmp_path):
    """It has zero_biases() as version 1, an inactive 2, and 3, and no order of activations."""
    with opened_fixture("merged", kind, tmp_path) as (one, client):
        assert [info.name for info in client.list_maps()] == ["rank.1.item_bias"]
        assert biases_of_1(client, "rank") == [5, 5]
        warning = "map rank.1.item_bias serves as 6 tables"
        wait_until(lambda: warning in one.log.read_text())
        assert "user_bias of rank version 3" in one.log.read_text()
        assert client.publish("rank", zero_biases()) == 4
        assert biases_of_1(client, "rank") == [0, 0]
        assert all_rollbacks(client) == [3, 2, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_canary_that_was_never_active_is_passed_over(kind, tmp_path):
    with opened(kind, tmp_path, "--max-pipeline-versions", "4") as (one, client):
        publish_each(client, True, False, True)
        assert client.prune_pipeline("rank", keep=2) == [2]
        publish_each(client, False, True, True)
        assert client.get_pipeline("rank").versions == (1, 3, 5, 6)
        assert command(one.address, "pipeline", "rollback", "rank") == "Activated rank version 5\n"
        assert all_rollbacks(client) == [3, 1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_backup_keeps_the_order_of_activations(kind, tmp_path):
    with opened(kind, tmp_path / "source") as (one, client):
        publish_each(client, True, False, True, True)
        client.activate_pipeline("rank", 1)
        command(one.address, "backup", tmp_path / "backup")
    with opened(kind, tmp_path / "target") as (one, client):
        for folder in tmp_path / "backup", Path(__file__).with_name("backup_activations"):
            command(one.address, "restore", folder, "--replace")
            assert all_rollbacks(client) == [4, 3]


@pytest.mark.parametrize("kind", ["dir", "redis"])
def test_a_stored_order_of_activations_opens(kind, tmp_path):
    with opened_fixture("activations", kind, tmp_path) as (_, client):
        assert client.get_pipeline("rank").active_version == 1
        assert all_rollbacks(client) == [4, 3]


@pytest.mark.parametrize("kind", KINDS)
def test_only_staged_maps_are_discarded(kind, tmp_path):
    with opened(kind, tmp_path) as (_, client):
        named = client.load_map("mine", IDS, ZEROS)
        staged = []
        for _ in range(2):
            with client.stage_map(named.spec) as stream:
                stream.write(IDS, ZEROS)
            staged.append(stream.info.map_id)
        client.discard_staged_maps([staged[0], named.map_id, 7])
        pipeline = zero_biases().pipeline
        maps = {"item_bias": named.map_id, "user_bias": staged[1]}
        assert client.publish_pipeline("rank", pipeline, maps=maps) == 1
        with pytest.raises(tensorops.MapAbsentError, match=str(staged[0])):
            client.publish_pipeline("rank", pipeline, maps={**maps, "user_bias": staged[0]})
