"""Calls a module or an ExportedProgram with a flat dict of tensors."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.nn import functional
from torch.utils import _pytree as pytree

from .._dtypes import STRING, Array
from .._values import _foreign
from .._values._tensors import as_tensor
from ._requests import Batch
from ._torch_rules import snapshot

aten = torch.ops.aten


class Caller(nn.Module):  # type: ignore[misc]
    """Calls a model with a dict of tensors, in which each KeyedJaggedTensor is in its parts."""

    def __init__(self, model: Any, examples: Mapping[str, Any]) -> None:
        super().__init__()
        self.model = model
        self._names = list(examples)
        self.jagged = {name: x for name, x in examples.items() if _foreign.is_keyed_jagged(x)}
        self.examples = {
            name: _example(name, value, model)
            for name, value in _foreign.expand_keyed_jagged(examples).items()
        }
        signature = inspect.signature(model.forward)
        try:
            signature.bind(**dict.fromkeys(examples))
            self._by_keyword = True
        except TypeError as error:
            if len(signature.parameters) != 1:
                raise ValueError(
                    f"examples has {self._names}, which forward cannot take: {error}"
                ) from None
            self._by_keyword = False

    def forward(self, batch: Mapping[str, Any], splits_of: Callable[..., Any] | None = None) -> Any:
        """With `splits_of`, which stands for row_splits, no key is cut out of joined values."""
        inputs = {
            name: self._join(name, batch, splits_of) if name in self.jagged else batch[name]
            for name in self._names
        }
        return self.model(**inputs) if self._by_keyword else self.model(inputs)

    def results(self, batch: Batch) -> list[Array]:
        return arrays(self(tensors(batch)))

    def _join(self, name: str, batch: Mapping[str, Any], splits_of: Any) -> Any:
        from torchrec import JaggedTensor, KeyedJaggedTensor

        keys = self.jagged[name].keys()
        fields = [x for x in ("values", "lengths", "weights") if f"{name}.{keys[0]}.{x}" in batch]
        parts = {key: {x: batch[f"{name}.{key}.{x}"] for x in fields} for key in keys}
        joined = {x: torch.cat([part[x] for part in parts.values()]) for x in fields}
        if splits_of is None or isinstance(self.model, Program):
            return KeyedJaggedTensor(keys, **joined)

        by_key = {
            key: JaggedTensor(**part, offsets=splits_of(part["lengths"]))
            for key, part in parts.items()
        }
        sizes = [part["values"].shape[0] for part in parts.values()]
        kind = type("KeyedJaggedTensor", (KeyedJaggedTensor,), {"__getitem__": by_key.__getitem__})
        return kind(
            keys,
            **joined,
            stride=parts[keys[0]]["lengths"].shape[0],
            length_per_key=sizes,
            offset_per_key=[0, *itertools.accumulate(sizes)],
            jt_dict=by_key,
        )


class Program(nn.Module):  # type: ignore[misc]
    """An ExportedProgram, as a module that takes its inputs by name and any of their sizes.

    Attributes:
        fixed_axes: For each input that is a tensor, the axes that were exported with one size.
    """

    def __init__(self, program: Any, examples: Mapping[str, Any]) -> None:
        super().__init__()
        self.program = program.module(check_guards=False)
        _restore_lookups(self.program.graph)
        self._spec = program.call_spec.in_spec
        placeholders = self.program.graph.find_nodes(op="placeholder")
        args, kwargs = pytree.tree_unflatten([x.meta.get("val") for x in placeholders], self._spec)
        names = program.module_call_graph[0].signature.forward_arg_names
        self._arguments = dict(zip(names or [], args, strict=False)) | kwargs
        self._positional = len(args)
        inputs, *others = self._arguments.values()
        self._takes_dict = isinstance(inputs, dict) and not others
        self._inputs = inputs if self._takes_dict else self._arguments
        needed = {name for name, x in self._inputs.items() if not _is_constant(x)}
        if needed != examples.keys():
            raise ValueError(
                f"examples has {list(examples)}, but the program takes {sorted(needed)}"
            )
        self.fixed_axes = {
            name: [axis for axis, size in enumerate(x.shape) if isinstance(size, int)]
            for name, x in self._inputs.items()
            if isinstance(x, torch.Tensor)
        }
        if all(len(axes) == self._inputs[name].ndim for name, axes in self.fixed_axes.items()):
            raise ValueError(
                "the program takes only batches of one size. Export it with dynamic_shapes, or "
                "pass the module itself"
            )

    def train(self, mode: bool = True) -> Any:
        """A program keeps the mode in which it was exported."""
        return self

    def forward(self, **batch: Any) -> Any:
        inputs = {name: batch.get(name, x) for name, x in self._inputs.items()}
        named = [(x, inputs if self._takes_dict else inputs[x]) for x in self._arguments]
        args = tuple(value for _, value in named[: self._positional])
        leaves = self._spec.flatten_up_to((args, dict(named[self._positional :])))
        # In an export, an interpreter passes each node's layer and source line on to the new one.
        results = fx.Interpreter(self.program).run(*leaves, enable_io_processing=False)
        return self.program.graph.process_outputs(results)


def _restore_lookups(graph: Any) -> None:
    """Turns ATen's lookups back into the functions that a module would have called."""
    for node in graph.find_nodes(op="call_function", target=aten.embedding.default):
        weight, ids, *_ = node.args
        node.target, node.args, node.kwargs = functional.embedding, (ids, weight), {}
    for node in list(graph.nodes):
        packet = getattr(node.target, "overloadpacket", None)
        if packet not in (
            aten.embedding_bag,
            aten._embedding_bag,
            aten._embedding_bag_forward_only,
        ):
            continue
        if any(user.users and user.args[1] != 0 for user in node.users):
            continue
        given = {each.name: each.default_value for each in node.target._schema.arguments}
        given |= dict(zip(given, node.args, strict=False)) | node.kwargs
        ids, offsets, weights = given["indices"], given["offsets"], given["per_sample_weights"]
        if _is_flattened_matrix(ids, offsets) and not given["include_last_offset"]:
            ids, offsets = ids.args[0], None
            if weights is not None:
                with graph.inserting_before(node):
                    weights = _unflatten(graph, weights, ids)
        padding = given.get("padding_idx")
        options = {
            "mode": ("sum", "mean", "max")[given["mode"]],
            "per_sample_weights": weights,
            "include_last_offset": given["include_last_offset"],
            "padding_idx": None if padding == -1 else padding,
        }
        node.target, node.args = functional.embedding_bag, (ids, given["weight"], offsets)
        node.kwargs = options
        for user in list(node.users):
            user.replace_all_uses_with(node)
            graph.erase_node(user)


