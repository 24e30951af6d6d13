"""Unmodified models of three public libraries, with a head and whole."""

import threading
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torchrec
from tensorops.convert import from_torch
from torch import nn
from torch_models import assert_converts, steps_of
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models import multi_task, ranking
from torchrec.models.dlrm import DLRM, DLRM_DCN

# Its import starts a thread that asks the network for a newer version.
with mock.patch.object(threading.Thread, "start"):
    from deepctr_torch import inputs, models

IDS, WIDTH, LENGTH = 29, 4, 5
MODES = pytest.mark.parametrize("whole", [False, True], ids=["head", "whole"])


def redrawn(model):
    """These libraries start with weights near 0, at which a wrong lookup would not show."""
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    return model


def assert_library_converts(client, model, call, draw, whole):
    def call_twice(batch):
        results = call({name: torch.cat([x, x]) for name, x in batch.items()})
        return results[: len(results) // 2]

    # These two fail on one row in PyTorch, and so their heads do. Whole, they take it.
    options = {"call": call}
    if type(model).__name__ in ("DCNv2", "DCNMix"):
        options = {"call": call_twice} if whole else {"call": call, "sizes": (2, 7, 300)}
    bundle = assert_converts(client, model, draw, whole, **options)
    assert bundle.maps and "run in one piece" not in str(bundle)


def history(rows):
    """Padded with zeros, and with the length of each row."""
    lengths = torch.randint(1, LENGTH + 1, (rows, 1))
    return torch.randint(1, IDS, (rows, LENGTH)) * (torch.arange(LENGTH) < lengths), lengths


def rechub_model(name):
    user, item, shop = sparse = [SparseFeature(x, IDS, WIDTH) for x in ("user", "item", "shop")]
    dense = [DenseFeature("age"), DenseFeature("price")]
    tags = SequenceFeature("tags", IDS, WIDTH, pooling="mean", padding_idx=0)
    seen, unseen = (
        [SequenceFeature(x, IDS, WIDTH, pooling="concat", shared_with="item", padding_idx=0)]
        for x in ("seen", "unseen")
    )
    fields = [SparseFeature(x.name, IDS * 3, WIDTH) for x in sparse]
    every, mlp, tasks = [*sparse, tags, *dense], {"dims": [6]}, ["classification"] * 2
    arguments = {
        "AFM": (sparse, WIDTH),
        "AITM": (every, 2, mlp, [mlp, mlp]),
        "AutoInt": (sparse, dense, 1, 2, 0.0, mlp),
        "BST": ([user, *dense], seen, [item], mlp, 2),
        "DCN": (every, 2, mlp),
        "DCNv2": (every, 1, mlp, "parallel", True, 3, 2),
        "DIEN": ([user], seen, unseen, [item], mlp),
        "DIN": ([user, shop], seen, [item], mlp, mlp),
        "DeepFFM": (sparse, fields, WIDTH, mlp),
        "DeepFM": (every, sparse, mlp),
        "EDCN": (sparse, 2, mlp),
        "ESMM": ([user], [item, shop], mlp, mlp),
        "FatDeepFFM": (sparse, fields, WIDTH, 1, mlp),
        "FiBiNet": (sparse, mlp),
        "MMOE": (every, tasks, 2, mlp, [mlp, mlp]),
        "PLE": (every, tasks, 1, 1, 1, mlp, [mlp, mlp]),
        "SharedBottom": (every, tasks, mlp, [mlp, mlp]),
        "WideDeep": (dense, [*sparse, tags], mlp),
    }
    return redrawn(getattr(ranking, name, getattr(multi_task, name, None))(*arguments[name]))


def rechub_batch(rows):
    return {
        **{name: torch.randint(IDS, (rows,)) for name in ("user", "item", "shop")},
        **{name: torch.randn(rows) for name in ("age", "price")},
        **{name: history(rows)[0] for name in ("tags", "seen", "unseen")},
    }


@MODES
@pytest.mark.parametrize("name", sorted({*ranking.__all__, *multi_task.__all__} - {"DIEN"}))
def test_torch_rechub(client, name, whole):
    model = rechub_model(name)
    assert_library_converts(client, model, model, rechub_batch, whole)


def assert_ranks(client, model, call, draw, context, repeat_context, whole=True):
    """`repeat_context` gives a batch's rows for the model, and the same as a call."""
    bundle = from_torch(model.eval(), draw(9), whole=whole, context=context)
    client.publish("model", bundle)
    for rows in 2, 300:
        batch, request = repeat_context(draw(rows), rows)
        outputs = client.run_pipeline("model", request).outputs
        scores = outputs["output"] if whole else bundle.head(outputs).detach()
        np.testing.assert_allclose(scores, call(batch).detach(), rtol=1e-4, atol=1e-5)
    return bundle


@pytest.mark.parametrize("name", ["AutoInt", "BST", "DCN", "DIN", "DeepFM", "MMOE"])
def test_torch_rechub_with_context(client, name):
    context = ["user", "age", "seen"]

    def repeat_context(batch, rows):
        once = {each: batch[each][:1] for each in context}
        return batch | {k: x.repeat_interleave(rows, 0) for k, x in once.items()}, batch | once

    model = rechub_model(name)
    bundle = assert_ranks(client, model, model, rechub_batch, context, repeat_context)
    assert bundle.pipeline._message.steps[-1].onnx.independent_rows


@pytest.mark.parametrize("name", ["AutoInt", "BST", "DCN", "DIN", "DeepFM", "MMOE"])
def test_torch_rechub_with_stored_items(client, name):
    model, context, columns = (
        rechub_model(name).eval(),
        ["user", "age", "seen"],
        ["shop", "price", "tags"],
    )
    items = {each: rechub_batch(IDS)[each] for each in columns}
    table = {"item": np.arange(IDS), **{each: x.numpy() for each, x in items.items()}}
    client.load_table("items", table, key="item", replace=True)
    stored = {"items": ("item", columns)}
    client.publish(
        "model", from_torch(model, rechub_batch(9), whole=True, context=context, stored=stored)
    )
    for rows in 2, 7, 300:
        batch = rechub_batch(rows)
        request = {k: x[:1] if k in context else x for k, x in batch.items() if k not in columns}
        batch |= {each: request[each].repeat_interleave(rows, 0) for each in context}
        batch |= {each: items[each][batch["item"]] for each in columns}
        scores = client.run_pipeline("model", request).outputs["output"]
        np.testing.assert_allclose(scores, model(batch).detach(), rtol=1e-4, atol=1e-5)


def deepctr_model(name):
    sparse = [inputs.SparseFeat(x, IDS, WIDTH) for x in ("user", "item", "shop")]
    seen = inputs.SparseFeat("hist_item", IDS, WIDTH, embedding_name="item")
    every = [*sparse, inputs.DenseFeat("price", 2)]
    with_history = [*every, inputs.VarLenSparseFeat(seen, LENGTH, length_name="seq_length")]
    small = {"dnn_hidden_units": (6,)}
    experts = {f"{x}_dnn_hidden_units": (6,) for x in ("expert", "gate", "tower")}
    arguments, options = {
        "AFM": ((every, sparse), {}),
        "AFN": ((every, sparse), {"ltl_hidden_size": 3, "afn_dnn_hidden_units": (6,)}),
        "AutoInt": ((every, every, 1), small),
        "CCPM": ((every, sparse, (3, 2), (2, 2)), small),
        "DCNMix": ((every, every, 1), {"low_rank": 3, "num_experts": 2, **small}),
        "DIEN": ((with_history, ["item"]), small),
        "DIN": ((with_history, ["item"]), {"att_hidden_size": (6,), **small}),
        "DeepFM": ((with_history, with_history), small),
        "ESMM": ((every, (6,)), {}),
        "MLR": ((every,), {"region_num": 2}),
        "MMOE": ((every, 2), experts),
        "PLE": ((every,), {"num_levels": 1, **experts}),
        "PNN": ((every,), {"use_outter": True, **small}),
        "SharedBottom": ((every, (6,), (6,)), {}),
        "xDeepFM": ((every, every), {"cin_layer_size": (4, 2), **small}),
    }.get(name, ((every, every), small))
    return redrawn(getattr(models, name)(*arguments, **options))


def deepctr_batch(model, rows):
    """One matrix of floats holds the ids too."""
    seen, lengths = history(rows)
    columns = {"price": torch.randn(rows, 2), "hist_item": seen, "seq_length": lengths}
    parts = (columns.get(name, torch.randint(IDS, (rows, 1))) for name in model.feature_index)
    return {"X": torch.cat([part.float() for part in parts], 1)}


@MODES
@pytest.mark.parametrize("name", [x for x, kind in vars(models).items() if isinstance(kind, type)])
def test_deepctr(client, name, whole):
    model = deepctr_model(name)
    if name == "DIEN" and whole:
        with pytest.raises(
            ValueError, match=r"interest_extractor \(InterestExtractor\) at .*dien.py"
        ):
            from_torch(model, deepctr_batch(model, 9), whole=True)
        return
    draw = partial(deepctr_batch, model)
    assert_library_converts(client, model, lambda batch: model(**batch), draw, whole)


@MODES
def test_a_model_that_branches_on_its_data_is_refused(whole):
    with pytest.raises(ValueError, match=r"DIEN at .*dien.py:\d+: which code runs there depends"):
        from_torch(rechub_model("DIEN"), rechub_batch(9), whole=whole)


KEYS = ["user", "item", "tags"]


def bags(is_weighted=False):
    def table(name, keys, pooling):
        return torchrec.EmbeddingBagConfig(IDS, WIDTH, name, feature_names=keys, pooling=pooling)

    kinds = torchrec.PoolingType
    tables = [table("users", KEYS[:1], kinds.SUM if is_weighted else kinds.MEAN)]
    return torchrec.EmbeddingBagCollection(
        [*tables, table("things", KEYS[1:], kinds.SUM)], is_weighted
    )


def torchrec_batch(rows, is_weighted=False):
    lengths = torch.randint(4, (len(KEYS) * rows,), dtype=torch.int32)
    values = torch.randint(IDS, (int(lengths.sum()),))
    weights = torch.rand(len(values)) if is_weighted else None
    return {
        "dense_features": torch.randn(rows, 3),
        "sparse_features": torchrec.KeyedJaggedTensor(KEYS, values, weights, lengths),
    }


@MODES
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("kind", [DLRM, DLRM_DCN])
def test_torchrec(client, kind, is_weighted, whole):
    crossing = (2, 3) if kind is DLRM_DCN else ()
    model = redrawn(kind(bags(is_weighted), 3, [6, WIDTH], [6, 1], *crossing))
    bundle = assert_converts(
        client, model, lambda n: torchrec_batch(n, is_weighted), whole, call=lambda x: model(**x)
    )
    fields = ["values", "lengths", "weights"][: 2 + is_weighted]
    parts = {f"sparse_features.{key}.{field}" for key in KEYS for field in fields}
    assert bundle.pipeline.inputs.keys() == {"dense_features", *parts}
    assert len(bundle.maps) == 2 and steps_of(bundle).count("onnx") == 1 + whole


@MODES
def test_torchrec_with_context(client, whole):
    def repeat_context(batch, rows):
        bag, others = torch.randint(IDS, (3,)), batch["sparse_features"].split([1, 2])[1]
        lengths = torch.full([rows], len(bag), dtype=torch.int32)
        user = torchrec.KeyedJaggedTensor(KEYS[:1], bag.repeat(rows), lengths=lengths)
        once = {"sparse_features.user.values": bag, "sparse_features.user.lengths": lengths[:1]}
        every = torchrec.KeyedJaggedTensor.concat([user, others])
        return batch | {"sparse_features": every}, batch | {"sparse_features": others} | once

    model = redrawn(DLRM(bags(), 3, [6, WIDTH], [6, 1]))
    context = ["sparse_features.user"]
    assert_ranks(
        client, model, lambda x: model(**x), torchrec_batch, context, repeat_context, whole
    )


def test_lengths_that_do_not_add_up_fail_the_call(client):
    model = DLRM(bags(), 3, [WIDTH], [2, 1])
    client.publish("model", from_torch(model, torchrec_batch(9), whole=True))
    batch = {"dense_features": torch.zeros(2, 3)}
    for key in KEYS:
        batch |= {f"sparse_features.{key}.values": [1, 2], f"sparse_features.{key}.lengths": [2, 0]}
    assert client.run_pipeline("model", batch).outputs["output"].shape == (2, 1)
    with pytest.raises(ValueError, match="row_splits"):
        client.run_pipeline("model", batch | {"sparse_features.tags.lengths": [1, 0]})
    with pytest.raises(ValueError, match="is given twice"):
        client.run_pipeline("model", batch | torchrec_batch(2))
