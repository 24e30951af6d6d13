"""Encoded rows and the newer pooling options, as the client passes them."""

import ml_dtypes
import numpy as np
import pytest
import tensorops
from harness import assert_same
from tensorops import MapSpec, TensorSpec

IDS = np.array([10, 20, 30])
# Every encoding holds these exactly.
ROWS = np.float32([[0, 255, 17, 34], [-255, 0, -17, -34], [3, 3, 3, 3]])
SPEC = MapSpec(TensorSpec(np.int64), TensorSpec(np.float32, [4]))


@pytest.mark.parametrize(
    ("encoding", "row_bytes"), [("half", 8), ("bfloat16", 8), ("int8", 12), ("int4", 6)]
)
def test_encoded_rows_move_unchanged(client, encoding, row_bytes):
    info = client.load_map("m", IDS, ROWS.astype(float), encoding=encoding)
    assert (info.spec, info.options.encoding) == (SPEC, encoding)
    keys, rows = client.open_map("m").export(encoded=True)
    assert (rows.dtype, rows.shape) == (np.uint8, (3, row_bytes))

    assert client.load_map("copy", keys, rows, encoding=encoding, encoded=True).spec == SPEC
    copy = client.open_map("copy")
    assert_same(copy.batch_lookup(IDS).values, ROWS)
    copy.load(keys[:1], rows[:1], encoded=True)
    assert_same(next(iter(copy.export_batches(encoded=True))).values, rows[:1])


@pytest.mark.parametrize(("encoding", "dtype"), [("half", "f2"), ("bfloat16", ml_dtypes.bfloat16)])
@pytest.mark.parametrize("encoded", [False, True])
def test_narrow_floats_are_their_own_encoding(blocking, encoding, dtype, encoded):
    blocking.load_map("m", IDS, ROWS.astype(dtype), encoding=encoding, encoded=encoded)
    assert_same(blocking.open_map("m").batch_lookup(IDS).values, ROWS)


def test_a_replacement_keeps_the_encoding_unless_told(client):
    assert client.empty_tensor_map("m", SPEC, encoding="int8").options.encoding == "int8"
    assert client.load_map("m", IDS, ROWS, replace=True).options.encoding == "int8"
    assert client.open_map("m").load(IDS, ROWS, encoding="none").options == tensorops.MapOptions()
    with pytest.raises(TypeError, match="'m' has none"):
        client.open_map("m").export(encoded=True)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (ROWS, {"encoding": "float16"}, "needs to be one of .'half'"),
        (np.zeros((3, 12), np.uint8), {"encoding": "int8"}, "give encoded=True"),
        (np.zeros((3, 12), np.uint8), {"encoded": True}, "need their encoding"),
        (np.zeros((3, 8), np.uint8), {"encoding": "int8", "encoded": True}, "needs int8 rows"),
        (ROWS, {"encoding": "int8", "encoded": True}, "need to be uint8"),
    ],
)
def test_floats_and_encoded_rows_are_not_mistaken_for_each_other(
    blocking, values, options, message
):
    with pytest.raises((TypeError, ValueError), match=message):
        blocking.load_map("m", IDS, values, **options)


A, B, C = ROWS


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"combiner": "sum", "offsets": [0, 1, 3]}, [A, B + C, 0 * A]),
        (
            {"combiner": "max", "offsets": np.int32([0, 3]), "include_last_offset": True},
            [ROWS.max(0)],
        ),
        (
            {"combiner": "sqrtn", "row_splits": [0, 2, 3], "weights": [3, 4, 1]},
            [(3 * A + 4 * B) / 5, C],
        ),
        ({"combiner": "sum", "weights": np.array([1.0, 2, 0]), "arithmetic": "pytorch"}, A + 2 * B),
    ],
)
def test_the_client_and_a_step_pool_alike(client, options, expected):
    client.load_map("m", IDS, ROWS)
    assert_same(client.open_map("m").batch_lookup(IDS, **options).values, np.float32(expected))

    p, inputs = tensorops.Pipeline(), {"keys": IDS}
    bound = {"keys": p.input("keys", np.int64, [-1])}
    for name, dtype in {"offsets": np.int64, "weights": np.float32}.items():
        if name in options:
            bound[name], inputs[name] = p.input(name, dtype, [-1]), options[name]
    p.output("y", p.open_map("m").batch_lookup(**options | bound).values)
    assert_same(client.run_pipeline(p, inputs).outputs["y"], np.float32(expected))


def test_each_key_has_its_own_default(client):
    client.load_map("m", ["a"], [1])
    result = client.open_map("m").batch_lookup(["x", "a", "y"], default_value=[7, 8, 9])
    assert result.values.tolist() == [7, 1, 9]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offsets": [0], "row_splits": [0, 3]}, "give one of them"),
        ({"include_last_offset": True}, "needs offsets"),
        ({"arithmetic": "torch"}, r"one of \['tensorflow', 'pytorch'\]"),
    ],
)
def test_a_wrong_pooling_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        tensorops.Pipeline().open_map("m").batch_lookup(IDS, combiner="sum", **options)
