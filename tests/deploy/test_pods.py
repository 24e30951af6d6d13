"""The image, run with the environment, volumes and probes that the Kubernetes overlays give it."""

import re
import secrets
import shutil
from contextlib import contextmanager

import pytest
import yaml
from container import CONFIG, IMAGE_ROOT, container, new_volume, private_network
from support import (
    PIPELINES,
    ROOT,
    attempt,
    await_from,
    environment_of,
    make_certificates,
    render,
    run,
    running,
)

PROBES = ["startupProbe", "readinessProbe", "livenessProbe"]
TOKEN, REDIS_PASSWORD = secrets.token_hex(), secrets.token_hex()
AS_WRITER = {"TENSOROPS_TOKEN": TOKEN}


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """The Secrets and the ConfigMap that docs/deployment.md asks for."""
    directory = tmp_path_factory.mktemp("tls")
    make_certificates(directory, "DNS:tensorops")
    return {
        "tensorops-tokens": {"tokens": f"read-write {TOKEN}\n"},
        "tensorops-redis": {"address": "redis://127.0.0.1:6379", "password": REDIS_PASSWORD},
        "tensorops-tls": {
            name: (directory / name).read_text() for name in ("ca.crt", "tls.crt", "tls.key")
        },
        "tensorops-pipelines": {path.name: path.read_text() for path in PIPELINES.iterdir()},
    }


def project(directory, files, mode, group):
    """Lays files out as the kubelet does, behind two links."""
    (directory / "..2000_01_01").mkdir(parents=True)
    (directory / "..data").symlink_to("..2000_01_01")
    for name, text in files.items():
        path = directory / name
        path.symlink_to(f"..data/{name}")
        path.write_text(text)
        path.chmod(mode)
        run("chgrp", str(group), path)


@pytest.fixture
def network():
    with private_network() as network:
        yield network


@pytest.fixture
def start(network, objects, tmp_path):
    """Starts an overlay's pod, and gives its container once each probe has passed."""

    @contextmanager
    def start_pod(*kustomization, node_mounts=None):
        manifests = yaml.safe_load_all(render(*kustomization))
        (deployment,) = (item for item in manifests if item["kind"] == "Deployment")
        pod = deployment["spec"]["template"]["spec"]
        (server,) = pod["containers"]
        user = pod["securityContext"]
        assert f"{user['runAsUser']}:{user['runAsGroup']}" == CONFIG["User"]

        paths = {mount["name"]: mount["mountPath"] for mount in server["volumeMounts"]}
        mounts = {path: tmp_path / name for name, path in paths.items()} | (node_mounts or {})
        for volume in pod["volumes"]:
            directory = tmp_path / volume["name"]
            match volume:
                case _ if directory.exists():
                    pass
                case {"secret": {"secretName": name, "defaultMode": mode}}:
                    project(directory, objects[name], mode, user["fsGroup"])
                case {"configMap": {"name": name}}:
                    project(directory, objects[name], 0o644, user["fsGroup"])
                case _:
                    new_volume(directory, paths[volume["name"]])

        with container(network, mounts=mounts, environment=environment_of(server, objects)) as it:
            it.probes = [server[probe]["exec"]["command"] for probe in PROBES]
            for probe in it.probes:
                it.await_success(probe)
            yield it

    return start_pod


@pytest.fixture
def redis(network, tmp_path):
    command = ["redis-server", "--bind", "127.0.0.1", "--requirepass", REDIS_PASSWORD]
    command += ["--appendonly", "yes"]
    with running(*network, *command, cwd=tmp_path) as process:
        await_from(process, lambda: attempt(*network, "redis-cli", "ping").returncode == 0)
        yield process


@pytest.mark.parametrize("overlay", ["durable", "redis"])
def test_maps_outlive_the_pod(start, redis, overlay):
    with start(overlay) as pod:
        assert "token" in pod.attempt("tensorops", "map", "list").stderr
        pod.call_each_op(environment=AS_WRITER)
        pod.terminate()
        assert pod.process.wait(60) == 0
    with start(overlay) as pod:
        assert pod.run("tensorops", "map", "size", "items", environment=AS_WRITER) == "1\n"


