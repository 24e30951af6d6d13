"""Messages on their way out and in, against protobuf's own reading and writing."""

import random

import grpc
import numpy as np
import pytest
import tensorops
from harness import assert_same, scripted_server
from tensorops import _contract
from tensorops._dtypes import NUMBER_OF_DTYPE
from tensorops._messages import _wire
from tensorops._transport._connection import run_now

RUN = _contract.RUN_PIPELINE
LOOKUP = _contract.BATCH_LOOKUP
VALUES = np.arange(300, dtype=np.float32).reshape(100, 3)
FIELDS = {"values": VALUES, "found": np.array([b"a", b""], object), "map_id": 2**64 - 1}


@pytest.fixture(scope="module")
def exchange():
    """Sends fields to a server that answers with given bytes. Gives the request, and the Reply."""
    state = {}

    def answer(request, context):
        state["request"] = request
        return state["reply"]

    def send(method, reply, fields=None):
        state["reply"] = reply
        decoded = run_now(client._inner._transport.call(method, fields or {}))
        return state["request"], decoded

    handler = grpc.unary_unary_rpc_method_handler(answer)
    with (
        scripted_server(RunPipeline=handler, BatchLookup=handler) as address,
        tensorops.Client(address) as client,
    ):
        yield send


def test_unknown_fields_are_passed_over(exchange):
    unknown_fields = b"\x78\x01" + b"\x7d1234" + b"\x7912345678" + b"\x7a\x02ab"
    _, reply = exchange(LOOKUP, unknown_fields + _wire.encode(LOOKUP.response_type, FIELDS))
    assert_same(reply.tensor("values"), VALUES)
    assert_same(reply.tensor("found"), FIELDS["found"])
    assert reply.plain.map_id == FIELDS["map_id"]


def test_a_reply_that_is_cut_short_is_an_error(exchange):
    data = _wire.encode(LOOKUP.response_type, {"values": VALUES[:5]})
    for length in range(len(data)):
        with pytest.raises(tensorops.Error, match="malformed"):
            exchange(LOOKUP, data[:length])[1].tensor("values")


def test_a_damaged_reply_is_our_error_or_is_what_protobuf_reads(exchange):
    choices = random.Random(4)
    outputs = {"x": np.int16([[1, 2]]), "y": FIELDS["found"]}
    intact = _wire.encode(RUN.response_type, {"outputs": outputs, "map_ids": {"m": 7}})
    refused = 0
    for _ in range(1500):
        data = bytearray(intact)
        for _ in range(choices.randint(1, 2)):
            data[choices.randrange(len(data))] = choices.randrange(256)
        try:
            _, reply = exchange(RUN, bytes(data))
            map_ids = reply.plain.map_ids
        except tensorops.Error:
            refused += 1
            continue
        message = _contract.message_class(RUN.response_type).FromString(bytes(data))
        assert map_ids == message.map_ids
        for name, tensor in message.outputs.items():
            if tensor.tensor_content:
                assert reply.named_tensors("outputs")[name].tobytes() == tensor.tensor_content
    assert 0 < refused < 1500


@pytest.mark.parametrize(
    "array", [np.arange(20_000), np.array([b"x" * 70_000, b"", b"y" * 70_000, b"z"], object)]
)
def test_a_damaged_large_tensor_is_our_error_or_is_what_protobuf_reads(exchange, array):
    choices = random.Random(5)
    intact = _wire.encode(LOOKUP.response_type, {"values": array})
    framing = [*range(24), *range(70_010, 70_030), *range(-5, 0)]
    refused = 0
    for _ in range(400):
        data = bytearray(intact)
        data[choices.choice(framing)] = choices.choice([0, 0x22, 0x42, choices.randrange(256)])
        try:
            values = exchange(LOOKUP, bytes(data))[1].tensor("values")
        except tensorops.Error:
            refused += 1
            continue
        tensor = _contract.message_class(LOOKUP.response_type).FromString(bytes(data)).values
        assert values.shape == tuple(dim.size for dim in tensor.tensor_shape.dim)
        if values.dtype.hasobject:
            assert values.ravel().tolist() == tensor.string_val
        else:
            assert values.tobytes() == tensor.tensor_content
    assert 0 < refused < 400


def random_specs(choices):
    names = choices.sample(["", "a", "b", "ab", "abc", "é", "n" * 130], choices.randint(0, 5))
    return {
        name: (
            choices.choice(list(NUMBER_OF_DTYPE)),
            tuple(choices.choices([0, 1, 1, 2, 3, 23], k=choices.randint(0, 3))),
        )
        for name in names
    }


def random_array(choices, dtype, shape):
    """In C's order, in Fortran's, strided, or misaligned."""
    count = 2 * int(np.prod(shape))
    if dtype.kind == "b":
        flat = np.array([choices.random() < 0.5 for _ in range(count)], dtype)
    elif dtype.hasobject:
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


def test_random_tensors_go_out_and_come_in_as_protobuf_has_them(exchange):
    choices = random.Random(1)
    request, response = map(_contract.message_class, (RUN.request_type, RUN.response_type))
    for _ in range(300):
        specs = random_specs(choices)
        arrays = {name: random_array(choices, *spec) for name, spec in specs.items()}
        expected, answer = request(pipeline_name="p"), response(map_ids={"m": 2**63})
        fill_by_protobuf(expected.inputs, arrays)
        fill_by_protobuf(answer.outputs, arrays)
        fields = {"pipeline_name": "p", "inputs": arrays}
        sent, reply = exchange(RUN, answer.SerializeToString(), fields)
        sent = request.FromString(sent)
        for tensor in (*sent.inputs.values(), *expected.inputs.values()):
            tensor.tensor_shape.SetInParent()
        for name, tensor in expected.inputs.items():
            if tensor.string_val and sent.inputs[name].tensor_content:
                lengths = bytes(map(len, tensor.string_val))
                tensor.tensor_content = lengths + b"".join(tensor.string_val)
                tensor.ClearField("string_val")
        assert sent == expected

        outputs = reply.named_tensors("outputs")
        assert (list(outputs), reply.plain.map_ids) == (sorted(arrays), {"m": 2**63})
        for name, array in outputs.items():
            assert_same(array, arrays[name])
            assert type(array) is np.ndarray and array.flags.aligned and not array.flags.writeable


def test_text_and_bytes_mix_and_a_lone_surrogate_is_refused(client):
    mixed = np.array(["é\0", b"\xff", "", "😀"], object)
    assert client.concat([mixed]).tolist() == ["é\0".encode(), b"\xff", b"", "😀".encode()]
    assert mixed[0] == "é\0"
    with pytest.raises(ValueError, match="surrogate"):
        client.concat([["\ud800"]])


def test_content_is_never_taken_for_objects(exchange):
    message = _contract.message_class(LOOKUP.response_type)()
    message.values.dtype = NUMBER_OF_DTYPE[np.dtype(object)]
    message.values.tensor_content = b"12345678"
    with pytest.raises(tensorops.Error, match="malformed"):
        exchange(LOOKUP, message.SerializeToString())
