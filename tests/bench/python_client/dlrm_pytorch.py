"""A DLRM's features by PyTorch, in this process."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from dlrm_contenders import PYTORCH, Contender
from dlrm_model import KEYS_A_BAG, Array, Batch, Model, make_batches

VERSION = f"PyTorch {torch.__version__}"
CACHE_LINE = 64


def on_cache_lines(table: Array) -> Any:
    """A copy in NumPy's memory, which has huge pages where PyTorch's has none."""
    memory = np.empty(table.nbytes + CACHE_LINE, np.uint8)
    copy = np.ndarray(table.shape, table.dtype, memory, -memory.ctypes.data % CACHE_LINE)
    copy[...] = table
    return torch.from_numpy(copy)


def contenders(model: Model, candidates: int, threads: int) -> Iterator[Contender]:
    """PyTorch gets row numbers, as tensors in the layout that it likes, and knows the offsets."""
    torch.set_num_threads(threads)
    tables = [on_cache_lines(table) for table in model.tables.values()]
    boundaries = torch.tensor(model.boundaries)
    offsets = torch.arange(candidates + 1) * KEYS_A_BAG

    def as_tensors(batch: Batch) -> list[Any]:
        arrays = [batch["dense"].T.copy(), *(batch[name].ravel() for name in model.tables)]
        return [torch.from_numpy(array) for array in arrays]

    def features(columns: Any, *bags: Any) -> tuple[Any, ...]:
        # One call for all columns, where torch.bucketize would need one for each.
        buckets = torch.searchsorted(boundaries, columns, right=True, out_int32=True)
        sums = [
            torch.nn.functional.embedding_bag(
                rows, table, offsets, mode="sum", include_last_offset=True
            )
            for table, rows in zip(tables, bags, strict=True)
        ]
        return buckets.T, *sums

    yield Contender(
        PYTORCH,
        "embedding_bag",
        lambda tensors: features(*tensors),
        as_tensors,
        torch.inference_mode,
    )

    example = as_tensors(next(make_batches(model, candidates, np.random.default_rng(0))))
    # TorchScript is deprecated, but nothing else takes Python out of the call without a compiler.
    with warnings.catch_warnings(action="ignore"), torch.inference_mode():
        traced = torch.jit.trace(features, example, check_trace=False)
    yield Contender(
        PYTORCH, "traced", lambda tensors: traced(*tensors), as_tensors, torch.inference_mode
    )
