"""The client's own framing, against protobuf's."""

import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorops
from harness import assert_same
from tensorops import _contract
from tensorops._dtypes import NUMBER_OF_DTYPE
from tensorops._messages import _reply, _wire

RESPONSE = _contract.BATCH_LOOKUP.response_type
RUN = _contract.RUN_PIPELINE
VALUES = np.arange(300, dtype=np.float32).reshape(100, 3)
FIELDS = {"values": VALUES, "found": np.array([b"a", b""], object), "map_id": 2**64 - 1}


def test_protobuf_reads_what_we_write_and_we_read_what_it_writes():
    message = _contract.message_class(RESPONSE).FromString(_wire.encode(RESPONSE, FIELDS))
    assert message.values.tensor_content == VALUES.tobytes()
    assert [dim.size for dim in message.values.tensor_shape.dim] == [100, 3]

    unknown_fields = b"\x78\x01" + b"\x7d1234" + b"\x7912345678" + b"\x7a\x02ab"
    reply = _reply.decode(RESPONSE, unknown_fields + message.SerializeToString())
    assert_same(reply.tensor("values"), VALUES)
    assert_same(reply.tensor("found"), FIELDS["found"])
    assert reply.plain.map_id == FIELDS["map_id"]


def test_a_reply_that_is_cut_short_is_an_error():
    data = _wire.encode(RESPONSE, {"values": VALUES})
    for length in range(len(data)):
        with pytest.raises(tensorops.Error, match="malformed"):
            _reply.decode(RESPONSE, data[:length]).tensor("values")


def test_damaged_replies_raise_nothing_but_our_error():
    choices = random.Random(4)
    intact = _wire.encode(RESPONSE, FIELDS | {"values": VALUES[:1]})
    refused = 0
    for _ in range(5000):
        data = bytearray(intact)
        for _ in range(choices.randint(1, 3)):
            data[choices.randrange(len(data))] = choices.randrange(256)
        try:
            _reply.decode(RESPONSE, bytes(data))
        except tensorops.Error:
            refused += 1
    assert 0 < refused < 5000


def test_a_map_of_tensors_agrees_with_protobuf_both_ways():
    response = _contract.RUN_PIPELINE.response_type
    # Names of each length put the content at each alignment.
    outputs = {"é" * 100: FIELDS["found"], "": VALUES[:0]} | {"x" * n: VALUES for n in range(1, 5)}
    ours = _wire.encode(response, {"outputs": outputs, "map_ids": {"m": 7}})
    message = _contract.message_class(response).FromString(ours)
    assert message.outputs["xx"].tensor_content == VALUES.tobytes()
    for data in (ours, message.SerializeToString()):
        reply = _reply.decode(response, data)
        assert reply.plain.map_ids == {"m": 7}
        assert reply.named_tensors("outputs").keys() == outputs.keys()
        for name, array in reply.named_tensors("outputs").items():
            assert_same(array, outputs[name])
            assert array.flags.aligned and not array.flags.writeable


def random_specs(choices):
    names = choices.sample(["", "a", "b", "ab", "abc", "é", "n" * 130], choices.randint(0, 5))
    return {
        name: (
            choices.choice(list(NUMBER_OF_DTYPE)),
            tuple(choices.choices([0, 1, 1, 2, 3, 11], k=choices.randint(0, 3))),
        )
        for name in names
    }


