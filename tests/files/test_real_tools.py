"""The command on files that the real tools wrote, with every row compared."""

import bz2
import gzip
import lzma
import pickle
import subprocess
import tarfile
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import tensorops
from gensim.models import KeyedVectors
from harness import ROOT, assert_same, real_server
from huggingface_hub import hf_hub_download

ROWS = 9000
VECTORS = np.random.default_rng(1).standard_normal((ROWS, 48), np.float32)
IDS = 2**60 + np.arange(ROWS) * 7
ODD_TOKENS = ['"', "#", "nan", "1.5", ",", "007", "NA", "[PAD]", "naïve", "日本", "a\xa0b", "'"]
TOKENS = ODD_TOKENS + [f"word{row}" for row in range(len(ODD_TOKENS), ROWS)]


@pytest.fixture(scope="module")
def address():
    with real_server() as address:
        yield address


class Command:
    def __init__(self, address, client):
        self.address = address
        self.client = client

    def run(self, *arguments):
        command = [ROOT / "build/bin/tensorops", "-a", self.address, "map", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    def load(self, *arguments):
        result = self.run("load", "m", "--replace", "--allow-spec-change", *arguments)
        assert result.returncode == 0, result.stderr
        assert "  key:" in result.stderr
        return self

    def export(self, path):
        result = self.run("export", "m", "-o", path)
        assert result.returncode == 0, result.stderr

    def refusal(self, *arguments):
        result = self.run("load", "refused", *arguments)
        assert result.returncode == 1
        assert "refused" not in [info.name for info in self.client.list_maps()]
        return result.stderr

    def holds(self, keys, values):
        table = self.client.open_map("m")
        assert self.client.get_map("m").size == len(keys)
        assert_same(table.batch_lookup(keys).values, values)


@pytest.fixture
def command(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tensorops.Client(address) as client:
        yield Command(address, client)


def test_pandas_columns(command):
    frame = pd.DataFrame(VECTORS).add_prefix("x")
    frame.insert(0, "id", IDS)
    frame.sample(frac=1, random_state=1).to_csv("indexed.csv.gz")
    assert "--key-columns" in command.refusal("indexed.csv.gz")
    command.load("indexed.csv.gz", "--key-columns", "id").holds(IDS, VECTORS)
    pd.DataFrame(VECTORS).to_csv("matrix.csv")
    command.load("matrix.csv").holds(np.arange(ROWS), VECTORS)
    pd.DataFrame(VECTORS, index=TOKENS).to_csv("tokens.tsv", sep="\t")
    command.load("tokens.tsv").holds(TOKENS, VECTORS)


@pytest.mark.parametrize(
    "cell", [np.ndarray.tolist, list, tuple, str, repr, lambda row: " ".join(map(str, row))]
)
def test_pandas_vector_in_a_cell(command, cell):
    # NumPy prints eight decimals, which holds these exactly.
    vectors = np.round(VECTORS[:500] * 64) / 64
    pd.DataFrame({"id": IDS[:500], "v": map(cell, vectors)}).to_csv("m.csv", index=False)
    command.load("m.csv").holds(IDS[:500], vectors)


def test_pandas_tokens_with_spaces(command):
    tokens = [*TOKENS[:-2], " word99", " cat"]
    pd.DataFrame(VECTORS, index=tokens).to_csv("tokens.csv")
    assert "--keep-spaces" in command.refusal("tokens.csv")
    command.load("tokens.csv", "--keep-spaces").holds(tokens, VECTORS)


def test_pandas_cut_or_missing_values(command):
    pd.DataFrame({"id": [1], "v": [np.arange(1500.0)]}).to_csv("long.csv", index=False)
    assert "were not written" in command.refusal("long.csv")
    pd.DataFrame({"id": [1, 2], "x": [0.5, None]}).to_csv("gap.csv", index=False, na_rep="NA")
    assert "line 3, column 2" in command.refusal("gap.csv")


@pytest.mark.parametrize("name", ["m.jsonl", "m.json", "m.jsonl.gz"])
def test_pandas_json_lines(command, name):
    # pandas writes ten decimals, and no negative zero.
    vectors = np.round(VECTORS * 64) / 64 + 0
    frame = pd.DataFrame({"item": IDS, "embedding": list(vectors)})
    frame.to_json(name, orient="records", lines=True)
    command.load(name).holds(IDS, vectors)


def test_numpy_arrays(command):
    np.save("w.npy", np.asfortranarray(VECTORS))
    command.load("--values", "w.npy").holds(np.arange(ROWS), VECTORS)
    np.savetxt("ids.txt", np.arange(ROWS) + 101)
    command.load("--keys", "ids.txt", "--values", "w.npy").holds(np.arange(ROWS) + 101, VECTORS)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("zip64", [False, True])
def test_numpy_archives(command, monkeypatch, save, zip64):
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    save("m.npz", words=np.array(TOKENS), vectors=VECTORS)
    with open("m.npz", "rb") as file:
        assert (b"PK\6\6" in file.read()[-200:]) == zip64
    command.load("m.npz").holds(TOKENS, VECTORS)
    save("two.npz", IDS, VECTORS)
    assert '"arr_1" (float32[9000,48])' in command.refusal("two.npz")
    command.load("two.npz", "--key-columns", "arr_0").holds(IDS, VECTORS)


def test_bombs(command):
    np.savez_compressed("zeros.npz", np.zeros((200_000, 64), np.float32))
    assert "compression bomb" in command.refusal("zeros.npz")
    with gzip.open("lines.txt.gz", "wb") as file:
        file.write(b"a 1 2\n" * 10_000_000)
    assert "compression bomb" in command.refusal("lines.txt.gz")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_safetensors_both_ways(command, dtype):
    vectors = VECTORS[:-1, :-1].astype(dtype)
    safetensors.numpy.save_file({"embed.weight": vectors, "bias": vectors[0]}, "model.safetensors")
    assert "--value-columns" in command.refusal("model.safetensors")
    command.load("model.safetensors", "--value-columns", "embed.weight")
    command.holds(np.arange(ROWS - 1), vectors)
    command.export("out.safetensors")
    saved = safetensors.numpy.load_file("out.safetensors")
    assert_same(saved["values"][np.argsort(saved["keys"])], vectors)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.vec", {}),
        ("m.vec.gz", {}),
        ("m.bin", {"binary": True}),
        ("m.bin.gz", {"binary": True}),
        ("glove.txt", {"write_header": False}),
    ],
)
def test_gensim(command, name, options):
    vectors = KeyedVectors(VECTORS.shape[1])
    vectors.add_vectors(TOKENS, VECTORS)
    vectors.save_word2vec_format(name, **options)
    command.load(name).holds(TOKENS, VECTORS)


