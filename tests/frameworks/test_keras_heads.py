"""A Keras head: it has the model's masks and its own state, and takes only its own features."""

import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import assert_same
from keras import layers, ops
from tensorops.convert import _keras, from_keras

BATCH = {"ids": np.array([[1, 2, 3]], np.int32)}


def serve(client, bundle, batch=BATCH):
    version = client.publish("model", bundle)
    return client.run_pipeline("model", batch, version=version).outputs


def ranker(*more, seed=0, table_seed=0, activation="relu"):
    """Keras numbers the layers' names anew each time."""
    start = keras.initializers.RandomNormal
    table = layers.Embedding(4, 2, embeddings_initializer=start(seed=table_seed))
    dense = layers.Dense(2, activation)
    ids = keras.Input((3,), dtype="int32", name="ids")
    model = keras.Sequential([ids, table, layers.Flatten(name="flat"), dense, *more])
    dense.kernel.assign(start(seed=seed)(dense.kernel.shape))
    return model


def digest_of(model):
    return from_keras(model, BATCH).pipeline.head_digest


def test_a_head_takes_only_features_for_its_weights(client, tmp_path):
    retrained = ranker(table_seed=1)
    old, other = from_keras(ranker(), BATCH), from_keras(ranker(seed=1), BATCH)
    fitting, foreign = serve(client, from_keras(retrained, BATCH)), serve(client, other)
    old.head.save(tmp_path / "head.keras")
    loaded = keras.models.load_model(tmp_path / "head.keras")
    both = f"{other.pipeline.head_digest}, but this head is {old.pipeline.head_digest}"
    for head in old.head, loaded, pickle.loads(pickle.dumps(old.head)):
        assert isinstance(head, keras.Model)
        for call in head, head.predict, head.predict_on_batch:
            np.testing.assert_allclose(call(fitting), retrained(BATCH["ids"]), rtol=1e-5)
            with pytest.raises(ValueError, match=both):
                call(foreign)
        assert head(dict(foreign)).shape == (1, 2)


def test_keras_takes_the_outputs_as_any_dict(client):
    bundle = from_keras(model := ranker(), BATCH)
    features, expected = serve(client, bundle), model(BATCH["ids"])
    # A head that an earlier release saved is a plain model.
    plain = keras.Model(bundle.head.input, bundle.head.output)
    tensors = keras.tree.map_structure(tf.constant, features)
    for scores in plain(features), bundle.head(tensors), tf.function(bundle.head)(features):
        np.testing.assert_allclose(scores, expected, rtol=1e-5)


@pytest.mark.parametrize("imports", ["tensorops, keras", "tensorflow, keras, tensorops"])
def test_another_process_loads_a_head_with_no_further_import(client, address, imports, tmp_path):
    from_keras(ranker(), BATCH).head.save(tmp_path / "head.keras")
    client.publish("model", from_keras(ranker(seed=1), BATCH))
    program = f"""import {imports}
with tensorops.Client({address!r}) as client:
    features = client.run_pipeline("model", {{"ids": [[1, 2, 3]]}}).outputs
keras.models.load_model("head.keras")(features)"""
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert f"but this head is {digest_of(ranker())}" in result.stderr


def test_the_digest_follows_all_that_decides_a_result(tmp_path):
    def scale(factor):
        return layers.Lambda(lambda x: x * factor)

    def lookup(*tokens):
        layer = layers.IntegerLookup()
        layer.adapt(np.array(tokens))
        return layers.Discretization([0.0]), layer

    makers = [
        ranker,
        lambda: ranker(seed=1),
        lambda: ranker(activation="tanh"),
        lambda: ranker(layers.Activation("relu", dtype="float32")),
        lambda: ranker(layers.Activation("relu", dtype="mixed_float16")),
        lambda: ranker(scale(2)),
        lambda: ranker(scale(3)),
        lambda: ranker(layers.Lambda(lambda x: x + 2)),
        lambda: ranker(layers.Discretization([0.5])),
        lambda: ranker(layers.Discretization([0.6])),
        lambda: ranker(*lookup(1, 5)),
        lambda: ranker(*lookup(1, 6)),
    ]
    digests = [digest_of(make()) for make in makers]
    assert len(set(digests)) == len(makers) and digests == [digest_of(make()) for make in makers]
    makers[-1]().save(tmp_path / "model.keras")
    assert digest_of(keras.models.load_model(tmp_path / "model.keras")) == digests[-1]


def masked_mean(between):
    ids = keras.Input((3,), dtype="int32", name="ids")
    rows = layers.Embedding(4, 1, mask_zero=True, weights=[np.arange(4.0)[:, None]])(ids)
    return keras.Model(ids, layers.GlobalAveragePooling1D()(between(rows)))


def nested(dtype):
    x = keras.Input((3, 1), dtype=dtype)
    return keras.Model(x, layers.Identity(dtype=dtype)(x))


