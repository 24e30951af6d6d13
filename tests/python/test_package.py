"""Installation, the public surface, and life beside other libraries."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata

import grpc
import pytest
import tensorops
from harness import ROOT
from tensorops import _contract


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_checkout(directory):
    for part in ("proto", "client/python"):
        shutil.copytree(ROOT / part, directory / part, ignore=shutil.ignore_patterns("*.binpb"))
    return directory


def wheel(directory):
    # `build` makes the wheel from a source distribution, so this tries both.
    package = copy_checkout(directory) / "client/python"
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", directory / "dist", package)
    return next(directory.glob("dist/*.whl"))


def git_url(directory):
    git = ["git", "-C", copy_checkout(directory), "-c", "user.name=t", "-c", "user.email=t@t.test"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *arguments)
    return f"git+{directory.as_uri()}#subdirectory=client/python"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_pip_installs_a_working_package(source, address, tmp_path):
    site = tmp_path / "site"
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "install", *offline, "-t", site, source(tmp_path / "source"))
    program = f"import tensorops as t; print(t.__file__, t.Client({address!r}).bucketize([5], [0]))"
    output = run(sys.executable, "-c", program, env=os.environ | {"PYTHONPATH": str(site)})
    assert output == f"{site}/tensorops/__init__.py [1]\n"
    assert (site / "tensorops/py.typed").exists()


def test_the_package_has_the_servers_version(blocking):
    assert metadata.version("tensorops") == blocking.get_server_info().version


def test_every_rpc_of_the_contract_has_a_method():
    text = "".join(path.read_text() for path in ROOT.glob("proto/tensorops/v1/*.proto"))
    methods = [item for item in vars(_contract).values() if isinstance(item, _contract.Method)]
    ours = {method.path.rpartition("/")[2] for method in [*methods, *_contract.OPS.values()]}
    only_the_commands = {"Backup", "Restore"}
    assert ours | only_the_commands == {*re.findall(r"^\s*rpc (\w+)", text, re.MULTILINE), "Check"}


def test_both_clients_have_the_same_calls():
    def calls(client):
        names = [name for name in dir(client) if not name.startswith("_") or name == "__init__"]
        return {name: inspect.signature(getattr(client, name)).parameters for name in names}

    assert calls(tensorops.Client) == calls(tensorops.AsyncClient)


def test_a_users_own_health_stubs_work_beside_ours(address, blocking):
    from grpc_health.v1 import health_pb2, health_pb2_grpc

    with grpc.insecure_channel(address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING
    assert blocking.is_serving()


def test_a_type_checker_sees_through_the_blocking_methods(tmp_path):
    (tmp_path / "user.py").write_text(
        "from typing import assert_type\n"
        "import tensorops\n"
        "def use(client: tensorops.Client) -> None:\n"
        "    assert_type(client.open_map('m').batch_lookup([1]), tensorops.LookupResult)\n"
        "    client.get_map(7)  # type: ignore[arg-type]\n"
    )
    assert "Success" in run(sys.executable, "-m", "mypy", "--strict", "user.py", cwd=tmp_path)


def test_the_documented_examples_run(address, command_on_path):
    page = (ROOT / "docs/python.md").read_text().replace("127.0.0.1:50051", address)
    examples = re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    printed = re.findall(r"^ *print\(.*\)  # (.*)$", "".join(examples), re.MULTILINE)
    assert run(sys.executable, "-c", "".join(examples)).splitlines() == printed != []
