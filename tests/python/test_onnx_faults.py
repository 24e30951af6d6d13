"""No model file, and no input to a model, may take the server down."""

import os
import random
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
import tensorops
from grpc import StatusCode
from harness import scrape, server_process, wait_until
from onnx import helper, numpy_helper
from onnx_models import counter, dense, dlrm, parse, pipeline_of, scaler, trees

FOR_EVER = 2**62


@pytest.fixture(scope="module")
def server():
    flags = ["--threads", "1", "--max-message-bytes", "16MiB", "--max-map-bytes", "128MiB"]
    with server_process(*flags) as running:
        yield running


@pytest.fixture
def client(server):
    address, process = server
    with tensorops.Client(address) as client:
        client.publish_pipeline("bystander", pipeline_of(scaler(2)))
        yield client
        assert client.run_pipeline("bystander", {"x": [1]}).outputs["y"] == [2]
        for name in client.list_pipelines():
            client.delete_pipeline(name, all_versions=True)
        wait_until(lambda: scrape(process)["store_bytes"] == 0)


def refusal(client, file):
    with pytest.raises(tensorops.Error) as caught:
        client.publish_pipeline("bad", pipeline_of(scaler(2), file=file))
    assert "bad" not in client.list_pipelines()
    return str(caught.value)


def external():
    tensor = numpy_helper.from_array(np.float32([1]), "outside")
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights.bin")
    return tensor


def hiding_places(tensor, node):
    """Models with the tensor or the node in each place that ONNX has for one."""

    def graph(nodes=(), **fields):
        return onnx.GraphProto(node=nodes, **fields)

    def holder(value):
        return helper.make_node("If", [], [], held=value)

    nodes = [node] if node else []
    graphs = []
    if tensor:
        sparse = [onnx.SparseTensorProto(values=tensor), onnx.SparseTensorProto(indices=tensor)]
        nodes = [holder(each) for each in (tensor, [tensor], *sparse, sparse)]
        graphs = [graph(initializer=[tensor]), graph(sparse_initializer=sparse)]
    graphs += [graph([each]) for each in nodes]
    yield from (onnx.ModelProto(graph=each) for each in graphs)
    inner = graphs[0]
    yield onnx.ModelProto(graph=graph([holder(graph([holder(inner)]))]))
    yield onnx.ModelProto(graph=graph([holder([inner])]))
    yield onnx.ModelProto(graph=graph(), functions=[onnx.FunctionProto(node=nodes[:1])])
    default = onnx.FunctionProto(attribute_proto=holder(inner).attribute)
    yield onnx.ModelProto(graph=graph(), functions=[default])
    yield onnx.ModelProto(graph=graph(), training_info=[onnx.TrainingInfoProto(algorithm=inner)])


def test_external_data_is_refused_wherever_it_is(client):
    for model in hiding_places(external(), None):
        assert '"outside" has external data' in refusal(client, model.SerializeToString())


def test_a_custom_operator_is_refused_wherever_it_is(client):
    for model in hiding_places(None, helper.make_node("Mine", [], [], domain="example")):
        message = refusal(client, model.SerializeToString())
        assert '"Mine" of the domain "example" is a custom operator' in message


def with_config():
    model = scaler(2)
    model.metadata_props.add(key="ort_config", value="{}")
    return model


def trees_with(name, last):
    """The damage is on a path that few inputs take."""
    model = trees()
    (attribute,) = (each for each in model.graph.node[0].attribute if each.name == name)
    attribute.ints[3] = last
    return model


