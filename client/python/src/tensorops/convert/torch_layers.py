"""Our functions that a PyTorch head calls. Saved heads refer to them by these names."""

from typing import Any

import torch

from .._head_digest import check_head_digest


def check_features(features: Any, head_digest: str) -> Any:
    """Gives the features back, so that no pass over the graph drops the check as unused."""
    check_head_digest(features, head_digest)
    return features


def to_tensor(feature: Any) -> Any:
    """A copy, because replies are read-only, and PyTorch's rounding can depend on alignment."""
    return feature.clone() if isinstance(feature, torch.Tensor) else torch.tensor(feature)


def row_splits(lengths: Any) -> Any:
    """Where each bag of these lengths starts, and where the last one ends."""
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(lengths.dtype)
