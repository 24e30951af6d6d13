"""The feature ops' helpers, external names, and the versions of published pipelines."""

import grpc
import numpy as np
import pytest
import tensorops
from harness import assert_same, real_server
from tensorops import MapSpec, Pipeline, TensorSpec

WORDS = np.array([b"A", b"B"], object)
F = np.float32


@pytest.mark.parametrize(
    ("input", "call", "expected"),
    [
        (WORDS, lambda on, x: on.hash(x, 1000), np.array([564, 528])),
        (WORDS, lambda on, x: on.hash(x, 1000, mask_value="B"), np.array([530, 0])),
        (WORDS, lambda on, x: on.hash(x, 1000, salt=[133, 137]), np.array([24, 70])),
        (
            np.int32([-7, 0]),
            lambda on, x: on.hash(x, 4, mask_value=0, modulo=True),
            np.array([3, 0]),
        ),
        (np.array([[1, 2]]), lambda on, x: on.cross([x[..., 0], x[..., 1]], 1000), np.array([357])),
        (
            np.array([5, 3]),
            lambda on, x: on.normalize(x, [0, 1], np.array([9.0, 4])),
            F([5 / 3, 1]),
        ),
        (F([1, 2]), lambda on, x: on.rescale(x, 2), F([2, 4])),
        (F([1, 2]), lambda on, x: on.rescale(x, [2, 3], -1), F([1, 5])),
        (np.array([[2, 2]]), lambda on, x: on.encode(x, 3), F([[0, 0, 1]])),
        (np.array([[2, 2]]), lambda on, x: on.encode(x, 3, "count"), F([[0, 0, 2]])),
        (WORDS, lambda on, x: on.tokenize(x, lower=True), np.array([b"a", b"b"], object)),
        (
            np.array([b"It's  A\tcat!", b"?"], object),
            lambda on, x: on.tokenize(x, strip_punctuation=True, split="whitespace", ngrams=[2, 1]),
            np.array([[b"Its A", b"A cat", b"Its", b"A", b"cat"], [b""] * 5], object),
        ),
        (
            np.array([b"\xc3\xa9 \xe2\x82", b"abcde"], object),
            lambda on, x: on.tokenize(x, split="character", length=4),
            np.array(
                [["é".encode(), b" ", "\ufffd".encode(), b""], [b"a", b"b", b"c", b"d"]], object
            ),
        ),
        (F([1, 2]), lambda on, x: on.concat([x, x], flatten=True), F([[1, 1], [2, 2]])),
        (F([1.9, -1.9]), lambda on, x: on.cast(x, np.int8), np.int8([1, -1])),
    ],
)
def test_a_helper_is_a_call_and_a_step(client, input, call, expected):
    assert_same(call(client, input), expected)
    p = Pipeline()
    p.output("y", call(p, p.input("x", input.dtype, input.shape)))
    assert_same(client.run_pipeline(p, {"x": input}).outputs["y"], expected)


@pytest.mark.parametrize(
    ("input", "options", "message"),
    [
        ([1], {}, "must be strings"),
        (WORDS, {"length": 2}, "need a split"),
        (WORDS, {"split": "whitespace", "length": -1}, "length is -1"),
        (WORDS, {"split": "whitespace", "ngrams": [0]}, "each from 1 to 16"),
        (WORDS, {"split": "whitespace", "ngrams": [1] * 17}, "may have 16 widths"),
        (WORDS, {"split": "whitespace", "length": 2**40}, "output"),
    ],
)
def test_tokenize_names_a_bad_argument(blocking, input, options, message):
    with pytest.raises(tensorops.Error, match=message):
        blocking.tokenize(input, **options)


def test_one_salt_stands_for_two(blocking):
    assert_same(blocking.hash(WORDS, 1000, salt=7), blocking.hash(WORDS, 1000, salt=[7, 7]))


