"""Whole PyTorch rankers on the DLRM's tables, and the same models in ONNX."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import tensorops
import torch
from measure import Array
from onnx import helper, numpy_helper
from servers import Server
from torch import nn

from cases import dlrm
from cases.dlrm import DENSE_COLUMNS, KEYS_A_BAG, TABLE_NAMES, WIDTH, Batch
from cases.torch_memory import in_huge_pages

NAME = "rank"


def dense_layers(*widths: int) -> list[Any]:
    pairs = itertools.pairwise(widths)
    return [layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())]


class DlrmHead(nn.Module):  # type: ignore[misc]
    """A bottom MLP, the dot product of each pair of features, and a top MLP."""

    def __init__(self) -> None:
        super().__init__()
        count = len(TABLE_NAMES) + 1
        rows, columns = torch.triu_indices(count, count, offset=1)
        self.register_buffer("pairs", rows * count + columns)
        self.bottom = nn.Sequential(*dense_layers(DENSE_COLUMNS, 512, 256, WIDTH))
        self.top = nn.Sequential(*dense_layers(WIDTH + len(rows), 512, 256), nn.Linear(256, 1))

    def forward(self, dense: Any, sums: list[Any]) -> Any:
        return self.interact(self.bottom(dense), sums)

    def interact(self, bottom: Any, sums: list[Any]) -> Any:
        features = torch.cat([bottom, *sums], 1).unflatten(1, (-1, WIDTH))
        products = (features @ features.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([bottom, products], 1)).sigmoid()


class MlpHead(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        joined = DENSE_COLUMNS + len(TABLE_NAMES) * WIDTH
        self.layers = nn.Sequential(*dense_layers(joined, 256, 128), nn.Linear(128, 1))

    def forward(self, dense: Any, sums: list[Any]) -> Any:
        return self.layers(torch.cat([dense, *sums], 1)).sigmoid()


class Ranker(nn.Module):  # type: ignore[misc]
    """Sums a bag from each table, and gives the sums to a head."""

    def __init__(self, head: type[Any]) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.head = head()
        # Small rows keep the scores off 0 and 1, where a wrong one would pass the check.
        rows = {n: in_huge_pages(torch.from_numpy(t)).div_(4) for n, t in dlrm.tables().items()}
        dlrm.tables.cache_clear()
        self.bags = nn.ModuleDict(
            {name: nn.EmbeddingBag.from_pretrained(rows[name], mode="sum") for name in rows}
        )
        self.eval()

    def forward(self, batch: dict[str, Any]) -> Any:
        return self.head(batch["dense"], [bag(batch[name]) for name, bag in self.bags.items()])


def as_tensors(batch: Batch) -> dict[str, Any]:
    return {name: torch.from_numpy(array) for name, array in batch.items()}


def predict(model: Any, batch: Batch) -> list[Array]:
    with torch.inference_mode():
        return [model(as_tensors(batch)).numpy()]


def publish(server: Server, model: Any, examples: Batch) -> None:
    with tensorops.Client(server.address) as client:
        client.publish(NAME, tensorops.convert.from_torch(model, as_tensors(examples), whole=True))


def export(model: Any, arguments: tuple[Any, ...], names: Sequence[str]) -> onnx.ModelProto:
    """By PyTorch's exporter, for any number of candidates. `names` are of the tensors, in order."""
    shapes = torch.export.ShapesCollection()
    for tensor in torch.utils._pytree.tree_leaves(arguments):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    with warnings.catch_warnings(action="ignore"):
        captured = torch.export.export(model, arguments, dynamic_shapes=shapes)
        program = torch.onnx.export(
            captured, input_names=list(names), output_names=["output"], verbose=False
        )
    proto: onnx.ModelProto = program.model_proto
    return proto


def export_head(model: Ranker) -> onnx.ModelProto:
    """It takes "dense", then TABLE_sums for each table."""
    arguments = torch.zeros(2, DENSE_COLUMNS), [torch.zeros(2, WIDTH) for _ in TABLE_NAMES]
    return export(model.head, arguments, ["dense", *(f"{name}_sums" for name in TABLE_NAMES)])


def with_tables(model: Ranker, head: onnx.ModelProto) -> bytes:
    """The whole model, with Gather and ReduceSum where the exporter would write a slow Loop."""
    whole = onnx.ModelProto()
    whole.CopyFrom(head)
    graph = whole.graph
    del graph.input[1:], graph.node[:], graph.value_info[:]
    graph.initializer.append(helper.make_tensor("bag_axis", onnx.TensorProto.INT64, [1], [1]))
    for name, bag in model.bags.items():
        keys = helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [None, KEYS_A_BAG])
        graph.input.append(keys)
        table, rows, sums = (f"{name}_{part}" for part in ("weight", "rows", "sums"))
        graph.initializer.append(numpy_helper.from_array(bag.weight.numpy(), table))
        graph.node.append(helper.make_node("Gather", [table, name], [rows]))
        graph.node.append(helper.make_node("ReduceSum", [rows, "bag_axis"], [sums], keepdims=0))
    graph.node.extend(head.graph.node)
    return bytes(whole.SerializeToString())
