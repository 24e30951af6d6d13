"""What the tests of from_torch share: a model made of functions, and a judge for both modes."""

import io

import numpy as np
import torch
from harness import assert_same
from tensorops.convert import from_torch
from torch import nn
from torch.utils import _pytree as pytree


class Model(nn.Module):
    """Gives each function the model itself, and the batch."""

    def __init__(self, *functions, **parts):
        super().__init__()
        self.functions = functions
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, batch):
        return [function(self, batch) for function in self.functions]


def saved_and_loaded(head):
    torch.save(head, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_converts(
    client, model, draw, whole, *, call=None, source=None, examples=9, sizes=(1, 7, 300)
):
    """Serves unseen batches of these sizes. `draw` makes a batch of a size."""
    torch.manual_seed(1)
    bundle = from_torch(source or model, draw(examples), whole=whole)
    version = client.publish("model", bundle)
    head = None if whole else saved_and_loaded(bundle.head)
    for rows in sizes:
        batch = draw(rows)
        served = client.run_pipeline("model", batch, version=version).outputs
        model.eval()
        with torch.no_grad():
            expected = pytree.tree_leaves(call(batch) if call else model(batch))
            results = pytree.tree_leaves(head(served)) if head else None
        if whole:
            for name, theirs in zip(sorted(served), expected, strict=True):
                ours, theirs = served[name], np.atleast_1d(theirs.numpy())
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
                if ours.dtype.kind == "f":
                    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
                else:
                    assert_same(ours, theirs)
        else:
            for ours, theirs in zip(results, expected, strict=True):
                assert_same(ours.numpy(), theirs.numpy())
    return bundle


def steps_of(bundle):
    """The op of each step."""
    return [step.WhichOneof("op") for step in bundle.pipeline._message.steps]