def test_gensim_spaces_and_repeats(command, tmp_path):
    vectors = KeyedVectors(VECTORS.shape[1])
    vectors.add_vectors(tokens := ["the", "new york", "cat"], VECTORS[:3])
    vectors.save_word2vec_format("m.bin", binary=True)
    assert '"new york" has a space' in command.refusal("m.bin")
    vectors.save_word2vec_format("m.vec")
    command.load("m.vec").holds(tokens, VECTORS[:3])

    (tmp_path / "twice.vec").write_text("3 2\na 0.5 2\nb -1 3\na 9 9\n")
    expected = KeyedVectors.load_word2vec_format("twice.vec")[["a", "b"]]
    command.load("twice.vec").holds(["a", "b"], expected)


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_parquet_both_ways(command, compression):
    table = pa.table({"id": IDS, "v": list(VECTORS)})
    pq.write_table(table, "m.parquet", compression=compression)
    command.load("m.parquet").holds(IDS, VECTORS)
    command.export("out.parquet")
    saved = pd.read_parquet("out.parquet").sort_values("key")
    assert_same(np.stack(saved["value"]), VECTORS)


def test_parquet_partitioned_by_its_key(command):
    frame = pd.DataFrame({"shop_id": IDS[:20], "clicks": np.arange(20), "ctr": VECTORS[:20, 0]})
    frame.to_parquet("shops", partition_cols=["shop_id"])
    assert "--key-columns" in command.refusal("shops")
    command.load("shops", "--key-columns", "shop_id", "--value-columns", "ctr")
    command.holds(IDS[:20], VECTORS[:20, 0])


def test_parquet_parts(command, tmp_path):
    frame = pd.DataFrame(VECTORS).add_prefix("x").assign(item=IDS)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    frame[:100].to_parquet("parts/part-0.parquet")
    frame[100:].to_parquet("parts/part-1.parquet")
    command.load("parts", "--key-columns", "item").holds(IDS, VECTORS)
    command.load("--values", "parts", "--value-columns", "1-48").holds(np.arange(ROWS), VECTORS)


def test_other_formats_are_named(command, tmp_path):
    frame = pd.DataFrame({"id": [1, 2], "x": [0.5, 1.5]})
    text = frame.to_csv(index=False).encode()
    frame.to_pickle("pickle")
    frame.to_excel("Excel", engine="openpyxl")
    frame.to_csv("UTF-16", encoding="utf-16")
    pyarrow.feather.write_feather(frame, "Arrow")
    pyarrow.orc.write_table(pa.table(frame), "ORC")
    with h5py.File("HDF5", "w") as file:
        file["w"] = VECTORS
    (tmp_path / "zstd").write_bytes(pa.compress(text, "zstd", asbytes=True))
    (tmp_path / "xz").write_bytes(lzma.compress(text))
    (tmp_path / "bzip2").write_bytes(bz2.compress(text))
    with tarfile.open("tar", "w:gz") as archive:
        archive.add("pickle")
    # Laid out as torch.save does it.
    with zipfile.ZipFile("PyTorch", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    for path in sorted(tmp_path.iterdir()):
        assert path.name in command.refusal(path).partition(": it is ")[2]


def test_pretrained_model(command):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    weights = hf_hub_download(model, "model.safetensors")
    vocabulary = hf_hub_download(model, "vocab.txt")
    with open(vocabulary, encoding="utf-8") as file:
        tokens = file.read().split("\n")[:-1]
    name = "embeddings.word_embeddings.weight"
    table = safetensors.numpy.load_file(weights)[name]
    assert table.shape == (30522, 384)

    assert f'it has "{name}"' in command.refusal(weights)
    command.load(vocabulary).holds(tokens, np.arange(len(tokens)))
    command.load(weights, "--value-columns", name).holds(np.arange(len(table)), table)
    command.load("--keys", vocabulary, "--values", weights, "--value-columns", name)
    command.holds(tokens, table)