@pytest.mark.parametrize("seed", [[2**63 + 5, 1], np.uint64([2**63 + 5, 1]), (5 - 2**63, 1)])
def test_a_seed_is_any_64_bits(blocking, seed):
    assert blocking.stateless_shuffle(np.arange(6), seed=seed).tolist() == [1, 0, 2, 4, 3, 5]


@pytest.fixture
def own(connect):
    """A client of a server of its own, since version numbers are never used twice."""
    with real_server() as address:
        yield connect(address)


def test_any_text_names_an_input_or_an_output(own):
    names = [
        "capital-gain",
        "capital_gain",
        "capital gain",
        "cast",
        "年齢",
        "a.b[...,0]",
        "x" * 200,
    ]
    p = Pipeline()
    for name, other in zip(names, names[::-1], strict=True):
        p.output(other, p.cast(p.input(name, np.int32), np.int64))
    inputs = {name: i for i, name in enumerate(names)}
    expected = {name: i for i, name in enumerate(names[::-1])}
    own.publish_pipeline("p", p, checks=[(inputs, expected)])
    for source in (p, "p"):
        assert own.run_pipeline(source, inputs).outputs == expected
    for described in (p, own.get_pipeline("p").pipeline):
        assert set(described.inputs) == set(described.outputs) == set(names)
    with pytest.raises(ValueError, match="'capital gain' already"):
        p.input("capital gain", np.int32)


def test_plain_names_need_nothing_that_the_first_release_lacks():
    p = Pipeline()
    p.output("x", p.input("x", np.int32))
    assert not p._message.external_names


def publish(client, value, expected=None, **options):
    spec = MapSpec(TensorSpec(np.int64), TensorSpec(np.float32))
    with client.stage_map(spec, digest=f"is {value}") as stream:
        stream.write([1], [value])
    p = Pipeline()
    p.output("y", p.open_map("t")[p.input("x", np.int64)], TensorSpec(np.float32))
    checks = [({"x": np.int32(1)}, {"y": expected or value})]
    return client.publish_pipeline("p", p, checks=checks, maps={"t": stream.info.map_id}, **options)


def answer(client, **options):
    result = client.run_pipeline("p", {"x": 1}, **options)
    return result.version, result.outputs["y"]


def test_versions_are_published_pinned_rolled_back_and_pruned(own):
    assert publish(own, 10, activate=False) == 1
    assert own.get_pipeline("p").active_version is None
    assert [publish(own, 20), publish(own, 50, version=5), publish(own, 60)] == [2, 5, 6]
    with pytest.raises(tensorops.Error) as raised:
        publish(own, 70, expected=71)
    assert raised.value.reason == "CHECK_FAILED"
    assert (answer(own), answer(own, version=2)) == ((6, 60), (2, 20))

    assert (own.rollback_pipeline("p"), answer(own)) == (5, (5, 50))
    with pytest.raises(tensorops.Error) as raised:
        own.activate_pipeline("p", 1, expected_active_version=6)
    assert raised.value.code == grpc.StatusCode.ABORTED
    assert own.rollback_pipeline("p") == 2
    with pytest.raises(tensorops.Error, match=r"no version before .* \[1, 2, 5, 6\]"):
        own.rollback_pipeline("p")
    own.activate_pipeline("p", 1, expected_active_version=2)

    assert (own.prune_pipeline("p", keep=9), own.prune_pipeline("p", keep=1)) == ([], [2, 5])
    info, ids = own.get_pipeline("p", 6), {m.digest: m.map_id for m in own.list_maps()}
    assert (info.version, info.versions, info.active_version) == (6, (1, 6), 1)
    assert (info.maps, set(ids)) == ({"t": ids["is 60"]}, {"is 10", "is 60"})
    own.delete_pipeline("p", 6)
    with pytest.raises(tensorops.Error, match="version 6") as raised:
        own.get_pipeline("p", 6)
    assert raised.value.code == grpc.StatusCode.NOT_FOUND
    own.delete_pipeline("p", all_versions=True)
    assert (own.list_pipelines(), own.list_maps()) == ({}, [])
