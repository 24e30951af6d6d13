"""tensorops.serve()."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import tensorops
from harness import IS_WHEEL, python, wait_until

pytestmark = pytest.mark.usefixtures("command_on_path")


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_server_lasts_as_long_as_its_block_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSOROPS_TOKENS", "meant-for-another-server")
    with tensorops.serve() as server, tensorops.serve() as other:
        client = tensorops.Client(server.address, max_attempts=1)
        client.load_map("m", [1], [2])
        assert client.get_server_info().store == "memory"
        assert tensorops.Client(other.address).list_maps() == []
        with build_opener(ProxyHandler({})).open(
            f"http://{server.metrics_address}/metrics"
        ) as page:
            assert b'map="m"' in page.read()
    with pytest.raises(tensorops.UnavailableError):
        client.is_serving()
    server.close()
    assert list(tmp_path.iterdir()) == []


def test_flags_are_keywords(tmp_path):
    flags = {"store": f"dir:{tmp_path}/my maps", "listen": f"unix:{tmp_path}/a socket"}
    flags |= {"max_maps": 7, "sync_writes": False, "allow_anonymous": True, "tokens": None}
    flags |= {"stall_timeout": timedelta(minutes=2), "metrics_listen": "off"}
    with tensorops.serve(**flags) as server, tensorops.Client(server.address) as client:
        assert (client.get_server_info().max_maps, server.metrics_address) == (7, None)
        client.load_map("m", [1], [2])
    with tensorops.serve(**flags) as server, tensorops.Client(server.address) as client:
        assert client.open_map("m")[1] == 2


@pytest.mark.parametrize(
    ("flags", "cause"), [({"no_such": 1}, "--no-such"), ({"pipelines": "/no/such"}, "/no/such")]
)
def test_a_server_that_cannot_start_says_why(flags, cause):
    with pytest.raises(RuntimeError, match=cause):
        tensorops.serve(**flags)


def test_a_server_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(tensorops.serve).result()
    with server, tensorops.Client(server.address) as client:
        with pytest.raises(subprocess.TimeoutExpired):
            server._process.wait(0.3)
        assert client.is_serving()


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGINT])
def test_a_server_ends_with_its_parent(end):
    program = "import tensorops; print(tensorops.serve()._process.pid, flush=True); input()"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as parent:
        pid = int(parent.stdout.readline())
        assert is_running(pid)
        parent.send_signal(end)
        wait_until(lambda: not is_running(pid))


def test_neither_ctrl_c_nor_a_childs_exit_stops_the_server():
    program = """
        import os, signal, sys, time, tensorops
        os.setsid()
        with tensorops.serve() as server:
            if os.fork() == 0:
                sys.exit()
            os.wait()
            try:
                os.killpg(0, signal.SIGINT)
                time.sleep(20)
            except KeyboardInterrupt:
                time.sleep(0.2)
            print(tensorops.Client(server.address).is_serving())"""
    assert python(program) == "True\n"


def test_only_the_pure_package_takes_the_server_from_the_path(monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    if IS_WHEEL:
        with tensorops.serve() as server:
            assert tensorops.Client(server.address).is_serving()
    else:
        with pytest.raises(FileNotFoundError, match="PATH"):
            tensorops.serve()
