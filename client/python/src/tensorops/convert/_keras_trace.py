"""Traces a Keras model into one TensorFlow graph, and notes which layer made each op."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from traceback import extract_tb
from typing import Any

import keras
import tensorflow as tf

from .._dtypes import Array

_OURS = os.path.dirname(__file__)
_LIBRARIES = tuple(os.path.dirname(each.__file__) + os.sep for each in (keras, tf))


@dataclass(frozen=True)
class LayerCall:
    layer: Any
    args: Any
    kwargs: Any
    # The only tensor of an op of its own, so that a placeholder can stand in for it.
    result: Any


class Trace:
    """A model's graph, in which every call of a wanted layer is marked.

    Attributes:
        inputs: A placeholder for each of the model's inputs.
        results: The model's tensors, in the structure that it gave them in.
        calls: In order, the calls of the layers that `is_wanted` chose.
        order: By an op's name, how many were made before it.
        weight_names: By the id of what the graph captures for a weight.
        notes: By a layer's id, what `describe` adds about it.
    """

    def __init__(
        self,
        model: Any,
        call: Callable[[dict[str, Any]], Any],
        specs: Mapping[str, Any],
        is_wanted: Callable[[Any], bool],
    ) -> None:
        self.calls: list[LayerCall] = []
        self.notes: dict[int, str] = {}
        self._is_wanted = is_wanted
        self._layers: dict[int, Any] = {}

        def traced(*tensors: Any) -> None:
            self.graph = tf.compat.v1.get_default_graph()
            self.inputs = dict(zip(specs, tensors, strict=True))
            with self._watching_layers(), keras.StatelessScope(weights):
                self.results = call(self.inputs)

        # As tensors, weights are plain inputs of a loop, where variables would be resources.
        # A table is left a variable, because reading one may copy it.
        tables = {
            id(weight)
            for layer in model._flatten_layers()
            if isinstance(layer, keras.layers.Embedding)
            for weight in layer.weights
        }
        weights = [(x, tf.convert_to_tensor(x.value)) for x in model.weights if id(x) not in tables]
        self.weight_names = {id(x.value.handle): x.path for x in model.weights}
        self.weight_names |= {id(tensor): x.path for x, tensor in weights}
        runs_eagerly = tf.config.functions_run_eagerly()
        # That has a nested tf.function add its ops to this graph.
        tf.config.run_functions_eagerly(True)
        try:
            self._function = tf.compat.v1.wrap_function(traced, list(specs.values()))
        # The model's own code runs on symbolic tensors, and can fail on them in any way.
        except Exception as error:
            where = _user_line(_innermost(error))
            raise ValueError(
                f"TensorFlow cannot trace {type(model).__name__}{where}: {error}"
            ) from error
        finally:
            tf.config.run_functions_eagerly(runs_eagerly)
        self.order = {op.name: number for number, op in enumerate(self.graph.get_operations())}

    def describe(self, op: Any) -> str:
        """Its layer, and the line of the user's code that made it, if any did."""
        if (layer := self._layers.get(self.order[op.name])) is None:
            return str(op.name)
        frames = list(op.traceback or ())
        ours = [i for i, frame in enumerate(frames) if frame.filename == __file__]
        line = _user_line(frames[ours[0] if ours else 0 :])
        return f"{layer.name} ({type(layer).__name__}){line}{self.notes.get(id(layer), '')}"

    def function(self, feeds: list[Any], fetches: list[Any]) -> Callable[..., list[Array]]:
        """Computes some of the graph's tensors from others, with TensorFlow's own kernels."""
        pruned = self._function.prune(feeds, fetches)

        def run(*arrays: Array) -> list[Array]:
            options = tf.config.optimizer.get_experimental_options()
            key = "disable_meta_optimizer"
            # The optimiser rearranges arithmetic, which an eager model does not.
            tf.config.optimizer.set_experimental_options({key: True})
            try:
                return [x.numpy() for x in pruned(*map(tf.constant, arrays))]
            finally:
                tf.config.optimizer.set_experimental_options({key: options.get(key, False)})

        return run

    @contextmanager
    def _watching_layers(self) -> Iterator[None]:
        """A layer reaches Operation.__call__ once its inputs are cast, and sets masks after it."""
        original = keras.Operation.__call__
        is_inside_wanted = False

        def watched(layer: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside_wanted
            # Another thread, and the body of a loop, have another graph.
            is_ours = tf.compat.v1.get_default_graph() is self.graph and not is_inside_wanted
            if not is_ours or not isinstance(layer, keras.Layer):
                return original(layer, *args, **kwargs)
            first, is_wanted = self.graph.num_operations(), self._is_wanted(layer)
            is_inside_wanted = is_wanted
            try:
                result = original(layer, *args, **kwargs)
            finally:
                is_inside_wanted = False
            if is_wanted and isinstance(result, tf.Tensor):
                self.calls.append(LayerCall(layer, args, kwargs, result := tf.identity(result)))
            for number in range(first, self.graph.num_operations()):
                self._layers.setdefault(number, layer)
            return result

        keras.Operation.__call__ = watched
        try:
            yield
        finally:
            keras.Operation.__call__ = original


def _innermost(error: BaseException) -> list[Any]:
    """The frames of an error, and of those that Keras raised it in place of."""
    frames = list(extract_tb(error.__traceback__))
    return frames + (_innermost(error.__context__) if error.__context__ else [])


def _user_line(frames: list[Any]) -> str:
    own = [x for x in frames if not x.filename.startswith((_OURS, *_LIBRARIES, "<frozen"))]
    return f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
