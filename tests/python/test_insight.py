"""Seeing into calls: profiles, the log of slow ones, and metrics by version."""

import re
import subprocess
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tensorops
from harness import ROOT, addresses_of, new_store, scrape, server_process, wait_until
from http_calls import fetch, tensor
from tensorops import _contract
from tensorops._messages import _wire

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
TRACEPARENT = f"00-{TRACE_ID}-00f067aa0ba902b7-01"
PARTS = ["wait", "light", "heavy", "encoding"]


def make_pipeline():
    pipeline = tensorops.Pipeline()
    x = pipeline.input("x", np.int64, [-1])
    pipeline.output("first", pipeline.cast(x, np.int32, name="light"))
    pipeline.output("second", pipeline.encode(x, 2_000_000, "multi_hot", name="heavy"))
    return pipeline


@contextmanager
def logging_server(tmp_path, threshold):
    """Gives a client, the addresses, and a function that gives the lines about slow runs."""
    flags = ["--slow-call-threshold", threshold, "--log-level=warn", "--http-listen=127.0.0.1:0"]
    with (
        (log := tmp_path / "log").open("w") as file,
        server_process(*flags, log=file) as (address, process),
        tensorops.Client(address) as client,
    ):
        client.publish_pipeline("p", make_pipeline())
        pattern = r"slow call: (?:RunPipeline|ModelInfer).*"
        yield client, addresses_of(process), lambda: re.findall(pattern, log.read_text())


def test_a_call_gives_its_profile_only_when_asked(client):
    client.publish_pipeline("profiled", make_pipeline())
    for pipeline in ("profiled", make_pipeline()):
        assert client.run_pipeline(pipeline, {"x": [1]}, request_id="r").profile == []
        profile = client.run_pipeline(pipeline, {"x": [1]}, profile=True).profile
        assert [name for name, _ in profile] == PARTS
        assert all(0 < seconds < 30 for _, seconds in profile)
    client.delete_pipeline("profiled", all_versions=True)


def test_the_command_and_http_show_the_profile(tmp_path):
    with logging_server(tmp_path, "0") as (_, addresses, lines):
        run = ["pipeline", "run", "p", "x=1,2", "--select=first", "-f", "json", "--profile"]
        command = [ROOT / "build/bin/tensorops", "-a", addresses["grpc"], *run]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        header, *rows = map(str.split, done.stderr.splitlines())
        assert (done.stdout, header) == ("[1, 2]\n", ["PART", "MS"])
        assert [row[0] for row in rows] == PARTS
        assert max(rows, key=lambda row: float(row[1]))[2] == "#" * 40

        body = {"inputs": [tensor([1], shape=[1])], "outputs": [{"name": "first"}]}
        body["parameters"] = {"profile": True}
        _, reply = fetch(addresses["http"], "/v2/models/p/infer", body)
        assert re.findall(r"(\w+)=\d+\.\d+", reply["parameters"]["profile"]) == PARTS
        assert lines() == []


def test_a_slow_call_is_logged_with_its_callers_ids_as_plain_text(tmp_path):
    with logging_server(tmp_path, "0.000001") as (client, addresses, lines):
        hostile = 'a\n2027 error "forged"\x1b[2J' + "x" * 5000
        client.run_pipeline("p", {"x": [1, 2, 3]}, request_id=hostile, traceparent=TRACEPARENT)
        body = {"inputs": [tensor([1], shape=[1])], "outputs": [{"name": "first"}]}
        headers = {"X-Request-Id": "by-header", "traceparent": TRACEPARENT}
        fetch(addresses["http"], "/v2/models/p/infer", body, headers)
        with grpc.insecure_channel(addresses["grpc"]) as channel, pytest.raises(grpc.RpcError):
            fields = {"pipeline_name": "p", "inputs": {"x": np.array([-1, 0])}}
            channel.unary_unary(_contract.RUN_PIPELINE.path)(
                _wire.encode(_contract.RUN_PIPELINE.request_type, fields),
                metadata=[("x-request-id", "by-metadata"), ("traceparent", "00-forged-0-0")],
            )
        wait_until(lambda: len(lines()) == 3)
        first, second, third = (
            next(line for line in lines() if mark in line)
            for mark in ("forged", "by-header", "by-metadata")
        )
    assert 'OK; pipeline "p" version 1; 3 rows; wait ' in first and len(first) < 600
    assert re.search(r'slowest steps "\w+" [\d.]+ ms, "\w+" [\d.]+ ms; encoding', first)
    assert r'request id "a\n2027 error \"forged\"\x1b[2J' in first
    assert first.endswith(f"; trace id {TRACE_ID}")
    assert second.endswith(f'request id "by-header"; trace id {TRACE_ID}')
    assert 'INVALID_ARGUMENT; pipeline "p" version 1; 2 rows' in third
    assert third.endswith('request id "by-metadata"')


def test_the_log_is_limited_in_rate_and_spares_quick_calls(tmp_path):
    small = tensorops.Pipeline()
    small.output("y", small.input("x", np.int64, [-1]))
    with logging_server(tmp_path, "0.000001") as (client, _, lines):
        calls = 0
        while not any("more since the last line" in line for line in lines()):
            calls += len([client.run_pipeline(small, {"x": [1]}) for _ in range(20)])
            assert calls < 200_000
        assert len(lines()) < calls / 2
    with logging_server(tmp_path, "600") as (client, _, lines):
        client.run_pipeline("p", {"x": [1]})
        assert client.is_serving() and lines() == []


@pytest.mark.parametrize("kind", ["memory", "redis"])
def test_each_version_has_series_that_go_with_it(kind, tmp_path):
    def runs(series, version, status="OK"):
        labels = f'pipeline="p",version="{version}",status="{status}"'
        return series.get(f"pipeline_version_runs_total{{{labels}}}")

    echo = tensorops.Pipeline()
    echo.output("y", echo.cast(echo.input("x", np.float32, [-1]), np.int8))
    with (
        new_store(kind, tmp_path) as store,
        server_process("--store", store) as (address, process),
        tensorops.Client(address) as client,
    ):
        client.publish_pipeline("p", echo)
        client.publish_pipeline("p", echo, activate=False)
        for rows, version in [(1, None), (256, None), (300, 2)]:
            client.run_pipeline("p", {"x": np.zeros(rows)}, version=version)
        with pytest.raises(tensorops.InvalidArgumentError):
            client.run_pipeline("p", {"x": [1e9]}, version=2)
        series = scrape(process)
        assert [runs(series, 1), runs(series, 2), runs(series, 2, "INVALID_ARGUMENT")] == [2, 1, 1]
        assert series['pipeline_version_seconds_count{pipeline="p",version="2"}'] == 2
        assert series['pipeline_version_info{pipeline="p",version="1",state="active"}'] == 1
        assert series['pipeline_version_info{pipeline="p",version="2",state="inactive"}'] == 1
        assert series['pipeline_rows_sum{pipeline="p"}'] == 557
        assert series['pipeline_rows_bucket{pipeline="p",le="256"}'] == 2

        client.delete_pipeline("p", 2)
        series = scrape(process)
        assert not [name for name in series if 'version="2"' in name] and runs(series, 1) == 2
        assert series['pipeline_runs_total{pipeline="p",status="OK"}'] == 3
