"""A DLRM's features by PyTorch, in this process."""

import warnings
from typing import Any

import torch
from measure import Contender, Ratio, case
from options import CORES

from cases import dlrm
from cases.dlrm import KEYS_A_BAG, TABLE_NAMES, Batch
from cases.pipeline import SHARED, TCP, compare_with
from cases.torch_memory import in_huge_pages


def contenders(candidates: int) -> dict[str, Contender]:
    """PyTorch gets row numbers, as tensors in the layout that it likes, and knows the offsets."""
    tables = [in_huge_pages(torch.from_numpy(table)) for table in dlrm.tables().values()]
    boundaries = torch.tensor(dlrm.BOUNDARIES)
    offsets = torch.arange(candidates + 1) * KEYS_A_BAG

    def as_tensors(batch: Batch) -> list[Any]:
        arrays = [batch["dense"].T.copy(), *(batch[name].ravel() for name in TABLE_NAMES)]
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

    example = as_tensors(next(dlrm.batches(candidates, seed=0)))
    # TorchScript is deprecated, but nothing else takes Python out of the call without a compiler.
    with warnings.catch_warnings(action="ignore"), torch.inference_mode():
        traced = torch.jit.trace(features, example, check_trace=False)
    return {
        "PyTorch, eager": Contender(lambda x: features(*x), as_tensors, torch.inference_mode),
        "PyTorch, traced": Contender(lambda x: traced(*x), as_tensors, torch.inference_mode),
    }


@case("pytorch")
def pipeline_pytorch() -> None:
    """A DLRM's features as a pipeline, beside single RPCs and PyTorch."""
    torch.set_num_threads(CORES)
    many = [Ratio("PyTorch", SHARED, "1.0"), Ratio("PyTorch", TCP, "0.6")]
    compare_with(
        contenders, {256: many, 1: [Ratio("PyTorch", SHARED), Ratio("PyTorch", TCP, "0.5")]}
    )
