"""from_torch with context and stored features, judged by PyTorch on the repeated rows."""

import numpy as np
import onnx
import pytest
import torch
from tensorops.convert import from_torch
from torch import nn

MODES = pytest.mark.parametrize("whole", [False, True], ids=["head", "whole"])
CONTEXT = ["user", "age", "seen", "offsets"]


class Towers(nn.Module):
    def __init__(self, is_listwise=False, computes_ids=False):
        super().__init__()
        self.users, self.categories = nn.Embedding(50, 8), nn.Embedding(50, 8)
        self.history = nn.EmbeddingBag(50, 8)
        self.tags = nn.EmbeddingBag(50, 8, mode="sum", padding_idx=0)
        self.tower = nn.Sequential(nn.Linear(17, 8), nn.Tanh())
        self.top = nn.Sequential(nn.Linear(25, 8), nn.ReLU(), nn.Linear(8, 1))
        self.is_listwise, self.computes_ids = is_listwise, computes_ids

    def forward(self, user, age, seen, offsets, category, price, tags):
        history = self.history((seen * 3 + 1) % 50 if self.computes_ids else seen, offsets)
        person = self.tower(torch.cat([self.users(user % 50), history, age[:, None]], 1))
        joined = torch.cat([self.categories(category), person, self.tags(tags), price[:, None]], 1)
        return self.top(joined).softmax(0) if self.is_listwise else self.top(joined)


CATALOGUE = {
    "item": np.arange(400) * 7,
    "category": np.arange(400) % 50,
    "price": np.linspace(0, 2, 400),
    "tags": np.arange(1200).reshape(400, 3) % 50,
}


def rows_of(items, users):
    """`users` has an id and a history for each item."""
    lengths = np.array([len(history) for _, history in users])
    return {
        "user": torch.tensor([user for user, _ in users]),
        "age": torch.tensor([user / 100 for user, _ in users]),
        "seen": torch.tensor([each for _, history in users for each in history], dtype=torch.long),
        "offsets": torch.tensor(lengths.cumsum() - lengths),
        "category": torch.tensor(CATALOGUE["category"][items]),
        "price": torch.tensor(CATALOGUE["price"][items], dtype=torch.float32),
        "tags": torch.tensor(CATALOGUE["tags"][items]),
    }


def examples():
    people = [(3, [1, 2]), (77, []), (3, [1, 2]), (9, [4, 4, 5]), (3, [1])]
    return rows_of(np.arange(5), people)


def scores_of(client, bundle, inputs):
    outputs = client.run_pipeline("rank", inputs).outputs
    return bundle.head(outputs).detach() if bundle.head else outputs["output"]


@MODES
@pytest.mark.parametrize("is_listwise", [False, True], ids=["pointwise", "listwise"])
def test_one_user_and_some_ids_give_the_models_scores(client, whole, is_listwise):
    torch.manual_seed(0)
    model = Towers(is_listwise, computes_ids=whole)
    client.load_table("items", CATALOGUE, key="item", replace=True)
    bundle = from_torch(
        model,
        examples() | {"item": CATALOGUE["item"][:5]},
        whole=whole,
        context=CONTEXT,
        stored={"items": ("item", ["category", "price", "tags"])},
    )
    client.publish("rank", bundle)
    for count, person in (1, (5, [7])), (7, (123, [])), (300, (8, [1, 2, 3, 4, 5, 6])):
        items = np.random.default_rng(count).integers(400, size=count)
        call = {name: x for name, x in rows_of(items[:1], [person]).items() if name in CONTEXT}
        scores = scores_of(client, bundle, call | {"item": CATALOGUE["item"][items]})
        expected = model(**rows_of(items, [person] * count)).detach()
        np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-5)
    if whole:
        *_, tower, last = map(onnx.load_from_string, bundle.pipeline._models.values())
        operators = [[node.op_type for node in x.graph.node] for x in (tower, last)]
        assert [each.count("Gemm") for each in operators] == [2, 2]
        assert "Tile" not in operators[1]
        assert bundle.pipeline._message.steps[-1].onnx.independent_rows != is_listwise


@MODES
def test_a_bag_is_context_as_a_whole(whole):
    with pytest.raises(ValueError, match=r"\['offsets', 'seen'\] make up the bags"):
        from_torch(Towers(), examples(), whole=whole, context=["seen"])


def test_a_head_cannot_take_ragged_context():
    with pytest.raises(ValueError, match="'seen' lacks one row for each item"):
        from_torch(Towers(computes_ids=True), examples(), context=CONTEXT)


def test_a_ragged_input_cannot_be_stored():
    with pytest.raises(ValueError, match="'seen', which lacks one row for each example"):
        from_torch(Towers(), examples(), whole=True, stored={"users": ("user", ["seen"])})


def test_a_model_may_broadcast_its_context_itself(client):
    class Dot(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Embedding(50, 8)

        def forward(self, user, item):
            return (self.rows(user) * self.rows(item)).sum(1)

    model, user = Dot(), torch.tensor([3])
    bundle = from_torch(model, {"user": user, "item": torch.arange(4)}, whole=True, context="user")
    client.publish("rank", bundle)
    scores = scores_of(client, bundle, {"user": user + 1, "item": torch.arange(9)})
    np.testing.assert_allclose(scores, model(user + 1, torch.arange(9)).detach(), 1e-4, 1e-5)
