"""One user and some item ids, beside the same model in this process with its features at hand."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorops
import torch
from harness import new_store
from measure import Contender, Ratio, case, compare_calls, is_close, print_figures
from options import size
from servers import Server, tensorops_server
from torch import nn

from cases import dlrm, rankers, scores
from cases.dlrm import CANDIDATES, DENSE_COLUMNS, ROWS, TABLE_NAMES, WIDTH, Batch, ZipfKeys
from cases.served import BY_ADDRESS, BY_NAME, callers
from cases.torch_memory import in_huge_pages

PYTORCH, BY_HAND = r"eager PyTorch|torch\.compile", "PyTorch, with the user's part once"
PRECOMPUTED = "PyTorch, with every item's part made ahead too"
FROM_REDIS = "Redis, then eager PyTorch"
UNCACHED = "tensorops, without its item cache"
USER_TABLES, ITEM_TABLES = TABLE_NAMES[:13], TABLE_NAMES[13:]
HISTORY = 100


class Catalogue:
    """Items' features by row number, and calls that each have one new user."""

    def __init__(self, items: Batch, users: Iterator[Batch]) -> None:
        self.items, self._users, self._rng = items, users, np.random.default_rng(0)
        self.count = len(next(iter(items.values())))
        self.context = list(next(users))

    def batches(self, candidates: int = CANDIDATES) -> Iterator[Batch]:
        """With every input of the model, and the ids under "id"."""
        for user in self._users:
            ids = self._rng.integers(self.count, size=candidates)
            repeated = {name: row.repeat(candidates, 0) for name, row in user.items()}
            yield repeated | {name: rows[ids] for name, rows in self.items.items()} | {"id": ids}

    def request(self, batch: Batch) -> Batch:
        return {"id": batch["id"], **{name: batch[name][:1] for name in self.context}}

    def convert(self, model: Any) -> Any:
        """A bundle that reads the table "items"."""
        return tensorops.convert.from_torch(
            model,
            rankers.as_tensors(next(self.batches(32))),
            whole=True,
            context=self.context,
            stored={"items": ("id", list(self.items))},
        )


def without_ids(batch: Batch) -> Batch:
    return {name: array for name, array in batch.items() if name != "id"}


