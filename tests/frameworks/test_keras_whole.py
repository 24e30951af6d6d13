"""from_keras(whole=True), judged by Keras on batches that the converter has not seen."""

import inspect

import keras
import keras_rs
import numpy as np
import pytest
import tensorflow as tf
import tensorops
from harness import assert_same
from keras import layers, ops
from keras_ranker import make_batch, make_feature_space, predict, train
from movielens import load_ratings
from tensorops.convert import from_keras
from test_convert_keras import Branches
from test_convert_keras import draw as draw_like

WORDS = np.array([b"", b"a", b"b", b"A cat, a b!", b"b  c"], object)


def draw(rows, seed=0):
    random = np.random.default_rng([rows, seed])
    return {
        "item": random.integers(50, size=rows),
        "history": random.integers(50, size=(rows, 5))
        * (np.arange(5) <= random.integers(5, size=(rows, 1))),
        "price": random.lognormal(2, 2, (rows, 2)).astype(np.float32),
        "text": random.choice(WORDS, rows),
    }


def functional(body):
    inputs = {
        name: keras.Input(
            x.shape[1:], dtype="string" if name == "text" else x.dtype.name, name=name
        )
        for name, x in draw(1).items()
    }
    return keras.Model(inputs, body(**inputs))


def tensors(batch):
    return {name: tf.constant(x) for name, x in batch.items()}


def assert_serves(client, model, call=None, **options):
    call = call or model
    call(tensors(draw(2)))
    random = np.random.default_rng(1)
    # Keras's own initial values are too small, or too alike, to show a wrong lookup.
    for weight in model.trainable_weights:
        weight.assign(random.normal(0, 0.4, weight.shape))
    bundle = from_keras(model, draw(9), whole=True, **options)
    assert bundle.head is None
    client.publish("model", bundle)
    for rows in 1, 7, 300:
        scores = client.run_pipeline("model", draw(rows)).outputs["output"]
        expected = call(tensors(draw(rows))).numpy()
        np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-5, strict=True)
    return bundle


def onnx_steps(bundle):
    return [step.onnx for step in bundle.pipeline._message.steps if step.HasField("onnx")]


def rows_of(ids, **options):
    return layers.Embedding(50, 4, **options)(ids)


def attention(history, **_):
    rows = rows_of(history, mask_zero=True)
    attended = layers.MultiHeadAttention(2, 2)(rows, rows)
    return layers.GlobalAveragePooling1D()(layers.LayerNormalization()(attended))


def text_tower(text, **_):
    words = layers.TextVectorization(vocabulary=["a", "b", "cat"], output_sequence_length=3)
    return layers.GlobalAveragePooling1D()(rows_of(words(text), mask_zero=True))


def numeric(price, **_):
    scaled = layers.Normalization(mean=[1, 2], variance=[3, 4])(ops.log1p(price))
    hidden = layers.Dropout(0.5)(layers.BatchNormalization()(layers.Dense(8, "gelu")(scaled)))
    return layers.Dense(2, "silu")(ops.expm1(hidden))


def fields(item, history, **_):
    return [rows_of(item), rows_of(history[:, 0]), rows_of(history[:, 1])]


def two_crosses(**inputs):
    x = layers.Concatenate()(fields(**inputs))
    crossed = keras_rs.layers.FeatureCross(projection_dim=3, diag_scale=0.5)(x, x)
    return keras_rs.layers.FeatureCross(pre_activation="relu")(x, crossed)


