"""The programs switch off gRPC's EventEngine hand-offs, whatever else GRPC_EXPERIMENTS holds."""

import re
import subprocess

import pytest
from harness import ROOT, server_process

HAND_OFFS = {"event_engine_client", "event_engine_listener"}
CASES = pytest.mark.parametrize(
    ("variable", "off"),
    [
        (None, HAND_OFFS),
        ("-event_engine_dns", HAND_OFFS | {"event_engine_dns"}),
        ("event_engine_client", {"event_engine_listener"}),
    ],
)


def set_environment(monkeypatch, variable):
    """Also makes gRPC log the experiments that differ from its defaults."""
    monkeypatch.setenv("GRPC_VERBOSITY", "debug")
    monkeypatch.delenv("GRPC_EXPERIMENTS", raising=False)
    if variable:
        monkeypatch.setenv("GRPC_EXPERIMENTS", variable)


def switched_off(log):
    """Leaves out the experiments that gRPC switches off because they depend on these."""
    (line,) = re.findall(r"gRPC experiments.*", log)
    return set(re.findall(r"(\w+):off", line)) & (HAND_OFFS | {"event_engine_dns"})


@CASES
def test_the_server(monkeypatch, capfd, variable, off):
    set_environment(monkeypatch, variable)
    with server_process("--log-level", "debug"):
        pass
    assert switched_off(capfd.readouterr().err) == off


@CASES
def test_the_command(monkeypatch, tmp_path, variable, off):
    set_environment(monkeypatch, variable)
    command = [ROOT / "build/bin/tensorops", "-a", f"unix:{tmp_path}/absent", "health"]
    assert switched_off(subprocess.run(command, capture_output=True, text=True).stderr) == off