@pytest.fixture
def tls_redis(network, objects, tmp_path, monkeypatch):
    """Takes only TLS and the documented user, and is in the Secret. Gives its authority's file."""
    directory = tmp_path / "tls-redis"
    directory.mkdir()
    make_certificates(directory, "IP:127.0.0.1")
    page = (ROOT / "docs/redis.md").read_text()
    (rules,) = re.findall(r"^ACL SETUSER (.*?)```", page, re.MULTILINE | re.DOTALL)
    user = " ".join(rules.replace("PASSWORD", REDIS_PASSWORD).split())
    (directory / "users.acl").write_text(f"user default off\nuser {user}\n")
    secret = {
        "address": "rediss://tensorops@127.0.0.1:6380",
        "password": REDIS_PASSWORD,
        "ca.crt": (directory / "ca.crt").read_text(),
    }
    monkeypatch.setitem(objects, "tensorops-redis", secret)
    command = """redis-server --bind 127.0.0.1 --port 0 --tls-port 6380 --aclfile users.acl
        --tls-cert-file tls.crt --tls-key-file tls.key --tls-auth-clients no --appendonly yes"""
    with running(*network, *command.split(), cwd=directory):
        yield directory / "ca.crt"


def test_redis_over_tls_with_a_private_authority(start, tls_redis):
    with start("redis", "redis-ca-cert") as pod:
        pod.call_each_op(environment=AS_WRITER)
        # The image's own authorities do not know it.
        command = "env -u TENSOROPS_REDIS_CA_CERT tensorops-server --listen 127.0.0.1:0"
        result = pod.attempt(*command.split(), "--metrics-listen=off", "--http-listen=off")
        assert result.returncode == 1
        assert "cannot be trusted" in result.stderr


def test_redis_over_tls_with_an_authority_of_the_system(start, tls_redis, tmp_path):
    assert (IMAGE_ROOT / "etc/ssl/certs/ca-certificates.crt").exists()
    system = tmp_path / "system"
    system.mkdir()
    shutil.copy(tls_redis, system / "ca-certificates.crt")
    with start("redis", node_mounts={"/etc/ssl/certs": system}) as pod:
        pod.call_each_op(environment=AS_WRITER)


def test_probes_pass_where_a_client_without_a_certificate_cannot(start):
    with start("durable", "mutual-tls") as pod:
        pod.call_each_op(environment=AS_WRITER)
        anonymous = ["env", "-u", "TENSOROPS_CLIENT_CERT", "-u", "TENSOROPS_CLIENT_KEY"]
        for probe in pod.probes:
            assert pod.attempt(*anonymous, *probe).returncode == 1


def test_an_outage_of_redis_restarts_no_replica(start, redis):
    with start("redis") as pod:
        redis.kill()
        assert pod.attempt("tensorops", "map", "list", environment=AS_WRITER).returncode == 1
        for probe in pod.probes:
            pod.run(*probe)


def test_pipelines_load_from_a_config_map(start):
    with start("durable", "pipelines") as pod:
        command = ["tensorops", "pipeline", "list"]
        assert "bins" in pod.run(*command, environment=AS_WRITER)


def test_the_gpu_component_serves_also_without_a_device(start):
    with start("durable", "gpu") as pod:
        pod.call_each_op(environment=AS_WRITER)


def test_the_gpu_component_finds_the_driver_where_gke_mounts_it(start, tmp_path):
    driver = tmp_path / "driver"
    driver.mkdir()
    # Any library will do for the driver.
    shutil.copy(next(IMAGE_ROOT.glob("usr/lib/*/libdl.so.2")), driver / "libcuda.so.1")
    # What else the node has there must not displace the image's libraries.
    for library in IMAGE_ROOT.glob("opt/tensorops/env/lib/*.so*"):
        (driver / library.name).write_text("no library")
    mounts = {"/usr/local/nvidia/lib64": driver}
    command = ["env", "LD_PRELOAD=libcuda.so.1", "tensorops-server", "--version"]
    with start("durable", node_mounts=mounts) as pod:
        assert "cannot be preloaded" in pod.attempt(*command).stderr
    with start("durable", "gpu", node_mounts=mounts) as pod:
        result = pod.attempt(*command)
        assert (result.returncode, result.stderr) == (0, "")
