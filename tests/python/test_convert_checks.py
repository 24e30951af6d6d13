"""What the converters check, with NumPy in the place of a framework."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorops
from tensorops._pipelines._bundle import Table
from tensorops.convert import _plan, _probes
from tensorops.convert._verify import Split, row_taker, verify

TABLE = Table(np.arange(5, dtype=np.float32)[:, None])


def source(dtype, shape=(-1, 2)):
    return _plan.Served("input", np.dtype(dtype), shape, label="x")


def bucketize(x, boundaries):
    return _plan.step("bucketize", np.int32, x.shape, input=x, boundaries=np.float32(boundaries))


def values(*outputs, column=None):
    return {probe.value for probe in _probes.choose(outputs) if probe.column == column}


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64])
def test_probes_lie_on_both_sides_of_each_boundary(seed, dtype):
    boundaries = np.sort(np.random.default_rng(seed).normal(0, 50, 6).astype(np.float32))
    chosen = np.array([*values(bucketize(_plan.cast(source(dtype), np.float32), boundaries))])
    assert (chosen.astype(dtype) == chosen).all()
    for boundary in boundaries:
        below, above = chosen[chosen < boundary].max(), chosen[chosen >= boundary].min()
        if dtype == np.int64:
            assert above - below == 1
        else:
            narrowest = np.float16 if dtype == np.float16 else np.float32
            assert np.nextafter(narrowest(below), narrowest(np.inf)) == above


def test_a_boundary_is_traced_through_scaling():
    x = source(np.float32)
    constants = {"scale": np.float32([2, 4]), "offset": np.float32([1])}
    buckets = bucketize(_plan.step("rescale", np.float32, x.shape, input=x, **constants), [9])
    assert 4 in values(buckets, column=0) and 2 in values(buckets, column=1)


def test_unknown_tokens_are_tried_only_where_they_have_an_index():
    vocabulary = Table(np.array([0, 1, 2]), np.array([b"<pad>", b"a", b"b"], object))
    known = {b"<pad>", b"b"}
    assert values(_plan.lookup(vocabulary, source(object))) == known
    chosen = values(_plan.lookup(vocabulary, source(object), default_value=np.array(3)))
    assert known < chosen and len(chosen - known - {b"", b"a"}) == 1


def test_no_probe_puts_an_id_outside_a_table():
    x = source(np.int64)
    ids, numbers = _plan.column(x, 0), _plan.column(x, 1)
    outputs = _plan.lookup(TABLE, ids), bucketize(ids, [-3, 2, 9]), bucketize(numbers, [-3])
    assert values(*outputs, column=0) == {0, 1, 2, 3, 4}
    assert values(*outputs, column=1) == {-4, -3, -2}


def test_padding_fills_a_row_and_the_end_of_another():
    batch = {"x": np.full((3, 4), 1)}
    bags = _plan.lookup(TABLE, source(np.int64, (-1, 4)), combiner="sum", skip_key=np.array(3))
    for probe in _probes.choose([bags])[:2]:
        probe.write(batch)
    assert batch["x"].tolist() == [[3, 3, 3, 3], [1, 1, 3, 3], [1, 1, 1, 1]]


def convert(*, is_resizable, side="right", head=lambda x: x, refused=None):
    """The server puts a boundary in the bucket above it, as `side="right"` does."""
    boundaries, examples = np.float32([1, 2, 3]), {"x": np.float32([0.5, 1.5])}

    def features(batch):
        if refused in batch["x"]:
            raise IndexError(refused)
        return {"y": np.searchsorted(boundaries, batch["x"], side).astype(np.int32)}

    plan = _plan.Plan()
    buckets = bucketize(plan.input("x", (-1,), examples["x"]), boundaries)
    plan.output("y", buckets, features(examples)["y"])
    bundle = plan.bundle(head=None)
    resize = row_taker(examples) if is_resizable else None
    split = Split(lambda x: [features(x)["y"]], features, lambda x: [head(x["y"])], resize)
    verify(plan, bundle, split)
    return bundle


@pytest.mark.parametrize("is_resizable", [False, True])
def test_probes_find_what_the_examples_miss(blocking, is_resizable):
    with pytest.raises(ValueError, match="results for rows with padding"):
        convert(is_resizable=is_resizable, head=lambda y: y.clip(max=2))
    with pytest.raises(tensorops.Error, match=r'checks\[[1-9]\d*\]: output "y"'):
        blocking.publish("probed", convert(is_resizable=is_resizable, side="left"))

    bundle = convert(is_resizable=is_resizable, refused=2)
    tried = {x for check in bundle._checks for x in check.inputs["x"].tolist()}
    assert {1, 3, float(np.nextafter(np.float32(2), np.float32(3)))} < tried and 2 not in tried
    blocking.publish("probed", bundle)
    blocking.delete_pipeline("probed", all_versions=True)


KERAS = "__version__ = {!r}\nclass config:\n    backend = lambda: {!r}"


@pytest.mark.parametrize(
    ("framework", "text", "message"),
    [
        ("keras", KERAS.format("3.6.0", "tensorflow"), "needs Keras 3.7 or later, not 3.6.0"),
        ("keras", KERAS.format("2.15.0", "tensorflow"), "needs Keras 3.7 or later, not 2.15.0"),
        ("keras", KERAS.format("3.10.0", "torch"), "set KERAS_BACKEND=tensorflow"),
        ("keras", "import absent_backend", "needs the packages keras and tensorflow: No module"),
        ("torch", "import absent_library", "needs the package torch: No module"),
    ],
)
def test_a_framework_that_cannot_serve_is_named(framework, text, message, tmp_path):
    (tmp_path / f"{framework}.py").write_text(text)
    program = f"import tensorops; tensorops.convert.from_{framework}(None, {{}})"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-c", program]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert message in result.stderr.splitlines()[-1]