BODIES = {
    "exact gelu and log1p": numeric,
    "masked attention": attention,
    "text": text_tower,
    "a comparison of strings": lambda text, **_: layers.Lambda(
        lambda x: tf.cast(x != "", tf.float32) + tf.cast(x == "a", tf.float32), output_shape=()
    )(text),
    "convolution": lambda history, **_: layers.GlobalMaxPooling1D()(
        layers.Conv1D(3, 2)(rows_of(history))
    ),
    "feature cross": two_crosses,
    "dot interaction": lambda **x: keras_rs.layers.DotInteraction()(fields(**x)),
    "dot interaction without a gather": lambda **x: keras_rs.layers.DotInteraction(
        self_interaction=True, skip_gather=True
    )(fields(**x)),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_pointwise_model_is_one_step_that_may_be_split(client, name):
    bundle = assert_serves(client, functional(BODIES[name]))
    assert [step.independent_rows for step in onnx_steps(bundle)] == [True]


@pytest.mark.parametrize("kind", [layers.GRU, layers.LSTM])
def test_a_recurrent_layer_keeps_its_mask(client, kind):
    assert_serves(
        client, functional(lambda history, **_: kind(3)(rows_of(history, mask_zero=True)))
    )


def test_a_listwise_model_runs_in_one_piece(client):
    model = functional(lambda item, **_: ops.softmax(layers.Dense(1)(rows_of(item)), axis=0))
    assert [step.independent_rows for step in onnx_steps(assert_serves(client, model))] == [False]


class Tower(layers.Layer):
    def __init__(self):
        super().__init__()
        self.items = layers.Embedding(50, 4, mask_zero=True, name="items")
        self.positions = layers.Embedding(5, 4, name="positions")
        self.bias = self.add_weight(shape=(300, 4), name="bias")
        self.scales = tf.constant(np.linspace(0, 1, 400, dtype=np.float32).reshape(4, 100))
        self.shift = tf.Variable(0.5)

    def call(self, item, history):
        rows = self.items(history) + self.positions(ops.arange(5))
        hidden = tf.reduce_mean(rows, 1) * self.items(item) + ops.take(self.bias, item * 3, axis=0)
        return tf.function(tf.matmul)(hidden, self.scales) + self.shift


class ByDict(keras.Model):
    def __init__(self):
        super().__init__()
        self.tower, self.top = Tower(), layers.Dense(1)

    def call(self, inputs):
        return self.top(self.tower(inputs["item"], inputs["history"])) * inputs["price"][:, :1]


class ByArguments(ByDict):
    def call(self, item, history, price, text, training=False):
        return super().call({"item": item, "history": history, "price": price})


def test_a_subclassed_model_with_constants_and_tables_of_its_own(client):
    bundle = assert_serves(client, ByDict())
    assert len(bundle.maps) == 2 and bundle.maps[0] == "items" and "bias" in bundle.maps[1]
    model = ByArguments()
    assert_serves(client, model, lambda batch: model(**batch))


class Plain(keras.Model):
    def __init__(self):
        super().__init__()
        self.items, self.top = layers.Embedding(50, 4), layers.Dense(1)
        self.scale = self.add_weight(shape=(4,))

    def call(self, inputs):
        return self.top(self.items(inputs["item"]) * self.scale)


def test_a_subclassed_model_also_splits_into_features_and_a_head(client):
    model, batch = Plain(), {"item": draw(7)["item"]}
    bundle, before = from_keras(model, {"item": [3]}), model(tensors(batch)).numpy()
    model.scale.assign(model.scale + 1)
    client.publish("model", bundle)
    assert_same(bundle.head(client.run_pipeline("model", batch).outputs).numpy(), before)


@pytest.mark.parametrize(
    "function",
    [
        ops.log1p,
        lambda x: ops.log(x / 7 + 1) * 3,
        lambda x: ops.exp(-x),
        lambda x: ops.sign(x) * ops.log1p(ops.abs(x)),
        lambda x: layers.Normalization(mean=[1, 2], variance=[3, 4])(ops.log1p(x)),
    ],
)
def test_boundaries_move_in_front_of_a_monotone_function(client, function):
    data = np.random.default_rng(0).lognormal(0, 1, (64, 2)).astype(np.float32)
    x = keras.Input((2,), name="x")
    inner = keras.Model(x, function(x))
    # As after `adapt`, the boundaries are values that the data gives.
    boundaries = np.unique(inner(data).numpy()[:10]).tolist()
    model = keras.Model(x, layers.Discretization(boundaries)(inner(x)))
    bundle = from_keras(model, {"x": data[:11]}, whole=True)
    client.publish("model", bundle)
    near = [(data.view(np.int32) + step).view(np.float32) for step in range(-40, 41)]
    special = np.float32([np.nan, np.inf, -np.inf, -1, -2, -0.5, -0.0, 1e-40] * 8)
    # A multiple of 64 elements, all of which TensorFlow computes with SIMD.
    batch = np.concatenate([*near, special.reshape(-1, 2)])
    assert_same(client.run_pipeline("model", {"x": batch}).outputs["output"], model(batch).numpy())


def test_exact_arithmetic_may_feed_a_bucket_or_a_key(client):
    def body(item, price, **_):
        buckets = layers.Discretization([0.5, 1.0, 3.0])(price[:, 0] / 7 + price[:, 1])
        return rows_of(buckets) + rows_of(ops.cast(ops.cast(item, "float32") / 7, "int32"))

    assert len(onnx_steps(assert_serves(client, functional(body)))) == 2


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_arithmetic_on_ids_is_exact_for_any_sign_and_size(client, dtype):
    x = keras.Input((), dtype=dtype, name="x")
    results = [x % 1000, x % -7, x // 7, ops.maximum(x, 3), ops.clip(x, -5, 2**30 + 1), x * 3 - 1]
    results += [ops.abs(x), ops.where(x > 2**24, x, -x), ops.equal(x, 2**24 + 1), ops.sign(x)]
    model = keras.Model(x, results)
    client.publish("model", from_keras(model, {"x": [1, 2]}, whole=True))
    random = np.random.default_rng(0)
    ids = random.integers(-(2**60), 2**60, 500) >> random.integers(61, size=500)
    batch = np.append(ids, [2**24, 2**24 + 1]).astype(dtype)
    outputs = client.run_pipeline("model", {"x": batch}).outputs
    for number, expected in enumerate(model(batch)):
        np.testing.assert_array_equal(outputs[f"output_{number}"], expected, str(number))


@pytest.mark.parametrize("seed", range(4))
def test_preprocessing_layers_stay_exact_in_a_whole_model(client, seed):
    branches = Branches(seed)
    kinds = "hashing crossing lookup inverse_lookup discretization encoding scaling columns"
    results = [getattr(branches, kind)() for kind in kinds.split()]
    model = keras.Model(branches.inputs, results)
    first, second = (
        {x.name: draw_like(branches.random, x, rows) for x in model.inputs} for rows in (5, 67)
    )
    client.publish("model", from_keras(model, first, whole=True))
    outputs = client.run_pipeline("model", second).outputs
    for number, expected in enumerate(model([*tensors(second).values()])):
        assert_same(outputs[f"output_{number}"], expected.numpy())


class Rounded(layers.Layer):
    def call(self, x):
        return tf.cast(tf.math.log1p(x), tf.int32)


class Shouting(layers.Layer):
    def call(self, text):
        return tf.strings.length(text)


class Branching(layers.Layer):
    def call(self, x):
        return x if tf.reduce_sum(x) > 0 else -x

    def compute_output_shape(self, shape):
        return shape


def line_of(kind):
    return f"test_keras_whole.py:{inspect.getsourcelines(kind.call)[1] + 1}"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda price, **_: rows_of(Rounded(name="rounded")(price)),
            rf"Log in rounded \(Rounded\) at .*{line_of(Rounded)} decides",
        ),
        (
            lambda price, **_: layers.Discretization([0.0], name="late")(
                layers.Dense(1, name="early")(price)
            ),
            r"in early \(Dense\) decides a bucket in late",
        ),
        (
            lambda price, **_: layers.Discretization([0.5])(ops.log1p(ops.sin(price))),
            "decides a bucket",
        ),
        (
            lambda text, **_: Shouting(name="shouting")(text),
            rf"StringLength in shouting \(Shouting\) at .*{line_of(Shouting)} is not",
        ),
        (lambda price, **_: Branching()(price), f"cannot trace .*{line_of(Branching)}"),
    ],
)
def test_a_refusal_names_the_layer_and_the_line(body, message):
    with pytest.raises(ValueError, match=message):
        from_keras(functional(body), draw(4), whole=True)


