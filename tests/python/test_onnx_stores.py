"""A model goes wherever its version goes: through restarts, backups and to other replicas."""

import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorops
import tritonclient.grpc as triton
from grpc import StatusCode
from harness import FIXTURES, command, new_store, real_server, scrape, server_process, wait_until
from onnx_models import dense, pipeline_of, scaler
from tensorops._contract import message_class

LOG = "--log-level", "info"


def answer(client, name="scale", **options):
    result = client.run_pipeline(name, {"x": [1]}, **options)
    return result.version, int(result.outputs["y"][0])


def read_log(capfd, until):
    pieces = []
    wait_until(lambda: pieces.append(capfd.readouterr().err) or until in "".join(pieces))
    return "".join(pieces)


def is_ready(address, name, version=""):
    with triton.InferenceServerClient(address) as client:
        return client.is_model_ready(name, str(version))


@pytest.mark.parametrize("kind", ["dir", "redis"])
def test_models_are_loaded_once_and_again_before_a_restart_is_ready(kind, tmp_path, capfd):
    # Of several pieces.
    model, reference = dense(width=1024, hidden=700)
    x = np.ones((2, 1024), np.float32)
    with new_store(kind, tmp_path) as store:
        with real_server("--store", store, *LOG) as address, tensorops.Client(address) as client:
            client.publish_pipeline("rank", pipeline_of(model))
            for factor in 1, 2:
                client.publish_pipeline("scale", pipeline_of(scaler(factor)))
                assert answer(client) == (factor, factor)
            client.publish_pipeline("last", pipeline_of(scaler(1)))
            assert (
                read_log(capfd, "published version 1 of pipeline last").count("loaded model") == 4
            )
        with real_server("--store", store) as address, tensorops.Client(address) as client:
            assert is_ready(address, "rank") and is_ready(address, "scale", 1)
            scores = client.run_pipeline("rank", {"x": x}).outputs["score"]
            np.testing.assert_allclose(scores, reference(x), rtol=1e-4)
            client.rollback_pipeline("scale")
            assert answer(client) == (1, 1)
            with pytest.raises(tensorops.Error, match="is read-only"):
                del client.open_map("scale.1.model.onnx")[0]


@pytest.mark.parametrize("kind", ["dir", "redis", "backup"])
def test_the_first_stored_models_still_serve(kind, tmp_path):
    """The fixtures stand for users' stores, and must never be regenerated."""
    shutil.copytree(FIXTURES / "format-3-models", tmp_path / "maps")
    shutil.copy(FIXTURES / "redis-layout-3-models.rdb", tmp_path / "appendonly.aof")
    with (
        new_store("memory" if kind == "backup" else kind, tmp_path) as store,
        real_server("--store", store) as address,
        tensorops.Client(address) as client,
    ):
        if kind == "backup":
            command(address, "restore", Path(__file__).parent / "backup_models")
        assert answer(client) == (1, 7)
        assert client.get_map("scale.1.model.onnx").options.read_only


def test_a_restored_model_serves_at_once(tmp_path):
    with real_server() as address, tensorops.Client(address) as client:
        client.publish_pipeline("scale", pipeline_of(scaler(7)))
        command(address, "backup", tmp_path / "backup")
    with real_server() as address, tensorops.Client(address) as client:
        command(address, "restore", tmp_path / "backup")
        assert is_ready(address, "scale")
        assert answer(client) == (1, 7)
        assert client.get_map("scale.1.model.onnx").options.read_only


@pytest.mark.parametrize("mirror", [(), ("--redis-mirror", "*")], ids=["direct", "mirrored"])
def test_replicas_republish_and_roll_back_with_no_failed_or_mixed_reply(mirror, tmp_path):
    with ExitStack() as stack:
        store = stack.enter_context(new_store("redis", tmp_path))
        servers = [stack.enter_context(real_server("--store", store, *mirror)) for _ in range(2)]
        publisher, replica = (stack.enter_context(tensorops.Client(each)) for each in servers)
        publisher.publish_pipeline("scale", pipeline_of(scaler(1)))
        done = threading.Event()

        def call(client):
            answers = {answer(client)}
            while not done.wait(0.005):
                answers.add(answer(client))
            return answers

        pool = stack.enter_context(ThreadPoolExecutor(3))
        stack.callback(done.set)
        callers = [pool.submit(call, client) for client in (publisher, replica, replica)]
        for version in range(2, 6):
            publisher.publish_pipeline("scale", pipeline_of(scaler(version)))
            assert answer(replica, version=version) == (version, version)
        publisher.rollback_pipeline("scale")
        wait_until(lambda: answer(replica) == (4, 4))
        done.set()
        assert all(version == factor for each in callers for version, factor in each.result())


def test_a_replica_loads_unasked_and_tries_again_after_a_passing_failure(tmp_path):
    with ExitStack() as stack:
        store = stack.enter_context(new_store("redis", tmp_path))
        first = stack.enter_context(real_server("--store", store))
        second, process = stack.enter_context(server_process("--store", store))
        publisher, replica = (stack.enter_context(tensorops.Client(a)) for a in (first, second))
        publisher.publish_pipeline("scale", pipeline_of(scaler(1)))
        wait_until(lambda: scrape(process)["store_bytes"] > 0)

        # The replica cannot put a model's pieces together.
        limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        publisher.publish_pipeline("scale", pipeline_of(scaler(2)))
        with pytest.raises(tensorops.Error, match="cannot write a file in memory"):
            answer(replica)
        assert not is_ready(second, "scale")
        assert answer(replica, version=1) == (1, 1)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)
        wait_until(lambda: is_ready(second, "scale"))
        assert answer(replica) == (2, 2)


def copy_with_damage(source, target):
    """Restores a backup in which the last model has an operator that does not exist."""
    response, request = (
        message_class(f"tensorops.v1.{n}") for n in ("BackupResponse", "RestoreRequest")
    )
    with grpc.insecure_channel(source) as channel:
        parts = list(channel.unary_stream("/tensorops.v1.BackupService/Backup")(b""))
    parts[-1] = parts[-1].replace(b"Mul", b"Mux")
    header = request(header={"contents": response.FromString(parts[0]).contents})
    messages = [header.SerializeToString(), *parts[1:], request(commit={}).SerializeToString()]
    with grpc.insecure_channel(target) as channel:
        list(channel.stream_stream("/tensorops.v1.BackupService/Restore")(iter(messages)))


def test_a_stored_model_that_does_not_load_disables_only_its_version(tmp_path, capfd):
    with real_server() as source, tensorops.Client(source) as client:
        for factor in 1, 2:
            client.publish_pipeline("scale", pipeline_of(scaler(factor)))
        for is_restart in False, True:
            with real_server("--store", f"dir:{tmp_path}/maps") as address:
                if not is_restart:
                    copy_with_damage(source, address)
                assert is_ready(address, "scale", 1) and not is_ready(address, "scale")
                with tensorops.Client(address) as damaged:
                    assert answer(damaged, version=1) == (1, 1)
                    with pytest.raises(tensorops.Error, match=r"is disabled.*Mux") as caught:
                        answer(damaged)
                    assert caught.value.code == StatusCode.FAILED_PRECONDITION
                assert read_log(capfd, "disabling").count("disabling a version") == 1
