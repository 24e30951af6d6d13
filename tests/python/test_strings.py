"""Strings reach an op alike from every kind of container, and come back whole at every size."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorops

CONTAINERS = {
    "list": list,
    "bytes": lambda texts: [text.encode() for text in texts],
    "objects": lambda texts: np.array(texts, object),
    "strided objects": lambda texts: np.array(texts, object).repeat(2)[::2],
    "NumPy's strings": lambda texts: np.array(texts, np.dtypes.StringDType()),
    "pandas": pd.Series,
    "pandas's objects": lambda texts: pd.Series(texts, dtype=object),
    "pandas's categories": lambda texts: pd.Series(texts, dtype="category"),
    "polars": pl.Series,
    "Arrow": pa.array,
    "Arrow's large binary": lambda texts: pa.array(texts, pa.large_binary()),
    "Arrow's views": lambda texts: pa.array(texts, pa.string_view()),
    "Arrow's slice": lambda texts: pa.array(["before", *texts, "after"])[1:-1],
    "Arrow's chunks": lambda texts: pa.chunked_array([texts[:1], texts[1:]], pa.string()),
}


def random_texts(count, longest):
    random = np.random.default_rng(count)
    letters = "".join(random.choice(list("ab \0é語😀"), 2 * longest + 1))
    ranges = random.integers(longest + 1, size=(count, 2))
    return [letters[start : start + length] for start, length in ranges]


@pytest.fixture
def echo():
    pipeline = tensorops.Pipeline()
    pipeline.output("y", pipeline.input("x", str, [-1]))
    return pipeline


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(("count", "longest"), [(1, 0), (3, 0), (5, 40_000), (9_000, 70)])
def test_every_container_gives_the_same_strings(blocking, echo, container, count, longest):
    texts = random_texts(count, longest)
    given, expected = CONTAINERS[container](texts), [text.encode() for text in texts]
    assert blocking.tokenize(given).tolist() == expected
    assert blocking.run_pipeline(echo, {"x": given}).outputs["y"].tolist() == expected


@pytest.mark.parametrize("split", [None, "whitespace", "character"])
@pytest.mark.parametrize("standardize", [False, True])
def test_many_strings_are_tokenized_as_python_does_each(blocking, split, standardize):
    rng = np.random.default_rng(0)
    texts = [
        "".join(rng.choice(list("aZ.- \t\né日"), size)) for size in rng.integers(9, size=9_000)
    ]
    rows = []
    for text in texts:
        plain = text.lower().replace(".", "").replace("-", "") if standardize else text
        rows.append({None: [plain], "whitespace": plain.split(), "character": list(plain)}[split])
    width = max(map(len, rows))
    options = {"lower": standardize, "strip_punctuation": standardize, "split": split}
    tokens = blocking.tokenize(texts, **options).reshape(len(texts), -1).tolist()
    assert tokens == [[x.encode() for x in row] + [b""] * (width - len(row)) for row in rows]


def test_nested_lists_keep_their_shape(client):
    assert client.tokenize([["a", b"b"], ["", "d"]]).tolist() == [[b"a", b"b"], [b"", b"d"]]


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_writes_the_same_entries(blocking, container):
    texts = list(dict.fromkeys(random_texts(9_000, 70)))
    given, expected = CONTAINERS[container](texts), [text.encode() for text in texts]
    blocking.load_map("imported", given, given)
    blocking.empty_tensor_map("written", blocking.get_map("imported").spec)
    blocking.open_map("written").batch_insert(given, given)
    for name in ("imported", "written"):
        assert blocking.open_map(name).batch_lookup(expected).values.tolist() == expected


@pytest.mark.parametrize("type", [pa.list_(pa.string()), pa.list_(pa.large_string(), 2)])
def test_arrows_lists_of_strings_keep_their_shape(blocking, type):
    rows = pa.array([["x", "y"], ["a", "é"], ["", "d"]], type)[1:]
    assert blocking.tokenize(rows).tolist() == [[b"a", "é".encode()], [b"", b"d"]]


def test_a_step_keeps_its_constant_strings_readable(blocking):
    pipeline = tensorops.Pipeline()
    pipeline.output("y", pipeline.tokenize(pa.array(["A", "B"]), lower=True))
    assert blocking.run_pipeline(pipeline, {}).outputs["y"].tolist() == [b"a", b"b"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (["a", 1], "input: 1 is int, but a string is needed"),
        (np.array(["a", None], object), "input: a tensor cannot hold NoneType"),
        (["a", ["b"]], "input: the rows differ in length"),
        (pa.array(["a", None]), "input: .*row 1.* is null"),
        (pa.array([["a"], None]), "input: .*row 1.* is null"),
        (pa.array([["a"], ["b", "c"]]), "input: .*row 1.* has 2 elements"),
        (pd.Series(["a", None]), "input: .*row 1.* is missing"),
        (["a", "\ud800"], "surrogates not allowed"),
    ],
)
def test_what_is_not_text_is_refused(blocking, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        blocking.hash(value, 10)