@pytest.mark.parametrize(
    ("pack", "names"),
    [
        (lambda a, b: [a, b], ["output_0", "output_1"]),
        (lambda a, b: {"click": a, "buy": b}, ["click", "buy"]),
    ],
)
def test_results_are_named_by_their_structure(client, pack, names):
    model = functional(lambda item, price, **_: pack(layers.Dense(1)(price), rows_of(item)))
    client.publish("model", from_keras(model, draw(3), whole=True))
    outputs = client.run_pipeline("model", draw(2)).outputs
    assert [outputs[name].shape for name in names] == [(2, 1), (2, 4)] and len(outputs) == 2


@pytest.mark.parametrize("whole", [False, True])
def test_a_default_stands_for_an_absent_id(client, whole):
    model = functional(lambda item, **_: ops.sum(rows_of(item, name="items"), axis=1))
    batch = {**draw(1), "item": [50]}
    client.publish("model", from_keras(model, draw(3), whole=whole))
    with pytest.raises(tensorops.KeyAbsentError):
        client.run_pipeline("model", batch)
    bundle = from_keras(model, draw(3), whole=whole, defaults={"items": [1, 2, 3, 4]})
    client.publish("model", bundle)
    outputs = client.run_pipeline("model", batch).outputs
    assert (outputs["output"] if whole else bundle.head(outputs)) == 10


def test_the_tutorials_model(client):
    ratings = load_ratings()[:2000]
    model, batch = train(ratings), make_batch(ratings.dropna()[-300:])
    examples = make_batch(ratings[:20])
    bundle = from_keras(model, examples, whole=True)
    assert bundle.maps == from_keras(model, examples).maps
    client.publish("model", bundle)
    scores = client.run_pipeline("model", batch).outputs["output"]
    np.testing.assert_allclose(scores, predict(model, batch), rtol=1e-4, atol=1e-5, strict=True)


def test_a_feature_space_needs_no_onnx_step(client):
    ratings = load_ratings()[:2000]
    space, batch = make_feature_space(ratings), make_batch(ratings[-300:])
    bundle = from_keras(space, make_batch(ratings[:20]), whole=True)
    assert not onnx_steps(bundle)
    client.publish("space", bundle)
    assert_same(client.run_pipeline("space", batch).outputs["output"], space(batch).numpy())
