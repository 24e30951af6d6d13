from collections.abc import MutableMapping
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import tensorops
from harness import assert_same, real_server
from ml_dtypes import bfloat16
from tensorops import MapSpec, SwapPair, TensorSpec

SPEC = MapSpec(TensorSpec(np.int64), TensorSpec(np.float32, [2]))


def load_items(client, name="items"):
    client.load_map(name, [1, 2, 3], [[1, 1], [2, 2], [3, 3]], spec=SPEC)
    return client.open_map(name)


def test_a_map_does_what_a_dict_does(blocking):
    blocking.empty_tensor_map("counts", MapSpec(TensorSpec(str), TensorSpec(np.uint64)))
    counts, model = blocking.open_map("counts"), {}
    assert isinstance(counts, MutableMapping)
    steps = [
        bool,
        lambda m: m.update({b"a": 1, b"a\0": 2**64 - 1, b"": 3}),
        lambda m: (m[b"a\0"], m.get(b"a"), m.get(b"z"), m.get(b"z", 9)),
        lambda m: (b"a" in m, b"a\0\0" in m, len(m)),
        lambda m: (m.setdefault(b"a", 5), m.setdefault(b"b", 5)),
        lambda m: (m.pop(b""), m.pop(b"", None)),
        lambda m: m.__delitem__(b"b"),
        lambda m: (sorted(m), sorted(m.values()), sorted(m.items()), m.keys() & {b"a", b"z"}),
        lambda m: m.clear(),
    ]
    for step in steps:
        assert step(counts) == step(model)
        assert counts == model


def test_an_absent_key_is_a_key_error_and_an_absent_map_is_not(blocking):
    items = load_items(blocking)
    with pytest.raises(KeyError, match=r"^key is .*99"):
        items[99]
    with pytest.raises(KeyError):
        del items[99]
    blocking.delete_map("items")
    for call in (lambda: items.get(1), items.clear, lambda: blocking.open_map("items")):
        with pytest.raises(tensorops.MapAbsentError, match="items"):
            call()


def test_an_untyped_maps_keys_can_be_used_again(blocking):
    blocking.empty_tensor_map("any")
    table = blocking.open_map("any")
    for value, key in enumerate([np.int32(7), 7, [7], "7", np.float64(7)]):
        table[key] = value
    assert table.spec is None
    assert sorted(table[key] for key in table) == [0, 1, 2, 3, 4]
    with pytest.raises(tensorops.Error) as raised:
        table.batch_lookup([7])
    assert raised.value.reason == "MAP_UNTYPED"


def test_iteration_works_when_the_keys_exceed_one_reply():
    with real_server("--max-message-bytes", "4MiB") as address, tensorops.Client(address) as client:
        keys = np.arange(5000 * 128).reshape(5000, 128)
        client.load_map("wide", keys, np.zeros(5000, bool))
        wide = client.open_map("wide")
        with pytest.raises(tensorops.ResourceExhaustedError) as raised:
            wide.stack_keys()
        assert raised.value.reason == "TOO_LARGE"
        assert sorted(key[0] for key in wide) == keys[:, 0].tolist()


def test_batch_lookup_keeps_order_and_reports_misses(client):
    items = load_items(client)
    result = items.batch_lookup([3, 1, 3, 99, 2], default_value=0)
    assert_same(result.values, np.float32([[3, 3], [1, 1], [3, 3], [0, 0], [2, 2]]))
    assert_same(result.found, np.array([True, True, True, False, True]))
    assert result.map_id == items.info().map_id
    assert items.batch_lookup(np.int32([[1], [2]])).values.shape == (2, 1, 2)
    assert items.batch_lookup([]).values.shape == (0, 2)
    with pytest.raises(tensorops.KeyAbsentError, match="99"):
        items.batch_lookup([1, 99])


def test_batches_are_inserted_and_erased(client):
    items = load_items(client)
    items.batch_insert([2**53, 2**53 + 1], [[4, 4], [5, 5]])
    items.batch_insert([], [])
    assert items.batch_erase([1, 2, 99, 2**53]) == 3
    assert sorted(items.stack_keys().tolist()) == [3, 2**53 + 1]


def test_python_values_take_the_specs_dtypes_only_if_they_fit(blocking):
    blocking.empty_tensor_map("small", MapSpec(TensorSpec(np.uint8), TensorSpec(bfloat16)))
    small = blocking.open_map("small")
    small[255] = 1.5
    assert_same(small[255], bfloat16(1.5))
    with pytest.raises(ValueError, match="256 is outside uint8"):
        small[256] = 1
    with pytest.raises(TypeError, match=r"1\.0 is float, but uint8 is needed"):
        small[1.0] = 1
    with pytest.raises(TypeError, match="'2' is str, but bfloat16 is needed"):
        small[1] = "2"
    with pytest.raises(tensorops.InvalidArgumentError, match="value"):
        small[1] = np.float64([1])
    assert len(small) == 1


def test_maps_are_created_described_copied_and_deleted(client):
    created = client.empty_tensor_map("b", SPEC)
    assert (created.name, created.spec, created.size) == ("b", SPEC, 0)
    assert abs(datetime.now(UTC) - created.create_time) < timedelta(hours=1)
    with pytest.raises(tensorops.MapExistsError):
        client.empty_tensor_map("b")
    copy = client.copy_map("b", "a")
    assert client.list_maps() == [copy, client.get_map("b")]
    with pytest.raises(tensorops.MapIdMismatchError):
        client.delete_map("b", expected_map_id=copy.map_id)
    client.delete_map("b", expected_map_id=created.map_id)
    assert client.list_maps() == [copy]


def test_a_handle_follows_its_name_through_a_swap(client):
    live = load_items(client, "live")
    staged = client.load_map("next", [1], [[9.0, 9.0]])
    guarded = [SwapPair("next", "live", staged.map_id)]
    client.swap_maps(guarded)
    with pytest.raises(tensorops.MapIdMismatchError):
        client.swap_maps(guarded)
    assert live.batch_lookup([1]).values.tolist() == [[9, 9]]
    client.swap_maps([("next", "live")])
    assert live.batch_lookup([1]).values.tolist() == [[1, 1]]
    with pytest.raises(TypeError, match="list of pairs"):
        client.swap_maps(("v1", "v2"))
