"""An input with an axis of size zero gives an answer or an error, and never ends the server."""

import itertools
from contextlib import suppress

import numpy as np
import pytest
import tensorops
from harness import real_server
from onnx_models import parse, pipeline_of

CONSTANTS = {
    **{f"w{n}": np.ones((1, 4 * n, 2), np.float32) for n in (1, 3, 4)},
    **{f"r{n}": np.ones((1, 4 * n, 4), np.float32) for n in (1, 3, 4)},
    "pair": np.ones(2, np.float32),
    "square": np.ones((2, 2), np.float32),
    "kernel": np.ones((2, 2, 1), np.float32),
    "one": np.int64([1]),
    "axis": np.int64(1),
    "thrice": np.int64([1, 3, 1]),
    "pads": np.int64([0, 1, 0, 0, 1, 0]),
    "scales": np.float32([1, 2, 1]),
}
TURNED = "t = Transpose<perm=[0, 2, 1]>(x)"
RECURRENT = {
    name: f"""t = Transpose<perm=[1, 0, 2]>(x) s, h = {name}<hidden_size=4>(t, w{n}, r{n})
              y = Transpose<perm=[1, 0, 2]>(h)"""
    for name, n in {"RNN": 1, "GRU": 3, "LSTM": 4}.items()
}
BODIES = [
    *RECURRENT.values(),
    *(f"y = {op}<axis=1>(x)" for op in ("Softmax", "LogSoftmax", "Hardmax", "LpNormalization")),
    *(f"y = Reduce{op}(x, one)" for op in ("Max", "Mean", "Sum", "Prod", "LogSumExp", "L2")),
    *(f"{TURNED} y = {op}(t)" for op in ("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool")),
    *(f"{TURNED} y = {op}<kernel_shape=[1]>(t)" for op in ("MaxPool", "AveragePool", "LpPool")),
    *(f"{TURNED} y = {op}(t, kernel)" for op in ("Conv", "ConvTranspose")),
    f"{TURNED} y = InstanceNormalization(t, pair, pair)",
    f"{TURNED} y = BatchNormalization(t, pair, pair, pair, pair)",
    f"{TURNED} y = MatMul(x, t)",
    f"{TURNED} y = MatMul(t, x)",
    'y = Einsum<equation="btd,bsd->bts">(x, x)',
    'y = Einsum<equation="btd,bte->bde">(x, x)',
    f"{TURNED} k = Transpose<perm=[2, 1, 0]>(x) y = Conv(x, k)",
    "y = LayerNormalization(x, pair)",
    "y = MeanVarianceNormalization<axes=[1]>(x)",
    "y = MatMul(x, square)",
    "y = CumSum(x, axis)",
    "y = Trilu(x)",
    "y = Tile(x, thrice)",
    "y = Pad(x, pads)",
    "y = Resize(x, , scales)",
    "y = Gather<axis=1>(x, one)",
    "y, i = TopK<axis=1>(x, one)",
    "i = ArgMax<axis=1>(x) y = Cast<to=1>(i)",
    "f = Flatten(x) y = ai.onnx.ml.ArrayFeatureExtractor(f, one)",
    'f = Flatten(x) y = ai.onnx.ml.Normalizer<norm="L2">(f)',
    "f = Flatten(x) y = ai.onnx.ml.Scaler<offset=[0.0], scale=[1.0]>(f)",
    "f = Flatten(x) y = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 1.0]>(f)",
]


@pytest.fixture
def address():
    with real_server() as address:
        yield address


def publish(client, body, **options):
    model = parse(f"g (float[N, T, 2] x) => (float[] y) {{ {body} }}", **CONSTANTS)
    client.publish_pipeline("model", pipeline_of(model, **options))


def run(client, rows, steps):
    return client.run_pipeline("model", {"x": np.ones((rows, steps, 2), np.float32)}).outputs["y"]


@pytest.mark.parametrize("body", BODIES)
def test_the_server_survives(blocking, body):
    publish(blocking, body)
    for rows, steps in itertools.product((0, 2), (0, 3)):
        with suppress(tensorops.InvalidArgumentError):
            run(blocking, rows, steps)
    assert blocking.is_serving()


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_scores_no_items_but_needs_a_step(blocking, name):
    publish(blocking, RECURRENT[name], independent_rows=True)
    assert run(blocking, 2, 3).shape == (2, 1, 4)
    assert run(blocking, 0, 3).shape == (0, 1, 4)
    with pytest.raises(ValueError, match="an input without elements"):
        run(blocking, 2, 0)
