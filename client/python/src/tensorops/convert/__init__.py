"""Splits a model into features, which a server computes, and a head, which stays with the caller.

>>> bundle = tensorops.convert.from_keras(model, examples)
>>> version = client.publish("rank", bundle)
>>> scores = bundle.head(client.run_pipeline("rank", batch, version=version).outputs)

A layer moves only if the server gives its very bytes. `print(bundle)` says what stayed, and why.
"""

import importlib
import re
from collections.abc import Mapping
from typing import Any

from .. import _foreign
from .._bundle import Bundle

__all__ = ["from_keras", "from_torch"]

_OLDEST_KERAS = (3, 7)


def from_keras(model: Any, examples: Mapping[str, Any]) -> Bundle:
    """Converts a FeatureSpace, or a functional or Sequential model, on the TensorFlow backend.

    Args:
        examples: A batch, by the model's input names. A server has to give Keras's features for it
            before the bundle is published, and for rows with padding, unknown tokens and boundary
            values that the converter makes from it.
    """
    keras = _require("keras", "from_keras needs the packages keras and tensorflow")
    if tuple(map(int, re.findall(r"\d+", keras.__version__)[:2])) < _OLDEST_KERAS:
        oldest = ".".join(map(str, _OLDEST_KERAS))
        raise ImportError(f"from_keras needs Keras {oldest} or later, not {keras.__version__}")
    if (backend := keras.config.backend()) != "tensorflow":
        raise ValueError(
            f"Keras runs on {backend}, but the server matches only its TensorFlow backend; install "
            "tensorflow, and set KERAS_BACKEND=tensorflow"
        )
    from . import _keras

    return _keras.convert(model, _by_name(examples))


def from_torch(module: Any, examples: Mapping[str, Any]) -> Bundle:
    """Converts a module on the CPU that torch.fx can trace, as it behaves after `eval()`.

    Args:
        examples: A batch, by the names of `forward`'s arguments, or else the dict that is its one
            argument. It sets the inputs' dtypes and ranks, and is checked as for from_keras.
    """
    _require("torch", "from_torch needs the package torch")
    from . import _torch

    return _torch.convert(module, _by_name(examples))


def _require(module: str, message: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{message}: {error}") from error


def _by_name(examples: Any) -> dict[str, Any]:
    columns = _foreign.by_name(examples)
    if not hasattr(columns, "keys"):
        raise TypeError(
            f"examples is {type(examples).__name__}, but needs to be a dict of arrays, by the "
            "names of the model's inputs"
        )
    return dict(columns)
