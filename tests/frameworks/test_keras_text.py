"""TextVectorization on the server, judged by Keras on random text."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import assert_same
from keras import layers
from tensorops.convert import from_keras

PIECES = [
    *(each.encode() for each in ("a", "B", "cat", "É", "猫", "😀", "\ufffe", "\ufdd0", "\ufeff")),
    *(
        b" ",
        b" ",
        b"  ",
        b"\t",
        b"\x0b",
        b"\x1c",
        b"\xa0",
        b"\0",
        b"\xe2\x82",
        b"\xf0\x80",
        b"\xff",
    ),
]


def texts(random, rows, pieces=PIECES):
    def piece():
        is_usual = random.random() < 0.8
        return pieces[random.integers(len(pieces))] if is_usual else bytes([random.integers(128)])

    return np.array(
        [b"".join(piece() for _ in range(random.integers(9))) for _ in range(rows)], "O"
    )


@pytest.mark.parametrize("split", ["whitespace", "character"])
@pytest.mark.parametrize("standardize", [None, "lower", "lower_and_strip_punctuation"])
def test_tokens_are_tensorflows(client, standardize, split):
    random = np.random.default_rng(0)
    noise = [random.bytes(random.integers(6)) for _ in range(2000)]
    text = np.array([*texts(random, 2000), *noise], object)
    layer = layers.TextVectorization(standardize=standardize, split=split, ngrams=(3, 1))
    options = {"lower": bool(standardize), "strip_punctuation": "strip" in (standardize or "")}
    ours = client.tokenize(text, split=split, ngrams=(3, 1), **options)
    assert_same(ours, layer._preprocess(tf.constant(text)).to_tensor().numpy())


@pytest.mark.parametrize("seed", range(16))
def test_every_standard_option_moves_and_matches(client, seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    mode = ("int", "multi_hot", "count", "tf_idf")[seed % 4]
    split = pick("whitespace", "whitespace", "character", None)
    layer = layers.TextVectorization(
        max_tokens=20,
        standardize=pick(None, "lower", "strip_punctuation", "lower_and_strip_punctuation"),
        split=split,
        ngrams=split and pick(None, 2, (1, 3)),
        output_mode=mode,
        output_sequence_length=pick(None, 3) if split and mode == "int" else None,
        pad_to_max_tokens=mode != "int" and pick(False, True),
    )
    shape = pick((), (1,)) if split else (1,)
    layer.adapt(tf.constant(texts(random, 40, PIECES[:6] + [b" "] * 3).reshape(-1, *shape)))
    model = keras.Sequential([keras.Input(shape, dtype="string", name="text"), layer])
    bundle = from_keras(model, {"text": ["A cat"]})
    assert "Stayed" not in str(bundle)
    client.publish("text", bundle)
    for text in texts(random, 50), np.array([b""], object):
        batch = {"text": text.reshape(-1, *shape)}
        served = bundle.head(client.run_pipeline("text", batch).outputs)
        assert_same(served.numpy(), model(tf.constant(batch["text"])).numpy())
