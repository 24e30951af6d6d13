"""from_keras, judged by Keras itself, on other rows than the converter has seen."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorops
from harness import assert_same
from keras import layers, ops
from keras_ranker import make_batch, make_feature_space
from movielens import load_ratings
from tensorops.convert import from_keras
from traffic import Traffic
from walkthrough import walk_through

WORDS = [b"", b"a", b"b", b"c", "é".encode(), b"x\0", b"\xff", b"[UNK]", b"long " * 30]
FLOATS = [0, -0.0, 1, -1, 0.1, 2.5, 1e-40, -1e-40, 3e38, np.inf, -np.inf, np.nan]


def draw(random, tensor, rows, low=-6):
    shape = [rows, *(3 if size is None else size for size in tensor.shape[1:])]
    if tensor.dtype == "string":
        return random.choice(np.array(WORDS, object), shape)
    if "int" in tensor.dtype:
        return random.integers(
            0 if tensor.name.startswith("index") else low, 12, shape, tensor.dtype
        )
    usual = random.normal(0, 3, shape)
    if tensor.name.startswith("finite"):
        return usual.astype(tensor.dtype)
    return np.where(random.random(shape) < 0.3, random.choice(FLOATS, shape), usual).astype(
        tensor.dtype
    )


def assert_serves(client, model, seed=0):
    random = np.random.default_rng(seed)

    def batch(rows):
        return {tensor.name: draw(random, tensor, rows) for tensor in model.inputs}

    bundle = from_keras(model, batch(16))
    version = client.publish("model", bundle)
    for rows in (1, 67):
        inputs = batch(rows)
        served = bundle.head(client.run_pipeline("model", inputs, version=version).outputs)
        given = keras.tree.pack_sequence_as(model.input, [*map(tf.constant, inputs.values())])
        for ours, theirs in zip(*map(keras.tree.flatten, [served, model(given)]), strict=True):
            assert_same(dense(ours), dense(theirs))
    return bundle


def dense(tensor):
    return (tf.sparse.to_dense(tensor) if isinstance(tensor, tf.SparseTensor) else tensor).numpy()


def kinds_in_head(bundle):
    return {type(each).__name__ for each in bundle.head.operations} - {"InputLayer"}


class Branches:
    """Makes chains of layers with random options, all of which a server can match."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.inputs = []

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def input(self, dtype, shape, kind="any"):
        self.inputs.append(keras.Input(shape, dtype=dtype, name=f"{kind}-{len(self.inputs)}"))
        return self.inputs[-1]

    def mode_and_shape(self, *more):
        mode = self.pick("int", "int", "one_hot", "multi_hot", "count", *more)
        shapes = {"int": [(), (1,), (4,), (None,), (2, 3)], "one_hot": [(), (1,), (4,)]}
        return mode, self.pick(*shapes.get(mode, [(1,), (4,), (None,)]))

    def maybe_embed(self, ids, mode, size):
        if mode != "int" or self.pick(True, False, False):
            return ids
        dtype = self.pick("float32", "float32", "float64", "mixed_float16", "mixed_bfloat16")
        table = layers.Embedding(size, self.pick(1, 5), dtype=dtype)
        rows = table(ids)
        if dtype == "float32" and self.pick(True, False):
            table.quantize("int8")
        elif dtype == "float32" and self.pick(True, False):
            table.enable_lora(2, b_initializer="he_uniform")
        return layers.Flatten(dtype=dtype)(rows) if self.pick(True, False) else rows

    def hashing(self):
        mode, shape = self.mode_and_shape()
        dtype = self.pick("string", "int32", "int64", "float32")
        mask = {"string": "", "float32": None}.get(dtype, -2)
        bins = self.pick(1, 2, 7, 1000)
        layer = layers.Hashing(
            bins,
            mask_value=self.pick(None, mask),
            salt=self.pick(None, 5, [133, 137], [-1, 2**62]),
            output_mode=mode,
            dtype=self.pick(None, "int32"),
        )
        return self.maybe_embed(layer(self.input(dtype, shape, "finite")), mode, bins)

    def crossing(self):
        mode, shape = self.pick("int", "one_hot"), self.pick((), (1,))
        dtypes = [self.pick("string", "int32", "int64") for _ in range(2)]
        layer = layers.HashedCrossing(17, output_mode=mode)
        return self.maybe_embed(layer([self.input(each, shape) for each in dtypes]), mode, 17)

    def lookup(self):
        mode, shape = self.mode_and_shape("tf_idf")
        options = {"num_oov_indices": self.pick(1, 2, 3), "output_mode": mode}
        if mode == "tf_idf":
            options["idf_weights"] = self.random.normal(size=3).astype(np.float32)
        if mode != "int" and self.pick(True, False):
            options |= {"max_tokens": 12, "pad_to_max_tokens": True}
        if self.pick(True, False):
            options |= {"mask_token": self.pick(None, ""), "salt": self.pick(None, 3)}
            layer, dtype = layers.StringLookup(vocabulary=["b", "é", "a"], **options), "string"
        else:
            options |= self.pick({}, {"oov_method": "farmhash", "salt": self.pick(None, [1, 2])})
            layer = layers.IntegerLookup(
                vocabulary=[7, -3, 2], mask_token=self.pick(None, 0), **options
            )
            dtype = self.pick("int32", "int64")
        return self.maybe_embed(layer(self.input(dtype, shape)), mode, 7)

    def inverse_lookup(self):
        kind, tokens, mask = self.pick(
            (layers.StringLookup, ["b", "a"], ""), (layers.IntegerLookup, [7, 9], 0)
        )
        options = {"mask_token": self.pick(None, mask), "num_oov_indices": self.pick(0, 1, 2)}
        ids = self.input("int64", self.pick((), (3,)))
        layer = kind(vocabulary=tokens, invert=True, **options)
        # Keras declares the tokens int64, and so would convert them for any other layer.
        return layer(ids)

    def discretization(self):
        mode, shape = self.mode_and_shape()
        layer = layers.Discretization([-1.0, 0.0, 0.1, 0.1, 2.5], output_mode=mode)
        dtype = self.pick("float32", "float64", "float16", "int32", "int64", "int8")
        return self.maybe_embed(layer(self.input(dtype, shape)), mode, 6)

    def encoding(self):
        mode, shape = self.mode_and_shape()
        if mode == "int":
            return self.maybe_embed(self.input("int32", shape, "index"), mode, 12)
        layer = layers.CategoryEncoding(8, mode, dtype=self.pick("float32", "float64"))
        return layer(self.input(self.pick("int32", "int64"), shape, "index"))

    def scaling(self):
        width = self.pick(1, 3, 19)
        x = self.input(self.pick("float32", "float64", "int64"), self.pick((width,), (2, width)))
        numbers = self.random.normal(size=(2, width))
        if self.pick(True, False):
            return layers.Rescaling(*self.pick(numbers[:, 0].tolist(), numbers.tolist()))(x)
        layer = layers.Normalization(self.pick(-1, None), invert=self.pick(False, False, True))
        layer.adapt(self.random.normal(size=(9, *x.shape[1:])) * self.pick(0, 1, 100))
        return layer(x)

    def columns(self):
        x = self.input("float32", (5,))
        first = self.pick(x[:, 1:3], ops.expand_dims(x[..., -1], -1), x[:, 4:])
        buckets = layers.Discretization([0.0, 1.0])(ops.squeeze(x[:, :1], -1))
        rows = layers.Reshape((-1,))(layers.Embedding(3, 2)(buckets))
        one_hot = layers.IntegerLookup(vocabulary=[1], output_mode="one_hot")(buckets)
        return ops.concatenate([layers.Concatenate()([first, rows]), one_hot], axis=1)


