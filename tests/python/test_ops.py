import numpy as np
import pytest
import tensorops
from harness import assert_same
from ml_dtypes import bfloat16


def test_bucketize_gives_the_documented_example(client):
    output = client.bucketize([[-5, 10000], [150, 10], [5, 100]], [0, 10, 100])
    assert_same(output, np.int32([[0, 3], [3, 2], [1, 3]]))


def test_python_floats_are_float32_as_in_tensorflow(blocking):
    assert blocking.bucketize([0.1], [0.1]).tolist() == [1]
    assert blocking.bucketize(np.float64([0.1]), [0.1]).tolist() == [0]


def test_python_ints_are_not_rounded_through_a_double(blocking):
    assert blocking.bucketize([2**60 + 2**36 + 1], [2**60 + 2**37]).tolist() == [1]


def test_requests_and_replies_beyond_grpcs_default_limit_need_no_option(client):
    values = np.random.default_rng(1).normal(size=2**21).astype(np.float32)
    boundaries = np.quantile(values, np.linspace(0, 1, 100))
    expected = np.searchsorted(boundaries.astype(np.float32), values, side="right")
    assert_same(client.bucketize(values, boundaries), expected.astype(np.int32))


def test_each_column_has_its_own_boundaries(client):
    output = client.bucketize_columns([[5, 5, 5], [50, 0, 1]], [[0, 10], np.arange(7), []])
    assert output.tolist() == [[1, 6, 0], [2, 1, 0]]


@pytest.mark.parametrize("boundaries", [5, [[1, 2]], np.array(["1"]), np.complex64([1])])
def test_boundaries_must_be_a_vector_of_numbers(blocking, boundaries):
    with pytest.raises((TypeError, ValueError), match="boundaries"):
        blocking.bucketize([1.0], boundaries)


def test_columns_without_boundaries_are_refused(blocking):
    with pytest.raises(ValueError, match="a list for each column"):
        blocking.bucketize_columns([[1.0, 2.0]], [])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seed": [1, 2]}, [0, 3, 8, 1, 5, 4, 9, 7, 6, 2]),
        ({"seed": np.int32([1, 2]), "alg": "threefry"}, [7, 1, 5, 9, 0, 2, 3, 8, 6, 4]),
        ({"key": 1, "counter": (2, 3)}, [4, 7, 1, 8, 9, 6, 5, 2, 3, 0]),
    ],
)
def test_shuffle_gives_the_known_orders(client, options, expected):
    assert client.stateless_shuffle(range(10), **options).tolist() == expected


def test_the_permutation_describes_the_shuffle(client):
    rows = np.arange(60.0).reshape(20, 3)
    output, order = client.stateless_shuffle_with_permutation(rows, key=2**64 - 1, counter=[0, 0])
    assert order.tolist() != sorted(order.tolist()) == list(range(20))
    assert_same(output, rows[order])


def test_bad_shuffle_options_name_themselves(blocking):
    with pytest.raises(ValueError, match="alg is 'mt'"):
        blocking.stateless_shuffle([1], seed=[1, 2], alg="mt")
    with pytest.raises(TypeError, match=r"seed: 1\.5 is float"):
        blocking.stateless_shuffle([1], seed=[1.5, 2])
    with pytest.raises(ValueError, match="key: -1 is outside uint64"):
        blocking.stateless_shuffle([1], key=np.int64([-1]), counter=[0, 0])
    with pytest.raises(tensorops.InvalidArgumentError, match="seed"):
        blocking.stateless_shuffle([1], seed=[1, 2, 3])


def test_split_undoes_merge_across_cores(client):
    integers, floats = np.uint32([1, 2, 3, 4]), np.array([0.5, 0.75], bfloat16)
    mask = np.int64([[0, 2], [1, 2], [0, 2]])
    parts = client.merge_dedup_data(integers, floats, mask, spmd_cores=2)
    assert [part.tolist() for part in parts] == [[1], [0.5], [2], [3], [0.75], [4]]
    vectors = client.split_dedup_data(parts, mask, spmd_cores=2)
    assert_same(vectors.integer_tensor, integers)
    assert_same(vectors.float_tensor, floats)


def test_the_mask_gives_python_lists_their_kinds(blocking):
    vectors = blocking.split_dedup_data([[], [1]], [[0, 0], [1, 1]], integer_type=np.uint32)
    assert_same(vectors.integer_tensor, np.uint32([]))
    assert_same(vectors.float_tensor, np.float32([1]))
    assert blocking.merge_dedup_data([], [], []) == []


def test_any_op_runs_by_its_name(client):
    shuffled = client.op("stateless_shuffle", value=range(4), seed=[1, 2], alg="threefry", key=None)
    assert list(shuffled) == ["output"]
    assert_same(shuffled["output"], client.stateless_shuffle(range(4), seed=[1, 2], alg="threefry"))

    sharding = {"spmd_sharding": {"enabled": np.True_, "num_cores_per_replica": np.int8(2)}}
    dedup = {"tuple_mask": np.int32([[0, 2]]), "config": sharding}
    parts = client.op("merge_dedup_data", integer_tensor=[7, 8], float_tensor=[], **dedup)["output"]
    assert [part.tolist() for part in parts] == [[7], [8]]
    vectors = client.op("split_dedup_data", input=parts, float_type=bfloat16, **dedup)
    assert_same(vectors["float_tensor"], np.array([], bfloat16))

    info = client.load_map("m", [1, 2], [1.0, 10.0])
    pooled = client.op("batch_lookup", map_name="m", keys=[[1, 2]], combiner="sum")
    assert (pooled["values"].tolist(), pooled["map_id"]) == ([11], info.map_id)


@pytest.mark.parametrize(
    ("op", "fields", "error", "text"),
    [
        ("bucket", {}, ValueError, "no op 'bucket'; there are bucketize, "),
        ("bucketize", {"inputs": 1}, TypeError, "no field 'inputs'; there are input, "),
        ("merge_dedup_data", {"config": 2}, TypeError, "config is int, but needs to be a dict"),
        ("merge_dedup_data", {"config": {"cores": 2}}, TypeError, "no field 'config.cores'"),
        ("stateless_shuffle", {"return_permutation": 2}, TypeError, "return_permutation: 2 is"),
        ("stateless_shuffle", {"return_permutation": [True]}, ValueError, "one number"),
    ],
)
def test_a_mistake_in_an_op_is_named(blocking, op, fields, error, text):
    for ops in (blocking, tensorops.Pipeline()):
        with pytest.raises(error, match=text):
            ops.op(op, **fields)


def test_the_server_describes_itself(client):
    info = client.get_server_info()
    assert (info.store, info.device, info.max_message_bytes) == ("memory", "cpu", 256 * 2**20)
    assert client.is_serving() is True
