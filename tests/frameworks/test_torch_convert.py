"""from_torch, judged by PyTorch itself, on other rows than the converter has seen."""

import numpy as np
import pytest
import tensorops
import torch
from harness import assert_same
from tensorops.convert import from_torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.nn import functional
from torch_models import Model
from walkthrough import walk_through

ROWS = 23
FLOATS = [0, -0.0, 1, -1, 0.1, 2.5, 1e-45, -1e-45, 1e-40, 3e38, np.inf, -np.inf, np.nan]


def draw(random, rows):
    sizes = random.choice([0, 1, 3, 40], rows)
    sizes[0] = 2
    ends, width = np.cumsum(sizes), random.integers(3, 9)
    floats = np.where(random.random((rows, 3)) < 0.6, random.choice(FLOATS, (rows, 3)), 0.7)
    return {
        "matrix": random.integers(ROWS, size=(rows, width)),
        "matrix_weights": random.normal(size=(rows, width)).astype(np.float32),
        "ids": random.integers(ROWS, size=ends[-1]),
        "weights": random.normal(size=ends[-1]).astype(np.float32),
        "weight_pairs": random.normal(size=(ends[-1], 2)).astype(np.float32),
        "offsets": ends - sizes,
        "splits": np.concatenate([[0], ends]),
        "floats": floats.astype(np.float32),
        "integers": random.integers(-4, 5, (rows, 1), np.int32),
    }


def assert_serves(client, model, seed=0):
    random = np.random.default_rng(seed)
    bundle = from_torch(model, draw(random, 9))
    version = client.publish("model", bundle)
    for rows in (1, 67):
        batch = draw(random, rows)
        served = bundle.head(client.run_pipeline("model", batch, version=version).outputs)
        expected = model.eval()({name: torch.tensor(array) for name, array in batch.items()})
        for ours, theirs in zip(served, expected, strict=True):
            assert_same(ours.detach().numpy(), theirs.detach().numpy())
    return bundle


def quantize(module, bits):
    module.qconfig = {
        8: quantization.float_qparams_weight_only_qconfig,
        4: quantization.float_qparams_weight_only_qconfig_4bit,
    }[bits]
    return getattr(quantized, type(module).__name__).from_float(module)


@pytest.mark.parametrize("seed", range(150))
def test_every_option_of_a_bag_moves_and_matches(client, seed):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    kind = pick("float", "float", "strided", "half", "half", "module", "packed")
    mode, bags = pick("sum", "sum", "mean", "max"), pick("matrix", "offsets", "splits")
    padding, bits, width = pick(None, None, 0, -2), pick(8, 4), pick(2, 16, 38, 128)
    is_weighted, is_strided = mode == "sum" and pick(True, False), pick(True, False)
    has_end, dtype = bags == "splits", pick(torch.int32, torch.int64)
    table = nn.EmbeddingBag(
        ROWS, width, mode=mode, padding_idx=padding, include_last_offset=has_end
    )
    if kind == "strided":
        table.weight = nn.Parameter(torch.randn(width, ROWS).T)
    elif kind == "half":
        table.half()
    elif kind == "module":
        table = quantize(table, bits)
    elif kind == "packed":
        name = f"embedding_bag_{'byte' if bits == 8 else '4bit'}"
        table = getattr(torch.ops.quantized, f"{name}_prepack")(table.weight.detach())

    def pool(model, batch):
        ids, offsets, weights = batch["matrix"].to(dtype), None, batch["matrix_weights"]
        if bags != "matrix":
            ids, offsets = batch["ids"].to(dtype), batch[bags].to(dtype)
            is_plain = kind in ("half", "module", "packed") or not is_strided
            weights = batch["weights"] if is_plain else batch["weight_pairs"][:, 1]
        weights = (weights.half() if kind == "half" else weights) if is_weighted else None
        if kind != "packed":
            return model.table(ids, offsets, per_sample_weights=weights)
        op = getattr(torch.ops.quantized, f"{name}_rowwise_offsets")
        return op(
            model.table, ids, offsets, per_sample_weights=weights, include_last_offset=has_end
        )

    bundle = assert_serves(client, Model(pool, table=table), seed)
    assert not bundle.head.state_dict() and len(client.get_pipeline("model").maps) == 1
    assert ("Stayed" in str(bundle)) == ((kind, mode) == ("half", "mean"))


@pytest.mark.parametrize(
    "make",
    [
        lambda table: table,
        nn.Embedding.half,
        nn.Embedding.double,
        lambda table: quantize(table, 8),
    ],
)
def test_embeddings(client, make):
    model = Model(
        lambda m, x: m.table(x["matrix"][:, 1].contiguous()),
        lambda m, x: m.table((x["integers"].long() % ROWS).squeeze(-1)),
        lambda m, x: torch.cat([m.table(x["offsets"] % 7), m.table(x["offsets"] % 5)], 1),
        table=make(nn.Embedding(ROWS, 6, padding_idx=1)),
    )
    assert "Stayed" not in str(assert_serves(client, model))
    assert len(client.get_pipeline("model").maps) == 1


