"""A head's digest, from a bundle to each kind of reply. tests/frameworks has the real heads."""

import copy
import pickle
import secrets

import numpy as np
import pytest
import tensorops
import tritonclient.grpc as triton
from harness import assert_same, command, real_server, wheel_only
from tensorops._head_digest import check_head_digest
from tensorops._pipelines._bundle import Table
from tensorops.convert import _plan

PREFIX = f"/tensorops-test-{secrets.token_hex(4)}"
IDS = np.array([1, 0])
BATCH = {"ids": IDS}
ROWS = np.float32([[1], [2]])


def make_bundle(digest):
    plan = _plan.Plan()
    ids = plan.input("ids", (-1,), IDS)
    plan.output("rows", rows := _plan.lookup(Table(ROWS), ids), ROWS[IDS])
    plan.output("ids", ids, IDS)
    plan.accept("rows", rows, rows.dtype, ROWS.shape)
    return plan.bundle(head=None, head_digest=digest)


@pytest.fixture
def address():
    with real_server("--shared-memory-prefix", PREFIX) as address:
        yield address


@pytest.mark.parametrize("shared_memory", [None, pytest.param(PREFIX, marks=wheel_only)])
def test_each_reply_has_its_versions_digest(connect, address, shared_memory):
    client = connect(address, shared_memory=shared_memory)
    digests = ["first", "other", ""]
    for digest in digests:
        client.publish("rank", make_bundle(digest))
    # The second round is decoded from what the first has cached.
    for version, digest in [*enumerate(digests, 1)] * 2:
        reply = client.run_pipeline("rank", BATCH, version=version)
        assert reply.head_digest == getattr(reply.outputs, "head_digest", "") == digest
        assert isinstance(reply.outputs, dict) and reply.outputs.keys() == {"ids", "rows"}
        assert_same(reply.outputs["rows"], ROWS[IDS])
        assert client.get_pipeline("rank", version).pipeline.head_digest == digest


def test_a_head_refuses_only_features_with_another_digest(blocking):
    blocking.publish("rank", make_bundle("theirs"))
    blocking.open_map("rank.1.rows")[0] = np.float32([7])
    features = blocking.run_pipeline("rank", BATCH).outputs
    for each in features, pickle.loads(pickle.dumps(features)), copy.deepcopy(features):
        check_head_digest(each, "theirs")
        with pytest.raises(ValueError, match="for the head theirs, but this head is ours"):
            check_head_digest(each, "ours")
    check_head_digest(dict(features), "ours")


def test_it_survives_a_folder_the_command_a_backup_and_a_restart(address, tmp_path):
    make_bundle("kept").save(tmp_path / "bundle")
    assert tensorops.Bundle.load(tmp_path / "bundle").pipeline.head_digest == "kept"
    command(address, "pipeline", "publish", "rank", tmp_path / "bundle")
    command(address, "backup", tmp_path / "backup")
    store = "--store", f"dir:{tmp_path}/maps"
    with real_server(*store) as restored:
        command(restored, "restore", tmp_path / "backup")
    with real_server(*store) as restarted, tensorops.Client(restarted) as client:
        assert client.run_pipeline("rank", BATCH).head_digest == "kept"


def test_the_open_inference_protocol_has_it_as_a_parameter(blocking, address):
    ids = triton.InferInput("ids", IDS.shape, "INT64").set_data_from_numpy(IDS)
    with triton.InferenceServerClient(address) as models:
        blocking.publish("rank", make_bundle("ours"))
        parameters = models.infer("rank", [ids]).get_response().parameters
        assert parameters["head_digest"].string_param == "ours"
        blocking.publish("rank", make_bundle(""))
        assert "head_digest" not in models.infer("rank", [ids]).get_response().parameters


def test_its_length_is_limited(blocking):
    blocking.publish("rank", make_bundle("x" * 256))
    with pytest.raises(tensorops.InvalidArgumentError, match="has 257 bytes, but may have 256"):
        blocking.publish("rank", make_bundle("x" * 257))
