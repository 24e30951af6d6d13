"""from_onnx, and with it what every converter does to a whole model's graph."""

import tracemalloc

import numpy as np
import onnx
import pytest
import tensorops
from onnx_models import parse
from tensorops.convert import _onnx_rows, _onnx_steps, from_onnx
from tensorops.convert._monotone import move_boundaries
from tensorops.convert._onnx_graph import Session
from tensorops.convert._plan import Stays

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(100, 4)).astype(np.float32)
CONSTANTS = {
    "table": TABLE,
    "buckets": RANDOM.integers(100, size=300),
    "few": TABLE[:3],
    "weights": TABLE[:4],
    **{name: np.int64([x]) for name, x in {"first": 0, "second": 1, "last": -1}.items()},
    **{"zero": np.int64(0), "one": np.int64(1), "seven": np.float32(7), "many": np.int64([1000])},
    **{"flat": np.int64([-1, 2]), "back": np.int64([-1, 4]), "pair": np.int64([2, -1])},
}


def draw(rows):
    random = np.random.default_rng(rows)
    return {
        "ids": random.integers(100, size=(rows, 3)),
        "x": random.uniform(1, 99, (rows, 4)).astype(np.float32),
    }


def model_of(body, outputs="float[] y"):
    model = parse(f"g (int64[N, 3] ids, float[N, 4] x) => ({outputs}) {{ {body} }}", **CONSTANTS)
    return model.SerializeToString()


def assert_serves(client, file, **options):
    bundle = from_onnx(file, draw(5), **options)
    client.publish("model", bundle)
    for rows in 1, 7, 300:
        served = client.run_pipeline("model", draw(rows)).outputs
        expected = Session(file, []).run(draw(rows))
        assert served.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_allclose(served[name], array, rtol=1e-4, atol=1e-5, strict=True)
    return bundle


def steps(bundle):
    return [step.WhichOneof("op") for step in bundle.pipeline._message.steps]


@pytest.fixture
def client(blocking):
    yield blocking
    for name in blocking.list_pipelines():
        blocking.delete_pipeline(name, all_versions=True)


RANKER = model_of("""
    a = Gather<axis = 1>(ids, one)
    b = Gather(table, a)
    c = Gather(table, ids)
    d = ReduceSum<keepdims = 0>(c, second)
    e = Mul(b, d)
    y = MatMul(e, weights)""")


def test_a_table_becomes_one_map_that_takes_writes(client, tmp_path):
    bundle = assert_serves(client, RANKER)
    assert bundle.maps == ["table"] and bundle.head is None
    assert steps(bundle) == ["batch_lookup", "batch_lookup", "onnx"]
    bundle.save(tmp_path)
    version = client.publish("model", tmp_path)
    client.open_map(f"model.{version}.table")[9] = np.zeros(4, np.float32)
    scores = client.run_pipeline("model", {**draw(2), "ids": [[1, 9, 2], [1, 8, 2]]}).outputs["y"]
    assert not scores[0].any() and scores[1].all()


def test_lookups_stand_between_steps_and_small_tables_stay(client):
    bundle = assert_serves(
        client,
        model_of("""
            a = Add(ids, ids)
            b = Gather(buckets, a)
            three = Constant<value = int64 {3}>()
            c = Mod(b, three)
            d = Gather(few, c)
            e = Sub(b, c)
            f = Gather(table, e)
            y = Add(d, f)"""),
    )
    assert bundle.maps == ["buckets", "table"]
    assert steps(bundle) == ["onnx", "batch_lookup", "onnx", "batch_lookup", "onnx"]


def test_negative_ids_count_from_the_end_if_the_examples_have_them(client):
    assert_serves(client, model_of("a = Neg(ids)  y = Gather(table, a)"))


def test_a_table_that_a_loop_reads_bag_by_bag_becomes_a_map(client):
    body = """
        all = Reshape(ids, last)
        shape = Shape(ids)
        rows = Gather(shape, zero)
        go = Constant<value = bool {1}>()
        y = Loop<body = bag (int64 i, bool again) => (bool still, float[4] sum) {
            still = Identity(again)
            size = Constant<value = int64[1] {3}>()
            start = Mul(i, size)
            end = Add(start, size)
            some = Slice(all, start, end, first)
            found = Gather(table, some)
            sum = ReduceSum<keepdims = 0>(found, first)
        }>(rows, go)"""
    assert assert_serves(client, model_of(body)).maps == ["table"]