@pytest.mark.parametrize("seed", range(30))
def test_every_option_moves_and_matches(client, seed):
    branches = Branches(seed)
    kinds = "hashing crossing lookup lookup inverse_lookup discretization encoding scaling columns"
    outputs = [getattr(branches, kind)() for kind in kinds.split()]
    bundle = assert_serves(client, keras.Model(branches.inputs, outputs), seed)
    assert not kinds_in_head(bundle), str(bundle)


class Shifted(layers.Hashing):
    def call(self, inputs):
        return super().call(inputs) + 1


@pytest.mark.parametrize(
    ("make", "dtype", "shape", "reason"),
    [
        (lambda: Shifted(5), "string", (1,), "no such op"),
        (lambda: layers.Hashing(5, output_mode="multi_hot", sparse=True), "string", (2,), "dense"),
        (lambda: layers.Hashing(5, output_mode="count"), "int64", (2, 3), "rank 2"),
        (lambda: layers.Hashing(5, output_mode="one_hot"), "int64", (None,), "not fixed"),
        (lambda: layers.Normalization(1, [0, 1], [2, 3]), "float32", (2, 2), "last axis"),
        (lambda: layers.Rescaling(0.3, dtype="float64"), "float32", (2,), "computes in float64"),
        (lambda: layers.Rescaling(0.3, dtype="mixed_float16"), "float32", (2,), "in float16"),
        (lambda: layers.Flatten("channels_first"), "float32", (2, 3), "channels"),
        (lambda: layers.Reshape((3, 2)), "float32", (6,), "only flattens"),
    ],
)
def test_what_cannot_be_matched_stays_by_name(client, make, dtype, shape, reason):
    x, other, layer = keras.Input(shape, dtype=dtype), keras.Input((), dtype="int64"), make()
    bundle = assert_serves(client, keras.Model([x, other], [layer(x), layers.Hashing(3)(other)]))
    assert kinds_in_head(bundle) == {type(layer).__name__}
    why, name = str(bundle).partition("Stayed in the head, because ")[2].splitlines()
    assert reason in why and layer.name in name


