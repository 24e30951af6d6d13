"""Context: sent once, computed once, and repeated only where it meets the items."""

import numpy as np
import onnx
import pandas as pd
import pytest
import tensorops
import tritonclient.grpc as triton
from harness import assert_same, command, real_server
from onnx_models import parse
from tensorops.convert import from_onnx
from tensorops.convert._onnx_graph import Session

RANDOM = np.random.default_rng(0)
USERS, ITEMS = RANDOM.normal(size=(2, 100, 4)).astype(np.float32)
CONSTANTS = {
    "users": USERS,
    "items": ITEMS,
    "order": RANDOM.integers(100, size=200),
    **{f"w{n}": RANDOM.normal(size=(n, 4)).astype(np.float32) / 2 for n in (4, 8, 12, 16)},
    "bias": USERS[0],
    **{name: np.int64([x]) for name, x in {"first": 0, "second": 1, "last": -1}.items()},
    **{"zero": np.int64(0), "back": np.int64([-1, 4]), "picked": np.int64([3, 0, 0, 2])},
    "ending": np.int64([-1, -2, -3, -2]),
}
CONTEXT = ["user", "history"]


@pytest.fixture(scope="module")
def address():
    with real_server() as address:
        yield address


def mixer():
    pipeline = tensorops.Pipeline()
    user = pipeline.input("user", str, [-1, 1], context=True)
    item = pipeline.input("item", str, [-1, 1])
    bins = pipeline.hash(user, 1000)
    pipeline.output("user", bins)
    pipeline.output("joined", pipeline.concat([bins, pipeline.hash(item, 1000)]))
    pipeline.output("crossed", pipeline.cross([item, user], 1000))
    return pipeline


@pytest.mark.parametrize("count", [0, 1, 5])
def test_context_is_repeated_for_each_item(blocking, count):
    items, users = np.array(list("abcde"), object)[:count, None], np.full((count, 1), "ann", object)
    outputs = blocking.run_pipeline(mixer(), {"user": ["ann"], "item": items}).outputs
    assert_same(outputs["user"], blocking.hash(users, 1000))
    assert_same(outputs["joined"], blocking.hash(np.hstack([users, items]), 1000))
    assert_same(outputs["crossed"], blocking.cross([items, users], 1000))


def test_no_other_rows_are_repeated(blocking):
    with pytest.raises(ValueError, match="is context, and so needs a first axis of 1"):
        blocking.run_pipeline(mixer(), {"user": ["a", "b"], "item": ["a", "b"]})
    pipeline = tensorops.Pipeline()
    parts = [pipeline.input(name, np.int64, [-1, 1], context=name == "c") for name in "abc"]
    pipeline.output("joined", pipeline.concat(parts))
    with pytest.raises(tensorops.InvalidArgumentError):
        blocking.run_pipeline(pipeline, {"a": [1, 2], "b": [3], "c": [4]})


def test_a_frame_repeats_the_context_in_each_row(blocking):
    frame = pd.DataFrame({"user": ["ann", "ann"], "item": ["a", "b"]})
    expected = blocking.run_pipeline(mixer(), {"user": ["ann"], "item": ["a", "b"]}).outputs
    assert_same(blocking.run_pipeline(mixer(), frame).outputs["joined"], expected["joined"])
    with pytest.raises(ValueError, match="is context"):
        blocking.run_pipeline(mixer(), frame.assign(user=["ann", "bob"]))


def test_a_plain_model_gets_its_context_repeated(blocking):
    model = parse(
        "g (float[N, 2] a, float[N, 1] b) => (float[N, 3] y) { y = Concat<axis=1>(a, b) }"
    )
    pipeline = tensorops.Pipeline()
    inputs = {
        "a": pipeline.input("a", np.float32, [1, 2], context=True),
        "b": pipeline.input("b", np.float32, [-1, 1]),
    }
    pipeline.output(
        "y", pipeline.onnx(model.SerializeToString(), inputs, independent_rows=True)["y"]
    )
    blocking.publish_pipeline("plain", pipeline)
    y = blocking.run_pipeline("plain", {"a": [[1, 2]], "b": [3, 4]}).outputs["y"]
    assert y.tolist() == [[1, 2, 3], [1, 2, 4]]


def model_of(body, outputs="float[] y"):
    lookups = "u = Gather(users, user) v = Gather(items, item) h = Gather(items, history)"
    inputs = "int64[N] user, int64[N, T] history, int64[N] item, float[N, 4] x"
    return parse(
        f"g ({inputs}) => ({outputs}) {{ {lookups} {body} }}", **CONSTANTS
    ).SerializeToString()


