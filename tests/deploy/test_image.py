"""The image, run as `docker run` would."""

import json
import os
import re
from pathlib import Path
from subprocess import PIPE

import pytest
from container import CONFIG, IMAGE_ROOT, container, new_volume, private_network
from support import ROOT

HEALTH_CHECK = CONFIG["Healthcheck"]["Test"][1:]


@pytest.fixture
def start(tmp_path):
    """Starts containers that share a volume."""
    (path,) = CONFIG["Volumes"]
    mounts = {path: new_volume(tmp_path / "volume", path)}
    with private_network() as network:
        yield lambda *arguments, **options: container(network, *arguments, mounts=mounts, **options)


def test_serves_each_op_and_keeps_maps_on_its_volume(start):
    with start("--allow-anonymous") as server:
        server.await_success(HEALTH_CHECK)
        server.call_each_op()
        server.run("tensorops", "map", "export", "items", "-o", "items.parquet")
        server.run("tensorops", "map", "load", "items", "items.parquet", "--replace")
    with start("--allow-anonymous") as server:
        server.await_success(HEALTH_CHECK)
        assert (
            server.run("tensorops", "map", "lookup", "items", "7", "-f", "json") == "[4.0, 5.0]\n"
        )


def test_listens_on_the_exposed_ports_and_is_not_root(start):
    with start("--allow-anonymous") as server:
        server.await_success(HEALTH_CHECK)
        # Unlike 127.0.0.1, this address reaches only a socket that is bound to all of them.
        for port in CONFIG["ExposedPorts"]:
            server.run("bash", "-c", f"</dev/tcp/127.0.0.2/{port.removesuffix('/tcp')}")
        assert Path(f"/proc/{server.pid}").stat().st_uid != 0


def test_as_pid_1_it_turns_unhealthy_drains_and_exits(start):
    with start("--allow-anonymous", "--drain-delay", "600") as server:
        server.await_success(HEALTH_CHECK)
        assert server.run("cat", "/proc/1/cmdline").startswith("tensorops-server\0")
        server.terminate()
        server.await_success(["sh", "-c", '"$@"; test $? = 1', "sh", *HEALTH_CHECK])
        server.call_each_op()
        server.run("tensorops", "map", "export", "items", "-o", "items.parquet")
        server.run("tensorops", "map", "load", "items", "items.parquet", "--replace")
        server.terminate()
        assert server.process.wait(60) == 0


def test_is_not_open_to_all_unless_told(start):
    with start(stderr=PIPE, text=True) as server:
        assert server.process.wait(60) == 1
        assert "--allow-anonymous" in server.process.stderr.read()


def test_runs_on_the_pinned_grpc(start):
    pins = (ROOT / "scripts/requirements/conda.txt").read_text()
    (version,) = re.findall(r"^libgrpc=(.*)$", pins, re.MULTILINE)
    with start("--allow-anonymous") as server:
        server.await_success(HEALTH_CHECK)
        (loaded,) = set(re.findall(r"/\S*/libgrpc\+\+\.so\S*", server.run("cat", "/proc/1/maps")))
    assert loaded == f"/usr/lib/tensorops/libgrpc++.so.{version.rpartition('.')[0]}"
    assert not list(IMAGE_ROOT.glob("usr/lib/*-linux-gnu/libgrpc*"))

    (record,) = IMAGE_ROOT.glob("usr/share/doc/tensorops/conda-meta/libgrpc-*.json")
    assert json.loads(record.read_text())["version"] == version
    assert list(IMAGE_ROOT.glob(f"usr/share/doc/tensorops/licenses/libgrpc-{version}-*/*"))


@pytest.mark.parametrize(
    "pattern",
    [
        "usr/share/doc/tensorops/licenses/libhiredis-*/*",
        "usr/share/doc/tensorops/licenses/libzip-*/*",
        "usr/share/doc/tensorops/licenses/openssl-*/*",
        "usr/share/doc/tensorops/farmhash.copyright",
        "usr/share/doc/tensorops/highwayhash.copyright",
    ],
)
def test_has_the_licence(pattern):
    assert list(IMAGE_ROOT.glob(pattern))


def test_has_no_build_tools():
    programs = {path.name for path in IMAGE_ROOT.glob("**/bin/*")}
    assert "tensorops" in programs
    assert not programs & {"c++", "cmake", "micromamba", "nvcc", "protoc", "python3"}


def test_only_the_cuda_variant_looks_for_the_driver():
    server = (IMAGE_ROOT / "usr/bin/tensorops-server").read_bytes()
    assert (b"libcuda.so.1" in server) == (os.environ["IMAGE_CUDA"] == "ON")
