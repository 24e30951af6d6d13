"""Import and export."""

import threading

import grpc
import numpy as np
import pytest
import tensorops
from harness import assert_same, real_server, scripted_server, wait_until
from tensorops import MapSpec, TensorSpec, _contract
from tensorops._messages import _wire

SPEC = MapSpec(TensorSpec(np.int64), TensorSpec(np.float32, [64]))
KEYS = np.arange(40_000) + 2**62
VALUES = np.random.default_rng(3).normal(size=(len(KEYS), 64)).astype(np.float32)
INFO = {"name": "m", "size": 2}


@pytest.fixture(scope="module")
def small_messages():
    with real_server("--max-message-bytes", "4MiB") as address:
        yield address


def assert_holds(table, keys, values):
    exported = table.export()
    order = np.argsort(exported.keys)
    assert_same(exported.keys[order], keys)
    assert_same(exported.values[order], values)


@pytest.mark.parametrize("batch", [(-1,), (1, 2, -1)])
def test_a_table_larger_than_a_message_loads_and_exports(connect, small_messages, batch):
    client = connect(small_messages)
    keys, values = KEYS.reshape(batch), VALUES.reshape(*batch, 64)
    info = client.load_map("big", keys, values, spec=SPEC, replace=True)
    assert info.size == len(KEYS)
    assert_holds(client.open_map("big"), KEYS, VALUES)
    assert len(list(client.open_map("big").export_batches())) > 1


def test_strings_of_uneven_length_are_cut_by_their_bytes(connect, small_messages):
    client = connect(small_messages)
    keys = np.array([b"%05d\0" % i for i in range(1000)], object)
    values = np.array([b"x" * (400_000 if i < 20 else 1) for i in range(1000)], object)
    client.load_map("text", keys, values, replace=True)
    assert_holds(client.open_map("text"), keys, values)


def test_a_memory_mapped_table_loads_with_its_spec_inferred(blocking, tmp_path):
    np.save(tmp_path / "values.npy", VALUES)
    values = np.load(tmp_path / "values.npy", mmap_mode="r")
    assert blocking.load_map("m", KEYS, values).spec == SPEC
    assert_holds(blocking.open_map("m"), KEYS, VALUES)


def test_an_import_is_unseen_until_its_block_ends(client):
    with client.import_map("m", SPEC) as stream:
        stream.write(KEYS[:10], VALUES[:10])
        stream.write([], [])
        stream.write(KEYS[0], VALUES[0])
        assert client.list_maps() == []
    assert stream.info.size == 10
    with pytest.raises(ValueError, match="inside its `with` block"):
        stream.write(KEYS, VALUES)


def test_an_import_that_raises_changes_nothing_and_leaves_no_thread(client):
    before = client.load_map("m", KEYS[:3], VALUES[:3])
    with pytest.raises(ZeroDivisionError), client.import_map("m", SPEC, replace=True) as stream:
        stream.write(KEYS, VALUES)
        raise ZeroDivisionError
    assert client.get_map("m") == before
    wait_until(lambda: not any("request_iterator" in t.name for t in threading.enumerate()))


def test_a_refusal_in_mid_upload_keeps_its_status(client):
    client.empty_tensor_map("m", SPEC)
    for _ in range(100):
        with pytest.raises(tensorops.MapExistsError):
            client.load_map("m", KEYS, VALUES)


def test_a_replacement_checks_the_id_and_the_spec(client):
    first = client.load_map("m", KEYS[:3], VALUES[:3])
    table = client.open_map("m")
    assert table.load(KEYS[:5], VALUES[:5], expected_map_id=first.map_id).size == 5
    with pytest.raises(tensorops.MapIdMismatchError):
        table.load(KEYS[:7], VALUES[:7], expected_map_id=first.map_id)
    with pytest.raises(tensorops.InvalidArgumentError, match="values"):
        table.load(KEYS[:7], VALUES[:6])
    with pytest.raises(ValueError, match="at least one row"):
        client.load_map("m", [], [], replace=True)
    with pytest.raises(tensorops.Error) as raised:
        client.load_map("m", [1], [1], replace=True)
    assert raised.value.reason == "SPEC_CHANGE"
    assert_holds(table, KEYS[:5], VALUES[:5])
    assert client.load_map("m", [1], [1], replace=True, allow_spec_change=True).size == 1


def test_an_untyped_export_loads_back(client):
    with client.import_map("m", None) as stream:
        stream.write("a", [1, 2])
        stream.write([1.5, 2.5], "b")
    source = client.open_map("m")
    with client.import_map("copy", None) as stream:
        for entry in source.export_batches():
            stream.write(*entry)
    copy = client.open_map("copy")
    assert (copy.get("a").tolist(), copy.get([1.5, 2.5]), stream.info.size) == ([1, 2], b"b", 2)
    with pytest.raises(TypeError, match="export_batches"):
        source.export()


def test_abandoned_exports_give_up_their_place():
    with real_server("--max-bulk-calls", "1") as address, tensorops.Client(address) as client:
        client.load_map("m", KEYS, VALUES)
        table = client.open_map("m")
        for _ in range(5):
            key, value = next(iter(table.items()))
            assert_same(value, VALUES[key - KEYS[0]])


def scripted_export(export):
    reply = _wire.encode(_contract.GET_MAP.response_type, {"info": INFO})
    return scripted_server(
        GetMap=grpc.unary_unary_rpc_method_handler(lambda *_: reply),
        ExportMap=grpc.unary_stream_rpc_method_handler(export),
    )


def export_part(**fields):
    return _wire.encode(_contract.EXPORT_MAP.response_type, fields)


def hang(context):
    ended = threading.Event()
    if context.add_callback(ended.set):
        ended.wait()


@pytest.mark.parametrize("count", [1, 3])
def test_an_export_with_the_wrong_number_of_entries_is_an_error(connect, count):
    def export(request, context):
        yield export_part(info=INFO)
        yield from [export_part(entries={"keys": KEYS[:1], "values": KEYS[:1]})] * count

    with scripted_export(export) as address, pytest.raises(tensorops.Error) as raised:
        list(connect(address).open_map("m").export_batches())
    assert raised.value.code == grpc.StatusCode.DATA_LOSS


@pytest.mark.parametrize(("opens", "attempts"), [(False, 4), (True, 1)])
def test_an_export_is_repeated_only_while_it_opens(connect, opens, attempts):
    requests = []

    def export(request, context):
        requests.append(request)
        if opens:
            yield export_part(info=INFO)
        context.abort(grpc.StatusCode.UNAVAILABLE, "as scripted")

    with scripted_export(export) as address, pytest.raises(tensorops.UnavailableError):
        list(connect(address).open_map("m").export_batches())
    assert len(requests) == attempts


def test_a_stalled_export_times_out(connect):
    def export(request, context):
        yield export_part(info=INFO)
        hang(context)

    with scripted_export(export) as address:
        table = connect(address).open_map("m").with_timeout(0.2)
        with pytest.raises(tensorops.DeadlineExceededError, match=r"progress for (0\.2 s|200ms)"):
            list(table.export_batches())


@pytest.mark.parametrize("rows", [1, len(KEYS)], ids=["at the commit", "at a write"])
def test_a_stalled_import_times_out(connect, rows):
    handler = grpc.stream_unary_rpc_method_handler(lambda _, context: hang(context))
    with (
        scripted_server(ImportMap=handler) as address,
        pytest.raises(TimeoutError, match="progress"),
    ):
        connect(address, timeout=0.2).load_map("m", KEYS[:rows], VALUES[:rows])
