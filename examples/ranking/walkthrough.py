"""Trains a ranker, publishes it, replaces it under load, rolls back, and ranks stored movies."""

import argparse
import importlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorops
from movielens import Batch, candidates, load_ratings
from traffic import CALLERS, FAILED, MIXED, Traffic

CANDIDATES = 256
ROUNDS = 25
USER = 15


class Release(NamedTuple):
    model: Any
    bundle: tensorops.Bundle
    version: int


class Walkthrough:
    def __init__(self, framework: str, client: tensorops.Client) -> None:
        self._ranker = importlib.import_module(f"{framework}_ranker")
        self._convert = getattr(tensorops.convert, f"from_{framework}")
        self._client = client
        self.ratings = load_ratings()

    def release(self, ratings: pd.DataFrame, *, activate: bool) -> Release:
        model = self._ranker.train(ratings)
        examples = self._ranker.make_batch(self.ratings.sample(256, random_state=0))
        bundle = self._convert(model, examples, whole=True)
        version = self._client.publish("rank", bundle, activate=activate)
        print(f"Trained on {len(ratings):,} ratings, and published version {version}")
        return Release(model, bundle, version)

    def call(self, release: Release, batch: Batch) -> Batch:
        """Gives the served outputs, after checking their scores against the model's own."""
        outputs = self._client.run_pipeline("rank", batch, version=release.version).outputs
        expected = self._ranker.predict(release.model, batch)
        np.testing.assert_allclose(outputs["output"], expected, rtol=1e-4, atol=1e-5)
        return outputs

    def compare(self, release: Release) -> None:
        for start in range(0, len(self.ratings), 4096):
            self.call(release, self._ranker.make_batch(self.ratings[start : start + 4096]))
        print(f"Version {release.version}: all {len(self.ratings):,} scores match the model's")

    def recommend(self, release: Release) -> None:
        movies = candidates(self.ratings, USER, CANDIDATES)
        scores = self.call(release, self._ranker.make_batch(movies))["output"][:, 0]
        print(f"The best of {CANDIDATES} candidates for user {USER}:")
        for i in np.argsort(-scores)[:3]:
            print(f"  {scores[i]:.2f}  {movies['title'].iloc[i]}")

    def rank_stored_movies(self, model: Any) -> None:
        ranker, client = self._ranker, self._client
        movies = ranker.make_batch(self.ratings.drop_duplicates("movie"))
        columns = {name: movies[name] for name in ("movie", *ranker.STORED)}
        print(f"Loaded {client.load_table('movies', columns, key='movie').size:,} movies")
        examples = ranker.make_batch(self.ratings.sample(256, random_state=0))
        stored = {"movies": ("movie", ranker.STORED)}
        bundle = self._convert(model, examples, whole=True, context=ranker.CONTEXT, stored=stored)
        client.publish("rank", bundle)

        def rank(shown: pd.DataFrame) -> Any:
            batch = ranker.make_batch(shown)
            call = {name: rows for name, rows in batch.items() if name not in ranker.STORED}
            call |= {name: batch[name][:1] for name in ranker.CONTEXT}
            scores = client.run_pipeline("rank", call).outputs["output"]
            np.testing.assert_allclose(scores, ranker.predict(model, batch), rtol=1e-4, atol=1e-5)
            return scores[:, 0]

        shown = candidates(self.ratings, USER, CANDIDATES)
        before = rank(shown)
        best = int(before.argmax())
        shown.loc[shown.index[best], "mean_rating"] = 1.0
        changed = ranker.make_batch(shown[best : best + 1])
        client.apply_changes({"movies": {name: changed[name] for name in columns}})
        title, after = shown["title"].iloc[best], rank(shown)[best]
        print(f"{title} scored {before[best]:.2f}, and with a mean rating of 1 scores {after:.2f}")

    def replace_under_load(self, address: str, old: Release, new: Release) -> None:
        """Publishes and rolls back many times, since once might just be lucky."""
        users = (candidates(self.ratings, user, CANDIDATES) for user in range(1, 9))
        requests = [
            (batch, {"old": self.call(old, batch), "new": self.call(new, batch)})
            for batch in map(self._ranker.make_batch, users)
        ]
        with Traffic(address, "rank", requests) as traffic:
            traffic.expect(old.version, "old")
            for _ in range(ROUNDS):
                version = self._client.publish("rank", new.bundle)
                traffic.expect(version, "new")
                self._client.rollback_pipeline("rank")
                traffic.expect(old.version, "old")
                self._client.delete_pipeline("rank", version)
        replies = traffic.replies
        counts = ", ".join(f"{replies[each]:,} {each}" for each in ("old", "new", MIXED, FAILED))
        print(f"{ROUNDS} publishes and rollbacks under {CALLERS} callers. Replies: {counts}")
        if replies[MIXED] or replies[FAILED]:
            raise SystemExit("Not every reply came from the version that it named.")


def walk_through(framework: str, address: str) -> None:
    with tensorops.Client(address) as client:
        steps = Walkthrough(framework, client)
        # The later ratings bring users, movies and a genre that this model has never seen.
        print("== Train on the older half of the ratings, and serve")
        old = steps.release(steps.ratings[: len(steps.ratings) // 2], activate=True)
        print(old.bundle)
        steps.compare(old)
        steps.recommend(old)

        print("\n== Retrain on all of them, and try that beside the active version")
        new = steps.release(steps.ratings, activate=False)
        steps.compare(new)
        steps.recommend(new)

        print("\n== Publish and roll back under load")
        steps.replace_under_load(address, old, new)

        print("\n== Store the movies, rank their ids for a user, and change one")
        steps.rank_stored_movies(new.model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["keras", "torch"])
    arguments = parser.parse_args()
    with tensorops.serve() as server:
        walk_through(arguments.framework, server.address)


if __name__ == "__main__":
    main()
