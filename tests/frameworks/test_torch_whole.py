"""Whole PyTorch models: what becomes which step, and what is never approximated."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
import tensorops
import torch
from tensorops.convert import from_torch
from torch import nn
from torch.ao import quantization
from torch_models import Model, assert_converts, steps_of

IDS = 23


def draw(rows):
    return {
        "id": torch.randint(IDS, (rows,)),
        "large": torch.randint(-(2**62), 2**62, (rows,)),
        "bags": torch.randint(IDS, (rows, 3, 4)),
        "dense": torch.rand(rows, 4) * 9,
    }


def with_tables(*functions, **parts):
    return Model(*functions, table=nn.Embedding(IDS, 4), bag=nn.EmbeddingBag(IDS, 4), **parts)


def onnx_steps(bundle):
    return [step.onnx for step in bundle.pipeline._message.steps if step.HasField("onnx")]


def operators(bundle):
    (file,) = bundle.pipeline._models.values()
    return [node.op_type for node in onnx.load_from_string(file).graph.node]


class Ranker(nn.Module):
    """A DLRM, or without `pairs` an MLP on the same features."""

    def __init__(self, pairs):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(IDS, 4, mode="sum") for _ in range(6))
        self.bottom = nn.Sequential(nn.Linear(3, 4), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(25 if pairs else 28, 5), nn.ReLU(), nn.Linear(5, 1))
        self.pairs = torch.triu_indices(7, 7, 1) if pairs else None

    def forward(self, batch):
        dense = self.bottom(batch["dense"])
        parts = [dense, *(bag(batch[f"ids_{i}"]) for i, bag in enumerate(self.bags))]
        if self.pairs is not None:
            vectors = torch.stack(parts, 1)
            parts = [dense, torch.bmm(vectors, vectors.mT)[:, self.pairs[0], self.pairs[1]]]
        return self.top(torch.cat(parts, 1)).sigmoid()


@pytest.mark.parametrize("pairs", [False, True])
def test_pooled_lookups_feed_one_step_of_independent_rows(client, pairs):
    def batch(rows):
        bags = {f"ids_{i}": torch.randint(IDS, (rows, 2 + rows % 3)) for i in range(6)}
        return {"dense": torch.randn(rows, 3), **bags}

    bundle = assert_converts(client, Ranker(pairs), batch, whole=True)
    assert bundle.head is None and list(bundle.pipeline.outputs) == ["output"]
    assert bundle.maps == [f"bags_{i}" for i in range(6)]
    assert steps_of(bundle) == ["batch_lookup"] * 6 + ["onnx"]
    assert onnx_steps(bundle)[0].independent_rows
    assert "Unsqueeze" not in operators(bundle)


def test_a_listwise_model_runs_in_one_piece(client):
    model = with_tables(lambda m, x: m.table(x["id"]).sum(1).softmax(0))
    assert not onnx_steps(assert_converts(client, model, draw, whole=True))[0].independent_rows


def test_what_comes_before_and_between_lookups_is_exact(client):
    model = with_tables(
        lambda m, x: m.table(x["large"] // 1000003 % IDS),
        lambda m, x: m.table((x["large"].div(77, rounding_mode="trunc") * 3).fmod(IDS).abs()),
        lambda m, x: m.bag(x["bags"][:, 1]),
        lambda m, x: m.table((x["dense"][:, 0] * 1e5 % 7.3).long()),
        lambda m, x: m.table(m.codes(x["id"]).abs().long().clamp(max=IDS - 1)[:, 0]).tanh(),
        lambda m, x: (
            (x["id"] / 10 // 0.1).long() + (x["id"] / -3).div(0.3, rounding_mode="floor").long()
        ),
        lambda m, x: x["large"].div(x["id"] * 2 - 23, rounding_mode="floor").remainder_(2**40 + 1),
        lambda m, x: torch.bucketize(x["large"], torch.tensor([-(2**61), 3, 2**60 + 1])),
        lambda m, x: x["large"] ^ x["id"],
        lambda m, x: m.rows[x["id"] * 1000],
        codes=nn.Embedding(IDS, 1),
        rows=nn.Parameter(torch.randn(1 << 16, 4)),
    )
    bundle = assert_converts(client, model, draw, whole=True)
    assert len(bundle.maps) == 4 and steps_of(bundle).count("onnx") == 2


def test_small_constants_are_kept(client):
    model = Model(
        lambda _, x: 0 / (x["dense"] * 0 + 1e-16),
        lambda _, x: (x["dense"] * 1.000001 * 2**20).long(),
    )
    assert_converts(client, model, draw, whole=True)


@pytest.mark.parametrize("right", [False, True])
def test_boundaries_move_in_front_of_a_monotone_function(client, right):
    data = torch.rand(16) * 9
    limits = (data.log1p() * 2).sort().values
    model = Model(lambda _, x: torch.bucketize(x["dense"].log1p() * 2, limits, right=right))
    assert "onnx" not in steps_of(assert_converts(client, model, draw, whole=True))
    near = torch.stack(
        [data.nextafter(torch.tensor(end)) for end in (0.0, 10.0)] + [data, -data], 1
    )
    batch = draw(16) | {"dense": near}
    assert np.array_equal(client.run_pipeline("model", batch).outputs["output_0"], model(batch)[0])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda m, x: m.table(x["dense"].log1p().long()),
            r"Log in Model at .*whole.py:\d+ decides",
        ),
        (lambda m, x: m.table(m.top(x["dense"]).argmax(1)), r"in top \(Linear\) at .*whole.py:\d+"),
        (lambda m, x: torch.bucketize(x["dense"].sin(), torch.zeros(1)), "Sin in .* a bucket"),
        (
            lambda m, x: torch.special.zeta(x["dense"], 2),
            r"Model at .*whole.py:\d+ cannot be exported",
        ),
        (lambda m, x: m.packed(x["dense"]), r"packed \(Linear\) at .*whole.py:\d+"),
        (lambda m, x: m.table(x["id"]) + torch.rand_like(x["dense"]), "beyond tolerance"),
    ],
)
def test_refusals_name_the_layer_and_the_line(function, message):
    parts = {"top": nn.Linear(4, 4), "packed": nn.Linear(4, 4)}
    model = with_tables(function, **parts)
    with pytest.raises(ValueError, match=message):
        from_torch(quantization.quantize_dynamic(model, {"packed"}), draw(9), whole=True)


def test_tables_keep_their_encodings(client):
    model = with_tables(
        lambda m, x: m.bag(x["bags"].flatten(1)).tanh(),
        lambda m, x: m.narrow(x["bags"].flatten(1)).float() * 2,
        narrow=nn.EmbeddingBag(IDS, 2).half(),
    )
    config = {"bag": quantization.float_qparams_weight_only_qconfig}
    bundle = assert_converts(client, quantization.quantize_dynamic(model, config), draw, whole=True)
    assert bundle.maps == ["bag", "narrow"] and "as int8" in str(bundle)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(IDS, 2)

    def forward(self, id):
        rows = self.table(id)
        return {"score": rows.sum(1).squeeze(), "absent": None, "rows": rows, "id": id}


def test_outputs_go_by_their_keys_and_defaults_by_their_maps(client):
    batch = {"id": [1, IDS]}
    client.publish("model", from_torch(Named(), {"id": [1, 2]}, whole=True))
    with pytest.raises(tensorops.KeyAbsentError):
        client.run_pipeline("model", batch)
    client.publish(
        "model", from_torch(Named(), {"id": [1]}, whole=True, defaults={"table": [1, 2]})
    )
    outputs = client.run_pipeline("model", batch).outputs
    assert {name: x[1].tolist() for name, x in outputs.items()} == {
        "score": 3,
        "rows": [1, 2],
        "id": IDS,
    }


def test_a_table_past_two_gigabytes_is_copied_once():
    program = """import resource, torch, tensorops
def peak(rows):
    table = torch.nn.EmbeddingBag.from_pretrained(torch.ones(rows, 256))
    model = torch.nn.Sequential(table, torch.nn.Linear(256, 1))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert tensorops.convert.from_torch(model, {"input": [[0], [rows - 1]]}, whole=True).maps
    after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (after - before) * 1024 / table.weight.nbytes
peak(2)
print(peak(2_200_000))"""
    assert float(subprocess.check_output([sys.executable, "-c", program])) < 1.1
