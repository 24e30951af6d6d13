"""A small Keras model that predicts a user's rating of a movie. It knows nothing of tensorops."""

from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from movielens import DENSE_COLUMNS, NO_GENRE, Array, Batch, describe_movies, make_batch

BUCKETS = 16
WIDTH = 8
EPOCHS = 3


class Ranker:
    """Feature layers, which the server takes over, and a head, which stays with the caller."""

    def __init__(self, ratings: pd.DataFrame) -> None:
        """Takes its vocabularies and boundaries from the ratings, and trains on them."""
        batch = make_batch(ratings["userId"], describe_movies(ratings).loc[ratings["movieId"]])
        genres = sorted(set(batch["genres"].flat) - {NO_GENRE})
        self.lookups = {
            "user": keras.layers.IntegerLookup(vocabulary=np.unique(batch["user"])),
            "movie": keras.layers.IntegerLookup(vocabulary=np.unique(batch["movie"])),
            "genres": keras.layers.StringLookup(vocabulary=genres),
        }
        self.discretizations = {}
        for name, column in zip(DENSE_COLUMNS, batch["dense"].T, strict=True):
            self.discretizations[name] = keras.layers.Discretization(num_bins=BUCKETS)
            self.discretizations[name].adapt(column[~np.isnan(column)])

        sizes = {name: lookup.vocabulary_size() for name, lookup in self.lookups.items()}
        sizes |= dict.fromkeys(DENSE_COLUMNS, BUCKETS)
        self.embeddings = {name: keras.layers.Embedding(n, WIDTH) for name, n in sizes.items()}
        self.head = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(1)])
        self.training_error = self._fit(batch, ratings["rating"].to_numpy(np.float32))

    def features(self, batch: Batch) -> dict[str, Array]:
        """Each bucket and each embedding, as Keras computes them."""
        tensors = {name: tf.constant(array) for name, array in batch.items()}
        return {name: value.numpy() for name, value in self._features(tensors).items()}

    def score(self, features: dict[str, Array]) -> Array:
        """The predicted ratings, from features that were computed here or anywhere else."""
        return np.asarray(self._score(features))

    def _features(self, batch: dict[str, Any]) -> dict[str, Any]:
        features = {}
        for i, (name, discretize) in enumerate(self.discretizations.items()):
            features[f"{name}_bucket"] = bucket = discretize(batch["dense"][:, i])
            features[f"{name}_embedding"] = self.embeddings[name](bucket)
        for name, lookup in self.lookups.items():
            features[f"{name}_embedding"] = self.embeddings[name](lookup(batch[name]))
        # A ragged reduction adds in the order of the keys, as the server does. A dense one may not.
        bags = tf.ragged.boolean_mask(features["genres_embedding"], batch["genres"] != NO_GENRE)
        features["genres_embedding"] = tf.reduce_mean(bags, axis=1)
        return features

    def _score(self, features: dict[str, Any]) -> Any:
        joined = tf.concat([features[f"{name}_embedding"] for name in self.embeddings], axis=1)
        return self.head(joined)[:, 0]

    def _fit(self, batch: Batch, ratings: Array) -> float:
        """Gives the root mean squared error of the last epoch."""
        optimizer = keras.optimizers.Adam(0.01)
        error = keras.metrics.RootMeanSquaredError()

        def step(inputs: dict[str, Any], labels: Any) -> None:
            with tf.GradientTape() as tape:
                predicted = self._score(self._features(inputs))
                loss = keras.losses.mean_squared_error(labels, predicted)
            layers = [*self.embeddings.values(), self.head]
            weights = [weight for layer in layers for weight in layer.trainable_weights]
            optimizer.apply(tape.gradient(loss, weights), weights)
            error.update_state(labels, predicted)

        traced_step = tf.function(step, reduce_retracing=True)
        examples = tf.data.Dataset.from_tensor_slices((batch, ratings)).shuffle(len(ratings))
        for _ in range(EPOCHS):
            error.reset_state()
            for inputs, labels in examples.batch(512, drop_remainder=True):
                traced_step(inputs, labels)
        return float(error.result())
