"""The tutorial's Keras model on a server, beside itself in this process."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorops
from keras_ranker import make_batch, make_feature_space, train
from measure import Contender, Ratio, case, compare_calls, is_close
from movielens import Batch, load_ratings
from options import size
from servers import tensorops_server

from cases.served import BY_ADDRESS, BY_NAME, callers


def batches(ratings: pd.DataFrame, rows: int) -> Iterator[Batch]:
    everything, rng = make_batch(ratings), np.random.default_rng(rows)
    while True:
        chosen = rng.integers(len(ratings), size=rows)
        yield {name: array[chosen] for name, array in everything.items()}


def traced(model: Any, example: Batch) -> dict[str, Contender]:
    """The usual call, and the one that skips tf.function's matching of its arguments.

    Like our client, both take NumPy arrays and give one.
    """
    signature = {
        name: tf.TensorSpec([None], tf.constant(array).dtype) for name, array in example.items()
    }
    function = tf.function(lambda batch: model(batch), input_signature=[signature])
    concrete = function.get_concrete_function()
    return {
        "tf.function": Contender(lambda batch: [function(batch).numpy()]),
        "concrete function": Contender(
            lambda batch: [concrete({name: tf.constant(x) for name, x in batch.items()}).numpy()]
        ),
    }


@case("tensorflow", "converters")
def features() -> None:
    """The tutorial's FeatureSpace, by TCP, beside itself as a tf.function."""
    ratings = load_ratings()
    space = make_feature_space(ratings[: size(len(ratings) // 2, 2_000)])
    example = next(batches(ratings, 300))
    peers = traced(space, example)
    ratios = [Ratio("tf.function", "tensorops", "2"), Ratio("concrete", "tensorops")]
    answer: Any = peers["tf.function"].run
    with tensorops_server() as server, tensorops.Client(server.address) as client:
        client.publish("rank", tensorops.convert.from_keras(space, example))
        ours = Contender(
            lambda batch: [client.run_pipeline("rank", batch).outputs["features"]], server=server
        )
        for rows in (1, 256):
            contenders, drawn = {"tensorops": ours} | peers, batches(ratings, rows)
            compare_calls(f"Rows: {rows}", contenders, drawn, answer, ratios, calls=100, rounds=10)


@case("tensorflow", "converters")
def scores_keras() -> None:
    """The scores of the tutorial's Keras model, beside itself as a tf.function."""
    ratings = load_ratings().dropna(subset="year")
    model = train(ratings[: size(len(ratings), 1_000)])
    example = next(batches(ratings, 300))
    peers = traced(model, example)
    ratios = [Ratio(peer, ours) for ours in (BY_NAME, BY_ADDRESS) for peer in peers]
    answer: Any = peers["tf.function"].run
    with tensorops_server() as server, callers(server, "rank") as ours:
        with tensorops.Client(server.address) as client:
            client.publish("rank", tensorops.convert.from_keras(model, example, whole=True))
        for count in size([16, 256, 2_000], [16]):
            title, drawn = f"Candidates: {count:,}", batches(ratings, count)
            compare_calls(title, ours | peers, drawn, answer, ratios, calls=30, agree=is_close)
