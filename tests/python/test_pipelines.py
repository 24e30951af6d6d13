"""Building pipelines, and running them inline and by name."""

import signal

import grpc
import numpy as np
import pytest
import tensorops
from harness import assert_same, real_server, scripted_server, server_process, wait_until
from ml_dtypes import bfloat16
from tensorops import MapSpec, Pipeline, TensorSpec, _contract
from tensorops._messages import _wire

MASK = [[0, 2], [1, 2], [0, 2]]
INPUTS = {
    "dense": np.array([[-5, 150], [10, 0.5], [99, 1e9]], np.float32),
    "ids": np.array([3, 1, 99, 2]),
    "splits": np.array([0, 1, 1, 4]),
    "seed": np.array([1, 2]),
    "floats": np.array([0.5, 0.25], np.float32),
}
ITEMS = MapSpec(TensorSpec(np.int64), TensorSpec(np.float32, [2]))


def load_maps(client):
    client.load_map("items.v1", [0, 1, 2, 3], [[0, 5], [1, 1], [2, 2], [3, 3]], spec=ITEMS)
    client.load_map("cuts", ["price", "age"], [[0.0, 10.0, 100.0], [1.0, 2.0, 200.0]])


def every_op(ops, items, cuts, dense, ids, splits, seed, floats):
    """The same code makes single calls on arrays, and steps on values."""
    prices = ops.bucketize(dense[..., 0], cuts["price"])
    order = ops.stateless_shuffle_with_permutation(ids, seed=seed)
    merged = ops.merge_dedup_data(ids, floats, MASK)
    sharded = ops.merge_dedup_data(ids, floats, MASK, spmd_cores=2)
    pooled = items.batch_lookup(ids, default_value=7, combiner="mean", row_splits=splits)
    return {
        "constant_cuts": ops.bucketize(dense, [0, 10, 100]),
        "constant_input": ops.bucketize([5, 500], cuts["age"]),
        "columns": ops.bucketize_columns(dense, [[0, 50], [1]]),
        "bound_columns": ops.bucketize_columns(dense, [cuts["price"], cuts["age"]]),
        "price_rows": items.batch_lookup(prices).values,
        "one_of_them": items.batch_lookup(prices).values[..., 1],
        "filled": items.batch_lookup(ids, default_value=items[0]).values,
        "pooled": pooled.values,
        "found": pooled.found,
        "shuffled": ops.stateless_shuffle(dense, key=[1], counter=[2], alg="threefry"),
        "shuffled_ids": order[0],
        "permutation": order[1],
        "merged": merged[2],
        "sharded": sharded[-1],
        "split": ops.split_dedup_data(merged, MASK)[0],
        "by_name": ops.op("bucketize", input=dense, column_boundaries=[[0], [1, 2]])["output"],
        "element_by_name": ops.op(
            "merge_dedup_data", integer_tensor=ids, float_tensor=floats, tuple_mask=np.int32(MASK)
        )["output"][2],
        "constant_split": ops.split_dedup_data([[1, 2], [8, 9], [3, 4]], MASK)[1],
    }


def pipeline_of_every_op():
    pipeline = Pipeline()
    values = {
        name: pipeline.input(name, array.dtype, [-1, *array.shape[1:]])
        for name, array in INPUTS.items()
    }
    maps = pipeline.open_map("items.v1", ITEMS), pipeline.open_map("cuts")
    for name, value in every_op(pipeline, *maps, **values).items():
        pipeline.output(name, value)
    return pipeline


def assert_runs_every_op(client, pipeline, address):
    with tensorops.Client(address) as single:
        load_maps(single)
        cuts, items = single.open_map("cuts"), single.open_map("items.v1")
        expected = every_op(single, items, cuts, **INPUTS)
    result = client.run_pipeline(pipeline, INPUTS)
    assert result.outputs.keys() == expected.keys()
    for name, array in expected.items():
        assert_same(result.outputs[name], array)
    assert result.map_ids == {info.name: info.map_id for info in client.list_maps()}


def echo(dtype, shape=(-1,)):
    pipeline = Pipeline()
    pipeline.output("x", pipeline.input("x", dtype, shape))
    return pipeline


def test_steps_give_what_single_calls_give(client, address):
    assert_runs_every_op(client, pipeline_of_every_op(), address)