@pytest.mark.parametrize(
    ("call", "function"),
    [
        ("Max(ids, one, zero)", lambda x: np.maximum(x, 1)),
        ("Min(ids, one)", lambda x: np.minimum(x, 1)),
        ("Clip(ids, one)", lambda x: x.clip(1)),
        ("Clip(ids, zero, one)", lambda x: x.clip(0, 1)),
        ("Sign(ids)", np.sign),
        ("Mod<fmod = 1>(ids, many)", lambda x: np.fmod(x, 1000)),
        ("ReduceMax(ids, second)", lambda x: x.max(1, keepdims=True)),
        ("ReduceMin<keepdims = 0>(ids, second)", lambda x: x.min(1)),
        ("ReduceSum<keepdims = 0>(ids, second)", lambda x: x.sum(1)),
    ],
)
def test_large_integers_are_exact(client, call, function):
    client.publish("model", from_onnx(model_of(f"y = {call}", "int64[] y"), draw(2)))
    random = np.random.default_rng(0)
    ids = random.integers(-(2**61), 2**61, (3000, 3)) >> random.integers(62, size=(3000, 1))
    served = client.run_pipeline("model", {**draw(3000), "ids": ids}).outputs["y"]
    np.testing.assert_array_equal(served, function(ids), strict=True)


def test_a_model_with_a_vocabulary_of_its_own(client):
    model = parse(
        """g (string[N] word) => (float[N, 4] y) {
            id = ai.onnx.ml.LabelEncoder<
                keys_strings = ["a", "b"], values_int64s = [5, 6], default_int64 = 0
            >(word)
            y = Gather(table, id)
        }""",
        table=TABLE,
    )
    client.publish("model", from_onnx(model.SerializeToString(), {"word": ["a"]}))
    rows = client.run_pipeline("model", {"word": ["b", "é", "a"]}).outputs["y"]
    np.testing.assert_array_equal(rows, TABLE[[6, 0, 5]])


def test_defaults(client):
    batch = {**draw(1), "ids": [[1, 100, 2]]}
    client.publish("model", from_onnx(RANKER, draw(2)))
    with pytest.raises(tensorops.KeyAbsentError):
        client.run_pipeline("model", batch)
    client.publish("model", from_onnx(RANKER, draw(2), defaults={"table": 1}))
    expected = (TABLE[1] + TABLE[2] + 1) @ TABLE[:4]
    np.testing.assert_allclose(client.run_pipeline("model", batch).outputs["y"][0], expected, 1e-4)


@pytest.mark.parametrize(
    ("body", "is_independent"),
    [
        ("y = Softmax(x)", True),
        ("y = Softmax<axis = 0>(x)", False),
        ("a = ReduceMean(x, second)  y = Sub(x, a)", True),
        ("a = ReduceMean(x, first)  y = Sub(x, a)", False),
        ("y = CumSum(x, one)", True),
        ("y = CumSum(x, zero)", False),
        ("a = Transpose(x)  b = MatMul(weights, a)  y = Transpose(b)", True),
        ("a = Transpose(x)  b = MatMul(x, a)  y = MatMul(b, x)", False),
        ("a = Reshape(x, flat)  b = Softmax(a)  y = Reshape(b, back)", True),
        ("a = Transpose(x)  y = Reshape(a, back)", False),
        ("a = Reshape(x, pair)  b = Softmax<axis = 0>(a)  y = Reshape(b, back)", False),
        ('y = Einsum<equation = "bi,bj->bij">(x, x)', True),
        ('y = Einsum<equation = "bi,cj->bij">(x, x)', False),
        ("y = Slice(x, first, many, second)", True),
        # The examples show none of these.
        ("y = Slice(x, first, many, first)", False),
        (
            "a = ReduceMax(x)  b = Min(a, seven)  y = Add(x, b)",
            False,
        ),
        ("n = Shape<end = 1>(x)  a = Div(n, many)  b = Cast<to = 1>(a)  y = Add(x, b)", False),
        ("n = Shape<end = 1>(x)  a = Div(n, many)  b = Gather(few, a)  y = Add(x, b)", False),
        ("n = Shape<start = 1>(x)  b = Cast<to = 1>(n)  y = Div(x, b)", True),
        ("n = Shape(x)  a = Expand(seven, n)  y = Add(x, a)", True),
    ],
)
def test_rows_are_independent_only_if_the_graph_says_so(client, body, is_independent):
    bundle = assert_serves(client, model_of(body))
    (step,) = bundle.pipeline._message.steps
    assert step.onnx.independent_rows == is_independent


def test_the_examples_confirm_that_rows_are_independent(monkeypatch):
    monkeypatch.setattr(_onnx_rows.Trace, "are_independent", lambda *_: True)
    assert "in one piece" in str(from_onnx(model_of("y = CumSum(x, zero)"), draw(4)))


