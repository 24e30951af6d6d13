"""An onnx step computes 64-bit integers exactly, also where ONNX Runtime's own kernels do not."""

import numpy as np
import pytest
import tensorops
from grpc import StatusCode
from harness import real_server
from onnx_models import parse, pipeline_of

LOWEST, HIGHEST = -(2**63), 2**63 - 1
# The runtime takes it for less than 3.
LARGE = 4138873778
LOCAL = '<domain: "local", opset_import: ["": 21]>'


@pytest.fixture(scope="module")
def client():
    with real_server("--threads", "1") as address, tensorops.Client(address) as client:
        yield client


def draw(kind, *shape, seed=0):
    """Numbers of all sizes. Half have 32 bits, so that many have equal upper halves."""
    random = np.random.default_rng([seed, *shape])
    numbers = random.integers(2**64, size=shape, dtype=np.uint64).astype(kind)
    numbers = numbers >> random.integers(8 * numbers.itemsize, size=shape).astype(kind)
    small = random.integers(2**32, size=shape).astype(kind)
    return np.where(random.random(shape) < 0.5, numbers, small)


def declared(name, array):
    kind = {"float32": "float", "float64": "double"}.get(array.dtype.name, array.dtype.name)
    sizes = ", ".join(f"{name}{axis}" for axis in range(array.ndim))
    return f"{kind}[{sizes}] {name}" if sizes else f"{kind} {name}"


def publish(client, body, inputs, output, functions="", opset=21, **weights):
    ports = ", ".join(declared(name, np.asarray(x)) for name, x in inputs.items())
    text = f"g ({ports}) => ({declared('y', np.asarray(output))}) {{ {body} }} {functions}"
    model = parse(text, **weights)
    model.opset_import[0].version = opset
    client.publish_pipeline("model", pipeline_of(model))


def assert_runs(client, inputs, expected):
    result = client.run_pipeline("model", inputs).outputs["y"]
    np.testing.assert_array_equal(result, expected, strict=True)


def assert_gives(client, body, inputs, expected, **options):
    publish(client, body, inputs, expected, **options)
    assert_runs(client, inputs, expected)


ELEMENTWISE = {
    "Max(a, b)": np.maximum,
    "Min(a, b)": np.minimum,
    "Sign(a)": lambda a, b: np.sign(a),
    "Clip(a, three)": lambda a, b: np.maximum(a, 3),
    "Mod<fmod = 1>(a, b)": np.fmod,
    "Mod(a, b)": np.mod,
    "Abs(a)": lambda a, b: abs(a),
    "Less(a, b)": np.less,
}


@pytest.mark.parametrize("kind", ["int64", "uint64", "int32"])
@pytest.mark.parametrize("call", ELEMENTWISE)
def test_elementwise_operators(client, call, kind):
    a, b = draw(kind, 500), draw(kind, 500, seed=1) | 1
    expected = ELEMENTWISE[call](a, b)
    assert_gives(client, f"y = {call}", {"a": a, "b": b}, expected, three=np.array(3, kind))


OF_A_MATRIX = {
    "y = Max(a)": lambda a: a,
    'y = Clip(a, "", three)': lambda a: np.minimum(a, 3),
    "y = Clip(a, three, large)": lambda a: a.clip(3, LARGE),
    "y = Clip(a, large, three)": lambda a: np.full_like(a, 3),
    "y = ReduceMax(a, last)": lambda a: a.max(1, keepdims=True),
    "y = ReduceMin<keepdims = 0>(a, last)": lambda a: a.min(1),
    "y = ReduceMax<keepdims = 0>(a)": np.max,
    'y = ReduceMin<keepdims = 0>(a, "")': np.min,
    "y = ReduceMin<noop_with_empty_axes = 1>(a)": lambda a: a,
    "y = ReduceSum<keepdims = 0>(a, last)": lambda a: a.sum(1),
    "y = ReduceProd<keepdims = 0>(a, last)": lambda a: a.prod(1),
    "y = ArgMax<axis = 1, keepdims = 0>(a)": lambda a: a.argmax(1),
    "y = ArgMin<axis = 1, keepdims = 0>(a)": lambda a: a.argmin(1),
    "k = Neg(last) y, i = TopK(a, k)": lambda a: a.max(1, keepdims=True),
    "axis = Squeeze(last) y = CumSum(a, axis)": lambda a: a.cumsum(1),
    "y = Pow(a, three)": lambda a: a**3,
    "n = Cast<to = 6>(three) y = Pow(a, n)": lambda a: a**3,
}


@pytest.mark.parametrize("body", OF_A_MATRIX)
def test_other_int64_operators(client, body):
    a = draw("int64", 200, 4)
    weights = {"three": np.int64(3), "large": np.int64(LARGE), "last": np.int64([-1])}
    assert_gives(client, body, {"a": a}, OF_A_MATRIX[body](a), **weights)


def test_broadcasting(client):
    random = np.random.default_rng(0)
    ranks = {"a": 2, "b": 4, "c": 0}
    inputs = {name: draw("int64", *[1] * rank) for name, rank in ranks.items()}
    publish(client, "y = Max(a, b, c)", inputs, inputs["b"])
    for _ in range(50):
        sizes = random.choice([0, 1, 2, 3, 3, 5], 4)
        shapes = {x: np.where(random.random(4) < 0.4, 1, sizes)[4 - n :] for x, n in ranks.items()}
        inputs = {name: draw("int64", *shape) for name, shape in shapes.items()}
        assert_runs(client, inputs, np.maximum(np.maximum(inputs["a"], inputs["b"]), inputs["c"]))