def draw(rows, users=1, history=3):
    random = np.random.default_rng(rows)
    who = np.arange(rows) % users
    return {
        "user": random.integers(100, size=users)[who],
        "history": random.integers(100, size=(users, history))[who],
        "item": random.integers(100, size=rows),
        "x": random.normal(size=(rows, 4)).astype(np.float32),
    }


def once(batch):
    return batch | {name: batch[name][:1] for name in CONTEXT}


def assert_ranks(client, file, histories=(3, 3, 3)):
    """Gives the operators of each step."""
    bundle = from_onnx(file, draw(6, users=4), context=CONTEXT)
    client.publish("rank", bundle)
    for rows, history in zip((1, 7, 3000), histories, strict=True):
        served = client.run_pipeline("rank", once(batch := draw(rows, history=history))).outputs
        for name, array in Session(file, []).run(batch).items():
            np.testing.assert_allclose(served[name], array, rtol=2e-4, atol=2e-5, strict=True)
    models = map(onnx.load_from_string, bundle.pipeline._models.values())
    return [[node.op_type for node in model.graph.node] for model in models]


def test_the_users_block_of_a_dense_layer_is_computed_once(blocking):
    body = """m = ReduceSum<keepdims=0>(h, second) j = Concat<axis=1>(u, v, m, x)
              y = Gemm(j, w16, bias)"""
    steps = assert_ranks(blocking, model_of(body), histories=(1, 3, 9))
    assert steps == [["ReduceSum", "Concat", "Gemm"], ["Concat", "Gemm"]]


def test_a_block_is_found_through_reshaping(blocking):
    body = """a = Unsqueeze(u, second) b = Unsqueeze(v, second) s = Concat<axis=1>(b, a)
              f = Flatten(s) j = Concat<axis=-1>(f, x) y = MatMul(j, w12)"""
    assert [step.count("Gemm") for step in assert_ranks(blocking, model_of(body))] == [1, 1]


def test_a_user_tower_is_computed_once_and_never_repeated(blocking):
    body = "a = MatMul(u, w4) b = Tanh(a) c = Mul(v, b) y = ReduceSum(c, last)"
    assert assert_ranks(blocking, model_of(body)) == [["MatMul", "Tanh"], ["Mul", "ReduceSum"]]


def test_attention_broadcasts_the_history(blocking):
    body = """k = MatMul(h, w4) q = Unsqueeze(v, last) s = MatMul(k, q) p = Softmax<axis=1>(s)
              t = Mul(p, h) y = ReduceSum<keepdims=0>(t, second)"""
    user, items = assert_ranks(blocking, model_of(body), histories=(9, 1, 5))
    assert user == ["MatMul"] and "Tile" not in items


