"""How a head's digest travels with a pipeline's outputs, and how a head checks it."""

from collections import OrderedDict
from typing import Any

from ._dtypes import Array


def with_head_digest(outputs: dict[str, Array], digest: str) -> dict[str, Array]:
    """The same outputs, with the attribute `head_digest`.

    Keras and PyTorch look inside an OrderedDict, but not inside a subclass of dict. They flatten
    it in its own order, so it is sorted, as Keras sorts a plain dict.
    """
    features: Any = OrderedDict(sorted(outputs.items()))
    features.head_digest = digest
    result: dict[str, Array] = features
    return result


def check_head_digest(features: Any, digest: str) -> None:
    """Raises ValueError if `features` are for another head. Either digest may be absent."""
    expected = getattr(features, "head_digest", "")
    if expected and digest and expected != digest:
        raise ValueError(
            f"these features are for the head {expected}, but this head is {digest}: its layers or "
            "weights differ. Use the head of the version that answered, or pass this head's "
            "version to run_pipeline"
        )