def test_functions_and_columns(client):
    model = Model(
        lambda m, x: functional.embedding(x["matrix"][:, :2], m.rows).flatten(1),
        lambda m, x: functional.embedding_bag(x["matrix"][:, 1:3], m.rows[:, :3], mode="max"),
        lambda m, x: functional.embedding(x["ids"].unsqueeze(1).view(-1), m.rows),
        rows=nn.Parameter(torch.randn(ROWS, 5)),
    )
    assert not assert_serves(client, model).head.state_dict()


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("boundary_type", [torch.float32, torch.float64, torch.int64])
def test_bucketize(client, right, boundary_type):
    limits = torch.tensor([-1, -1e-45, 0, 0, 1e-40, 0.1, 0.7, 1, 2.5], dtype=torch.float64)
    limits = limits.to(boundary_type)
    model = Model(
        lambda _, x: torch.bucketize(x["floats"], limits, right=right),
        lambda _, x: torch.bucketize(x["floats"][:, 2], limits[5:], right=right, out_int32=True),
        lambda _, x: torch.bucketize(x["floats"].half(), limits, right=right),
        lambda _, x: torch.bucketize(x["integers"], limits, right=right),
    )
    assert "Stayed" not in str(assert_serves(client, model))


def hooked():
    table = nn.Embedding(ROWS, 2)
    table.register_forward_hook(lambda module, inputs, output: output * 2)
    return table


@pytest.mark.parametrize(
    ("function", "table", "reason"),
    [
        (lambda m, x: m.table(x["matrix"]), nn.Embedding(ROWS, 2, max_norm=100), "max_norm"),
        (lambda m, x: m.table(x["matrix"]), nn.EmbeddingBag(ROWS, 2).double(), "adds in float64"),
        (lambda m, x: m.table(x["matrix"]).float(), nn.Embedding(ROWS, 2).bfloat16(), "bfloat16"),
        (lambda m, x: m.table(x["matrix"]), hooked(), "hooks"),
        (lambda m, x: m.table(x["matrix"] // 2), nn.Embedding(ROWS, 2), "comes from floor_divide"),
        (
            lambda m, x: [x["matrix"][:, 0].zero_(), m.table(x["matrix"])][1],
            nn.Embedding(ROWS, 2),
            "matrix, has been changed in place",
        ),
        (lambda m, x: torch.bucketize(x["floats"], m.table), torch.tensor([1, np.inf]), "infinity"),
        (lambda m, x: torch.bucketize(x["ids"], m.table), torch.tensor([2**30]), "would round"),
    ],
)
def test_what_cannot_be_matched_stays_by_name(client, function, table, reason):
    model = Model(
        function, lambda m, x: m.other(x["ids"]), table=table, other=nn.Embedding(ROWS, 2)
    )
    assert reason in str(assert_serves(client, model))
    assert list(client.get_pipeline("model").maps) == ["other"]


class Untraceable(nn.Module):
    def forward(self, x):
        return x * 2 if len(x) > 1 else x


def test_a_submodule_that_cannot_be_traced_stays_whole(client):
    top = nn.Sequential(nn.Dropout(), Untraceable(), nn.Linear(2, 1))
    model = Model(lambda m, x: m.top(m.table(x["matrix"])), table=nn.EmbeddingBag(ROWS, 2), top=top)
    from_torch(model, draw(np.random.default_rng(0), 3))
    assert model.training and top[0].training
    assert "top.1 (Untraceable)" in str(assert_serves(client, model))


def test_more_training_changes_no_bundle(client):
    model, ids = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 1)), torch.tensor([0, 3])
    bundle, before = from_torch(model, {"input": ids}), model(ids).detach().numpy()
    for parameter in model.parameters():
        parameter.data += 1
    client.publish("model", bundle)
    features = client.run_pipeline("model", {"input": ids}).outputs
    assert_same(bundle.head(features).detach().numpy(), before)
    with pytest.raises(tensorops.KeyAbsentError):
        client.run_pipeline("model", {"input": [4]})


def test_a_head_can_be_saved(client, tmp_path):
    model = nn.Sequential(nn.EmbeddingBag(4, 2), nn.Linear(2, 1))
    bundle = from_torch(model, {"input": [[0, 3]]})
    client.publish("model", bundle)
    features = client.run_pipeline("model", {"input": [[1, 2], [0, 0]]}).outputs
    torch.save(bundle.head, tmp_path / "head.pt")
    loaded = torch.load(tmp_path / "head.pt", weights_only=False)
    expected = model(torch.tensor([[1, 2], [0, 0]]))
    assert torch.equal(loaded(features), expected)
    tensors = {name: torch.tensor(array) for name, array in features.items()}
    assert torch.equal(torch.export.export(bundle.head, (tensors,)).module()(tensors), expected)


def test_refusals_name_their_cause():
    branching = Model(lambda m, x: m.table(x["a"]) if x["a"].sum() else 0, table=nn.Embedding(2, 2))
    for model, examples, message in [
        (torch.relu, {}, "needs to be a plain nn.Module"),
        (nn.Linear(1, 1), {"input": [[1.0]]}, "nothing in the model can move"),
        (nn.EmbeddingBag(2, 2), {"ids": [[1]]}, r"\['ids'\], which forward cannot take"),
        (nn.Embedding(2, 2, device="meta"), {"input": [1]}, "weight is on meta"),
        (nn.Embedding(2, 2), {"input": ["a"]}, "holds strings"),
        (nn.Embedding(2, 2), torch.tensor([1]), "needs to be a dict"),
        (branching, {"a": [1]}, r"cannot trace Model at .*test_torch_convert.py:\d+: which code"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            from_torch(model, examples)


def test_the_tutorial(address, capsys):
    """A DLRM on every rating, and then republished and rolled back under load."""
    walk_through("torch", address)
    printed = capsys.readouterr().out
    assert "0 mixed, 0 failed" in printed and "as int8" in printed