BODIES = {
    "listwise": "a = Tanh(u) b = Add(a, v) y = Softmax<axis=0>(b)",
    "listwise over the context": "a = Softmax<axis=0>(u) y = Add(a, v)",
    "only that": "y = Softmax<axis=0>(u)",
    "only the user": "y = Tanh(u)",
    "rows counted from the user": """s = Shape(u) n = Slice(s, first, second)
        t = Concat<axis=0>(n, last) a = Add(u, v) y = Reshape(a, t)""",
    "rows counted from the items": """s = Shape(v) n = Slice(s, first, second)
        t = Concat<axis=0>(n, last) a = Reshape(u, t) b = Tanh(a) y = Add(b, v)""",
    "the rows as a number": """s = Shape(u) n = Gather(s, zero) f = Cast<to=1>(n) a = Div(u, f)
        y = Add(a, v)""",
    "the items' rows as a number": "s = Shape<end=1>(v) f = Cast<to=1>(s) y = Div(u, f)",
    "products with the end of the history": """q = Unsqueeze(v, second) f = Concat<axis=1>(h, q)
        t = Transpose<perm=[0, 2, 1]>(f) p = MatMul(f, t) r = Gather<axis=1>(p, last)
        c = Gather<axis=2>(r, ending) l = Flatten(c) j = Concat<axis=1>(l, u) y = MatMul(j, w8)""",
    "rows on another axis": """a = Transpose(u) b = Tanh(a) c = Transpose(v)
        d = Concat<axis=0>(b, c) y = Transpose(d)""",
    "rows in a longer axis": """a = Reshape(h, back) b = Tanh(a) q = Unsqueeze(v, second)
        c = Add(h, q) d = Reshape(c, back) e = Mul(b, d) s = Shape(h) y = Reshape(e, s)""",
    "a computed key": """a = Gather(order, user) k = Add(a, item) j = Gather(order, k)
        y = Gather(users, j)""",
    "a squeeze": "a = Unsqueeze(u, second) b = Squeeze(a) y = Add(b, v)",
    "columns": "a = Add(u, v) y = Gather<axis=1>(a, picked)",
    "a dense layer on each of the history": """q = Unsqueeze(v, second) a = Mul(h, q)
        j = Concat<axis=2>(h, a) y = MatMul(j, w8)""",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_scores_are_those_of_the_repeated_context(blocking, body):
    assert assert_ranks(blocking, model_of(body), histories=(2, 3, 5))


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_keeps_its_scores(blocking, seed):
    random = np.random.default_rng(seed)
    forms = [
        "{y} = Tanh({a})",
        "{y} = Mul({a}, {b})",
        "{y} = Max({a}, {b}, bias)",
        "{y} = MatMul({a}, w4)",
        "{y}j = Concat<axis=1>({a}, {b}, {c}) {y} = Gemm<alpha=0.5, beta=2.0>({y}j, w12, bias)",
        "{y} = Softmax<axis=0>({a})",
        "{y} = Gather<axis=-1>({a}, picked)",
        "{y}s = Shape({a}) {y} = Reshape({b}, {y}s)",
    ]
    names, lines = ["u", "m", "v", "x"], ["m = ReduceSum<keepdims=0>(h, second)"]
    for index in range(10):
        a, b, c = random.choice(names, 3)
        lines.append(random.choice(forms).format(y=f"t{index}", a=a, b=b, c=c))
        names.append(f"t{index}")
    outputs = ", ".join(f"float[] {name}" for name in names[-4:])
    assert assert_ranks(blocking, model_of(" ".join(lines), outputs))


SCORER = model_of("j = Concat<axis=1>(u, v, x) y = Gemm(j, w12, bias)")


def test_examples_become_one_check_for_each_user():
    examples = draw(7, users=3)
    checks = from_onnx(SCORER, examples, context=CONTEXT)._checks[:3]
    assert [x.inputs["user"].tolist() for x in checks] == examples["user"][:3, None].tolist()
    assert [x.inputs["item"].tolist() for x in checks] == [
        examples["item"][user::3].tolist() for user in range(3)
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": ["users"]}, "context has 'users', but the inputs are"),
        ({"context": [*CONTEXT, "item", "x"]}, "an input that is not context"),
        ({"stored": {"t": ("item", ["z"])}}, "stored has 'z'"),
        ({"stored": {"t": ("shop", ["x"])}}, "examples lacks 'shop'"),
        ({"stored": {"t": ("item", ["x"]), "s": ("user", ["x"])}}, "in both"),
        ({"stored": {"t": ("item", ["user"]), "s": ("user", ["item"])}}, "from each other"),
        ({"stored": {"t": ("item", ["x"])}, "context": ["x"]}, "but not its key"),
        ({"stored": {"t": ("item", ["x"])}, "defaults": {"t.y": 0}}, r"'t\.x'"),
    ],
)
def test_a_wrong_name_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        from_onnx(SCORER, draw(5), **options)


def test_one_user_and_some_ids_give_scores(blocking, address, tmp_path):
    catalogue, person = draw(50), draw(1)
    names = np.array([f"sku {i}" for i in range(50)], object)
    blocking.load_table(
        "shop", {"sku": names, "item": catalogue["item"], "x": catalogue["x"]}, key="sku"
    )
    blocking.load_table("people", {name: person[name] for name in CONTEXT}, key="user")
    bundle = from_onnx(
        SCORER,
        draw(5) | {"sku": names[:5]},
        context=["user"],
        stored={"shop": ("sku", ["item", "x"]), "people": ("user", ["history"])},
        defaults={"shop.item": 0, "shop.x": 0},
    )
    bundle.save(tmp_path)
    command(address, "pipeline", "publish", "stored", tmp_path)

    rows = {"item": np.append(catalogue["item"][[9, 2]], 0), "x": np.zeros((3, 4), np.float32)}
    rows["x"][:2] = catalogue["x"][[9, 2]]
    expected = Session(SCORER, []).run(rows | {x: person[x].repeat(3, 0) for x in CONTEXT})["y"]
    call = {"user": person["user"], "sku": np.array(["sku 9", "sku 2", "new"], object)}
    np.testing.assert_allclose(blocking.run_pipeline("stored", call).outputs["y"], expected, 1e-4)

    with triton.InferenceServerClient(address) as client:
        declared = client.get_model_metadata("stored").inputs
        assert {x.name: list(x.shape) for x in declared} == {"user": [1], "sku": [-1]}
        inputs = [triton.InferInput(x.name, call[x.name].shape, x.datatype) for x in declared]
        for each in inputs:
            each.set_data_from_numpy(call[each.name()])
        np.testing.assert_allclose(client.infer("stored", inputs).as_numpy("y"), expected, 1e-4)
    blocking.delete_pipeline("stored", all_versions=True)
