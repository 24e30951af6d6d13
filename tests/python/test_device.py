"""--device, on the real server, on one built without CUDA, and on one with an emulated GPU."""

import os
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import tensorops
from google.protobuf import text_format
from harness import ROOT, assert_same, wait_until
from tensorops import _contract

REAL = "bin/tensorops-server"
WITHOUT_CUDA = "tests/server_cuda_absent"
EMULATED = "tests/server_cuda_emulated"


class Server:
    def __init__(self, stack, directory, program, flags, environment):
        self._log = directory / "log"
        ready = directory / "addresses"
        command = [ROOT / "build" / program, "--listen=127.0.0.1:0", "--store=memory"]
        command += ["--metrics-listen=127.0.0.1:0", f"--address-file={ready}"]
        command += ["--threads=3", "--max-device-bytes=2MiB", *flags]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **environment}
        with self._log.open("w") as log:
            process = stack.enter_context(subprocess.Popen(command, stderr=log, env=environment))
        stack.callback(process.kill)
        wait_until(lambda: ready.exists() or process.poll() is not None)
        self.exit_status = process.poll()
        if self.exit_status is None:
            self._addresses = dict(line.split() for line in ready.read_text().splitlines())
            self.client = stack.enter_context(tensorops.Client(self._addresses["grpc"]))

    def log(self):
        return self._log.read_text()

    def scrape(self):
        """Every series, without the prefix that all have."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self._addresses['metrics']}/metrics") as reply:
            lines = reply.read().decode().splitlines()
        pairs = (line.rsplit(maxsplit=1) for line in lines if not line.startswith("#"))
        return {name.removeprefix("tensorops_"): float(value) for name, value in pairs}

    def calls(self):
        """Those on the GPU, those on the CPU, and the fallbacks among the latter."""
        metrics = self.scrape()
        names = ['calls_total{device="cuda"}', 'calls_total{device="cpu"}', "fallbacks_total"]
        return tuple(metrics[f"device_{name}"] for name in names)

    def run_pipeline(self, text):
        message = _contract.message_class(_contract.RUN_PIPELINE.request_type)()
        request = text_format.Parse(text, message).SerializeToString()
        with grpc.insecure_channel(self._addresses["grpc"]) as channel:
            return channel.unary_unary("/tensorops.v1.PipelineService/RunPipeline")(request)

    def check_bucketize(self, count):
        values = np.random.default_rng(count).normal(size=count).astype(np.float32)
        expected = np.searchsorted([-1, 0, 1], values, side="right").astype(np.int32)
        assert_same(self.client.bucketize(values, boundaries=[-1, 0, 1]), expected)


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def run(program, *flags, **environment):
            if not (ROOT / "build" / program).exists():
                pytest.skip(f"scripts/test builds {program}")
            return Server(stack, tmp_path, program, flags, environment)

        yield run


UNUSABLE = pytest.mark.parametrize(
    ("program", "flags", "environment", "cause"),
    [
        (REAL, [], {}, "CUDA"),
        (WITHOUT_CUDA, [], {}, "built without CUDA"),
        (EMULATED, [], {"EMULATED_GPU_FAULT": "wrong"}, "differs from the CPU's"),
        (EMULATED, [], {"EMULATED_GPU_FAULT": "20"}, "injected failure"),
        (EMULATED, ["--max-device-bytes=1KiB"], {}, "--max-device-bytes: 1024 bytes"),
    ],
)


@UNUSABLE
def test_cuda_refuses_to_start_and_says_why(start, program, flags, environment, cause):
    server = start(program, "--device=cuda", *flags, **environment)
    assert server.exit_status == 1
    assert "cannot start: --device cuda: " in server.log()
    assert cause in server.log()


@UNUSABLE
def test_auto_serves_from_the_cpu_and_says_why(start, program, flags, environment, cause):
    server = start(program, "--device=auto", *flags, **environment)
    assert "warning --device auto uses no GPU" in server.log()
    assert cause in server.log()
    server.check_bucketize(200_000)
    assert server.client.get_server_info().device == "cpu"
    assert server.calls() == (0, 1, 0)
    assert server.scrape()["device_usable"] == 0


def test_cpu_leaves_the_gpu_alone(start):
    server = start(EMULATED, "--device=cpu")
    server.check_bucketize(3)
    assert "GPU" not in server.log()
    assert server.calls() == (0, 1, 0)


def test_auto_lets_go_of_a_gpu_that_it_has_not_seen_win(start):
    server = start(EMULATED, "--device=auto", "--max-device-bytes=512KiB")
    assert "faster than the CPU at no size measured" in server.log()
    assert server.client.get_server_info().device == "cpu"


def test_cuda_runs_ops_of_every_size_on_the_gpu(start):
    server = start(EMULATED, "--device=cuda")
    assert server.client.get_server_info().device == "cuda"
    server.check_bucketize(3)
    server.check_bucketize(1_000_000)
    shuffled = server.client.stateless_shuffle(np.arange(10, dtype=np.int32), seed=[1, 2])
    assert shuffled.tolist() == [0, 3, 8, 1, 5, 4, 9, 7, 6, 2]
    assert server.calls() == (3, 0, 0)
    metrics = server.scrape()
    values, trees, order = 4 * 1_000_013, 2 * 24, 40
    assert metrics['device_bytes_total{direction="to_device"}'] == values + trees + order
    assert metrics['device_bytes_total{direction="to_host"}'] == values
    assert metrics["device_usable"] == 1


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_small_call_leaves_the_rpc_thread_only_for_the_gpu(start, device):
    server = start(EMULATED, f"--device={device}")
    server.check_bucketize(3)
    wait_until(lambda: server.scrape()['call_seconds_count{method="Bucketize"}'] == 1)
    queued = server.scrape()['queue_seconds_sum{method="Bucketize"}'] > 0
    assert queued == (device == "cuda")


def test_the_steps_of_a_pipeline_run_on_the_gpu(start):
    server = start(EMULATED, "--device=cuda")
    reply = server.run_pipeline("""
        pipeline {
          steps { name: "buckets" bucketize {
            input { dtype: DT_FLOAT tensor_shape { dim { size: 10 } }
                    float_val: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9] }
            boundaries: [1, 2, 3, 4, 5, 6, 7, 8, 9] } }
          steps { name: "mixed" bind { key: "value" value: "buckets.output" }
                  stateless_shuffle { seed: [1, 2] } }
          outputs { key: "order" value { reference: "mixed.output" } }
        }""")
    assert np.array([0, 3, 8, 1, 5, 4, 9, 7, 6, 2], np.int32).tobytes() in reply
    assert server.calls() == (2, 0, 0)


def test_concurrent_calls_share_the_gpu(start):
    server = start(EMULATED, "--device=cuda")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(server.check_bucketize, range(50_000, 50_030)))
    on_gpu, on_cpu, fallbacks = server.calls()
    assert (on_gpu > 0, on_gpu + on_cpu, fallbacks) == (True, 30, on_cpu)


def test_a_table_past_the_cap_is_shuffled_on_the_cpu(start):
    server = start(EMULATED, "--device=cuda")
    table = np.repeat(np.arange(10, dtype=np.int32), 100_000).reshape(10, -1)
    shuffled = server.client.stateless_shuffle(table, seed=[1, 2])
    assert_same(shuffled, table[[0, 3, 8, 1, 5, 4, 9, 7, 6, 2]])
    assert server.calls() == (0, 1, 1)
    assert server.scrape()["device_usable"] == 1


def test_a_gpu_that_dies_under_load_fails_no_call_and_is_set_aside(start):
    # It lasts through start-up and some of the calls.
    server = start(EMULATED, "--device=cuda", EMULATED_GPU_FAULT="15000")
    for _ in range(40):
        server.check_bucketize(400_000)
    on_gpu, on_cpu, fallbacks = server.calls()
    assert (on_gpu > 0, on_gpu + on_cpu, fallbacks) == (True, 40, 3)
    assert server.scrape()["device_usable"] == 0
    assert server.client.get_server_info().device == "cpu"
    assert server.log().count("the GPU is set aside") == 1
