"""The command's pipeline versions, bundles and lookups, against the real server."""

import hashlib
import json
from functools import partial

import numpy as np
import pytest
import tensorops
from google.protobuf import text_format
from harness import command as run_command
from harness import real_server
from tensorops._messages._wire import encode
from tensorops._pipelines._bundle import _BUNDLE, _CHECK, PART, _varint, message_class

PIPELINE = """
    inputs { key: "id" value { dtype: DT_INT64 shape: [-1] } }
    steps { name: "a" bind { key: "keys" value: "id" } batch_lookup { map_name: "a" } }
    steps { name: "b" bind { key: "keys" value: "id" } batch_lookup { map_name: "b" } }
    steps { name: "ab" bind { key: "input.0" value: "a.values" }
            bind { key: "input.1" value: "b.values" } concat {} }
    outputs { key: "y" value { reference: "ab.output" } }
    external_names { key: "id" value: "item-id" }
"""


@pytest.fixture
def served():
    with real_server() as address, tensorops.Client(address) as client:
        yield client, partial(run_command, address)


def save(folder, a, b, *, expected=None, fields=""):
    """Tables of one float16 row each, under the key 0. A `b` of None is no export."""
    (folder / "maps").mkdir(parents=True, exist_ok=True)
    spec = {"key": {"dtype": 9}, "value": {"dtype": 1, "shape": [1]}}
    manifest = message_class(_BUNDLE)(format=1)
    text_format.Parse(PIPELINE, manifest.pipeline)
    outputs = {"y": np.array([expected or [a, b or 0]], np.float32)}
    check = {"inputs": {"item-id": np.array([0])}, "outputs": outputs}
    manifest.checks.add().ParseFromString(encode(_CHECK, check))
    for name, value in {"a": a, "b": b}.items():
        parts = [encode(PART, {"info": {"spec": spec, "size": 1, "options": {"encoding": 1}}})]
        if value is not None:
            rows = np.array([[value]], np.float16).view(np.uint8)
            entries = {"keys": np.array([0]), "encoded_values": rows}
            parts.append(encode(PART, {"entries": entries}))
        data = b"".join(_varint(len(part)) + part for part in parts)
        (folder / f"maps/{name}.pb").write_bytes(data)
        manifest.digests[name] = f"sha256:{hashlib.sha256(data).hexdigest()}"
    (folder / "bundle.pb").write_bytes(text_format.Merge(fields, manifest).SerializeToString())
    return folder


def test_publishes_only_new_tables_and_manages_versions(served, tmp_path):
    client, command = served

    def answer(*options):
        printed = command("pipeline", "run", "p", "item-id=[0]", "-f", "json", *options)
        return json.loads(printed)["y"]

    def versions():
        listed = json.loads(command("pipeline", "versions", "p", "-f", "json"))
        return {row["version"]: row["active"] for row in listed}

    assert command("pipeline", "publish", "p", save(tmp_path, 1, 2)) == (
        "Uploaded a\nUploaded b\nPublished p version 1, which is active\n"
    )
    assert "Reused a\nUploaded b" in command("pipeline", "publish", "p", save(tmp_path, 1, 3))
    # The Python client knows the same tables by the same digests.
    assert client.publish("p", tmp_path, activate=False) == 3
    assert [info.options.encoding for info in client.list_maps()] == ["half"] * 6
    command("pipeline", "publish", "p", save(tmp_path, 1, 4), "--version", 7, "--no-activate")

    assert (answer(), answer("--version", 7)) == ([[1, 3]], [[1, 4]])
    assert command("pipeline", "rollback", "p") == "Activated p version 1\n"
    assert answer() == [[1, 2]]
    assert "no version before" in command("pipeline", "rollback", "p", status=1)
    assert "it has 1, 2, 3, 7" in command("pipeline", "show", "p", "--version", 5, status=1)
    command("pipeline", "activate", "p", 2, "--expect-active", 7, status=1)
    command("pipeline", "activate", "p", 2, "--expect-active", 1)
    command("pipeline", "delete", "p", 3)
    assert versions() == {1: False, 2: True, 7: False}
    assert command("pipeline", "prune", "p", "--keep", 1) == "Deleted p version 1\n"
    assert versions() == {2: True, 7: False}
    assert "either a VERSION or --all" in command("pipeline", "delete", "p", status=1)
    command("pipeline", "delete", "p", "--all")
    assert client.list_maps() == []


def test_a_bad_bundle_leaves_nothing(served, tmp_path):
    client, command = served

    def refusal(folder):
        return command("pipeline", "publish", "p", folder, status=1)

    assert "has no bundle.pb" in refusal(tmp_path)
    assert "neither a folder nor" in refusal(tmp_path / "absent")
    assert "was expected" in refusal(save(tmp_path, 1, 2, expected=[1, 9]))
    assert "b.pb" in refusal(save(tmp_path, 1, None))
    assert "format 2" in refusal(save(tmp_path, 1, 2, fields="format: 2"))
    assert "no map's name" in refusal(save(tmp_path, 1, 2, fields='digests { key: "../a" }'))
    table = save(tmp_path, 1, 2) / "maps/b.pb"
    table.write_bytes(table.read_bytes()[:-1] + b"\x41")
    assert "b.pb is not the file that bundle.pb describes" in refusal(tmp_path)
    assert not client.list_maps()
    assert not client.list_pipelines()


def test_publishes_a_file_and_pools_with_every_option(served, tmp_path):
    client, command = served
    for name in "ab":
        client.load_map(name, [0, 1], np.array([[3], [4]], np.float32))
    (tmp_path / "p.txtpb").write_text(PIPELINE)
    command("pipeline", "publish", "p", tmp_path / "p.txtpb")
    assert client.run_pipeline("p", {"item-id": [1]}).outputs["y"].tolist() == [[4, 4]]

    def pooled(*options):
        return json.loads(command("map", "lookup", "a", "0,1,9", "-f", "json", *options))

    assert pooled("--default", "[[0],[0],[7]]", "--combiner", "max") == [7]
    assert pooled("--default", 1, "--combiner", "sqrtn", "--weights", "2,2,1") == [5]
    assert pooled("--skip-key", 9, "--combiner", "mean", "--arithmetic", "pytorch") == [3.5]
    hashed = command("op", "hash", "input=A,B", "num_bins=1000", "-f", "json")
    crossed = command("op", "cross", "input=1", "input=2", "num_bins=1000", "-f", "json")
    assert (hashed, crossed) == ("[564, 528]\n", "357\n")