def random_array(choices, dtype, shape):
    """In C's order, in Fortran's, strided, or misaligned."""
    count = 2 * int(np.prod(shape))
    if dtype.hasobject:
        flat = np.array([choices.randbytes(choices.randint(0, 2)) for _ in range(count)], dtype)
    else:
        skip = choices.randint(0, 1)
        flat = np.frombuffer(choices.randbytes(skip + count * dtype.itemsize), dtype, offset=skip)
    elements = choices.choice([flat[: count // 2], flat[::2], flat[::-2]])
    return elements.reshape(shape, order=choices.choice("CF"))


def fill_by_protobuf(tensors, arrays):
    for name, array in arrays.items():
        tensors[name].dtype = NUMBER_OF_DTYPE[array.dtype]
        for size in array.shape:
            tensors[name].tensor_shape.dim.add(size=size)
        if array.dtype.hasobject:
            tensors[name].string_val.extend(array.flat)
        else:
            tensors[name].tensor_content = array.tobytes()


def reply_by_protobuf(arrays, map_ids):
    """With the outputs in the order given, which protobuf would not keep within one message."""
    response = _contract.message_class(RUN.response_type)
    parts = [response(map_ids=map_ids)]
    for name, array in arrays.items():
        parts.append(response())
        fill_by_protobuf(parts[-1].outputs, {name: array})
    return b"".join(part.SerializeToString() for part in parts)


def assert_decodes(arrays, map_ids):
    reply = _reply.decode(RUN.response_type, reply_by_protobuf(arrays, map_ids))
    outputs = reply.named_tensors("outputs")
    assert (list(outputs), reply.plain.map_ids) == (list(arrays), map_ids)
    for name, array in outputs.items():
        assert_same(array, arrays[name])
        assert type(array) is np.ndarray and array.flags.aligned and not array.flags.writeable
    return outputs


def test_random_requests_are_the_ones_that_protobuf_makes():
    choices = random.Random(1)
    request = _contract.message_class(RUN.request_type)
    for _ in range(200):
        specs = random_specs(choices)
        for _ in range(3):
            arrays = {name: random_array(choices, *spec) for name, spec in specs.items()}
            expected = request(pipeline_name="p")
            fill_by_protobuf(expected.inputs, arrays)
            ours = _wire.encode(RUN.request_type, {"pipeline_name": "p", "inputs": arrays})
            assert request.FromString(ours) == expected


def decode_random_replies(seed):
    choices = random.Random(seed)
    models = [random_specs(choices) for _ in range(30)]
    kept = []
    for _ in range(200):
        specs = choices.choice(models)
        arrays = {name: random_array(choices, *spec) for name, spec in specs.items()}
        map_ids = {name: choices.randrange(2**62, 2**63) for name in specs}
        kept.append((assert_decodes(arrays, map_ids), arrays))
    for outputs, arrays in kept:
        for name, array in arrays.items():
            assert_same(outputs[name], array)


def test_random_replies_are_read_as_protobuf_wrote_them_by_threads_at_once(monkeypatch):
    monkeypatch.setattr(_reply, "_CACHED_FRAMING_BYTES", 200_000)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(decode_random_replies, [1, 1, 2, 3]))
    finally:
        sys.setswitchinterval(interval)


def test_a_reply_framed_like_the_last_is_not_walked(monkeypatch):
    _reply._FRAMINGS.clear()
    assert_decodes({"x": VALUES, "y": np.array([b"a", b""], object)}, {"m": 1, "n": 2})
    monkeypatch.delattr(_reply, "scan")
    assert_decodes({"x": -VALUES, "y": np.array([b"", b"b"], object)}, {"n": 3, "o": 4})


def test_replies_of_one_length_are_told_apart():
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    replies = [
        ({"a": x, "b": -x}, {"m" * 45: 1}),
        ({"b": x, "a": -x}, {"m" * 45: 1}),
        ({"a": x.T, "b": -x}, {"m" * 45: 1}),
        ({"a": np.float32(x), "b": -x}, {"m" * 45: 1}),
        # An output where the others have plain fields, and then plain fields in place of one.
        ({"c" * 7: x, "a": x, "b": -x}, {}),
        ({"b": x}, {"m" * 45: 1, "n" * 39: 1}),
    ]
    assert len({len(reply_by_protobuf(*reply)) for reply in replies}) == 1
    for earlier in replies:
        for later in replies:
            assert_decodes(*earlier)
            assert_decodes(*later)


def test_a_damaged_reply_reads_the_same_after_a_sound_one():
    def read(data):
        try:
            reply = _reply.decode(RUN.response_type, data)
        except tensorops.Error:
            return None
        outputs = reply.named_tensors("outputs")
        return dict(reply.plain.map_ids), {name: repr(array) for name, array in outputs.items()}

    choices = random.Random(5)
    intact = reply_by_protobuf({"x": np.int16([[1, 2]]), "y": FIELDS["found"]}, {"m": 7})
    refused = 0
    for _ in range(1000):
        damaged = bytearray(intact)
        damaged[choices.randrange(len(damaged))] ^= 1 << choices.randrange(8)
        _reply._FRAMINGS.clear()
        alone = read(bytes(damaged))
        read(intact)
        assert read(bytes(damaged)) == alone
        refused += alone is None
    assert 0 < refused < 1000


def test_content_is_never_taken_for_objects():
    message = _contract.message_class(RESPONSE)()
    message.values.dtype = NUMBER_OF_DTYPE[np.dtype(object)]
    message.values.tensor_content = b"12345678"
    with pytest.raises(tensorops.Error, match="malformed"):
        _reply.decode(RESPONSE, message.SerializeToString())


def test_what_is_remembered_of_replies_is_bounded(monkeypatch):
    monkeypatch.setattr(_reply, "_CACHED_FRAMING_BYTES", 50_000)
    replies = [reply_by_protobuf({"x" * n: np.zeros(100_000, bool)}, {}) for n in range(300)]
    tracemalloc.start()
    try:
        for data in replies:
            _reply.decode(RUN.response_type, bytes(bytearray(data)))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 100_000
