"""Data directories and backups hold every row, so only their owner may read them."""

import os
import subprocess

import pytest
import tensorops
from harness import ROOT, command, real_server, server_process


@pytest.fixture(autouse=True)
def permissive_umask():
    before = os.umask(0o002)
    yield
    os.umask(before)


def mode_of(path):
    return path.stat().st_mode & 0o777


def assert_private(folder):
    paths = [folder, *folder.rglob("*")]
    assert len(paths) > 2
    assert [path for path in paths if mode_of(path) != (0o700 if path.is_dir() else 0o600)] == []


def test_a_new_directory_an_open_one_and_a_salvaged_one(tmp_path):
    data = tmp_path / "data"
    with real_server("--store", f"dir:{data}") as address, tensorops.Client(address) as client:
        client.load_map("m", [1, 2], [[1.0], [2.0]])
        assert_private(data)

    # As Kubernetes leaves a volume for its fsGroup, and as a umask of 022 does.
    subprocess.run(["chmod", "-R", "g+rwX,o+rX", data], check=True)
    with real_server("--store", f"dir:{data}") as address, tensorops.Client(address) as client:
        assert client.get_map("m").size == 2
        assert_private(data)

    salvage = [ROOT / "build/bin/tensorops-server", "salvage", data, tmp_path / "saved"]
    subprocess.run(salvage, check=True, capture_output=True)
    assert_private(tmp_path / "saved")


def test_the_files_that_clients_need_follow_the_umask(tmp_path):
    with server_process(listen=f"unix:{tmp_path}/socket") as (_, process):
        assert mode_of(tmp_path / "socket") == 0o775
        assert mode_of(process.args[process.args.index("--address-file") + 1]) == 0o664


@pytest.mark.parametrize("folder_exists", [False, True])
def test_a_backup(tmp_path, folder_exists):
    folder = tmp_path / "backup"
    if folder_exists:
        folder.mkdir()
    with real_server() as address, tensorops.Client(address) as client:
        client.empty_tensor_map("m")
        command(address, "backup", folder)
    assert_private(folder)
