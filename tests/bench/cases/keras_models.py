"""The tutorial's Keras model on a server, beside itself in this process."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
import tensorops
from keras_ranker import make_batch, make_feature_space
from measure import Contender, Ratio, case, compare_calls
from movielens import Batch, load_ratings
from options import size
from servers import tensorops_server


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


@case("tensorflow", "models")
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
