"""A Keras model that predicts a user's rating of a movie. It knows nothing of tensorops."""

from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers
from keras.utils import FeatureSpace
from movielens import Array, Batch

# `adapt` would draw progress bars.
keras.config.disable_interactive_logging()

COLUMNS = {
    **dict.fromkeys(["mean_rating", "hour", "popularity", "year"], np.float32),
    **dict.fromkeys(["user", "movie", "weekday"], np.int64),
    **dict.fromkeys(["genre", "genres", "title"], object),
}
# The inputs that describe the user and the moment, and those that describe the movie.
CONTEXT = ["user", "weekday", "hour"]
STORED = ["mean_rating", "popularity", "year", "genre", "genres", "title"]


def make_batch(ratings: pd.DataFrame) -> Batch:
    return {name: ratings[name].to_numpy(dtype) for name, dtype in COLUMNS.items()}


def make_feature_space(ratings: pd.DataFrame) -> Any:
    """It has a feature of every kind."""
    salted = layers.Hashing(32, mask_value="", salt=[133, 137])
    space = FeatureSpace(
        {
            "mean_rating": FeatureSpace.float(),
            "hour": FeatureSpace.float_rescaled(scale=1 / 12, offset=-1),
            "popularity": FeatureSpace.float_normalized(),
            "year": FeatureSpace.float_discretized(num_bins=16),
            "user": FeatureSpace.integer_categorical(max_tokens=64, num_oov_indices=3),
            "weekday": FeatureSpace.integer_categorical(),
            "movie": FeatureSpace.integer_hashed(num_bins=64),
            "genre": FeatureSpace.string_categorical(num_oov_indices=3),
            "genres": FeatureSpace.string_hashed(num_bins=32),
            "title": FeatureSpace.feature("string", salted, "one_hot"),
        },
        crosses=[("genre", "year"), FeatureSpace.cross(("user", "genre"), crossing_dim=64)],
    )
    known = make_batch(ratings.dropna(subset="year"))
    space.adapt(tf.data.Dataset.from_tensor_slices(known).batch(8192), verbose=0)
    return space


def train(ratings: pd.DataFrame) -> Any:
    """Takes its vocabularies and boundaries from the ratings too."""
    keras.utils.set_random_seed(0)
    space = make_feature_space(ratings)
    inputs, features = space.get_inputs(), [space.get_encoded_features()]
    for name in ("user", "movie"):
        lookup = layers.IntegerLookup(vocabulary=np.unique(ratings[name]), name=f"{name}_ids")
        rows = layers.Embedding(lookup.vocabulary_size(), 8, name=f"{name}_rows")
        features.append(layers.Flatten()(rows(lookup(inputs[name]))))
    hidden = layers.Dense(32, "relu", name="hidden")(layers.Concatenate(name="features")(features))
    model = keras.Model(inputs, layers.Dense(1, name="rating")(hidden))

    model.compile(keras.optimizers.Adam(0.01), "mse", jit_compile=False)
    examples = make_batch(ratings), ratings["rating"].to_numpy(np.float32)
    batches = tf.data.Dataset.from_tensor_slices(examples).shuffle(len(ratings)).batch(512)
    model.fit(batches, epochs=2, shuffle=False, verbose=0)
    return model


def predict(model: Any, batch: Batch) -> Array:
    return np.asarray(model({name: tf.constant(array) for name, array in batch.items()}))
