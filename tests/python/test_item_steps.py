"""A converter gives what depends on the stored items alone a step of its own."""

import numpy as np
import onnx
import pytest
import tensorops
from harness import scrape, server_process
from onnx_models import parse
from tensorops.convert import from_onnx
from tensorops.convert._onnx_graph import Session

RANDOM = np.random.default_rng(1)
TAGS, PRICE = RANDOM.integers(50, size=(20, 3)), RANDOM.random((20, 1), np.float32)
CONSTANTS = {
    **{name: RANDOM.normal(size=(50, 32)).astype(np.float32) / 2 for name in ("users", "things")},
    **{f"w{n}": RANDOM.normal(size=(n, 32)).astype(np.float32) / 8 for n in (32, 33, 64, 66, 96)},
    **{name: np.int64([x]) for name, x in {"first": 0, "second": 1, "last": -1}.items()},
    "stacked": np.int64([-1, 3, 32]),
    "columns": RANDOM.integers(9, size=32),
    "pairs": RANDOM.integers(6, size=(32, 2)),
    "bias": RANDOM.normal(size=32).astype(np.float32),
}
# Of the user, of the item, and of an input that is sent for each item.
INPUTS = "int64[N] user, int64[N, 3] tags, float[N, 1] price, float[N, 1] place"
FEATURES = """u = Gather(users, user) t = Gather(things, tags)
              m = ReduceMean<keepdims=0>(t, second) x = Mul(bias, place)"""


@pytest.fixture(scope="module")
def server():
    with server_process() as (address, process), tensorops.Client(address) as client:
        columns = {"item": np.arange(len(TAGS)), "tags": TAGS, "price": PRICE}
        client.load_table("items", columns, key="item")
        yield client, process


def batch(ids):
    place = np.arange(len(ids), dtype=np.float32)[:, None] / 4
    stored = {"item": np.int64(ids), "tags": TAGS[ids], "price": PRICE[ids]}
    return stored | {"user": np.full(len(ids), len(ids)), "place": place}


def assert_ranks(server, body, outputs="float[] y"):
    """Gives the operators of the cached step, if there is one, and those of the last."""
    client, process = server
    file = parse(f"g ({INPUTS}) => ({outputs}) {{ {FEATURES} {body} }}", **CONSTANTS)
    file = file.SerializeToString()
    stored = {"items": ("item", ["tags", "price"])}
    options = {"context": ["user"], "stored": stored, "tolerance": (1e-3, 1e-3)}
    client.publish("rank", bundle := from_onnx(file, batch([4, 9, 2, 7]), **options))
    hits = scrape(process)["item_cache_hits_total"]
    for ids in [3], [1, 2, 3], [3, 2, 1, 0]:
        given = batch(ids)
        request = {"item": ids, "user": given["user"][:1], "place": given["place"]}
        served = client.run_pipeline("rank", request).outputs
        for name, array in Session(file, []).run(given).items():
            np.testing.assert_allclose(served[name], array, rtol=2e-4, atol=2e-5, strict=True)
    is_cached = ["are cached" in x for x in str(bundle).splitlines() if " bytes, wh" in x]
    assert scrape(process)["item_cache_hits_total"] - hits == 4 * sum(is_cached)
    models = map(onnx.load_from_string, bundle.pipeline._models.values())
    steps = [[node.op_type for node in model.graph.node] for model in models]
    return steps[is_cached.index(True)] if any(is_cached) else None, steps[-1]


def test_a_dense_layer_has_a_product_for_each_scope(server):
    body = "j = Concat<axis=1>(u, m, price, place) y = Gemm<alpha=2.0, beta=3.0>(j, w66, bias)"
    assert assert_ranks(server, body) == (["ReduceMean", "Concat", "Gemm"], ["Add", "Gemm"])
    body = "j = Concat<axis=1>(m, u) y = MatMul(j, w64)"
    assert assert_ranks(server, body) == (["ReduceMean", "Gemm"], ["Add"])


def test_an_item_tower_is_cached(server):
    body = "a = MatMul(m, w32) b = Tanh(a) c = Mul(u, b) y = ReduceSum(c, last)"
    assert assert_ranks(server, body) == (["ReduceMean", "MatMul", "Tanh"], ["Mul", "ReduceSum"])


def test_a_listwise_model_that_counts_its_rows_by_the_user(server):
    body = """s = Shape(u) n = Gather(s, first) to = Concat<axis=0>(n, last) f = Reshape(m, to)
              a = MatMul(f, w32) b = Mul(a, u) y = Softmax<axis=0>(b)"""
    cached, last = assert_ranks(server, body)
    assert "MatMul" in cached and last == ["Mul", "Softmax"]


def test_what_is_cheap_is_not_cached(server):
    body = "j = Concat<axis=1>(u, price) y = MatMul(j, w33)"
    assert assert_ranks(server, body) == (None, ["Gemm"])


def test_a_dot_interaction_multiplies_only_the_users_features_by_the_items(server):
    body = """a = Unsqueeze(u, second) b = Unsqueeze(m, second) f = Concat<axis=1>(a, t, b, a)
              g = Transpose<perm=[0, 2, 1]>(f) p = MatMul(f, g) l = Transpose<perm=[1, 2, 0]>(p)
              n = GatherND(l, pairs) k = Transpose(n) j = Concat<axis=1>(m, k) y = MatMul(j, w64)"""
    cached, last = assert_ranks(server, body)
    assert "MatMul" in cached and last.count("MatMul") == 1 and "Tile" not in last


@pytest.mark.parametrize("seed", range(24))
def test_a_random_graph_keeps_its_scores(server, seed):
    random = np.random.default_rng(seed)
    forms = [
        "{y} = Tanh({a})",
        "{y} = Mul({a}, {b})",
        "{y} = MatMul({a}, w32)",
        "{y}j = Concat<axis=1>({a}, {b}, {c}) {y} = Gemm<alpha=0.5, beta=2.0>({y}j, w96, bias)",
        "{y} = Softmax<axis=0>({a})",
        "{y}s = Shape({a}) {y} = Reshape({b}, {y}s)",
        "{y}l, {y}r = Split<axis=1, num_outputs=2>({a}) {y} = Concat<axis=1>({y}r, {y}l)",
        """{y}j = Concat<axis=1>({a}, {b}, {c}) {y}f = Reshape({y}j, stacked)
           {y}g = Transpose<perm=[0, 2, 1]>({y}f) {y}p = MatMul({y}f, {y}g) {y}l = Flatten({y}p)
           {y}k = Gather<axis=1>({y}l, columns) {y}d = MatMul({y}k, w32) {y} = Tanh({y}d)""",
    ]
    names, lines = ["u", "m", "m", "x"], []
    for index in range(8):
        a, b, c = random.choice(names, 3)
        lines.append(random.choice(forms).format(y=f"t{index}", a=a, b=b, c=c))
        names.append(f"t{index}")
    outputs = ", ".join(f"float[] {name}" for name in names[-4:])
    assert assert_ranks(server, " ".join(lines), outputs)[1]