@pytest.mark.parametrize("suffix", [".json", ".txtpb"])
def test_a_saved_pipeline_is_served_under_its_name(connect, tmp_path, suffix):
    pipeline = pipeline_of_every_op()
    pipeline.save(tmp_path / f"all{suffix}")
    assert [path.name for path in tmp_path.iterdir()] == [f"all{suffix}"]
    with real_server("--pipelines", tmp_path) as address:
        client = connect(address)
        assert_runs_every_op(client, "all", address)
        listed = client.list_pipelines()
        assert list(listed) == ["all"]
        assert (listed["all"].inputs, listed["all"].outputs) == (pipeline.inputs, pipeline.outputs)
        assert client.run_pipeline(listed["all"], INPUTS).outputs["merged"].tolist() == [99, 2]
        with pytest.raises(tensorops.Error, match="other") as absent:
            client.run_pipeline("other", INPUTS)
        assert not isinstance(absent.value, KeyError)


@pytest.mark.parametrize("suffix", [".json", ".txtpb"])
def test_saving_keeps_every_bit_of_a_boundary(tmp_path, suffix):
    limits = np.finfo(np.float32)
    bits = np.random.default_rng(0).integers(0x00800000, 0x7F800000, 2000, np.uint32)
    positive = np.unique([*bits.view(np.float32), limits.tiny, limits.max, np.float32("inf")])
    boundaries = np.concatenate([-positive[::-1], positive])
    pipeline = Pipeline()
    pipeline.output("y", pipeline.bucketize(pipeline.input("x", np.float32, [-1]), boundaries))
    pipeline.save(tmp_path / f"p{suffix}")
    with real_server("--pipelines", tmp_path) as address, tensorops.Client(address) as client:
        served = client.list_pipelines()["p"]._message.steps[0].bucketize.boundaries
    assert_same(np.array(served, np.float32), boundaries)


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        (np.float32, np.array([0.1, 1e300]), [0.1, np.inf]),
        (np.float32, np.array([2**24, -(2**63)]), [2**24, -(2**63)]),
        (np.float32, [1, True], [1, 1]),
        (np.float64, [0.1], [0.1]),
        (bfloat16, np.array([0.5, 3], np.float32), [0.5, 3]),
        (np.int32, np.array([2**31 - 1, -(2**31)]), [2**31 - 1, -(2**31)]),
        (np.int64, np.array([2**63 - 1], np.uint64), [2**63 - 1]),
        (np.int64, np.arange(6, dtype=">i8")[::2], [0, 2, 4]),
        (np.int64, np.array([]), []),
        (np.uint64, [2**64 - 1, 0], [2**64 - 1, 0]),
        (object, np.array(["é", ""]), ["é".encode(), b""]),
        (object, np.array(["a\0", b"b"], object), [b"a\0", b"b"]),
    ],
)
def test_inputs_take_the_declared_dtype(blocking, dtype, given, expected):
    result = blocking.run_pipeline(echo(dtype), {"x": given})
    assert_same(result.outputs["x"], np.array(expected, dtype))


@pytest.mark.parametrize(
    ("dtype", "given", "error", "text"),
    [
        (np.int32, np.array([1, 2**31]), ValueError, "2147483648 is outside int32"),
        (np.int64, np.array([2**63], np.uint64), ValueError, "outside int64"),
        (np.uint64, np.array([-1]), ValueError, "-1 is outside uint64"),
        (np.int64, np.array([7.0]), TypeError, "float64, but int64 is needed"),
        (np.int64, [7.0], TypeError, "7.0 is float"),
        (np.float32, np.array([1, 2**24 + 1]), ValueError, "cannot hold 16777217 exactly"),
        (np.float32, [2**24 + 1], ValueError, "cannot hold 16777217 exactly"),
        (np.float32, np.array([2**24 + 1], object), ValueError, "cannot hold 16777217 exactly"),
        (np.float64, np.array([2**63 - 1]), ValueError, "cannot hold 9223372036854775807"),
        (np.float16, np.array([-(2**31)], np.int32), ValueError, "cannot hold -2147483648"),
        (np.float32, np.array([1j]), TypeError, "complex128, but float32 is needed"),
        (bool, np.array([2]), TypeError, "int64, but bool is needed"),
        (str, np.array([7]), TypeError, "int64, but a string is needed"),
        (np.int64, np.array(["7"]), TypeError, "'7' is str"),
    ],
)
def test_a_conversion_that_could_corrupt_ids_is_refused(blocking, dtype, given, error, text):
    with pytest.raises(error, match=f"^x: .*{text}") as refusal:
        blocking.run_pipeline(echo(dtype), {"x": given})
    assert not isinstance(refusal.value, tensorops.Error)


def test_an_empty_list_is_a_batch_of_no_rows(blocking):
    assert blocking.run_pipeline(echo(np.int64, [-1, 8]), {"x": []}).outputs["x"].shape == (0, 8)


