"""The Open Inference Protocol over HTTP: what requests mean."""

import json
import re
import subprocess

import numpy as np
import pytest
import tensorops
import tritonclient.http as triton
from harness import ROOT, addresses_of, assert_same, command, new_store, scrape_when_idle
from http_calls import DTYPES, fetch, http_server, infer, tensor
from onnx_models import dense
from tritonclient.utils import InferenceServerException, np_to_triton_dtype


@pytest.fixture(scope="module")
def served():
    with http_server() as parts:
        yield parts


@pytest.fixture
def http(served):
    return served[0]


@pytest.fixture
def models(http):
    with triton.InferenceServerClient(http) as client:
        yield client


def random_array(dtype, shape=(3, 200)):
    """Of any bits but NaN's, with the extremes."""
    random = np.random.default_rng(0)
    if dtype.hasobject:
        texts = ["", "é😀", '"\\\n\0\x1f', "x" * 5000, "null", "</script>"]
        return np.array([each.encode() for each in texts], object).reshape(2, 3)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    array = (
        np.frombuffer(random.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape).copy()
    )
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    array[0, :2] = limits.min, limits.max
    if dtype.kind == "f":
        array[np.isnan(array)] = np.nan
        array[0, 2:7] = -0.0, np.inf, -np.inf, limits.smallest_subnormal, np.nan
    return array


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_survives_json_exactly_flat_or_nested(http, dtype):
    array, datatype = random_array(dtype), np_to_triton_dtype(dtype)
    given = np.vectorize(bytes.decode, [object])(array) if dtype.hasobject else array
    for data in (given.tolist(), given.ravel().tolist()):
        status, reply = infer(http, datatype, tensor(data, datatype, list(array.shape)), id="é")
        (output,) = reply.pop("outputs")
        assert (status, reply) == (200, {"model_name": datatype, "model_version": "1", "id": "é"})
        assert (output["name"], output["datatype"]) == ("y", datatype)
        assert_same(np.array(output["data"], dtype).reshape(output["shape"]), given)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("binary_in", "binary_out"), [(True, True), (True, False), (False, True)])
def test_tritonclient_mixes_binary_and_json(models, dtype, binary_in, binary_out):
    array, datatype = random_array(dtype), np_to_triton_dtype(dtype)
    if dtype.kind == "f":
        array[~np.isfinite(array)] = 1
    given = triton.InferInput("x", array.shape, datatype)
    given.set_data_from_numpy(array, binary_data=binary_in or dtype == np.float16)
    outputs = [triton.InferRequestedOutput("y", binary_data=binary_out)]
    result = models.infer(datatype, [given], outputs=outputs)
    assert ("data" not in result.get_output("y")) == binary_out
    output = result.as_numpy("y")
    if dtype.hasobject and not binary_out:
        output = np.vectorize(str.encode, [object])(output)
    assert_same(output, array)


def test_tritonclient_reads_health_and_metadata(models, served):
    assert models.is_server_live() and models.is_server_ready()
    assert models.is_model_ready("FP32") and models.is_model_ready("FP32", "1")
    assert not models.is_model_ready("FP32", "2") and not models.is_model_ready("absent")
    version = served[1].get_server_info().version
    expected = {"name": "tensorops", "version": version, "extensions": ["binary_tensor_data"]}
    assert models.get_server_metadata() == expected
    assert models.get_model_metadata("FP32") == {
        "name": "FP32",
        "versions": ["1"],
        "platform": "tensorops_pipeline",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, -1]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, -1]}],
    }
    assert models.get_model_config("FP32")["name"] == "FP32"
    with pytest.raises(InferenceServerException, match=r"\[404\].*absent"):
        models.get_model_metadata("absent")


def test_bytes_that_are_not_text_need_the_binary_form(models):
    given = triton.InferInput("x", [1, 1], "BYTES")
    given.set_data_from_numpy(np.array([[b"\xff"]], object))
    assert models.infer("BYTES", [given]).as_numpy("y").tolist() == [[b"\xff"]]
    with pytest.raises(InferenceServerException, match=r"\[400\].*needs binary_data"):
        models.infer("BYTES", [given], outputs=[triton.InferRequestedOutput("y", False)])


def test_a_large_call_goes_both_ways_in_both_forms(models, http):
    numbers = np.arange(2**19).reshape(2, -1) * 2**43
    given = triton.InferInput("x", numbers.shape, "INT64").set_data_from_numpy(numbers)
    assert_same(models.infer("INT64", [given]).as_numpy("y"), numbers)
    _, reply = infer(http, "INT64", tensor(numbers.tolist(), shape=numbers.shape))
    assert reply["outputs"][0]["data"] == numbers.ravel().tolist()


