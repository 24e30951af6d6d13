"""The onnx step: what it computes, and how publishing checks it."""

import json

import numpy as np
import pytest
import tensorops
import tritonclient.grpc as triton
from harness import assert_same, command, real_server
from onnx_models import counter, dense, parse, pipeline_of, scaler, trees
from tensorops._pipelines._bundle import Bundle, Check, Table

PIECES = tensorops.MapSpec(tensorops.TensorSpec(np.int64), tensorops.TensorSpec(object))
X = np.float32([1, 2, np.nan, np.inf])


@pytest.fixture(scope="module")
def server():
    with real_server("--threads", "3") as address:
        yield address


@pytest.fixture
def client(server):
    with tensorops.Client(server) as client:
        yield client
        for name in client.list_pipelines():
            client.delete_pipeline(name, all_versions=True)


def ranker():
    """Looks ids up, and scores their rows."""
    model, reference = dense()
    table = np.random.default_rng(2).normal(size=(20, 8)).astype(np.float32)
    pipeline = tensorops.Pipeline()
    rows = pipeline.open_map("items").batch_lookup(pipeline.input("ids", np.int64, [-1])).values
    outputs = pipeline.onnx(model.SerializeToString(), {"x": rows}, independent_rows=True)
    pipeline.output("score", outputs["score"])
    ids = np.arange(20)
    check = Check({"ids": ids}, {"score": reference(table[ids]) + np.float32(1e-3)})
    bundle = Bundle._of(pipeline, {"items": Table(table)}, [check], tolerance=(0, 2e-3))
    return bundle, reference(table)


@pytest.mark.parametrize("rows", [0, 1, 7, 300, 2001])
def test_split_and_whole_batches_give_the_scores(client, rows):
    model, reference = dense(width=256, hidden=512)
    x = np.random.default_rng(rows).normal(size=(rows, 256)).astype(np.float32)
    for independent in False, True:
        client.publish_pipeline("rank", pipeline_of(model, independent_rows=independent))
        scores = client.run_pipeline("rank", {"x": x}).outputs["score"]
        np.testing.assert_allclose(scores, reference(x), rtol=1e-4, strict=True)
        assert_same(client.run_pipeline("rank", {"x": x}).outputs["score"], scores)


def test_rows_are_split_only_if_they_are_independent_and_enough_work(client):
    # Each row tells how many rows were run with it.
    model = parse("""g (int64[N, M] x, string[N] s) => (int64[N] rows, string[N] t) {
        n = Shape<end = 1>(x)
        rows = Expand(n, n)
        t = StringConcat(s, s)
    }""")

    def rows_together(name, rows):
        words = [f"{i}" for i in range(rows)]
        outputs = client.run_pipeline(name, {"x": np.ones((rows, 1000), int), "s": words}).outputs
        assert outputs["t"].tolist() == [2 * word.encode() for word in words]
        return set(outputs["rows"])

    client.publish_pipeline("listwise", pipeline_of(model))
    client.publish_pipeline("pointwise", pipeline_of(model, independent_rows=True))
    assert rows_together("listwise", 300) == {300}
    assert rows_together("pointwise", 300) == {100}
    assert rows_together("pointwise", 20) == {20}


def test_a_false_promise_of_independent_rows_is_refused(client):
    total = parse("g (float[N] x) => (float[1] y) { y = ReduceSum(x) }")
    with pytest.raises(tensorops.Error, match='independent_rows is set, but the model\'s "y"'):
        client.publish_pipeline("total", pipeline_of(total, independent_rows=True))
    twice = parse("g (float[N] x) => (float[M] y) { y = Concat<axis = 0>(x, x) }")
    client.publish_pipeline("twice", pipeline_of(twice, independent_rows=True))
    for rows in 2, 400_000:
        with pytest.raises(tensorops.Error, match="lacks one row for each row"):
            client.run_pipeline("twice", {"x": np.ones(rows, np.float32)})


def test_every_dtype_passes_through(client):
    kinds = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float double string"
    inputs = ", ".join(f"{kind}[N] x_{kind}" for kind in kinds.split())
    body = "\n".join(f"y_{kind} = Identity(x_{kind})" for kind in kinds.split())
    pipeline = pipeline_of(parse(f"g ({inputs}) => ({inputs.replace('x_', 'y_')}) {{ {body} }}"))
    client.publish_pipeline("same", pipeline)
    values = {name: np.array([0, 1, 1], spec.dtype) for name, spec in pipeline.inputs.items()}
    values["x_string"] = np.array([b"", b"a\0b", b"\xff" * 100], object)
    outputs = client.run_pipeline("same", values).outputs
    for name, value in values.items():
        assert_same(outputs[name.replace("x_", "y_")], value)


