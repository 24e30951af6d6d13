"""Registers our Keras classes once Keras is imported, so that `load_model` finds a head's.

Keras imports no module for a saved class, and importing Keras from here would cost every client
seconds.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def install() -> None:
    """Registers them now if Keras has been imported, and otherwise at the end of its import."""
    if keras := sys.modules.get("keras"):
        _register(keras)
    else:
        sys.meta_path.insert(0, _KerasFinder())


def _register(keras: ModuleType) -> None:
    # Keras 2 cannot load a head.
    if hasattr(keras, "Operation"):
        importlib.import_module(".convert.keras_layers", __package__)


class _KerasFinder:
    """Lets the other finders find Keras, and extends the loader that they give."""

    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name != "keras" or self._is_searching:
            return None
        # Python holds its import lock while it calls a finder.
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            spec.loader = _KerasLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _KerasLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, keras: Any) -> None:
        keras.__loader__ = keras.__spec__.loader = self._loader
        self._loader.exec_module(keras)
        _register(keras)