def test_a_layer_behind_one_that_stays_stays_too(client):
    x = keras.Input((2,), name="finite")
    late = layers.Discretization([1.0], name="late")(layers.Dense(2, name="first")(x))
    bundle = assert_serves(client, keras.Model(x, [late, layers.Rescaling(2.0)(x)]))
    assert "because its input comes from first, which stayed:\n  late (Discretization)" in str(
        bundle
    )


def test_nested_models_with_shared_layers_and_repeated_names(client):
    table = layers.Embedding(12, 4, name="table")

    def tower(name):
        # The ids come as int64 [n], and these want float32 [n, 1].
        return keras.Sequential(
            [keras.Input((1,)), table, layers.Flatten(), layers.Dense(3, name="dense")], name=name
        )

    words = keras.Input((2,), dtype="string", name="words")
    chain = layers.Pipeline([layers.Hashing(12), layers.CategoryEncoding(12, "count")])
    inner = keras.Model({"words": words}, layers.Dense(3, name="dense")(chain(words)))
    ids, text = keras.Input((1,), dtype="int64", name="index"), keras.Input((2,), dtype="string")
    outputs = [tower("left")(ids), tower("right")(ids), inner({"words": text})]
    bundle = assert_serves(client, keras.Model([ids, text], layers.Add()(outputs)))
    assert kinds_in_head(bundle) == {"Dense", "Functional", "Add"}
    assert len(client.get_pipeline("model").maps) == 1


def test_masks_reach_the_head_which_can_be_saved(client, tmp_path):
    words = keras.Input((None,), dtype="string", name="words")
    ids = layers.StringLookup(vocabulary=["a", "b"], mask_token="")(words)
    rows = layers.Embedding(4, 3, mask_zero=True)(ids)
    both = layers.Concatenate()([rows, rows])
    outputs = [layers.GlobalAveragePooling1D()(both), layers.GRU(2)(rows), layers.Flatten()(rows)]
    others = layers.Embedding(4, 2, mask_zero=True)(ids)
    outputs.append(layers.MultiHeadAttention(2, 2)(others, others))
    bundle = assert_serves(client, keras.Model(words, outputs))
    assert "Embedding" not in kinds_in_head(bundle)

    bundle.head.save(tmp_path / "head.keras")
    features = client.run_pipeline("model", {"words": [["a", "", ""]]}).outputs
    loaded = keras.models.load_model(tmp_path / "head.keras")
    for pair in zip(loaded(features), bundle.head(features), strict=True):
        assert_same(*map(dense, pair))


def test_more_training_changes_no_bundle(client):
    model = keras.Sequential(
        [keras.Input((2,), name="ids"), layers.Embedding(4, 2), layers.Dense(1)]
    )
    batch = {"ids": np.array([[0, 3]], np.float32)}
    bundle, before = from_keras(model, batch), model(batch["ids"]).numpy()
    model.set_weights([weight + 1 for weight in model.get_weights()])
    client.publish("model", bundle)
    assert_same(bundle.head(client.run_pipeline("model", batch).outputs).numpy(), before)


def test_an_unknown_token_fails_where_keras_has_no_index_for_it(client):
    lookup = layers.StringLookup(vocabulary=["a"], num_oov_indices=0)
    x = keras.Input((1,), dtype="string", name="x")
    client.publish("model", from_keras(keras.Model(x, lookup(x)), {"x": ["a"]}))
    with pytest.raises(tensorops.KeyAbsentError):
        client.run_pipeline("model", {"x": ["b"]})