def test_reducing_any_axes(client):
    a = draw("int64", 3, 1, 4, 5)
    assert_gives(
        client, "y = ReduceMin<axes = [0, -1], keepdims = 0>(a)", {"a": a}, a.min((0, 3)), opset=13
    )
    publish(client, "y = ReduceMax(a, axes)", {"a": a, "axes": [0]}, a)
    for axes in [], [0], [1], [-2], [3, 0], [0, 1, 2]:
        for x in a, a[:0], a[:, :, :0]:
            expected = x.max(tuple(axes) or None, keepdims=True, initial=LOWEST)
            assert_runs(client, {"a": x, "axes": np.int64(axes)}, expected)


def test_extreme_operands(client):
    inputs = {"a": [LOWEST, LOWEST, HIGHEST, -7], "b": [-1, HIGHEST, LOWEST, 2]}
    assert_gives(client, "y = Mod<fmod = 1>(a, b)", inputs, np.int64([0, -1, HIGHEST, -1]))
    inputs = {"a": [3, 0, 2, 1, -1, -1], "b": [39, 0, -1, -5, -5, LOWEST]}
    assert_gives(client, "y = Pow(a, b)", inputs, np.int64([3**39, 1, 0, 1, -1, 1]))
    assert_gives(client, "y = Pow(a, b)", {"a": [49], "b": np.float32([0.5])}, np.int64([7]))


@pytest.mark.parametrize(
    ("call", "a", "b", "cause"),
    [
        ("Mod<fmod = 1>", [7], [0], "divided an integer by zero"),
        ("Pow", [0], [-1], "divided an integer by zero"),
        ("Max", [1, 2], [1, 2, 3], "cannot be broadcast"),
        ("Clip", [1], [], "must be one number"),
        ("ReduceMax", [1], [1], "out of range"),
        ("ReduceMax", [1], [LOWEST], "out of range"),
    ],
)
def test_bad_operands_fail_only_their_call(client, call, a, b, cause):
    inputs = {"a": np.int64(a), "b": np.int64(b)}
    publish(client, f"y = {call}(a, b)", inputs, a)
    with pytest.raises(tensorops.Error, match=cause) as caught:
        client.run_pipeline("model", inputs)
    assert caught.value.code == StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "body",
    [
        "y = local.Larger(a, three)",
        "y = Max(fixed, three)",
        "m = Max(a, weights) f = Cast<to = 11>(m) g = Max(f, f) y = Cast<to = 7>(g)",
        """go = Less(three, large)
           y = If<then_branch = t () => (int64[N] p) { p = Max(a, three) },
                  else_branch = e () => (int64[N] q) { q = Min(a, three) }>(go)""",
        """y = Loop<body = b (int64 i, bool go, int64[N] v) => (bool again, int64[N] w) {
               again = Identity(go)
               w = local.Larger(v, i)
           }>(three, "", a)""",
    ],
    ids=["function", "constants", "large weights", "branch", "loop"],
)
def test_a_node_is_exact_wherever_it_is(client, body):
    a = np.full(1000, LARGE)
    weights = {"three": np.int64(3), "large": np.int64(LARGE), "fixed": a, "weights": 0 * a + 3}
    functions = f"{LOCAL} Larger (p, q) => (r) {{ r = Max(p, q) }}"
    assert_gives(client, body, {"a": a}, a, functions=functions, **weights)


@pytest.mark.parametrize(("fmod", "function"), [(0, np.mod), (1, np.fmod)])
def test_an_attribute_from_a_functions_caller(client, fmod, function):
    a, b = draw("int64", 500), draw("int64", 500, seed=1) | 1
    functions = f"{LOCAL} Rest <how> (p, q) => (r) {{ r = Mod<fmod: int = @how>(p, q) }}"
    body = f"y = local.Rest<how = {fmod}>(a, b)"
    assert_gives(client, body, {"a": a, "b": b}, function(a, b), functions=functions)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Shrink(a)", "Shrink would round 64-bit integers"),
        ("y = Relu(a)", "implementation for Relu"),
        ("f = Cast<to = 1>(a) g = local.S(f) y = local.S(a)", "Sign is in a function.*inline"),
    ],
)
def test_what_cannot_be_exact_is_refused(client, body, cause):
    with pytest.raises(tensorops.Error, match=cause) as caught:
        publish(client, body, {"a": [1]}, [1], f"{LOCAL} S (p) => (r) {{ r = Sign(p) }}")
    assert caught.value.code == StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(("upper", "function"), [(0, np.tril), (1, np.triu)])
@pytest.mark.parametrize("call", ["Trilu", "local.Triangle"])
def test_trilu_takes_any_diagonal(client, call, upper, function):
    x = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)
    functions = f"{LOCAL} Triangle <upper> (p, q) => (r) {{ r = Trilu<upper: int = @upper>(p, q) }}"
    publish(client, f"y = {call}<upper = {upper}>(x, k)", {"x": x, "k": 0}, x, functions)
    for k in LOWEST, LOWEST + 1, -(2**32), -2, 0, 1, LARGE, HIGHEST - 1, HIGHEST:
        assert_runs(client, {"x": x, "k": k}, function(x, max(-9, min(k, 9))))


@pytest.mark.parametrize(("arguments", "k"), [("ones", 0), ("ones, one", 1), ("ones, lowest", -9)])
def test_a_constant_mask(client, arguments, k):
    ones = np.ones((3, 3), np.float32)
    weights = {"ones": ones, "one": np.int64(1), "lowest": np.int64(LOWEST)}
    body = f"mask = Trilu<upper = 0>({arguments}) y = Mul(x, mask)"
    assert_gives(client, body, {"x": 2 * ones}, np.tril(2 * ones, k), **weights)