@pytest.mark.parametrize(
    ("datatype", "text", "expected"),
    [
        ("UINT64", '"18446744073709551615", 9007199254740993', [2**64 - 1, 2**53 + 1]),
        ("INT64", "-7.0, 9007199254740991.0", [-7, 2**53 - 1]),
        # By way of a double, the first would round to 1.
        ("FP32", "1.00000005960464477539062500001, 1e-60", [1 + 2**-23, 0.0]),
        ("FP32", '7, "-Infinity"', [7.0, "-Infinity"]),
        ("BF16", "0.1, NaN", [0.10009765625, "NaN"]),
    ],
)
def test_numbers_are_read_as_written_whatever_the_order_of_members(
    served, datatype, text, expected
):
    http, client, _ = served
    echo = tensorops.Pipeline()
    dtypes = {"INT64": "i8", "UINT64": "u8", "FP32": "f4", "BF16": "bfloat16"}
    echo.output("y", echo.input("x", dtypes[datatype], [2]))
    client.publish_pipeline("pair", echo)
    body = f"""\ufeff {{"later": [{{"a": null}}, 1.5], "outputs": null, "inputs":\r\n[
        {{"data": [{text} ], "datatype": "{datatype}", "name": "x", "shape": [2]}}]}}\n"""
    status, reply = fetch(http, "/v2/models/pair/infer", body.encode())
    assert (status, reply["outputs"][0]["data"]) == (200, expected)


def body_with(**members):
    return json.dumps({"inputs": [tensor([1, 2]) | members]})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("", "body is empty"),
        ("[1]", "JSON object"),
        ("{}", '"inputs"'),
        ("{'inputs': []}", "JSON is malformed"),
        (body_with()[:-1], "JSON is malformed"),
        (body_with() + "{}", "followed by more"),
        (body_with().encode("utf-16"), "JSON is malformed"),
        ('{"inputs": {}}', '"inputs": it needs to be a list'),
        ('{"id": 7}', '"id": it needs to be a string'),
        ('{"other": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested over 32 deep"),
        ('{"other": ' + '{"a":' * 5000 + "1" + "}" * 5001, "nested over 32 deep"),
        (body_with(data=0).replace(": 0", ": " + "[" * 100_000 + "]" * 100_000), "nested as"),
        (body_with(data=[1]), r"1 elements, but the shape \[1, 2\] needs 2"),
        (body_with(data=[1, 2, 3]), "3 elements"),
        (body_with(data=[[1], [2]]), "nested as the shape"),
        (body_with(data=[1, 2.5]), 'element 1 is "2.5", which is no INT64'),
        (body_with(data=[1, 2.0**53]), "no INT64"),
        (body_with(data=[1, 2**63]), "no INT64"),
        (body_with(data=[1, None]), 'element 1 is "null"'),
        (body_with(data=[1e39, 0], datatype="FP32"), "no FP32"),
        (body_with(data=None), "needs data"),
        (body_with(shape=None), "needs a shape"),
        (body_with(shape=[-1, 2]), "-1"),
        (body_with(shape=[2**31, 2**31]), "2 elements"),
        (body_with(shape=[1] * 300), "at most 254"),
        (body_with(datatype="int64"), "datatype is"),
        (body_with(datatype="INT32"), "DT_INT64"),
        (body_with(name="z"), 'no input "z"'),
        (body_with(name=None), "needs a name"),
        (body_with(parameters={"binary_data_size": 16}), "both data and"),
        (body_with(data=None, parameters={"binary_data_size": 16}), "Inference-Header"),
        (body_with(data=None, parameters={"binary_data_size": -1}), "binary_data_size"),
    ],
    ids=lambda each: repr(each[-30:]),
)
def test_a_bad_body_is_refused_with_its_cause(http, body, cause):
    status, reply = fetch(http, "/v2/models/INT64/infer", body)
    assert status == 400 and re.search(cause, reply["error"]) and len(reply["error"]) < 500


