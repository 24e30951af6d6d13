"""Which calls go through a proxy, and where a token may go without TLS.

Another machine is played by a name that only the test's proxy knows, so nothing leaves loopback.
"""

import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import tensorops
from harness import ROOT, command, real_server
from relays import http_proxy
from tensorops._transport._address import proxy_variable

REMOTE = "server.test:50051"
UNENCRYPTED = f"the token would go to {REMOTE} unencrypted"


@pytest.fixture
def set_proxy(monkeypatch):
    """Puts a proxy in the environment, which leads to `target`. Gives the hosts asked of it."""
    for name in ("grpc_proxy", "https_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    with ExitStack() as proxies:

        def start(target=None):
            url, asked = proxies.enter_context(http_proxy(target))
            monkeypatch.setenv("http_proxy", url.replace("//", "//user:hush@"))
            return asked

        yield start


@pytest.fixture
def guarded(set_proxy, tmp_path, monkeypatch):
    """REMOTE is a server that needs the token `secret`. Gives the hosts asked of the proxy."""
    (tmp_path / "tokens").write_text("read-write secret\n")
    monkeypatch.setenv("TENSOROPS_TOKEN", "secret")
    monkeypatch.setenv("PATH", str(ROOT / "build/bin"), prepend=":")
    with real_server("--tokens", tmp_path / "tokens") as address:
        yield set_proxy(address)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_calls_to_loopback_all_go_direct(connect, address, set_proxy, host):
    asked = set_proxy()
    address = address.replace("127.0.0.1", host)
    echo = tensorops.Pipeline()
    echo.output("y", echo.input("x", np.int64, [-1]))
    for client in (connect(address), connect([address, address])):
        client.load_map("m", [1], [2], replace=True)
        assert client.open_map("m").export().values.tolist() == [2]
        assert client.run_pipeline(echo, {"x": [3]}).outputs["y"].tolist() == [3]
    assert command(address, "map", "size", "m") == "1\n"
    assert asked == []


def test_a_failure_by_way_of_a_proxy_says_so(connect, set_proxy, tmp_path):
    asked = set_proxy()

    def failures(address):
        with pytest.raises(tensorops.UnavailableError) as raised:
            connect(address, max_attempts=1).list_maps()
        return str(raised.value), command(address, "map", "list", status=1)

    for message in failures(REMOTE):
        assert "through the proxy in http_proxy" in message and "hush" not in message
    assert set(asked) == {REMOTE}
    for message in failures(f"unix:{tmp_path}/down"):
        assert "the proxy" not in message


def test_the_first_proxy_variable_that_is_set_decides(set_proxy, monkeypatch):
    set_proxy()
    monkeypatch.setenv("https_proxy", "")
    assert proxy_variable(REMOTE) is None
    monkeypatch.setenv("grpc_proxy", "http://127.0.0.1:1")
    assert proxy_variable(REMOTE) == "grpc_proxy"


def test_only_loopback_and_unix_sockets_get_a_token_without_tls(connect):
    """Making a client connects to nothing."""
    local = ["127.0.0.1:1", "127.9.8.7:1", "LocalHost:1", "[::1]:1", "0.0.0.0:1", "[::]:1"]
    local += ["[::ffff:127.0.0.1]:1", "unix:socket", "dns:///localhost:1"]
    connect(local, token="secret")
    remote = ["192.0.2.1:1", "[2001:db8::1]:1", "[::ffff:192.0.2.1]:1", "127.0.0.1.test:1"]
    for address in [*remote, "localhost.test:1", "server.test"]:
        with pytest.raises(ValueError, match="unencrypted") as raised:
            connect([*local, address], token="secret")
        assert address in str(raised.value) and "secret" not in str(raised.value)
        connect(address)
        connect(address, token="secret", tls=tensorops.Tls())


def test_a_client_sends_a_plaintext_token_when_told_to(connect, guarded, tmp_path):
    client = connect(REMOTE, token="secret", allow_plaintext_tokens=True)
    # The command loads this, and has to be passed the option.
    (tmp_path / "m.csv").write_text("id,x\n1,2\n")
    client.load_file("m", tmp_path / "m.csv")
    assert [info.size for info in client.list_maps()] == [1]


def test_the_commands_send_a_plaintext_token_only_when_told_to(guarded, tmp_path, monkeypatch):
    def python(*arguments):
        program = [sys.executable, "-m", "tensorops", *arguments, "-a", REMOTE]
        return subprocess.run(program, capture_output=True, text=True, timeout=120)

    export = ["map", "export", "m", "-o", tmp_path / "m.parquet"]
    assert UNENCRYPTED in command(REMOTE, "map", "list", status=1)
    assert UNENCRYPTED in command(REMOTE, "load", status=1)
    assert UNENCRYPTED in python(*export).stderr
    monkeypatch.setenv("TENSOROPS_ALLOW_PLAINTEXT_TOKENS", "false")
    assert UNENCRYPTED in command(REMOTE, "map", "list", status=1)
    assert UNENCRYPTED in python(*export).stderr
    assert guarded == []

    (tmp_path / "m.csv").write_text("id,x\n1,2\n")
    command(REMOTE, "map", "load", "m", tmp_path / "m.csv", "--allow-plaintext-tokens")
    # Python writes this, and has to be passed the option.
    command(REMOTE, *export, "--allow-plaintext-tokens")
    assert (tmp_path / "m.parquet").read_bytes().startswith(b"PAR1")
    monkeypatch.setenv("TENSOROPS_ALLOW_PLAINTEXT_TOKENS", "1")
    assert command(REMOTE, "map", "size", "m") == "1\n"
