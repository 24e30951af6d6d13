"""A whole PyTorch model's scores from the server, beside the same model in this process."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
import torch
from measure import Array, Contender, Ratio, case, compare_calls, is_close
from options import CORES, size
from servers import tensorops_server

from cases import dlrm, rankers
from cases.dlrm import KEYS_A_BAG, ROWS, TABLE_NAMES, WIDTH, Batch, ZipfKeys
from cases.served import BY_ADDRESS, BY_NAME, callers

EAGER, WHOLE, BAGS = "eager PyTorch", r"eager PyTorch|torch\.compile|ONNX Runtime", "embedding_bag"
HISTORY = 50


def session(model: bytes, threads: int = CORES, *, spin: bool = True) -> Any:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    return onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])


@contextmanager
def inference(threads: int = CORES) -> Iterator[None]:
    torch.set_num_threads(threads)
    with torch.inference_mode():
        yield
    torch.set_num_threads(CORES)


def whole_model_peers(model: Any, onnx_model: bytes) -> dict[str, Contender]:
    """PyTorch is given tensors, and compiles for each number of candidates."""
    compiled, runtime = torch.compile(model, dynamic=False), session(onnx_model)
    return {
        EAGER: Contender(lambda x: [model(x)], rankers.as_tensors, inference),
        "torch.compile": Contender(lambda x: [compiled(x)], rankers.as_tensors, inference),
        "ONNX Runtime": Contender(partial(runtime.run, None)),
    }


def bag_peers(model: rankers.Ranker, head: bytes) -> dict[str, Contender]:
    """embedding_bag feeding ONNX Runtime, in each way that the two can share the cores."""
    tables = {f"{name}_sums": bag.weight for name, bag in model.bags.items()}
    alone, spinning, sleeping = session(head, 1), session(head), session(head, spin=False)
    pool = ThreadPoolExecutor(CORES, initializer=torch.set_num_threads, initargs=(1,))

    def prepare(batch: Batch) -> Any:
        keys = [torch.from_numpy(batch[name].ravel()) for name in TABLE_NAMES]
        return batch["dense"], keys, torch.arange(len(batch["dense"]) + 1) * KEYS_A_BAG

    def run(runtime: Any, prepared: Any) -> Any:
        dense, keys, offsets = prepared
        sums = {
            name: torch.embedding_bag(table, rows, offsets, include_last_offset=True)[0].numpy()
            for (name, table), rows in zip(tables.items(), keys, strict=True)
        }
        return runtime.run(None, {"dense": dense, **sums})

    def prepare_pieces(batch: Batch) -> list[Any]:
        count = len(batch["dense"])
        pieces = np.array_split(np.arange(count), min(count, CORES))
        return [prepare({name: array[rows] for name, array in batch.items()}) for rows in pieces]

    def run_pieces(pieces: list[Any]) -> list[Array]:
        others = [pool.submit(run, alone, piece) for piece in pieces[1:]]
        return [np.concatenate([*run(alone, pieces[0]), *(each.result()[0] for each in others)])]

    name, one_thread = f"{BAGS} into ONNX Runtime", partial(inference, 1)
    return {
        f"{name}, threads in both": Contender(partial(run, sleeping), prepare, inference),
        f"{name}, threads in the head": Contender(partial(run, spinning), prepare, one_thread),
        f"{name}, candidates split": Contender(run_pieces, prepare_pieces, one_thread),
    }


def compare_scores(
    model: Any,
    peers: dict[str, Contender],
    batches: Callable[[int], Iterator[Batch]],
    targets: dict[int, dict[str, str]],
) -> None:
    """`targets` has, for each number of candidates, the ratio that we aim at with each peer."""
    with tensorops_server() as server, callers(server, rankers.NAME) as ours:
        rankers.publish(server, model, next(batches(32)))
        for candidates, by_peer in targets.items():
            ratios = [Ratio(peer, BY_NAME, target) for peer, target in by_peer.items()]
            ratios += [Ratio(peer, BY_ADDRESS) for peer in by_peer]
            title, answer = f"Candidates: {candidates:,}", partial(rankers.predict, model)
            calls = int(np.clip(8_000 // candidates, 5, 100))
            drawn = batches(candidates)
            compare_calls(title, ours | peers, drawn, answer, ratios, calls=calls, agree=is_close)


def compare_ranker(head: type[Any], target: str) -> None:
    model = rankers.Ranker(head)
    exported = rankers.export_head(model)
    peers = whole_model_peers(model, rankers.with_tables(model, exported))
    peers |= bag_peers(model, exported.SerializeToString())
    targets = {256: {WHOLE: target, BAGS: "1.0"}, 1: {EAGER: "1.0", WHOLE: "", BAGS: ""}}
    compare_scores(model, peers, dlrm.batches, targets)


@case("pytorch", "converters")
def scores_dlrm() -> None:
    """A DLRM's scores, beside PyTorch and ONNX Runtime in the caller's process."""
    compare_ranker(rankers.DlrmHead, "1.7")


@case("pytorch", "converters")
def scores_mlp() -> None:
    """An MLP ranker's scores, beside PyTorch and ONNX Runtime in the caller's process."""
    compare_ranker(rankers.MlpHead, "1.5")


def din_batches(candidates: int) -> Iterator[Batch]:
    rng = np.random.default_rng(candidates)
    keys = {name: ZipfKeys(rng) for name in ("user", "item", "shop")}
    while True:
        seen = {f"{name}s_seen": keys[name].draw(candidates, HISTORY) for name in ("item", "shop")}
        yield {name: each.draw(candidates) for name, each in keys.items()} | seen


def din_model() -> Any:
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.ranking import DIN

    torch.manual_seed(0)
    user, *targets = (SparseFeature(name, ROWS, WIDTH // 4) for name in ("user", "item", "shop"))
    seen = [
        SequenceFeature(f"{each.name}s_seen", ROWS, each.embed_dim, "concat", each.name)
        for each in targets
    ]
    model = DIN([user], seen, targets, {"dims": [200, 80]}, {"dims": [36]}).eval()
    for table in model.embedding.embed_dict.values():
        # The library's spread of 1e-4 would hide a wrong lookup.
        torch.nn.init.normal_(table.weight, std=0.3)
    return model


@case("pytorch", "converters", "rankers")
def scores_din() -> None:
    """The scores of torch-rechub's DIN, beside PyTorch and ONNX Runtime in the caller's process.

    Users, items and shops have rows of 16 floats, and each candidate has 50 items and shops seen.
    """
    model = din_model()
    example = rankers.as_tensors(next(din_batches(2)))
    exported = rankers.export(model, (example,), list(example))
    peers = whole_model_peers(model, exported.SerializeToString())
    counts = size([16, 256, 2_000], [16])
    compare_scores(model, peers, din_batches, {count: {WHOLE: "", EAGER: ""} for count in counts})