@pytest.mark.parametrize(
    "body",
    [
        "a = Div(x, seven)  b = Sqrt(a)  c = Cast<to = 7>(b)  y = Gather(table, c)",
        """a = Greater(x, seven)  b = Cast<to = 1>(a)  c = ReduceSum(b, second)
           d = Cast<to = 7>(c)  y = Gather(table, d)""",
        "a = Log(x)  b = Greater(a, seven)  y = Where(b, a, x)",
        "a = Log(x)  b = Shape<start = 1>(a)  y = Gather(table, b)",
    ],
)
def test_exact_values_may_decide(client, body):
    assert_serves(client, model_of(body))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Log(x)  b = Cast<to = 7>(a)  y = Gather(table, b)", "Log in a decides"),
        ("a = Sigmoid(x)  b = Mul(a, seven)  y = Floor(b)", "Sigmoid in a decides Floor in y"),
        ("a = MatMul(x, weights)  b = ArgMax<axis = 1>(a)  y = Gather(table, b)", "a key of table"),
        (
            "a = Exp(x)  b = Less(a, seven)  c = Cast<to = 7>(b)  y = Gather(few, c)",
            "Exp in a decides Gather in y",
        ),
        ("y = com.microsoft.Gelu(x)", "Gelu in y is not an operator of standard ONNX"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(body, message):
    with pytest.raises(ValueError, match=message):
        from_onnx(model_of(body), draw(3))


def test_a_step_that_is_right_only_for_the_examples_size_is_refused(monkeypatch):
    def baked(graph, *arguments, **options):
        graph.producers["n"].CopyFrom(onnx.helper.make_node("Constant", [], ["n"], value_ints=[4]))
        return make_step(graph, *arguments, **options)

    make_step = _onnx_steps._make_step
    monkeypatch.setattr(_onnx_steps, "_make_step", baked)
    file = model_of("n = Shape<end = 1>(x)  a = Cast<to = 1>(n)  y = Div(x, a)")
    with pytest.raises(
        ValueError, match=r"for a batch of 1, the output 'y' has .* beyond tolerance"
    ):
        from_onnx(file, draw(4))
    assert from_onnx(file, draw(4), tolerance=(1, 0))._tolerance == (1, 0)


def test_external_tables_are_copied_once(client, tmp_path):
    model = onnx.load_from_string(RANKER)
    table = np.resize(TABLE, (1 << 20, 4))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=60)
    tracemalloc.start()
    from_onnx(tmp_path / "model.onnx", draw(3))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table.nbytes < peak < 1.2 * table.nbytes
    assert assert_serves(client, str(tmp_path / "model.onnx")).maps == ["table"]
    with pytest.raises(ValueError, match="is external data; give the model's path"):
        from_onnx((tmp_path / "model.onnx").read_bytes(), draw(3))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (RANKER[:-9], {}, "not an ONNX file"),
        (7, {}, "needs to be a path or the bytes"),
        (RANKER, {"examples": {"x": [1.0]}}, r"examples lacks \['ids'\]"),
        (RANKER, {"tolerance": 1e-3}, r"needs to be \(rtol, atol\)"),
        (RANKER, {"defaults": {"tabel": 0}}, r"\['tabel'\], but the model's maps are \['table'\]"),
        (RANKER, {"defaults": {"table": [1, 2]}}, r"shape \[2\], but .* a row of \[4\]"),
    ],
    ids=range(6),
)
def test_bad_arguments_are_named(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_onnx(model, **{"examples": draw(2), **options})


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("function", [np.log1p, np.tanh, lambda x: np.exp(-x), np.cbrt])
def test_moved_boundaries_give_the_functions_own_buckets(seed, function):
    random = np.random.default_rng(seed)
    data = random.lognormal(0, 1, 8).astype(np.float32)
    near = np.add.outer(data.view(np.int32), np.arange(-99, 99, dtype=np.int32)).ravel()
    x = np.concatenate([near, random.integers(-(2**31), 2**31, 9999, np.int32)]).view(np.float32)
    with np.errstate(all="ignore"):
        boundaries = np.sort(function(data))
        moved = move_boundaries(function, boundaries)
        expected = np.searchsorted(boundaries, function(x), "right")
    ours = moved.buckets[np.searchsorted(moved.thresholds, x, "right")]
    assert (np.where(np.isnan(x), moved.nan_bucket, ours) == expected).all()


def test_boundaries_do_not_move_before_other_functions():
    with pytest.raises(Stays, match="not monotone"), np.errstate(all="ignore"):
        move_boundaries(np.cos, np.float32([0.5]))
