"""Turns a model into a bundle that a server can run: all of it, or only its features.

>>> client.publish("rank", tensorops.convert.from_keras(model, examples, whole=True))
>>> scores = client.run_pipeline("rank", batch).outputs["output"]

Without `whole`, the dense layers stay with the caller, as a head:

>>> bundle = tensorops.convert.from_keras(model, examples)
>>> version = client.publish("rank", bundle)
>>> scores = bundle.head(client.run_pipeline("rank", batch, version=version).outputs)

A layer then moves only if the server gives its very bytes. `print(bundle)` says what went where.
"""

import importlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._pipelines._bundle import Bundle
from .._pipelines._publishing import DEFAULT_TOLERANCE
from .._values import _foreign
from ._options import Options

__all__ = ["from_keras", "from_onnx", "from_torch"]

_OLDEST_KERAS = (3, 7)


def from_keras(
    model: Any,
    examples: Mapping[str, Any],
    *,
    whole: bool = False,
    tolerance: tuple[float, float] = DEFAULT_TOLERANCE,
    defaults: Mapping[str, Any] | None = None,
    context: Iterable[str] = (),
    stored: Mapping[str, tuple[str, Sequence[str]]] | None = None,
) -> Bundle:
    """Converts a model or a FeatureSpace, on the TensorFlow backend.

    Args:
        examples: A batch, by the model's input names. For a subclassed model, it goes by the names
            of `call`'s arguments, or else is the dict that is its one argument. A server has to
            give Keras's results for it before the bundle is published, and for rows with padding,
            unknown tokens and boundary values that the converter makes from it.
        whole: Whether the server runs the dense layers too. There is then no head.
        tolerance: (rtol, atol), by which floats that come from an ONNX step may differ.
        defaults: By a name from `bundle.maps`, or by TABLE.COLUMN, the row for an id that is
            absent. Without one, such an id fails the call.
        context: The inputs that are the same for all items of a call, such as the user's. They are
            sent once, and what depends on them alone is computed once. `examples` still has them
            in every row, for one user or many.
        stored: By the name of a table: its key input, and the inputs that are read from its columns
            of the same names. `examples` has the key even if the model has no use for it.
    """
    examples = _by_name(examples)
    options = Options.parse(examples, whole, tolerance, defaults, context, stored)
    keras = _require("keras", "from_keras needs the packages keras and tensorflow")
    if tuple(map(int, re.findall(r"\d+", keras.__version__)[:2])) < _OLDEST_KERAS:
        oldest = ".".join(map(str, _OLDEST_KERAS))
        raise ImportError(f"from_keras needs Keras {oldest} or later, not {keras.__version__}")
    if (backend := keras.config.backend()) != "tensorflow":
        raise ValueError(
            f"Keras runs on {backend}, but the server matches only its TensorFlow backend; install "
            "tensorflow, and set KERAS_BACKEND=tensorflow"
        )
    if whole:
        _require("tf2onnx", "from_keras needs the package tf2onnx for a whole model")
        from . import _keras_whole

        return _keras_whole.convert(model, examples, options)
    from . import _keras

    return _keras.convert(model, examples, options)


def from_onnx(
    model: bytes | str | os.PathLike[str],
    examples: Mapping[str, Any],
    *,
    tolerance: tuple[float, float] = DEFAULT_TOLERANCE,
    defaults: Mapping[str, Any] | None = None,
    context: Iterable[str] = (),
    stored: Mapping[str, tuple[str, Sequence[str]]] | None = None,
) -> Bundle:
    """Converts an ONNX model whole. The tables that it gathers rows from become maps.

    Args:
        model: A file's path or bytes. One with external data needs to be given by its path.
        examples: A batch, by the model's input names. The other arguments are as for from_keras.
    """
    examples = _by_name(examples)
    options = Options.parse(examples, True, tolerance, defaults, context, stored)
    from . import _onnx_file

    return _onnx_file.convert(model, examples, options)


def from_torch(
    module: Any,
    examples: Mapping[str, Any],
    *,
    whole: bool = False,
    tolerance: tuple[float, float] = DEFAULT_TOLERANCE,
    defaults: Mapping[str, Any] | None = None,
    context: Iterable[str] = (),
    stored: Mapping[str, tuple[str, Sequence[str]]] | None = None,
) -> Bundle:
    """Converts an ExportedProgram, or a module on the CPU as it behaves after `eval()`.

    Args:
        examples: A batch, by the names of `forward`'s arguments, or else the dict that is its one
            argument. It sets the inputs' dtypes and ranks. A KeyedJaggedTensor under the name `f`
            becomes the inputs `f.KEY.values`, `f.KEY.lengths` and, if it has them, `f.KEY.weights`.
            The other arguments are as for from_keras.
    """
    examples = _by_name(examples)
    options = Options.parse(examples, whole, tolerance, defaults, context, stored)
    _require("torch", "from_torch needs the package torch")
    if whole:
        _require("onnxscript", "from_torch needs the package onnxscript for a whole model")
    from . import _torch

    return _torch.convert(module, examples, options)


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