def test_refusals_name_their_cause():
    class Subclassed(keras.Model):
        def call(self, x):
            return tf.negative(x)

    x = keras.Input((2,), name="x")
    scaled = keras.Model(x, layers.Rescaling(2.0)(x))
    sparse = keras.Input((2,), name="x", sparse=True)
    for model, examples, message in [
        (Subclassed(), {"x": [1.0]}, "converts only with whole=True"),
        (np.negative, {}, "needs to be a Keras model"),
        (keras.Model(x, layers.Dense(1)(x)), {"x": [[1, 2]]}, "nothing in the model can move"),
        (keras.Model(sparse, layers.Dense(1)(sparse)), {"x": [[1, 2]]}, "'x' is sparse"),
        (scaled, {"y": [[1, 2]]}, r"lacks \['x'\]"),
        (scaled, {"x": [[1, 2, 3]]}, r"shape \[1, 3\], but the model takes \[-1, 2\]"),
        (scaled, {"x": np.zeros((0, 2))}, "would check nothing"),
        (scaled, np.zeros((1, 2)), "needs to be a dict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            from_keras(model, examples)


@pytest.fixture(scope="module")
def ratings():
    return load_ratings()


@pytest.fixture(scope="module")
def spaces(ratings):
    return {"old": make_feature_space(ratings[:5000]), "new": make_feature_space(ratings)}


def test_a_feature_space_of_every_kind(client, ratings, spaces, tmp_path):
    spaces["old"].save(tmp_path / "space.keras")
    for space in (spaces["old"], keras.models.load_model(tmp_path / "space.keras")):
        bundle = from_keras(space, make_batch(ratings[:100]))
        assert not kinds_in_head(bundle)
        client.publish("space", bundle)
        for start in range(0, len(ratings), 10_000):
            batch = make_batch(ratings[start : start + 10_000])
            batch["movie"] = batch["movie"] << (start // 10_000 * 4)
            served = client.run_pipeline("space", batch).outputs
            assert_same(bundle.head(served).numpy(), space(batch).numpy())
    known = spaces["old"].preprocessors["genre"].get_vocabulary()
    assert not ratings["genre"].isin(known).all() and ratings["year"].isna().any()


def test_a_batch_as_users_pass_it(client, ratings, spaces):
    batch = make_batch(ratings[-5:])
    expected = spaces["old"](batch).numpy()
    forms = [
        np.ndarray.tolist,
        tf.constant,
        lambda x: x[:, None],
        lambda x: x.astype({"i": np.int32, "f": np.float64, "O": str}[x.dtype.kind]),
        lambda x: [each.encode() for each in x] if x.dtype == object else x,
    ]
    for form in forms:
        inputs = {name: form(x) for name, x in batch.items()}
        client.publish("space", from_keras(spaces["old"], inputs))
        assert_same(client.run_pipeline("space", inputs).outputs["features"], expected)


def test_a_feature_space_that_gives_a_dict(client):
    kinds = keras.utils.FeatureSpace
    words = layers.TextVectorization(standardize=tf.strings.upper, output_mode="count")
    features = {
        "capital-gain": kinds.float_normalized(),
        "id": kinds.integer_categorical(output_mode="int"),
        "text": kinds.feature("string", words, "float"),
    }
    space = kinds(features, output_mode="dict")
    batch = {"capital-gain": [1.0, 4.0], "id": [3, 4], "text": ["a b", "c"]}
    space.adapt(batch, verbose=0)
    bundle = from_keras(space, batch)
    client.publish("space", bundle)
    served, expected = bundle.head(client.run_pipeline("space", batch).outputs), space(batch)
    assert kinds_in_head(bundle) == {"TextVectorization"} and served.keys() == expected.keys()
    for name in expected:
        assert_same(served[name].numpy(), expected[name].numpy())


def test_a_feature_space_is_republished_and_rolled_back_under_load(
    client, address, ratings, spaces
):
    batches = [make_batch(ratings.sample(64, random_state=seed)) for seed in range(8)]
    bundles = {name: from_keras(space, batches[0]) for name, space in spaces.items()}
    requests = [
        (batch, {name: {"features": space(batch).numpy()} for name, space in spaces.items()})
        for batch in batches
    ]
    first = client.publish("loaded", bundles["old"])
    with Traffic(address, "loaded", requests) as traffic:
        traffic.expect(first, "old")
        for _ in range(25):
            version = client.publish("loaded", bundles["new"])
            traffic.expect(version, "new")
            traffic.expect(client.rollback_pipeline("loaded"), "old")
            client.delete_pipeline("loaded", version)
    assert traffic.replies.keys() == {"old", "new"}


def test_the_tutorial(address, capsys):
    walk_through("keras", address)
    assert "0 mixed, 0 failed" in capsys.readouterr().out
