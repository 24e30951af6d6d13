"""from_keras with context and stored features, judged by Keras on the repeated rows."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers, ops
from keras_ranker import CONTEXT, STORED, make_batch, predict, train
from movielens import candidates, load_ratings
from tensorops.convert import from_keras
from test_keras_whole import draw, functional, tensors


def scores_of(client, bundle, inputs):
    outputs = client.run_pipeline("rank", inputs).outputs
    return bundle.head(outputs) if bundle.head else outputs["output"]


@pytest.mark.parametrize("whole", [False, True], ids=["head", "whole"])
def test_the_tutorials_model_ranks_stored_films(client, whole):
    ratings = load_ratings()
    model = train(ratings[:5000])
    films = make_batch(ratings.drop_duplicates("movie"))
    client.load_table("films", films, key="movie", columns=STORED, replace=True)
    examples = make_batch(ratings.sample(16, random_state=0))
    stored = {"films": ("movie", STORED)}
    bundle = from_keras(model, examples, whole=whole, context=CONTEXT, stored=stored)
    client.publish("rank", bundle)
    for user, count in (15, 1), (99_999, 7), (73, 300):
        batch = make_batch(candidates(ratings, user, count))
        call = {"movie": batch["movie"], **{name: batch[name][:1] for name in CONTEXT}}
        scores = scores_of(client, bundle, call)
        np.testing.assert_allclose(scores, predict(model, batch), rtol=1e-4, atol=1e-5)


def scorer(summarise):
    def body(item, history, price, text):
        rows = layers.Embedding(50, 8, mask_zero=True)
        target = layers.Flatten()(layers.Embedding(50, 8)(ops.expand_dims(item, 1)))
        person = summarise(rows(history), target)
        return layers.Dense(1)(layers.Dense(8, "tanh")(layers.concatenate([target, person, price])))

    return functional(body)


def attend(history, target):
    return layers.MultiHeadAttention(2, 4)(ops.expand_dims(target, 1), history)[:, 0]


SUMMARIES = {
    "pooled": lambda history, _: layers.Dense(4)(layers.GlobalAveragePooling1D()(history)),
    "recurrent": lambda history, _: layers.GRU(4)(history),
    "attention": attend,
}


@pytest.mark.parametrize("kind", SUMMARIES)
def test_a_history_is_sent_once(client, kind):
    keras.utils.set_random_seed(0)
    model, examples = scorer(SUMMARIES[kind]), draw(6)
    examples["history"][:, 0] = 1
    bundle = from_keras(model, examples, whole=True, context=["history"])
    client.publish("rank", bundle)
    for count in 1, 7, 300:
        history = np.array([[count % 49 + 1, 2, 3, 0, 0]])
        expected = model(tensors(draw(count) | {"history": history.repeat(count, 0)}))
        scores = scores_of(client, bundle, draw(count) | {"history": history})
        np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-5)
    if kind == "pooled":
        _, last = map(onnx.load_from_string, bundle.pipeline._models.values())
        assert not {"Tile", "ReduceSum"} & {node.op_type for node in last.graph.node}
