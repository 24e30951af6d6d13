"""Kinds of code that an export could get wrong for other batches than the examples."""

import dataclasses
import inspect
import math
from collections import namedtuple

import pytest
import torch
from tensorops.convert import from_torch
from torch import nn
from torch.nn import functional
from torch_models import Model, assert_converts, saved_and_loaded

IDS = 23
MODES = pytest.mark.parametrize("whole", [False, True], ids=["head", "whole"])


def draw(rows, width=5):
    sizes = torch.randint(1, 4, (rows,))
    return {
        "id": torch.randint(IDS, (rows,)),
        "list": torch.randint(IDS, (rows, width)),
        "dense": torch.rand(rows, 4),
        "values": torch.randint(IDS, (int(sizes.sum()),)),
        "offsets": sizes.cumsum(0) - sizes,
    }


def with_tables(*functions, **parts):
    return Model(*functions, table=nn.Embedding(IDS, 4), bag=nn.EmbeddingBag(IDS, 4), **parts)


def line_of(function):
    return f"test_torch_capture.py:{inspect.getsourcelines(function)[1]}"


def accumulate(m, x):
    total, rows = torch.zeros(len(x["id"]), 8), m.table(x["id"])
    total[:, :4] = rows
    total[:, 2:6] += x["dense"]
    rows.relu_()
    return torch.cat([total, rows], 1)


def shift_between_lookups(m, x):
    ids = x["list"] // 2
    before = m.bag(ids)
    ids += 3
    return before - m.bag(ids)


@MODES
@pytest.mark.parametrize("examples", [1, 9])
def test_sizes_and_writes_in_place(client, whole, examples):
    model = with_tables(
        lambda m, x: m.table(x["list"]).view(len(x["list"]), -1).sum(1) / x["list"].size(1),
        lambda m, x: m.bag(x["values"], x["offsets"]) + torch.ones(x["dense"].shape[0], 1),
        lambda m, x: m.table(x["id"]) if x["id"].dim() == 1 and len(x["id"]) > 0 else None,
        accumulate,
        shift_between_lookups,
    )
    bundle = assert_converts(
        client, model, lambda rows: draw(rows, 3 + rows % 5), whole, examples=examples
    )
    assert bundle.pipeline.inputs["list"].shape == (-1, -1)


@MODES
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.table(x["list"]).sum(1) * (2 if x["list"].shape[1] > 6 else 1),
        lambda m, x: sum(m.table(x["list"][:, i]) for i in range(x["list"].size(1))),
        lambda m, x: sum(m.table(ids) for ids in x["list"].unbind(1)) + m.table(x["id"]),
        lambda m, x: m.table(x["id"]) / x["list"][:, :6].size(1),
    ],
)
def test_an_axis_that_the_code_depends_on_takes_one_size(client, function, whole):
    assert_converts(client, with_tables(function), draw, whole)
    with pytest.raises(ValueError, match="list"):
        client.run_pipeline("model", draw(2, width=8))


@MODES
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.table(x["id"]) * (2 if len(x["id"]) > 5000 else 1),
        lambda m, x: m.table(x["id"]) * (2 if x["id"].size(0) == 1 else 1),
        lambda m, x: torch.stack([m.table(x["list"][i]) for i in range(x["list"].size(0))]),
        lambda m, x: torch.stack([row * 2 for row in m.table(x["id"])]),
        lambda m, x: m.table(x["id"]) if x["dense"].sum() > 0 else x["dense"],
        lambda m, x: torch.from_numpy(m.table(x["id"]).numpy() * 2),
    ],
)
def test_what_would_be_right_only_for_the_examples_is_refused_by_line(function, whole):
    with pytest.raises(ValueError, match=rf"Model at .*{line_of(function)}"):
        from_torch(with_tables(function), draw(9), whole=whole)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def by_value(x):
    return {"first": x * 2 if x.sum() > 0 else x, "rest": (None, x[:, :2])}


def by_size(x):
    return {"first": x * 2 if x.size(0) > 100 else x, "rest": (None, x[:, :2])}


@torch.fx.wrap
def by_numpy(x):
    return torch.from_numpy(x.numpy().round(1))


@pytest.mark.parametrize("function", [by_value, by_size])
def test_a_head_keeps_what_cannot_be_exported(client, function):
    def forward(m, x):
        results = m.top[0](by_numpy(m.table(x["id"])))
        return torch.cat([results["first"].view(-1, 4), results["rest"][1]], 1)

    model = with_tables(forward, top=nn.Sequential(Function(function)))
    account = str(assert_converts(client, model, draw, whole=False))
    assert "top.0 (Function)" in account and "(by_numpy)" in account

    model.functions = [lambda m, x: m.top(m.table(x["id"]))["first"]]
    with pytest.raises(ValueError, match=r"top.0 \(Function\) at .*test_torch_capture.py:\d+"):
        from_torch(model, draw(9), whole=True)


