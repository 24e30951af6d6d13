"""Trains a ranker, serves its features, replaces them under load, and rolls back."""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import serving
import tensorops
from movielens import Batch, describe_movies, load_ratings, make_batch
from ranker import Ranker
from traffic import CALLERS, FAILED, MIXED, Traffic, same_bits

CANDIDATES = 256
SWAPS = 101
USER = 15


@contextmanager
def throwaway_server(binary: Path) -> Iterator[str]:
    """Serves the pipeline as "rank", and gives the address."""
    with tempfile.TemporaryDirectory() as scratch:
        pipelines, ready = Path(scratch, "pipelines"), Path(scratch, "ready")
        pipelines.mkdir()
        serving.make_pipeline().save(pipelines / "rank.json")
        flags = ["--pipelines", str(pipelines), "--address-file", str(ready), "--store", "memory"]
        flags += ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
        with subprocess.Popen([binary, *flags, "--log-level", "warn"]) as server:
            try:
                while not ready.exists():
                    if server.poll() is not None:
                        raise SystemExit("The server did not start.")
                    time.sleep(0.05)
                yield dict(map(str.split, ready.read_text().splitlines()))["grpc"]
            finally:
                server.kill()


def train_and_stage(client: tensorops.Client, name: str, ratings: pd.DataFrame) -> Ranker:
    ranker = Ranker(ratings)
    maps = serving.stage(client, ranker)
    years = [round(cut) for cut in ranker.discretizations["year"].bin_boundaries]
    print(f"{name}: {len(ratings):,} ratings, training RMSE {ranker.training_error:.2f}")
    print(f"{name}: years are cut at {years[0]}, {years[1]}, ... {years[-1]}")
    print(f"{name}: staged {len(maps)} maps, {sum(info.size for info in maps):,} rows")
    return ranker


def check(client: tensorops.Client, name: str, ranker: Ranker, batch: Batch) -> None:
    served = client.run_pipeline("rank", batch).outputs
    if not same_bits(served, ranker.features(batch)):
        raise SystemExit(f"The served features are not those of {name}.")
    count = sum(array.size for array in served.values())
    print(f"Serving {name}: {count:,} numbers for {len(batch['user']):,} rows, all as in Keras")


def recommend(client: tensorops.Client, ranker: Ranker, movies: pd.DataFrame) -> None:
    candidates = movies.nlargest(CANDIDATES, "popularity")
    scores = ranker.score(client.run_pipeline("rank", make_batch(USER, candidates)).outputs)
    print(f"The best of {CANDIDATES} candidates for user {USER}:")
    for i in np.argsort(-scores)[:3]:
        print(f"  {scores[i]:.2f}  {candidates['title'].iloc[i]}")


def swap_under_load(
    client: tensorops.Client, address: str, models: dict[str, Ranker], movies: pd.DataFrame
) -> None:
    """Goes from the first model to the second, by way of many swaps: one might just be lucky."""
    batches = [make_batch(user, movies.sample(CANDIDATES, random_state=user)) for user in range(20)]
    names = list(models)
    with Traffic(address, batches, models) as traffic:
        traffic.wait_for(names[0], 20)
        for swaps in range(1, SWAPS + 1):
            serving.swap(client)
            traffic.wait_for(names[swaps % 2], 20)
    replies = traffic.replies
    counts = ", ".join(f"{replies[source]:,} {source}" for source in (*names, MIXED, FAILED))
    print(f"{SWAPS} swaps under {CALLERS} callers. Replies: {counts}")
    if replies[MIXED] or replies[FAILED]:
        raise SystemExit("Not every reply came from one model.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", type=Path, required=True, help="the tensorops-server binary")
    binary = parser.parse_args().server

    keras.utils.set_random_seed(0)
    ratings = load_ratings()
    movies = describe_movies(ratings)
    # The later ratings bring users, movies and a genre that the first model has never seen.
    everything = make_batch(ratings["userId"], movies.loc[ratings["movieId"]])

    with throwaway_server(binary) as address, tensorops.Client(address) as client:
        print("== Train on the older half of the ratings, and serve")
        first = train_and_stage(client, "v1", ratings[: len(ratings) // 2])
        serving.swap(client)
        check(client, "v1", first, everything)
        recommend(client, first, movies)

        print("\n== Retrain on all of them, and swap under load")
        second = train_and_stage(client, "v2", ratings)
        swap_under_load(client, address, {"v1": first, "v2": second}, movies)
        check(client, "v2", second, everything)
        recommend(client, second, movies)

        print("\n== Roll back")
        serving.swap(client)
        check(client, "v1", first, everything)


if __name__ == "__main__":
    main()
