"""Gives PyTorch's tables the memory that ours have."""

import numpy as np
import torch

CACHE_LINE = 64


def in_huge_pages(rows: torch.Tensor) -> torch.Tensor:
    """A copy. NumPy asks for huge pages, but starts an array on a cache line only by chance."""
    memory = np.empty(rows.nbytes + CACHE_LINE, np.uint8)
    aligned = torch.from_numpy(memory[-memory.ctypes.data % CACHE_LINE :][: rows.nbytes])
    return aligned.view(rows.dtype).view(rows.shape).copy_(rows)