@pytest.mark.parametrize(
    ("between", "mean"),
    [
        (lambda x: ops.cast(x, "float32"), 3),
        (lambda x: ops.cast(ops.cast(x, "float32"), "float32"), 3),
        (lambda x: nested("float32")(x), 3),
        (lambda x: nested("float64")(x), 3),
        # Keras itself drops the mask here.
        (lambda x: ops.cast(x, "float64"), 1),
    ],
)
def test_a_mask_goes_as_far_as_in_keras(client, between, mean):
    model, padded = masked_mean(between), np.array([[3, 0, 0]], np.int32)
    bundle = from_keras(model, BATCH)
    assert bundle.head(serve(client, bundle, {"ids": padded})) == model(padded) == mean


def test_the_check_finds_a_lost_mask_without_padded_examples(monkeypatch):
    monkeypatch.setattr(_keras, "_has_mask", lambda _: False)
    with pytest.raises(ValueError, match="results for rows with padding"):
        from_keras(masked_mean(lambda x: ops.cast(x, "float32")), BATCH)


class Holder(layers.Layer):
    """Its config hands over the layer that it holds."""

    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def call(self, x):
        return self.inner(x)

    def get_config(self):
        return {"inner": self.inner}


class Unsaveable(Holder):
    def get_config(self):
        raise NotImplementedError


def from_a_global(layer):
    return layers.Lambda(eval("lambda x: layer(x)", {"layer": layer}), output_shape=(3,))


def in_a_model(layer):
    x = keras.Input((3,))
    return Holder(keras.Model(x, layer(x)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: layer,
        lambda layer: layers.Pipeline([layer, layers.Activation("linear")]),
        lambda layer: layers.Lambda(lambda x: layer(x), output_shape=(3,)),
        from_a_global,
        Holder,
        Unsaveable,
        in_a_model,
    ],
)
@pytest.mark.parametrize(
    "make", [lambda: layers.Discretization(num_bins=3), layers.Normalization, layers.Dense]
)
def test_adapting_or_training_again_changes_no_head(client, make, wrap):
    layer = make(3) if make is layers.Dense else make()

    def learn(scale):
        if make is layers.Dense:
            layer(np.ones((1, 3)))
            layer.kernel.assign(np.eye(3) * scale)
        else:
            layer.adapt(np.arange(30.0).reshape(10, 3) * scale)

    learn(0.1)
    ids = keras.Input((3,), dtype="int32", name="ids")
    model = keras.Model(ids, wrap(layer)(ops.abs(layers.Rescaling(1.0)(ids))))
    bundle, before = from_keras(model, BATCH), model(BATCH["ids"]).numpy()
    learn(10)
    assert (model(BATCH["ids"]).numpy() != before).any()
    assert_same(bundle.head(serve(client, bundle)).numpy(), before)


@keras.saving.register_keras_serializable()
def shout(text):
    return tf.strings.upper(text)


@pytest.mark.parametrize("mode", ["int", "count", "tf_idf"])
def test_a_head_keeps_its_vocabulary_and_saves_it(client, mode, tmp_path):
    words = layers.TextVectorization(standardize=shout, output_mode=mode)
    words.adapt(["a a b", "a"])
    text = keras.Input((), dtype="string", name="text")
    model = keras.Model(text, [words(text), layers.Hashing(3)(text)])
    batch = {"text": tf.constant(["a a b c"])}
    bundle, before = from_keras(model, batch), model(batch["text"])[0].numpy()
    words.adapt(["c c b", "c"])
    assert (model(batch["text"])[0].numpy() != before).any()
    bundle.head.save(tmp_path / "head.keras")
    for head in bundle.head, keras.models.load_model(tmp_path / "head.keras"):
        assert_same(head(serve(client, bundle, batch))[0].numpy(), before)


def test_a_head_saves_a_nested_model_that_has_adapted(client, tmp_path):
    scale, x = layers.Normalization(), keras.Input((2,))
    scale.adapt(np.arange(8.0).reshape(4, 2))
    each = layers.TimeDistributed(keras.Model(x, layers.Dense(1)(scale(x))))
    ids = keras.Input((3,), dtype="int32", name="ids")
    model = keras.Model(ids, each(layers.Embedding(4, 2)(ids)))
    bundle, before = from_keras(model, BATCH), model(BATCH["ids"]).numpy()
    scale.adapt(np.arange(8.0).reshape(4, 2) * 9)
    bundle.head.save(tmp_path / "head.keras")
    for head in bundle.head, keras.models.load_model(tmp_path / "head.keras"):
        assert_same(head(serve(client, bundle)).numpy(), before)


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("policy", "dtype"),
    [("mixed_float16", "float32"), ("mixed_bfloat16", "float32"), ("float32", "float64")],
)
def test_a_sequential_model_rounds_its_input_as_in_keras(client, policy, dtype, is_nested):
    keras.config.set_dtype_policy(policy)
    try:
        x = keras.Input((1,), dtype=dtype, name="x")
        model = keras.Sequential([x, layers.Discretization([1000.1, 1000.3])])
        if is_nested:
            x = keras.Input((1,), dtype=dtype, name="x")
            model = keras.Model(x, model(x))
    finally:
        keras.config.set_dtype_policy("float32")
    batch = {"x": np.linspace(999, 1003, 41, dtype=dtype)[:, None]}
    bundle = from_keras(model, {"x": [[5.0]]})
    assert "Discretization" not in str(bundle).partition("Stayed")[2]
    assert_same(bundle.head(serve(client, bundle, batch)).numpy(), model(batch["x"]).numpy())
