"""For each PyTorch module and function that a server can match, the steps that do so.

A rule has the signature of what it stands for, after a Call. Tensors that depend on the inputs
come as Operands, and all other arguments as they are.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from .._dtypes import Array, DType
from .._pipelines._bundle import Table
from . import _plan
from ._plan import Served, Shape, Stays, cast, lookup, step

aten = torch.ops.aten

# Integers below this are exact in the float32 in which Bucketize compares.
_EXACT_INTEGERS = 2**24
# No table has this row.
_NO_PADDING = np.array(np.iinfo(np.int64).min)
# A weight that is indexed, rather than passed to a lookup, is a table from this size on.
_LEAST_TABLE_BYTES = 1 << 20
# Quantised ops and modules go by name, because not every PyTorch has them.
_PACKED_OPS = {8: "embedding_bag_byte_rowwise_offsets", 4: "embedding_bag_4bit_rowwise_offsets"}
_QUANTIZED_MODULES = "torch.ao.nn.quantized.modules.embedding_ops"


@dataclass(frozen=True, eq=False)
class Operand:
    node: Any
    served: Served
    example: Any


@dataclass(frozen=True)
class Unfinished:
    """A result that the head has to finish.

    `start` gives PyTorch's value of `served`, and `finish` the result from that. Both take a
    function that gives the value of a node.
    """

    served: Served
    start: Callable[[Callable[[Any], Any]], Any]
    finish: Callable[[Any, Callable[[Any], Any]], Any]
    reason: str


@dataclass(frozen=True)
class Call:
    result: Any
    # The result's shape for any batch, and whether its first axis is that of the first operand.
    shape: Shape
    keeps_rows: bool
    # By what holds their rows, so that a shared table has one map.
    tables: dict[Any, tuple[Any, Table]]

    @property
    def dtype(self) -> DType:
        return dtype_of(self.result)

    def table(self, source: Any, make: Callable[[Any], Table]) -> Table:
        key = source
        if isinstance(source, torch.Tensor):
            key = source.data_ptr(), source.shape, source.stride(), source.dtype
        if key not in self.tables:
            # The source is kept, so that its address is not used again.
            self.tables[key] = source, make(source)
        return self.tables[key][1]


def dtype_of(tensor: Any) -> DType:
    try:
        dtype: DType = torch.empty(0, dtype=tensor.dtype).numpy().dtype
    except TypeError:
        raise Stays(f"NumPy cannot pass {tensor.dtype} to PyTorch") from None
    return dtype


def snapshot(tensor: Any) -> Array:
    """A copy, which more training cannot change."""
    return np.array(tensor.detach().numpy(), order="C")


def _served(x: Any) -> Served:
    if not isinstance(x, Operand):
        raise Stays("it mixes constants with the model's inputs")
    return x.served


def _constant(x: Any, what: str) -> Any:
    if isinstance(x, Operand):
        raise Stays(f"its {what} is an input of the model")
    return x


def _float_table(call: Call, weight: Any, max_norm: float | None) -> Table:
    if max_norm is not None:
        raise Stays("max_norm rewrites its rows as they are read")
    dtype_of(_constant(weight, "table"))
    return call.table(weight, lambda rows: Table(snapshot(rows)))


def _embedding(
    call: Call,
    input: Any,
    weight: Any,
    padding_idx: Any = None,
    max_norm: float | None = None,
    norm_type: Any = None,
    scale_grad_by_freq: Any = None,
    sparse: Any = None,
) -> Served:
    return lookup(_float_table(call, weight, max_norm), _served(input))


def _pool(
    table: Table, ids: Any, offsets: Any, has_end: bool, weights: Any, **options: Any
) -> Served:
    if offsets is not None:
        options["row_splits" if has_end else "offsets"] = _served(offsets)
    if weights is not None:
        options["weights"] = cast(_served(weights), np.float32)
    return lookup(table, _served(ids), arithmetic="pytorch", **options)


def _embedding_bag(
    call: Call,
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: float | None = None,
    norm_type: Any = None,
    scale_grad_by_freq: Any = None,
    mode: str = "mean",
    sparse: Any = None,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Served | Unfinished:
    table = _float_table(call, weight, max_norm)
    if call.dtype not in (np.float32, np.float16):
        raise Stays(f"it adds in {call.dtype}, and the server in float32")
    padding = None if padding_idx is None else padding_idx % len(weight)
    skip_key = None if padding is None else np.array(padding, np.int64)
    if padding is None and isinstance(per_sample_weights, Operand):
        strides = weight.stride(1), per_sample_weights.example.reshape(-1).stride(0)
        # PyTorch then takes the same path as for padding, on which each product is rounded.
        skip_key = None if strides == (1, 1) else _NO_PADDING

    def pool(combiner: str) -> Served:
        bags = input, offsets, include_last_offset, per_sample_weights
        return cast(_pool(table, *bags, combiner=combiner, skip_key=skip_key), call.dtype)

    if mode != "mean" or call.dtype == np.float32:
        return pool(mode)

    def bag(ids: Any, rows: Any, starts: Any, **options: Any) -> Any:
        options["include_last_offset"] = include_last_offset
        return functional.embedding_bag(ids, rows, starts, mode="sum", **options)

    def divide(sums: Any, in_head: Callable[[Any], Any]) -> Any:
        ids = in_head(input.node)
        counted = (ids != (-1 if padding is None else padding)).to(ids.dtype)
        ones = sums.new_tensor([[0.0], [1.0]], dtype=torch.float32)
        sizes = bag(counted, ones, offsets and in_head(offsets.node))
        return (sums.float() / sizes.clamp(min=1).half().float()).half()

    def add(value_of: Callable[[Any], Any]) -> Any:
        starts = offsets and value_of(offsets.node)
        return bag(value_of(input.node), weight, starts, padding_idx=padding)

    reason = "a float16 mean divides a sum that is rounded already"
    return Unfinished(pool("sum"), add, divide, reason)


def _packed_table(rows: Array, bits: int) -> Table:
    if bits == 8:
        return Table(rows, encoding="int8", width=rows.shape[1] - 8)
    return Table(rows, encoding="int4", width=2 * (rows.shape[1] - 4))


def _packed_bag(bits: int) -> Callable[..., Served]:
    def rule(
        call: Call,
        weight: Any,
        indices: Any,
        offsets: Any = None,
        scale_grad_by_freq: Any = None,
        mode: Any = None,
        pruned_weights: bool = False,
        per_sample_weights: Any = None,
        compressed_indices_mapping: Any = None,
        include_last_offset: bool = False,
    ) -> Served:
        if pruned_weights or compressed_indices_mapping is not None:
            raise Stays("its table is pruned")
        if offsets is None and include_last_offset:
            raise Stays("include_last_offset has it drop the last row of a matrix of ids")
        if not isinstance(table := _constant(weight, "table"), Table):
            table = call.table(weight, lambda rows: _packed_table(snapshot(rows), bits))
        # These ops sum, whatever their mode.
        bags = indices, offsets, include_last_offset, per_sample_weights
        return _pool(table, *bags, combiner="sum")

    return rule


def _repack(module: Any) -> Table:
    """A quantised module hides its packed rows, so they are made again, and compared."""
    weight = module.weight()
    bits, constants = (4, np.float16) if weight.dtype == torch.quint4x2 else (8, np.float32)
    count, width = weight.shape
    if width * bits % 8:
        raise Stays("its 4-bit rows have an odd width")
    scale = weight.q_per_channel_scales().float()
    bias = weight.q_per_channel_zero_points().float() * scale * -1
    codes = weight.int_repr().numpy().reshape(count, -1)
    tail = torch.stack([scale, bias], 1).numpy().astype(constants).view(np.uint8)
    rows = np.concatenate([codes, tail], axis=1)

    packed = torch.from_numpy(rows)
    for ids in torch.arange(count).split(1 << 16):
        ours = getattr(torch.ops.quantized, _PACKED_OPS[bits])(packed, ids, torch.arange(len(ids)))
        if type(module).__name__ == "Embedding":
            theirs = module(ids)
        else:
            theirs = module(ids, torch.arange(len(ids) + module.include_last_offset))
        if not _plan.same_bytes(ours.numpy(), theirs.numpy()):
            raise Stays("its packed rows cannot be recovered exactly")
    return _packed_table(rows, bits)


def _embedding_module(call: Call, module: Any, input: Any) -> Served:
    return _embedding(call, input, module.weight, max_norm=module.max_norm)


def _bag_module(
    call: Call, module: Any, input: Any, offsets: Any = None, per_sample_weights: Any = None
) -> Served | Unfinished:
    names = "max_norm", "mode", "include_last_offset", "padding_idx"
    options = {name: getattr(module, name) for name in names}
    return _embedding_bag(
        call, input, module.weight, offsets, per_sample_weights=per_sample_weights, **options
    )


def _quantized_module(call: Call, module: Any, indices: Any) -> Served:
    return lookup(call.table(module, _repack), _served(indices))


def _quantized_bag_module(
    call: Call,
    module: Any,
    indices: Any,
    offsets: Any = None,
    per_sample_weights: Any = None,
    compressed_indices_mapping: Any = None,
) -> Served:
    if module.pruned_weights:
        raise Stays("its table is pruned")
    return _packed_bag(8)(
        call,
        call.table(module, _repack),
        indices,
        offsets,
        per_sample_weights=per_sample_weights,
        compressed_indices_mapping=compressed_indices_mapping,
        include_last_offset=module.include_last_offset,
    )


def _bucketize(
    call: Call, input: Any, boundaries: Any, *, out_int32: bool = False, right: bool = False
) -> Served:
    """Gives Bucketize, for each boundary, the least number that PyTorch puts above it."""
    x = _served(input)
    common = torch.result_type(input.example, _constant(boundaries, "list of boundaries"))
    limits = boundaries.detach().to(common).double().numpy()
    if np.isnan(limits).any() or (limits[1:] < limits[:-1]).any():
        raise Stays("its boundaries do not ascend")
    if not right and np.isposinf(limits).any():
        raise Stays("no number lies above its boundary of infinity")

    if x.dtype.kind in "iu" and common != torch.float32:
        least = np.ceil(limits) if right else np.floor(limits) + 1
        if common in (torch.float16, torch.bfloat16) or (abs(least) >= _EXACT_INTEGERS).any():
            raise Stays("the server compares integers as float32, which would round these")
        x, least = cast(x, np.float32), least.astype(np.float32)
    else:
        with np.errstate(over="ignore"):
            least = limits.astype(np.float32)
            is_below = least < limits if right else least <= limits
            least = np.where(is_below, np.nextafter(least, np.float32(np.inf)), least)
        if x.dtype != np.float64:
            x = cast(x, np.float32)
        elif not right or (least != limits).any() or _is_tiny(least).any():
            raise Stays("it compares float64, and the server's boundaries are float32")
    keep_subnormals = bool(_is_tiny(least).any()) or None
    buckets = step(
        "bucketize", np.int32, x.shape, input=x, boundaries=least, keep_subnormals=keep_subnormals
    )
    return cast(buckets, call.dtype)


def _is_tiny(boundaries: Array) -> Array:
    """Whether the answer can depend on subnormals, which Bucketize takes for zero by default."""
    tiny: Array = abs(boundaries) < np.finfo(np.float32).tiny
    return tiny


def _cat(call: Call, tensors: Any, dim: int = 0) -> Served:
    parts = [_served(each) for each in tensors]
    if len({(part.dtype, part.rank) for part in parts}) > 1:
        raise Stays("its inputs differ in dtype or rank")
    return _plan.concat(parts, dim)


def _convert(call: Call, x: Any, *_: Any, **__: Any) -> Served:
    if _served(x).dtype == np.float64 and call.dtype != np.float64:
        raise Stays("the server narrows float64 as TensorFlow does")
    if x.served.dtype == np.float32 and call.dtype in (np.float64, np.bool_):
        raise Stays("the server would take subnormals for zero")
    return cast(x.served, call.dtype)


def _remainder(call: Call, x: Any, divisor: Any) -> Served:
    if _served(x).dtype not in (np.int32, np.int64) or type(divisor) is not int or divisor < 1:
        raise Stays("the server takes only integers modulo a positive constant")
    rest = step("hash", np.int64, x.served.shape, input=x.served, num_bins=divisor, modulo=True)
    return cast(rest, call.dtype)


def _view(call: Call, x: Any, *_: Any) -> Served:
    if not call.keeps_rows:
        raise Stays("the server keeps a tensor's first axis as it is")
    if len(call.shape) == 2:
        return _plan.flatten(_served(x))
    return _plan.reshape(_served(x), (x.served.shape[0], *call.shape[1:]))


def _squeeze(call: Call, x: Any, dim: int) -> Served:
    if _served(x).shape[dim:][:1] != (1,):
        raise Stays("the axis that it drops is not always 1")
    return _view(call, x)


def _select(call: Call, x: Any, dim: int, index: Any) -> Served:
    return _plan.select(_served(x), [slice(None)] * (dim % x.served.rank) + [index])


def _slice(
    call: Call, x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Served:
    key = slice(start or None, None if end == sys.maxsize else end, None if step == 1 else step)
    return _served(x) if key == slice(None) else _select(call, x, dim, key)


def _index(call: Call, weight: Any, indices: Any) -> Served:
    if len(indices) != 1 or _served(indices[0]).dtype not in (np.int32, np.int64):
        raise Stays(_plan.NO_SUCH_OP)
    if _constant(weight, "table").nbytes < _LEAST_TABLE_BYTES:
        raise Stays("its table is small")
    return _embedding(call, indices[0], weight)


def _index_select(call: Call, weight: Any, dim: int, index: Any) -> Served:
    return _index(call, weight, [index] if dim == 0 else [])


Rule = Callable[..., Served | Unfinished]

_MODULES: dict[type | str, Rule] = {
    nn.Embedding: _embedding_module,
    nn.EmbeddingBag: _bag_module,
    f"{_QUANTIZED_MODULES}.Embedding": _quantized_module,
    f"{_QUANTIZED_MODULES}.EmbeddingBag": _quantized_bag_module,
}
_LOOKUPS: dict[Any, Rule] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
    **{f"quantized.{name}": _packed_bag(bits) for bits, name in _PACKED_OPS.items()},
}
# What is worth a step besides those.
_FEATURES: dict[Any, Rule] = {aten.bucketize.Tensor: _bucketize}
# What is so only in a whole model. A head takes a negative index, which a map does not have.
ROW_READS: dict[Any, Rule] = {
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.embedding.default: lambda call, weight, ids, *_: _embedding(call, ids, weight),
}
JOINS: dict[Any, Rule] = dict.fromkeys([aten.cat.default, aten.concat.default], _cat)
# What moves only on the way to one of those.
GLUE: dict[Any, Rule] = {
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.remainder.Scalar: _remainder,
    aten.squeeze.dim: _squeeze,
    **dict.fromkeys(
        [aten.flatten.using_ints, aten.reshape.default, aten.unsqueeze.default, aten.view.default],
        _view,
    ),
    **dict.fromkeys([aten.alias.default, aten.contiguous.default, aten._to_copy.default], _convert),
    **dict.fromkeys([aten.to.device, aten.to.dtype, aten.to.dtype_layout], _convert),
}


def find_module(kind: type) -> Rule | None:
    """None for a subclass too, which may compute anything."""
    return _MODULES.get(kind) or _MODULES.get(f"{kind.__module__}.{kind.__name__}")


def find_function(target: Any) -> Rule | None:
    rules = _LOOKUPS | _FEATURES | JOINS | GLUE
    return rules.get(target) or rules.get(str(target).removesuffix(".default"))


def is_lookup(target: Any) -> bool:
    """Whether a module or a function reads a table."""
    if isinstance(target, nn.Module):
        has_hooks = target._forward_hooks or target._forward_pre_hooks
        return find_module(type(target)) is not None and not has_hooks
    return target in _LOOKUPS or str(target).removesuffix(".default") in _LOOKUPS
