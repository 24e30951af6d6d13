"""A PyTorch head takes only its own features."""

import copy
import subprocess
import sys

import pytest
import tensorops
import torch
from tensorops.convert import _torch_rules, from_torch
from torch import nn

IDS = torch.tensor([[1, 2]])
BATCH = {"input": IDS}


def serve(client, bundle):
    return client.run_pipeline("model", BATCH, version=client.publish("model", bundle)).outputs


def ranker(*more, seed=0, table_seed=0):
    torch.manual_seed(table_seed)
    table = nn.EmbeddingBag(4, 2)
    torch.manual_seed(seed)
    return nn.Sequential(table, nn.Linear(2, 2), *more)


def test_a_head_takes_only_features_for_its_weights(client, tmp_path):
    retrained = ranker(table_seed=1)
    old, other = from_torch(ranker(), BATCH), from_torch(ranker(seed=1), BATCH)
    fitting, foreign = serve(client, from_torch(retrained, BATCH)), serve(client, other)
    heads = [old.head, copy.deepcopy(old.head)]
    for _ in range(2):
        torch.save(heads[-1], tmp_path / "head.pt")
        heads.append(torch.load(tmp_path / "head.pt", weights_only=False))
    both = f"{other.pipeline.head_digest}, but this head is {old.pipeline.head_digest}"
    for head in heads:
        assert torch.equal(head(fitting), retrained(IDS))
        with pytest.raises(ValueError, match=both):
            head(foreign)
        assert head(dict(foreign)).shape == (1, 2)


class Scale(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


class UntraceableScale(Scale):
    def forward(self, x):
        return x * self.factor if len(x) else x


def normalization(mean):
    layer = nn.BatchNorm1d(2)
    layer.running_mean += mean
    return layer


def quantized(seed):
    return torch.ao.quantization.quantize_dynamic(ranker(seed=seed), {nn.Linear})


def test_the_digest_follows_all_that_decides_a_result():
    makers = [
        ranker,
        lambda: ranker(seed=1),
        lambda: ranker(nn.ReLU()),
        lambda: ranker(nn.Tanh()),
        *(lambda x=x: ranker(nn.LeakyReLU(x)) for x in (0.1, 0.2)),
        *(lambda x=x: ranker(Scale(x)) for x in (2, 3, torch.tensor(2), torch.tensor(3))),
        *(lambda x=x: ranker(UntraceableScale(x)) for x in (2, 3)),
        *(lambda x=x: ranker(normalization(x)) for x in (0, 1)),
        *(lambda x=x: quantized(x) for x in (0, 1)),
    ]

    def digests():
        return [from_torch(make(), BATCH).pipeline.head_digest for make in makers]

    assert len(set(first := digests())) == len(makers) and first == digests()


def test_another_process_without_quantisation_gets_the_same_digest():
    program = """import sys, torch, tensorops
sys.modules.update({name: None for name in sys.modules if name.startswith("torch.ao")})
del torch.ao
torch.ops.quantized = None
torch.manual_seed(0)
dense = torch.nn.Linear(2, 2)
model = torch.nn.Sequential(torch.nn.EmbeddingBag(4, 2), dense)
print(tensorops.convert.from_torch(model, {"input": [[0, 3]]}).pipeline.head_digest)"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == from_torch(ranker(), BATCH).pipeline.head_digest


class Buckets(nn.Module):
    def forward(self, input):
        return torch.bucketize(input, torch.tensor([0.5, 2.5]))


def test_a_publish_finds_a_wrong_boundary_that_no_example_is_near(client, monkeypatch):
    def wrong_side(call, input, boundaries):
        return _torch_rules._bucketize(call, input, boundaries, right=True)

    monkeypatch.setitem(_torch_rules._FEATURES, torch.ops.aten.bucketize.Tensor, wrong_side)
    with pytest.raises(tensorops.Error, match=r"checks\[[1-9]"):
        client.publish("model", from_torch(Buckets(), {"input": [1.0]}))
