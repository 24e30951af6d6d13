"""The package, unchanged, over a contract with an op and a field that it has never seen."""

import importlib.util
import shutil
import sys
from importlib import resources
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorops
from grpc_tools import protoc
from harness import ROOT, scripted_server

ADDITIONS = {
    "service OpService {": "rpc Probe(ProbeRequest) returns (ProbeResponse);",
    "oneof op {": "ProbeRequest probe = 99;",
    "message BucketizeRequest {": "bool probed = 999;",
}
PROBE = """
message ProbeRequest {
  enum Mode { MODE_UNSPECIFIED = 0; MODE_ONE_HOT = 4; }
  repeated Tensor input = 1; int64 num_bins = 2; repeated uint64 salt = 3; bool flatten = 4;
  Mode mode = 5; DataType dtype = 6; Tensor mask_value = 7;
}
message ProbeResponse { Tensor output = 1; }
"""


@pytest.fixture(scope="module")
def later(tmp_path_factory):
    directory = tmp_path_factory.mktemp("later")
    proto = shutil.copytree(ROOT / "proto", directory / "proto")
    sources = [*proto.glob("tensorops/v1/*.proto"), *proto.glob("grpc/health/v1/*.proto")]
    for source in sources:
        text = source.read_text()
        for opening, addition in ADDITIONS.items():
            text = text.replace(opening, opening + addition)
        source.write_text(text + PROBE * ("service OpService" in text))
    # A process can hold only one copy of the native module.
    binaries = shutil.ignore_patterns("*.so", "_bundled")
    package = shutil.copytree(Path(tensorops.__file__).parent, directory / "later", ignore=binaries)
    paths = [f"-I{proto}", f"-I{resources.files('grpc_tools') / '_proto'}"]
    output = ["--include_imports", f"-o{package}/contract.binpb"]
    assert protoc.main(["protoc", *paths, *output, *map(str, sources)]) == 0
    spec = importlib.util.spec_from_file_location("later", package / "__init__.py")
    sys.modules["later"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["later"])
    return sys.modules["later"]


def test_a_new_op_is_called_and_is_a_step(later):
    settings = {"num_bins": 9, "salt": [2**64 - 1], "flatten": True, "mode": "one_hot"}
    settings |= {"dtype": np.float16, "mask_value": ""}
    requests = []

    def probe(request, context):
        requests.append(
            later._contract.message_class("tensorops.v1.ProbeRequest").FromString(request)
        )
        return later._messages._wire.encode("tensorops.v1.ProbeResponse", {"output": np.int64([7])})

    with (
        scripted_server(Probe=grpc.unary_unary_rpc_method_handler(probe)) as address,
        later.Client(address) as client,
    ):
        assert client.op("probe", input=[["a"], [1]], **settings)["output"].tolist() == [7]
    assert [tensor.dtype for tensor in requests[0].input] == [7, 9]

    pipeline = later.Pipeline()
    x = pipeline.input("x", np.int64, [-1, 2])
    pipeline.output("y", pipeline.op("probe", input=[x, x[..., 1]], **settings)["output"])
    step = pipeline._message.steps[0]
    assert dict(step.bind) == {"input.0": "x", "input.1": "x[...,1]"}
    assert pipeline._message.outputs["y"].reference == "probe.output"
    for sent in (requests[0], step.probe):
        assert (sent.num_bins, list(sent.salt), sent.flatten) == (9, [2**64 - 1], True)
        assert (sent.mode, sent.dtype, list(sent.mask_value.string_val)) == (4, 19, [b""])


def test_the_server_refuses_a_field_that_it_does_not_know(later, address):
    with later.Client(address) as client:
        assert client.op("bucketize", input=[1], probed=False)["output"].tolist() == [0]
        with pytest.raises(later.Error, match="field 999") as raised:
            client.op("bucketize", input=[1], probed=True)
    assert raised.value.code == grpc.StatusCode.UNIMPLEMENTED
