"""Other projects' clients and languages."""

import asyncio
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest
import tensorops
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

ROOT = Path(__file__).parents[2]
IDS = np.array([[2**63 - 1, 2**53 + 1]])
ROWS = np.array([[0.1, -1e-30], [3.4e38, 1 / 3]], np.float32)


@pytest.fixture(scope="module")
def url():
    with tensorops.serve(http=True) as server, tensorops.Client(server.address) as client:
        client.load_map("rows", IDS[0], ROWS)
        rank = tensorops.Pipeline()
        ids = rank.input("ids", np.int64, [-1, 2])
        rank.output("ids", ids)
        rank.output("rows", rank.open_map("rows").batch_lookup(ids).values)
        client.publish_pipeline("rank", rank)
        yield f"http://{server.http_address}"


def ask(question):
    async def run():
        client = InferenceRESTClient(RESTConfig(protocol="v2", retries=0))
        try:
            return await question(client)
        finally:
            await client.close()

    return asyncio.run(run())


def request_for(ids, binary=False):
    given = InferInput("ids", list(ids.shape), "INT64")
    given.set_data_from_numpy(ids, binary_data=binary)
    return InferRequest("rank", [given], parameters={"binary_data_output": binary})


def test_kserve_sees_health(url):
    assert ask(lambda client: client.is_server_live(url))
    assert ask(lambda client: client.is_server_ready(url))
    assert ask(lambda client: client.is_model_ready(url, "rank"))
    assert not ask(lambda client: client.is_model_ready(url, "absent"))


@pytest.mark.parametrize("binary", [False, True])
def test_kserve_gets_exact_results(url, binary):
    reply = ask(lambda client: client.infer(url, request_for(IDS, binary), model_name="rank"))
    np.testing.assert_array_equal(reply.get_output_by_name("ids").as_numpy(), IDS, strict=True)
    np.testing.assert_array_equal(reply.get_output_by_name("rows").as_numpy()[0], ROWS, strict=True)


def test_kserve_shows_a_failures_cause(url):
    with pytest.raises(httpx.HTTPStatusError, match="12345"):
        ask(
            lambda client: client.infer(url, request_for(np.full((1, 2), 12345)), model_name="rank")
        )


def test_the_go_example_ranks():
    lines = subprocess.check_output([ROOT / "examples/go/run"], text=True).splitlines()
    prices = {102: 0.5, 103: 1, 101: 2}
    assert lines[-3:] == [f"item {item}: {1 / (1 + np.exp(x)):.3f}" for item, x in prices.items()]


def test_java_gets_a_class_for_each_message(tmp_path):
    protos = [file.relative_to(ROOT / "proto") for file in ROOT.glob("proto/tensorops/v1/*.proto")]
    protoc = [ROOT / "build/toolchain/env/bin/protoc", f"--java_out={tmp_path}"]
    subprocess.run([*protoc, *protos, "inference/inference.proto"], cwd=ROOT / "proto", check=True)
    assert (tmp_path / "tensorops/v1/RunPipelineRequest.java").exists()
    assert (tmp_path / "tensorops/inference/ModelInferRequest.java").exists()