def test_a_client_follows_a_reload_that_changes_the_inputs(connect, tmp_path):
    echo(np.int32).save(tmp_path / "p.json")
    with server_process("--pipelines", tmp_path) as (address, server):
        client, watcher = connect(address), connect(address)

        def run_after_reload(dtype, given):
            echo(dtype).save(tmp_path / "p.json")
            server.send_signal(signal.SIGHUP)
            wait_until(lambda: watcher.list_pipelines()["p"].inputs["x"].dtype == dtype)
            assert_same(client.run_pipeline("p", {"x": given}).outputs["x"], np.array(given, dtype))

        run_after_reload(np.int32, [1])
        # The old dtype cannot take the first of these, and would round the last.
        run_after_reload(np.int64, [2**40])
        run_after_reload(np.float32, [3])
        run_after_reload(np.float64, [0.1])
        with pytest.raises(tensorops.InvalidArgumentError, match="x"):
            client.run_pipeline("p", {"x": [[0.1, 0.2]]})


def test_a_named_pipelines_inputs_are_fetched_once(connect):
    calls = []

    def answer(method, fields):
        def handle(request, context):
            calls.append(method)
            return _wire.encode(method.response_type, fields)

        return grpc.unary_unary_rpc_method_handler(handle)

    listing = {"pipelines": [{"name": "p", "pipeline": echo(np.int32)._message}]}
    with scripted_server(
        ListPipelines=answer(_contract.LIST_PIPELINES, listing),
        RunPipeline=answer(_contract.RUN_PIPELINE, {}),
    ) as address:
        client = connect(address)
        for each in (client, client, client.with_timeout(60)):
            each.run_pipeline("p", {"x": [1]})
    assert calls == [_contract.LIST_PIPELINES] + [_contract.RUN_PIPELINE] * 3


def test_the_servers_errors_name_the_step_or_the_input(client):
    load_maps(client)
    pipeline = Pipeline()
    ids = pipeline.input("ids", np.int64, [-1])
    rows = pipeline.open_map("items.v1").batch_lookup(ids, name="item_rows").values
    pipeline.output("rows", rows, TensorSpec(np.float32, [1, 2]))
    for inputs, error, text in [
        ({"ids": [99]}, tensorops.KeyAbsentError, "item_rows"),
        ({}, tensorops.InvalidArgumentError, "ids"),
        ({"ids": [1], "extra": [1]}, tensorops.InvalidArgumentError, "extra"),
        ({"ids": [1, 2]}, tensorops.Error, "rows"),
    ]:
        with pytest.raises(error, match=text):
            client.run_pipeline(pipeline, inputs)
    client.delete_map("items.v1")
    with pytest.raises(tensorops.MapAbsentError, match=r"items\.v1"):
        client.run_pipeline(pipeline, {"ids": [1]})


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda p, x: x[0], TypeError, r"only as \[\.\.\., COLUMN\]"),
        (lambda p, x: x[..., -1], ValueError, "count from 0"),
        (lambda p, x: x[..., 0][..., 0], ValueError, "a column already"),
        (lambda p, x: p.bucketize([x, x], [0]), TypeError, "pass it whole"),
        (lambda p, x: p.bucketize_columns(x, x), TypeError, "pass it whole"),
        (lambda p, x: p.bucketize_columns(x, [x, [0]]), TypeError, "mixes values and constants"),
        (lambda p, x: p.merge_dedup_data(x, x, x), TypeError, "tuple_mask: .*pass it whole"),
        (lambda p, x: Pipeline().bucketize(x, [0]), ValueError, "another pipeline"),
        (lambda p, x: p.input("x", np.int32), ValueError, "'x' already"),
        (lambda p, x: p.bucketize(x, [0], name="a.b"), ValueError, "A-Z"),
        (lambda p, x: p.output("y", x), ValueError, "'y' already"),
        (lambda p, x: p.output("z", [1]), TypeError, "needs to be a pipeline's Value"),
        (lambda p, x: 1 in p.open_map("m"), TypeError, "PipelineMap"),
        (lambda p, x: p.save("p.yaml"), ValueError, r"\.json or \.txtpb"),
    ],
)
def test_a_mistake_is_refused_and_leaves_the_pipeline_as_it_was(mistake, error, text):
    pipeline = Pipeline()
    x = pipeline.input("x", np.float32, [-1, 2])
    pipeline.output("y", x)
    before = str(pipeline._message)
    with pytest.raises(error, match=text):
        mistake(pipeline, x)
    assert str(pipeline._message) == before