def test_trees_loops_and_functions_run(client):
    client.publish_pipeline("trees", pipeline_of(trees(), independent_rows=True))
    scores = client.run_pipeline("trees", {"x": [[0, 0], [1, 0], [1, 3]]}).outputs["score"]
    assert scores.tolist() == [[11], [12], [22]]
    client.publish_pipeline("loop", pipeline_of(counter()))
    assert client.run_pipeline("loop", {"n": 5, "x": [1]}).outputs["y"].tolist() == [6]
    function = parse("""g (float[N] x) => (float[N] y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["": 21]> Twice (a) => (b) { b = Add(a, a) }""")
    client.publish_pipeline("function", pipeline_of(function))
    assert client.run_pipeline("function", {"x": [4]}).outputs["y"].tolist() == [8]


def test_models_stand_before_and_after_a_lookup(client, tmp_path):
    (tmp_path / "keys.onnx").write_bytes(
        parse(
            "g (int64[N] ids) => (int64[N] keys) { keys = Mod(ids, k) }", k=np.int64(3)
        ).SerializeToString()
    )
    pipeline = tensorops.Pipeline()
    keys = pipeline.onnx(tmp_path / "keys.onnx", {"ids": pipeline.input("ids", np.int64, [-1])})
    rows = pipeline.open_map("prices").batch_lookup(keys["keys"]).values
    pipeline.output("y", pipeline.onnx(scaler(2).SerializeToString(), {"x": rows})["y"])
    client.load_map("prices", np.arange(3), np.float32([10, 20, 30]))
    client.publish_pipeline("chain", pipeline, checks=[({"ids": [4]}, {"y": np.float32([40])})])
    assert client.run_pipeline("chain", {"ids": [3, 5]}).outputs["y"].tolist() == [20, 60]


def test_metadata_has_the_models_types(client, server):
    client.publish("rank", ranker()[0])
    with triton.InferenceServerClient(server) as other:
        (output,) = other.get_model_metadata("rank").outputs
        assert (output.name, output.datatype, list(output.shape)) == ("score", "FP32", [-1, 1])
        assert other.is_model_ready("rank")


def test_only_a_published_version_runs_a_model(client, tmp_path):
    pipeline = pipeline_of(scaler(2))
    with pytest.raises(tensorops.Error, match="runs only in a published version"):
        client.run_pipeline(pipeline, {"x": X})
    pipeline.save(tmp_path / "twice.json")
    with pytest.raises(FileNotFoundError), real_server("--pipelines", tmp_path):
        pass


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, 'input "x" is not bound'),
        ({"z": (np.float32, [-1, 8])}, 'no input "z"; it has "x"'),
        ({"x": (np.float64, [-1, 8])}, r"is DT_FLOAT \[-1, 8\], but is bound to DT_DOUBLE"),
        ({"x": (np.float32, [-1, 9])}, r"bound to DT_FLOAT \[-1, 9\]"),
    ],
)
def test_bindings_must_fit_the_model(client, inputs, message):
    pipeline = tensorops.Pipeline()
    values = {name: pipeline.input(name, *spec) for name, spec in inputs.items()}
    pipeline.output("y", pipeline.onnx(dense()[0].SerializeToString(), values)["score"])
    with pytest.raises(tensorops.Error, match=message):
        client.publish_pipeline("rank", pipeline)


def test_tolerance_is_only_for_floats_that_passed_through_a_model(client):
    model = parse("""g (float[N] x) => (float[N] y, int64[1] n) { y = Identity(x) n = Shape(x) }""")
    pipeline = tensorops.Pipeline()
    x = pipeline.input("x", np.float32, [-1])
    outputs = pipeline.onnx(model.SerializeToString(), {"x": x})
    pipeline.output("direct", outputs["y"])
    pipeline.output("later", pipeline.rescale(outputs["y"], 1.0))
    pipeline.output("count", outputs["n"])
    pipeline.output("count_as_float", pipeline.cast(outputs["n"], np.float32))
    pipeline.output("beside", pipeline.rescale(x, 1.0))

    def passes(name, expected, tolerance=(0.25, 0.1)):
        try:
            client.publish_pipeline(
                "p", pipeline, checks=[({"x": X}, {name: expected})], tolerance=tolerance
            )
        except tensorops.Error as error:
            if error.reason != "CHECK_FAILED":
                raise
            return False
        return True

    near = np.float32([1.4, 1.6, np.nan, np.inf])
    assert passes("direct", near) and passes("later", near) and passes("beside", X)
    assert not passes("beside", near)
    assert not passes("direct", near, (0.25, 0))
    assert not passes("direct", near, (0, 0.1))
    for far in [1, 2, 0, np.inf], [1, np.nan, np.nan, np.inf], [1, np.inf, np.nan, np.inf]:
        assert not passes("direct", np.float32(far))
    assert not passes("count", np.int64([5]))
    assert not passes("count_as_float", np.float32([4.1]))
    with pytest.raises(tensorops.Error, match="rtol"):
        passes("direct", X, (np.nan, 0))