def test_a_head_keeps_operators_that_cannot_be_exported(client):
    model = with_tables(
        lambda m, x: torch.sparse.mm(m.mixer, m.table(x["id"]).T),
        lambda m, x: functional.one_hot(x["id"]).sum(1, keepdim=True) * m.table(x["id"]),
        mixer=torch.eye(4).to_sparse(),
    )
    assert assert_converts(client, model, draw, whole=False).maps == ["table"]


def in_blocks(m, x):
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        return m.table(x["list"]).sum(1).detach() / math.sqrt(x["list"].size(1))


@MODES
def test_blocks_and_masks(client, whole):
    model = with_tables(in_blocks, lambda m, x: m.table(x["id"])[x["id"] >= 0])
    assert_converts(client, model, lambda rows: draw(rows, 3 + rows % 5), whole)


def test_a_whole_model_may_branch_by_cond(client):
    def forward(m, x):
        return torch.cond(
            x["dense"].sum() > 20, lambda y: y.sin(), lambda y: y.cos(), (m.table(x["id"]),)
        )

    assert_converts(client, with_tables(forward), draw, whole=True)


@MODES
def test_lengths_and_their_items_are_resized_together(client, whole):
    def batch(rows):
        lengths = torch.randint(2, 4, (rows,))
        return {"lengths": lengths, "values": torch.randint(IDS, (int(lengths.sum()),))}

    def pool(m, x):
        bags = torch.repeat_interleave(x["lengths"])
        return torch.zeros(len(x["lengths"]), 4).index_add(0, bags, m.table(x["values"]))

    assert "one batch size" not in str(assert_converts(client, with_tables(pool), batch, whole))
    fixed = with_tables(lambda m, x: m.table(x["id"]).view(3, 12))
    assert "one batch size" in str(from_torch(fixed, {"id": torch.arange(9)}, whole=whole))


@MODES
def test_sequence_layers(client, whole):
    def attend(m, x):
        rows = m.table(x["list"]) + m.positions(torch.arange(x["list"].size(1)))
        return m.encoder(rows, src_key_padding_mask=torch.arange(5) > x["id"][:, None] % 5)[:, 0]

    model = with_tables(
        attend,
        lambda m, x: m.gru(m.table(x["list"]))[1][0],
        positions=nn.Embedding(8, 4),
        encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1),
        gru=nn.GRU(4, 3, batch_first=True),
    )
    assert assert_converts(client, model, draw, whole).maps == ["table"]


Pair = namedtuple("Pair", "score rows")


@dataclasses.dataclass
class Result:
    score: torch.Tensor
    rows: torch.Tensor


class Returning(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.table = kind, nn.Embedding(IDS, 2)

    def forward(self, ids):
        return self.kind(score=self.table(ids).sum(1), rows=self.table(ids))


@pytest.mark.parametrize("kind", [dict, Pair, Result])
def test_a_head_returns_what_the_model_does(client, kind):
    model, batch = Returning(kind), {"ids": torch.tensor([1, 2])}
    bundle = from_torch(model, batch)
    client.publish("model", bundle)
    with torch.no_grad():
        result = saved_and_loaded(bundle.head)(client.run_pipeline("model", batch).outputs)
        assert repr(result) == repr(model(**batch))


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.tags = nn.Embedding(IDS, 4), nn.EmbeddingBag(IDS, 4, mode="sum")
        self.words, self.top = nn.EmbeddingBag(IDS, 4, padding_idx=0), nn.Linear(16, 1)

    def forward(self, id, list, dense, values, offsets):
        pooled = [self.tags(list, None, (list % 3).float()), self.words(values, offsets)]
        return self.top(functional.relu(torch.cat([self.user(id), *pooled, dense], 1)))


@MODES
@pytest.mark.parametrize("takes_dict", [False, True])
def test_an_exported_program(client, whole, takes_dict):
    ranker, batch = Ranker(), draw(4)
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in batch}
    if takes_dict:
        model = Model(lambda m, x: m.ranker(**x), ranker=ranker)
        program = torch.export.export(model, (batch,), dynamic_shapes=(shapes,))
    else:
        program = torch.export.export(ranker, (batch.pop("id"),), batch, dynamic_shapes=shapes)
    bundle = assert_converts(
        client, ranker, draw, whole, call=lambda x: ranker(**x), source=program
    )
    assert bundle.maps == [f"{'ranker_' * takes_dict}{x}" for x in ("tags", "user", "words")]
    assert bundle.pipeline.inputs["list"].shape == (-1, 5)


def test_an_exported_program_is_refused_without_a_dynamic_batch_or_its_inputs():
    program = torch.export.export(Ranker(), (), draw(4))
    with pytest.raises(ValueError, match="Export it with dynamic_shapes"):
        from_torch(program, draw(4))
    with pytest.raises(ValueError, match=r"the program takes \['dense', 'id', "):
        from_torch(program, {"id": [1]})
