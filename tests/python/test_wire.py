"""The client's own framing, against protobuf's."""

import random

import numpy as np
import pytest
import tensorops
from harness import assert_same
from tensorops import _contract, _wire

RESPONSE = _contract.BATCH_LOOKUP.response_type
VALUES = np.arange(300, dtype=np.float32).reshape(100, 3)
FIELDS = {"values": VALUES, "found": np.array([b"a", b""], object), "map_id": 2**64 - 1}


def test_protobuf_reads_what_we_write_and_we_read_what_it_writes():
    message = _contract.message_class(RESPONSE).FromString(_wire.encode(RESPONSE, FIELDS))
    assert message.values.tensor_content == VALUES.tobytes()
    assert [dim.size for dim in message.values.tensor_shape.dim] == [100, 3]

    unknown_fields = b"\x78\x01" + b"\x7d1234" + b"\x7912345678" + b"\x7a\x02ab"
    reply = _wire.decode(RESPONSE, unknown_fields + message.SerializeToString())
    assert_same(reply.tensor("values"), VALUES)
    assert_same(reply.tensor("found"), FIELDS["found"])
    assert reply.plain.map_id == FIELDS["map_id"]


def test_a_reply_that_is_cut_short_is_an_error():
    data = _wire.encode(RESPONSE, {"values": VALUES})
    for length in range(len(data)):
        with pytest.raises(tensorops.Error, match="malformed"):
            _wire.decode(RESPONSE, data[:length]).tensor("values")


def test_damaged_replies_raise_nothing_but_our_error():
    choices = random.Random(4)
    intact = _wire.encode(RESPONSE, FIELDS | {"values": VALUES[:1]})
    refused = 0
    for _ in range(5000):
        data = bytearray(intact)
        for _ in range(choices.randint(1, 3)):
            data[choices.randrange(len(data))] = choices.randrange(256)
        try:
            _wire.decode(RESPONSE, bytes(data))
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
        reply = _wire.decode(response, data)
        assert reply.plain.map_ids == {"m": 7}
        assert reply.named_tensors("outputs").keys() == outputs.keys()
        for name, array in reply.named_tensors("outputs").items():
            assert_same(array, outputs[name])
            assert array.flags.aligned and not array.flags.writeable