REFUSED = {
    "nodes_featureids has -1000000000": trees_with("nodes_featureids", -1_000_000_000),
    "nodes_featureids has 2147483648": trees_with("nodes_featureids", 2**31),
    "target_ids has -1": trees_with("target_ids", -1),
    "target_ids has 1": trees_with("target_ids", 1),
    "ORT format": b"\x14\0\0\0ORTM" + bytes(100),
    "not an ONNX file": dense()[0].SerializeToString()[:300],
    "ort_config": with_config(),
    "cannot load it.*Unheard": parse("g (float[N] x) => (float[N] y) { y = Unheard(x) }"),
    '"EPContext".*custom operator': parse("""
        g (float[N] x) => (float[N] y) { y = com.microsoft.EPContext(x) }
        <domain: "com.microsoft", opset_import: ["": 21]> EPContext (a) => (b) { b = Neg(a) }"""),
    "could name a file": parse(
        'g (string[N] x) => (string[N] y) { y = StringNormalizer<locale = "/tmp/x">(x) }'
    ),
    '"MaxUnpool" is not run': parse("g (float[N] x) => (float[N] y) { y = MaxUnpool(x) }"),
    "only in the mode constant": parse(
        'g (float[N] x, int64[2] p) => (float[M] y) { y = Pad<mode = "reflect">(x, p) }'
    ),
    "could not be stopped": parse("""g (float[N] x) => (float[N] y) {
        y = Loop<body = b (int64 i, bool go, float[N] v) => (bool go, float[N] v) {}>("", "", x)
    }"""),
    "cannot load it.*divided an integer": parse(
        "g (int64[1] x) => (int64[1] y) { q = Div(one, zero) y = Add(x, q) }",
        one=np.int64([1]),
        zero=np.int64([0]),
    ),
    "crashed ONNX Runtime|cannot load it|too long|bytes": parse("""
        g (float[N] x) => (float[N] y) { y = local.Again(x) }
        <domain: "local", opset_import: ["local": 1]> Again (a) => (b) { b = local.Again(a) }"""),
    "max-map-bytes": parse(
        "g (float[N] x) => (float[N] y) { vast = ConstantOfShape(size) y = Add(x, vast) }",
        size=np.int64([40_000_000]),
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_file_is_refused_by_name(client, cause):
    model = REFUSED[cause]
    message = refusal(client, model if isinstance(model, bytes) else model.SerializeToString())
    assert re.search(f'model "model.onnx" of pipeline "bad": .*({cause})', message)


def test_weights_count_against_the_store(client, server):
    before = scrape(server[1])["store_bytes"]
    folded = parse(
        "g (float[N] x) => (float[N] y) { large = ConstantOfShape(size) y = Add(x, large) }",
        size=np.int64([4_000_000]),
    )
    client.publish_pipeline("folded", pipeline_of(folded))
    assert 16e6 < scrape(server[1])["store_bytes"] - before < 48e6


@pytest.mark.parametrize("operator", ["Div", "Mod"])
@pytest.mark.parametrize("kind", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integer_division_fails_only_its_call(client, operator, kind):
    text = f"g ({kind}[N] a, {kind}[M] b) => ({kind}[N] y) {{ y = {operator}(a, b) }}"
    client.publish_pipeline("divide", pipeline_of(parse(text)))
    bad = [([7], [0]), ([7] * 40, [0]), ([7] * 40, [1] * 39 + [0])]
    if kind in ("int32", "int64"):
        bad.append(([np.iinfo(kind).min] * 2, [-1] * 2))
    for a, b in bad:
        with pytest.raises(tensorops.Error, match="divided an integer by zero") as caught:
            client.run_pipeline("divide", {"a": a, "b": b})
        assert caught.value.code == StatusCode.INVALID_ARGUMENT
    result = client.run_pipeline("divide", {"a": [7], "b": [2]}).outputs["y"]
    assert result.tolist() == [3 if operator == "Div" else 1]


def test_an_index_out_of_range_fails_only_its_call(client):
    client.publish_pipeline("dlrm", pipeline_of(dlrm()))
    for index in 5, -6, 2**62:
        with pytest.raises(tensorops.Error, match="out of data bounds") as caught:
            client.run_pipeline("dlrm", {"ids": [[0, 1, index]], "x": [[0, 0, 0, 0]]})
        assert caught.value.code == StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(("kind", "value"), [("float", 1.0), ("string", "x" * 100_000)])
def test_memory_is_charged_to_the_call(client, kind, value):
    text = f"g ({kind}[1] x, int64[1] n) => (int64 y) {{ many = Tile(x, n) y = Size(many) }}"
    client.publish_pipeline("tile", pipeline_of(parse(text)))
    assert client.run_pipeline("tile", {"x": [value], "n": [10]}).outputs["y"] == 10
    for count in (10_000_000, 2**40) if kind == "float" else (2_000,):
        with pytest.raises(tensorops.ResourceExhaustedError, match="the model needs"):
            client.run_pipeline("tile", {"x": [value], "n": [count]})


def test_a_loop_is_charged_only_for_what_it_holds(client):
    client.publish_pipeline("loop", pipeline_of(counter()))
    result = client.run_pipeline("loop", {"n": 200, "x": np.zeros(250_000, np.float32)})
    assert set(result.outputs["y"]) == {200}


FOLDED_BODY = """g (int64 n, float[N] x) => (float[N] y) {
    y = Loop<body = body (int64 i, bool go, float[N] v) => (bool again, float[N] v) {
        again = Constant<value = bool {1}>()
    }>(n, "", x)
}"""


@pytest.mark.parametrize("model", [counter(), parse(FOLDED_BODY)], ids=["adds", "no operator"])
def test_a_deadline_stops_a_loop(client, model):
    client.publish_pipeline("loop", pipeline_of(model))
    with pytest.raises(tensorops.Error) as caught:
        client.with_timeout(0.3).run_pipeline("loop", {"n": FOR_EVER, "x": [0]})
    assert caught.value.code == StatusCode.DEADLINE_EXCEEDED
    # This needs the server's one compute thread.
    assert client.run_pipeline("loop", {"n": 0, "x": [5]}).outputs["y"] == [5]


def test_a_deadline_stops_a_load(client, server):
    # Each function calls the one before it twice, so loading takes time without end.
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    text = "g (float[N] x) => (float[N] y) { y = local.F40(x) }"
    text += f"{header} F0 (a) => (b) {{ b = Neg(a) }}"
    for i in range(40):
        text += f"{header} F{i + 1} (a) => (b) {{ c = local.F{i}(a) b = local.F{i}(c) }}"
    with pytest.raises(tensorops.Error) as caught:
        client.with_timeout(0.5).publish_pipeline("slow", pipeline_of(parse(text)))
    assert caught.value.code == StatusCode.DEADLINE_EXCEEDED
    threads = Path(f"/proc/{server[1].pid}/task")
    wait_until(lambda: not any(each.read_text() for each in threads.glob("*/children")))


def numbers_in(message):
    """Each integer of a message, as a function that sets it."""
    for field, value in message.ListFields():
        if field.message_type:
            for each in value if field.is_repeated else [value]:
                yield from numbers_in(each)
        elif field.type == field.TYPE_INT64 and field.is_repeated:
            yield from (lambda new, i=i, v=value: v.__setitem__(i, new) for i in range(len(value)))
        elif field.type == field.TYPE_INT64:
            yield lambda new, name=field.name: setattr(message, name, new)


def damage(model, chance):
    """Changes a bit, which may spoil its structure, or numbers, which leaves one that parses."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    if (numbers := list(numbers_in(model.graph))) and chance.random() < 0.5:
        for change in chance.choices(numbers, k=chance.randint(1, 2)):
            change(chance.choice([-(2**63), -7, -1, 0, 1, 2, 3, 1000, 2**31, 2**63 - 1]))
        return model.SerializeToString()
    file = bytearray(model.SerializeToString())
    file[chance.randrange(len(file))] ^= 1 << chance.randrange(8)
    return bytes(file)


@pytest.mark.parametrize("make", [dlrm, trees, counter])
def test_damaged_models_are_refused_or_served(client, make):
    chance = random.Random(make.__name__)
    model, outcomes = make(), set()
    for _ in range(int(os.environ.get("TENSOROPS_DAMAGED_MODELS", "20"))):
        pipeline = pipeline_of(model, file=damage(model, chance))
        try:
            client.publish_pipeline("damaged", pipeline)
            for rows in 1, 2, 40:
                inputs = {
                    name: np.full([rows if n < 0 else n for n in spec.shape], rows % 5, spec.dtype)
                    for name, spec in pipeline.inputs.items()
                }
                client.run_pipeline("damaged", inputs)
            outcomes.add("served")
        except tensorops.Error as error:
            assert error.code in (StatusCode.INVALID_ARGUMENT, StatusCode.RESOURCE_EXHAUSTED)
            outcomes.add("refused")
    assert outcomes == {"served", "refused"}