@pytest.mark.parametrize("publisher", ["python", "command"])
def test_a_saved_bundle_holds_its_model_and_tolerance(client, server, tmp_path, publisher):
    bundle, scores = ranker()
    bundle.save(tmp_path / "first")
    loaded = Bundle.load(tmp_path / "first")
    assert list(bundle.maps) == list(loaded.maps) == ["items"]
    loaded.save(tmp_path / "second")
    for _ in range(2):
        if publisher == "python":
            client.publish(publisher, tmp_path / "second")
        else:
            command(server, "pipeline", "publish", publisher, tmp_path / "second")
    result = client.run_pipeline(publisher, {"ids": [3, 19]})
    assert result.version == 2
    np.testing.assert_allclose(result.outputs["score"], scores[[3, 19]], rtol=1e-5)


def test_the_load_tester_checks_scores(client, server, tmp_path):
    client.publish("rank", ranker()[0])
    report = tmp_path / "report.json"
    options = "--concurrency", "2", "--warmup", "0s", "--duration", "1s", "--json", report
    command(server, "load", "--pipeline", "rank", *options)
    (step,) = json.loads(report.read_text())["steps"]
    assert step["checked"] > 0 and step["errors"] == 0


def test_nothing_can_write_to_a_model(client):
    version = client.publish_pipeline("twice", pipeline_of(scaler(2)))
    name = f"twice.{version}.model.onnx"
    assert client.get_map(name).options.read_only
    model = client.open_map(name)
    for write in (
        lambda: model.__setitem__(0, b"x"),
        lambda: model.__delitem__(0),
        lambda: model.batch_insert([0], [b"x"]),
        lambda: model.batch_erase([0]),
        lambda: client.apply_changes({name: tensorops.Change(erase_keys=[0])}),
    ):
        with pytest.raises(tensorops.Error, match="is read-only"):
            write()
    with pytest.raises(tensorops.Error) as caught:
        model.load([0], [b"x"])
    assert caught.value.reason == "MAP_IN_USE"


@pytest.mark.parametrize(
    ("keys", "read_only", "message"),
    [([0, 1], True, None), ([0, 1], False, "needs to be read_only"), ([0, 2], True, "the key 1")],
)
def test_a_models_map_is_read_only_and_whole(client, keys, read_only, message):
    file = scaler(2).SerializeToString()
    with client.stage_map(PIECES, read_only=read_only) as stream:
        stream.write(keys[::-1], [file[10:], file[:10]])
    maps = {"model.onnx": stream.info.map_id}
    if message:
        with pytest.raises(tensorops.Error, match=message):
            client.publish_pipeline("twice", pipeline_of(scaler(3)), maps=maps)
    else:
        client.publish_pipeline("twice", pipeline_of(scaler(3)), maps=maps)
        assert_same(client.run_pipeline("twice", {"x": X}).outputs["y"], 2 * X)


def test_the_client_names_what_is_no_model():
    pipeline = tensorops.Pipeline()
    for data in b"", b"PK\3\4 a zip file", dense()[0].SerializeToString()[:300]:
        with pytest.raises(ValueError, match="not an ONNX file"):
            pipeline.onnx(data, {})
    with pytest.raises(TypeError, match="ModelProto"):
        pipeline.onnx(scaler(2), {})
    both = parse("g (float[N] x) => (seq(float[N]) s, float[N] y) { s = SequenceConstruct(x) }")
    assert list(pipeline.onnx(both.SerializeToString(), {})) == ["y"]


def test_a_model_of_doubles_runs_without_the_fusions_that_are_for_floats(blocking):
    model = parse(
        """g (double[N, 2, 3] x) => (double[N, 2, 2] y) {
            t = Transpose<perm=[0, 2, 1]>(x) y = MatMul(x, t)
        }"""
    )
    blocking.publish_pipeline("doubles", pipeline_of(model))
    x = np.arange(6.0).reshape(1, 2, 3)
    y = blocking.run_pipeline("doubles", {"x": x}).outputs["y"]
    np.testing.assert_array_equal(y, x @ x.transpose(0, 2, 1))
    blocking.delete_pipeline("doubles", all_versions=True)