@pytest.mark.parametrize(
    ("path", "options", "status", "cause"),
    [
        ("/", {}, 404, "/v2/models"),
        ("/v2/models/absent/infer", {"body": body_with()}, 404, "absent"),
        ("/v2/models/INT64/versions/x/infer", {"body": body_with()}, 404, "no version"),
        ("/v2/models/INT64/infer", {}, 405, "needs POST"),
        ("/v2/health/live", {"body": "x"}, 405, "needs GET"),
        ("/v2/health/live", {"body": "x" * 5000, "method": "GET"}, 413, "4096"),
        ("/v2", {"headers": {"Content-Encoding": "gzip"}}, 415, "compressed"),
        ("/v2", {"headers": {"Origin": "https://page.test"}}, 403, "web page"),
        ("/v2", {"headers": {"X-Long": "x" * 20_000}}, 431, "headers"),
        (
            "/v2/models/INT64/infer",
            {"body": body_with(), "headers": {"Inference-Header-Content-Length": "999"}},
            400,
            "up to the body's",
        ),
    ],
)
def test_a_bad_request_has_its_own_status(http, path, options, status, cause):
    given, reply = fetch(http, path, **options)
    assert given == status and cause in reply["error"]


def publish_ranker(client):
    """Gives the scores of user 1 for items 30 and 10."""
    features = np.random.default_rng(1).normal(size=(3, 4)).astype(np.float32)
    client.load_table("items", {"item": [10, 20, 30], "features": features}, key="item")
    model, predict = dense()
    rank = tensorops.Pipeline()
    user = rank.input("user", np.float32, [1, 4], context=True)
    item = rank.input("item", np.int64, [-1])
    stored = rank.stored_input("features", np.float32, [-1, 4], table="items", key=item)
    x = rank.concat([user, stored])
    rank.output("score", rank.onnx(model.SerializeToString(), {"x": x})["score"])
    client.publish_pipeline("rank", rank)
    return predict(np.hstack([np.ones((2, 4), np.float32), features[[2, 0]]]))


@pytest.mark.parametrize("kind", ["memory", "dir", "redis"])
def test_stored_items_are_ranked_and_counted_as_by_grpc(kind, tmp_path):
    with (
        new_store(kind, tmp_path) as store,
        http_server("--store", store) as (http, client, process),
    ):
        expected = publish_ranker(client)
        user = tensor([1] * 4, "FP32", name="user")
        status, reply = infer(http, "rank", user, tensor([30, 10], shape=[2], name="item"))
        assert status == 200
        np.testing.assert_allclose(reply["outputs"][0]["data"], expected.ravel(), rtol=1e-4)
        column = client.get_map("items.features").map_id
        assert column in reply["parameters"].values()
        status, reply = infer(http, "rank", user, tensor([99], shape=[1], name="item"))
        assert status == 404 and "99" in reply["error"]
        series = scrape_when_idle(process)
        assert series['failures_total{method="ModelInfer",reason="KEY_ABSENT"}'] == 1
        assert series['pipeline_runs_total{pipeline="rank",status="OK"}'] == 1


def test_the_readmes_curl_call_gives_scores(served):
    http, client, _ = served
    rank = tensorops.Pipeline()
    client.load_map("rows", np.arange(100), np.arange(100, dtype=np.float32).reshape(-1, 1))
    bags = rank.input("input", np.int64, [-1, -1])
    rank.output("output", rank.open_map("rows").batch_lookup(bags, combiner="sum").values)
    client.publish_pipeline("rank", rank)
    (line,) = re.findall(
        r"^curl .*?'\n", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL
    )
    line = line.replace("127.0.0.1:8000", http).replace("curl", "curl -q -sS --noproxy '*'")
    reply = json.loads(subprocess.check_output(line, shell=True))
    assert reply["outputs"][0]["data"] == [3 + 14 + 15, 92 + 65 + 35]


def test_the_load_tester_calls_by_http_and_checks_the_answers():
    with http_server() as (http, client, process):
        publish_ranker(client)
        address = addresses_of(process)["grpc"]
        options = ["--pipeline", "rank", "-c", "3", "-d", "300ms", "--warmup", "0s"]
        report = json.loads(command(address, "load", *options, "--http", http, "--json", "-"))
        (step,) = report["steps"]
        assert (
            report["passed"] and step["checked"] > 0 and report["addresses"] == [f"http://{http}"]
        )
        counted = scrape_when_idle(process)['calls_total{method="ModelInfer",status="OK"}']
        assert counted >= step["calls"]
        assert "--pipeline" in command(address, "load", "lookup", "--http", http, status=1)


def test_serve_has_http_only_when_asked(command_on_path):
    with tensorops.serve() as without, tensorops.serve(http=True) as server:
        assert without.http_address is None
        assert fetch(server.http_address, "/v2/health/ready") == (200, {"ready": True})