def _is_flattened_matrix(ids: Any, offsets: Any) -> bool:
    """Whether these are what embedding_bag makes of a matrix with one bag in each row."""
    if not _is_flattening(ids) or offsets.target is not aten.arange.start_step:
        return False
    matrix = ids.args[0].meta["val"]
    bounds = fx.map_arg(offsets.args, lambda size: size.meta["val"])
    return matrix.ndim == 2 and str(bounds) == str((0, matrix.numel(), matrix.shape[1]))


def _is_flattening(node: Any) -> bool:
    return node.target in (aten.reshape.default, aten.view.default) and node.args[1] == [-1]


def _unflatten(graph: Any, weights: Any, ids: Any) -> Any:
    if _is_flattening(weights) and weights.args[0].meta["val"].ndim == 2:
        return weights.args[0]
    return graph.call_function(aten.reshape_as.default, (weights, ids))


def _is_constant(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)


def _example(name: str, value: Any, module: Any) -> Array:
    array = np.array(as_tensor(f"examples[{name!r}]", value), order="C")
    if array.dtype == STRING:
        raise TypeError(f"examples[{name!r}] holds strings, which PyTorch does not take")
    # NumPy's floats are float64 unless one takes care, which few modules accept.
    if array.dtype == np.float64 and not isinstance(value, torch.Tensor):
        state = [*module.parameters(), *module.buffers()]
        if all(tensor.dtype != torch.float64 for tensor in state):
            return array.astype(np.float32)
    return array


def tensors(batch: Batch) -> dict[str, Any]:
    return {name: torch.tensor(array) for name, array in batch.items()}


def plain(results: Any) -> Any:
    """A model's results in dicts and lists alone."""
    if dataclasses.is_dataclass(results) and not isinstance(results, Mapping):
        results = {x.name: getattr(results, x.name) for x in dataclasses.fields(results)}
    if isinstance(results, Mapping):
        return {key: plain(each) for key, each in results.items()}
    return list(map(plain, results)) if isinstance(results, list | tuple) else results


def leaves(results: Any) -> list[Any]:
    """All that is inside them, in order."""
    if isinstance(parts := plain(results), dict):
        parts = list(parts.values())
    return [x for part in parts for x in leaves(part)] if isinstance(parts, list) else [parts]


def arrays(results: Any) -> list[Array]:
    found = (x for x in leaves(results) if isinstance(x, torch.Tensor))
    return [snapshot(x.float() if x.dtype == torch.bfloat16 else x) for x in found]
