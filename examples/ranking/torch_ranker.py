"""A PyTorch DLRM that predicts a user's rating of a movie. It knows nothing of tensorops."""

import zlib
from typing import Any

import numpy as np
import pandas as pd
import torch
from movielens import Array, Batch
from torch import nn
from torch.ao.quantization import float_qparams_weight_only_qconfig, quantize_dynamic

WIDTH = 16
MAX_GENRES = 10
WORD_BINS, GENRE_BINS = 2048, 256
PADDING = 0
# The inputs that describe the user, and those of the movie's that a table can hold.
CONTEXT = ["user"]
STORED = ["dense", "year", "genres"]


def make_batch(ratings: pd.DataFrame) -> Batch:
    """Genres are padded bags. A title's words are ragged ones, with weights that add up to 1."""
    genres = np.full((len(ratings), MAX_GENRES), PADDING)
    for row, text in zip(genres, ratings["genres"], strict=True):
        ids = [1 + zlib.crc32(name.encode()) % (GENRE_BINS - 1) for name in text.split("|")]
        row[: len(ids)] = ids
    titles = [title.lower().split() for title in ratings["title"]]
    sizes = np.array([len(words) for words in titles])
    return {
        "dense": ratings[["popularity", "mean_rating"]].to_numpy(np.float32),
        "year": ratings["year"].to_numpy(np.float32),
        "user": ratings["user"].to_numpy(np.int64),
        "movie": ratings["movie"].to_numpy(np.int64),
        "genres": genres,
        "words": np.array([zlib.crc32(word.encode()) for words in titles for word in words]),
        "word_offsets": np.cumsum(sizes) - sizes,
        "word_weights": 1 / np.repeat(sizes, sizes).astype(np.float32),
    }


class Dlrm(nn.Module):  # type: ignore[misc]
    """Sparse features go through tables, dense ones through a network, and all meet in pairs."""

    def __init__(self, years: Array) -> None:
        super().__init__()
        self.register_buffer("years", torch.tensor(years, dtype=torch.float32))
        self.year = nn.Embedding(len(years) + 1, WIDTH)
        self.user = nn.Embedding(1009, WIDTH)
        self.movie = nn.Embedding(20011, WIDTH)
        self.genres = nn.EmbeddingBag(GENRE_BINS, WIDTH, mode="mean", padding_idx=PADDING)
        self.title = nn.EmbeddingBag(WORD_BINS, WIDTH, mode="sum")
        for table in self.parameters():
            nn.init.normal_(table, std=0.05)
        self.bottom = nn.Sequential(nn.Linear(2, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
        self.top = nn.Sequential(nn.Linear(WIDTH + 15, 32), nn.ReLU(), nn.Linear(32, 1))
        self.register_buffer("pairs", torch.triu_indices(6, 6, offset=1))

    def forward(
        self,
        dense: Any,
        year: Any,
        user: Any,
        movie: Any,
        genres: Any,
        words: Any,
        word_offsets: Any,
        word_weights: Any,
    ) -> Any:
        tables = [
            self.year(torch.bucketize(year, self.years)),
            self.user(user % self.user.num_embeddings),
            self.movie(movie % self.movie.num_embeddings),
            self.genres(genres),
            self.title(words % WORD_BINS, word_offsets, word_weights),
        ]
        bottom = self.bottom(torch.log1p(dense))
        vectors = torch.cat([bottom, torch.cat(tables, dim=1)], dim=1).view(-1, 6, WIDTH)
        products = (vectors @ vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([bottom, products], dim=1))


def train(ratings: pd.DataFrame) -> Any:
    """Takes its boundaries from the ratings too, and ends by quantising one table to 8 bits."""
    torch.manual_seed(0)
    model = Dlrm(np.nanquantile(ratings["year"], np.linspace(0, 1, 17)[1:-1]))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    shuffled = ratings.sample(frac=1, random_state=0)
    for start in [*range(0, len(ratings), 512)] * 2:
        rows = shuffled[start : start + 512]
        predicted = model(**_tensors(make_batch(rows)))[:, 0]
        optimizer.zero_grad()
        (predicted - torch.tensor(rows["rating"].to_numpy(np.float32))).square().mean().backward()
        optimizer.step()
    return quantize_dynamic(model.eval(), {"title": float_qparams_weight_only_qconfig})


def predict(model: Any, batch: Batch) -> Array:
    with torch.no_grad():
        return np.asarray(model(**_tensors(batch)))


def _tensors(batch: Batch) -> dict[str, Any]:
    return {name: torch.tensor(array) for name, array in batch.items()}
