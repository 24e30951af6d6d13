"""Moves a Ranker's feature layers to the server."""

import numpy as np
import tensorops
from movielens import DENSE_COLUMNS, MAX_GENRES, NO_GENRE
from numpy.typing import ArrayLike
from ranker import Ranker

# The maps that the pipeline reads. Each has a twin, NAME.standby, for the next or the last model.
MAPS = ("boundaries", "unknown", "user", "movie", "genres", *DENSE_COLUMNS)


def make_pipeline() -> tensorops.Pipeline:
    """It holds nothing that training decides, so it serves every version of the model."""
    p = tensorops.Pipeline()
    boundaries, unknown = p.open_map("boundaries"), p.open_map("unknown")

    dense = p.input("dense", np.float32, [-1, len(DENSE_COLUMNS)])
    for i, name in enumerate(DENSE_COLUMNS):
        bucket = p.bucketize(dense[..., i], boundaries[name])
        p.output(f"{name}_bucket", bucket)
        p.output(f"{name}_embedding", p.open_map(name).batch_lookup(bucket).values)

    for name in ("user", "movie"):
        ids = p.input(name, np.int64, [-1])
        rows = p.open_map(name).batch_lookup(ids, default_value=unknown[name])
        p.output(f"{name}_embedding", rows.values)

    genres = p.input("genres", str, [-1, MAX_GENRES])
    means = p.open_map("genres").batch_lookup(
        genres, default_value=unknown["genres"], combiner="mean", skip_key=NO_GENRE
    )
    p.output("genres_embedding", means.values)
    return p


def stage(client: tensorops.Client, ranker: Ranker) -> list[tensorops.MapInfo]:
    """Uploads the boundaries and the tables as the standby maps, which no pipeline reads."""
    weights = {name: layer.get_weights()[0] for name, layer in ranker.embeddings.items()}
    cuts = [layer.bin_boundaries for layer in ranker.discretizations.values()]
    tables: dict[str, tuple[ArrayLike, ArrayLike]] = {}
    tables["boundaries"] = (list(ranker.discretizations), np.array(cuts, np.float32))
    for name in DENSE_COLUMNS:
        tables[name] = (np.arange(len(weights[name])), weights[name])
    # Keras gives row 0 to whatever is not in the vocabulary.
    for name, lookup in ranker.lookups.items():
        tables[name] = (lookup.get_vocabulary()[1:], weights[name][1:])
    tables["unknown"] = (list(ranker.lookups), np.stack([weights[n][0] for n in ranker.lookups]))
    return [client.load_map(f"{name}.standby", *tables[name], replace=True) for name in MAPS]


def swap(client: tensorops.Client) -> None:
    """Exchanges all the standby maps with the live ones in one step. A second swap rolls back."""
    client.swap_maps([(f"{name}.standby", name) for name in MAPS])