@contextlib.contextmanager
def ranking_server(catalogue: Catalogue, bundle: Any, *flags: str) -> Iterator[Server]:
    """One that has already ranked each item once. It reports what that and the load took."""
    with tensorops_server(*flags) as server, tensorops.Client(server.address) as client:
        columns = {"id": np.arange(catalogue.count), **catalogue.items}
        memory, start = server.resident_bytes(), time.perf_counter()
        client.load_table("items", columns, key="id")
        figures = {
            "Seconds to load": time.perf_counter() - start,
            "MB of features": sum(rows.nbytes for rows in catalogue.items.values()) / 1e6,
            "MB of maps": sum(info.bytes for info in client.list_maps()) / 1e6,
            "MB more resident": (server.resident_bytes() - memory) / 1e6,
        }
        client.publish(rankers.NAME, bundle)
        if not flags:
            request, seconds = catalogue.request(next(catalogue.batches())), []
            order, memory = (
                np.random.default_rng(1).permutation(catalogue.count),
                server.resident_bytes(),
            )
            for ids in np.array_split(order, max(1, catalogue.count // CANDIDATES)):
                start = time.perf_counter()
                client.run_pipeline(rankers.NAME, request | {"id": ids})
                seconds.append(time.perf_counter() - start)
            figures["A call on new items, ms"] = float(np.median(seconds)) * 1e3
            figures["MB cached"] = (server.resident_bytes() - memory) / 1e6
            print_figures("The table", {f"{catalogue.count:,} items": figures})
        yield server


def compare_ranking(
    model: Any, catalogue: Catalogue, peers: dict[str, Contender], targets: dict[str, str]
) -> None:
    """The peers are prepared from batches without the ids, but for those that find items by id."""

    def dropping_ids(peer: Contender) -> Contender:
        return replace(peer, prepare=lambda batch: peer.prepare(without_ids(batch)))

    peers = {k: x if k in (FROM_REDIS, PRECOMPUTED) else dropping_ids(x) for k, x in peers.items()}
    bundle = catalogue.convert(model)
    with (
        ranking_server(catalogue, bundle) as server,
        ranking_server(catalogue, bundle, "--item-cache-bytes", "0") as plain_server,
        callers(server, rankers.NAME) as ours,
        callers(plain_server, rankers.NAME) as plain,
    ):
        ours[UNCACHED] = plain[BY_NAME]
        ours = {name: replace(x, prepare=catalogue.request) for name, x in ours.items()}
        ratios = [Ratio(peer, BY_NAME, target) for peer, target in targets.items()]
        ratios += [Ratio(peer, side) for side in (BY_ADDRESS, UNCACHED) for peer in targets]
        title, answer = f"Items: {CANDIDATES}", partial(rankers.predict, model)
        drawn = catalogue.batches()
        compare_calls(title, ours | peers, drawn, answer, ratios, calls=40, agree=is_close)


def dlrm_catalogue() -> Catalogue:
    items = next(dlrm.batches(ROWS))
    users = ({name: batch[name] for name in USER_TABLES} for batch in dlrm.batches(1, seed=2))
    return Catalogue({name: items[name] for name in ("dense", *ITEM_TABLES)}, users)


def ranker_peers(model: rankers.Ranker) -> dict[str, Contender]:
    head = rankers.export_head(model)
    peers = scores.whole_model_peers(model, rankers.with_tables(model, head))
    return peers | scores.bag_peers(model, head.SerializeToString())


def pooled(model: rankers.Ranker, batch: dict[str, Any], tables: Sequence[str]) -> list[Any]:
    return [model.bags[name](batch[name]) for name in tables]


def precomputed(
    catalogue: Catalogue,
    of_items: Callable[[dict[str, Any]], Any],
    score: Callable[[dict[str, Any], Any], Any],
) -> Contender:
    """Looks up rows that were made ahead for every item, and so follows no change to a table."""
    with torch.inference_mode():
        rows = in_huge_pages(of_items(rankers.as_tensors(catalogue.items)))
    return Contender(
        lambda request: [score(request, rows.index_select(0, request["id"]))],
        lambda batch: rankers.as_tensors(catalogue.request(batch)),
        scores.inference,
    )


def mlp_by_hand(model: rankers.Ranker, catalogue: Catalogue) -> dict[str, Contender]:
    """The MLP ranker as an expert would write it."""
    first, rest = model.head.layers[0], model.head.layers[1:]
    users = torch.zeros(first.in_features, dtype=torch.bool)
    users[DENSE_COLUMNS : DENSE_COLUMNS + len(USER_TABLES) * WIDTH] = True
    of_user, of_items = (first.weight.detach()[:, x].contiguous() for x in (users, ~users))

    def prepare(batch: Batch) -> dict[str, Any]:
        return rankers.as_tensors(batch | {name: batch[name][:1] for name in USER_TABLES})

    def user_part(batch: dict[str, Any]) -> Any:
        user = torch.cat(pooled(model, batch, USER_TABLES), 1)
        return nn.functional.linear(user, of_user, first.bias)[0]

    def item_part(batch: dict[str, Any], bias: Any = None) -> Any:
        items = torch.cat([batch["dense"], *pooled(model, batch, ITEM_TABLES)], 1)
        return nn.functional.linear(items, of_items, bias)

    return {
        BY_HAND: Contender(
            lambda batch: [rest(item_part(batch, user_part(batch))).sigmoid()],
            prepare,
            scores.inference,
        ),
        PRECOMPUTED: precomputed(
            catalogue, item_part, lambda user, rows: rest(rows.add_(user_part(user))).sigmoid()
        ),
    }


def dlrm_by_hand(model: rankers.Ranker, catalogue: Catalogue) -> dict[str, Contender]:
    def item_part(batch: dict[str, Any]) -> Any:
        return torch.cat([model.head.bottom(batch["dense"]), *pooled(model, batch, ITEM_TABLES)], 1)

    def score(request: dict[str, Any], rows: Any) -> Any:
        user = torch.cat(pooled(model, request, USER_TABLES), 1).expand(len(rows), -1)
        return model.head.interact(rows[:, :WIDTH], [user, rows[:, WIDTH:]])

    return {PRECOMPUTED: precomputed(catalogue, item_part, score)}


@contextlib.contextmanager
def from_redis(model: Any, catalogue: Catalogue) -> Iterator[Contender]:
    """Each item is one packed value, and a call makes one MGET."""
    from redis.backoff import ConstantBackoff
    from redis.client import Redis
    from redis.retry import Retry

    layout = np.dtype([(name, x.dtype, x.shape[1:]) for name, x in catalogue.items.items()])
    packed = np.empty(catalogue.count, layout)
    for name, rows in catalogue.items.items():
        packed[name] = rows

    def run(request: Batch) -> Sequence[Any]:
        ids = request["id"].tolist()
        rows = np.frombuffer(b"".join(connection.mget(ids)), layout)
        batch = {name: rows[name].copy() for name in catalogue.items}
        batch |= {name: request[name].repeat(len(ids), 0) for name in catalogue.context}
        return [model(rankers.as_tensors(batch))]

    with tempfile.TemporaryDirectory() as folder, new_store("redis", Path(folder)) as store:
        connection = Redis.from_url(store, retry=Retry(ConstantBackoff(0.1), 100))
        connection.mset({number: row.tobytes() for number, row in enumerate(packed)})
        yield Contender(run, catalogue.request, scores.inference)


@case("pytorch", "converters", "redis-py", "redis-tools")
def rank_mlp() -> None:
    """The MLP ranker, with half of its tables the user's and the items' features stored."""
    model, catalogue = rankers.Ranker(rankers.MlpHead), dlrm_catalogue()
    with from_redis(model, catalogue) as fetching:
        peers = ranker_peers(model) | mlp_by_hand(model, catalogue) | {FROM_REDIS: fetching}
        targets = {
            PYTORCH: "2.5",
            scores.BAGS: "1.7",
            BY_HAND: "1.5",
            PRECOMPUTED: "",
            FROM_REDIS: "",
        }
        compare_ranking(model, catalogue, peers, targets)


@case("pytorch", "converters")
def rank_dlrm() -> None:
    """The DLRM, with half of its tables the user's and the items' features stored."""
    model, catalogue = rankers.Ranker(rankers.DlrmHead), dlrm_catalogue()
    peers = ranker_peers(model) | dlrm_by_hand(model, catalogue)
    compare_ranking(model, catalogue, peers, {PYTORCH: "2.0", scores.BAGS: "", PRECOMPUTED: ""})


def compare_with_whole_model(model: Any, catalogue: Catalogue) -> None:
    example = rankers.as_tensors(without_ids(next(catalogue.batches(2))))
    exported = rankers.export(model, (example,), list(example))
    peers = scores.whole_model_peers(model, exported.SerializeToString())
    compare_ranking(model, catalogue, peers, {PYTORCH: "", "ONNX Runtime": ""})


@case("pytorch", "converters", "rankers")
def rank_din() -> None:
    """The DIN of scores-din, with a user who has seen 100 items and shops."""
    keys = ZipfKeys(np.random.default_rng(0))

    def users() -> Iterator[Batch]:
        while True:
            seen = {name: keys.draw(1, HISTORY) for name in ("items_seen", "shops_seen")}
            yield {"user": keys.draw(1), **seen}

    items = {"item": np.arange(ROWS), "shop": keys.draw(ROWS)}
    compare_with_whole_model(scores.din_model(), Catalogue(items, users()))


class TwoTowers(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.users, self.things = (nn.Embedding(ROWS, WIDTH) for _ in range(2))
        self.user_tower, self.item_tower = (
            nn.Sequential(*rankers.dense_layers(2 * WIDTH + 1, 256, 128), nn.Linear(128, WIDTH))
            for _ in range(2)
        )
        self.eval()

    def forward(self, batch: dict[str, Any]) -> Any:
        user = [self.users(batch["user"]), self.things(batch["seen"]).mean(1), batch["age"]]
        item = [self.things(batch["category"]), self.things(batch["tags"]).mean(1), batch["price"]]
        products = self.user_tower(torch.cat(user, 1)) * self.item_tower(torch.cat(item, 1))
        return products.sum(1, keepdim=True)


def compare_towers(items: int) -> None:
    keys = ZipfKeys(rng := np.random.default_rng(0))

    def users() -> Iterator[Batch]:
        while True:
            age = rng.random((1, 1), np.float32)
            yield {"user": keys.draw(1), "seen": keys.draw(1, HISTORY), "age": age}

    features = {
        "category": rng.integers(1_000, size=items, dtype=np.int32),
        "tags": rng.integers(ROWS, size=(items, 8), dtype=np.int32),
        "price": rng.random((items, 1), np.float32),
    }
    compare_with_whole_model(TwoTowers(), Catalogue(features, users()))


@case("pytorch", "converters")
def rank_towers() -> None:
    """Two towers of 256, 128 and 64, with a user who has seen 100 items."""
    compare_towers(ROWS)


@case("pytorch", "converters")
def rank_catalogue() -> None:
    """The two towers on 10 million items: the time to load them, their memory, and a call."""
    compare_towers(size(10_000_000, 10_000))
