"""Loading a map from each format of file."""

import os
import subprocess
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import safetensors.numpy
from gensim.models import KeyedVectors
from measure import Figures, alternate, case, medians, print_header, print_row
from options import BUILD, is_wanted, size
from servers import tensorops_server

WIDTH = 64
# A word is a dearer key than an id, so each format stands beside the .npy pair with its keys.
BASELINES = {
    "ids": ["--keys", "ids.npy", "--values", "vectors.npy"],
    "words": ["--keys", "words.npy", "--values", "vectors.npy"],
}


class Table:
    def __init__(self, rows: int) -> None:
        random = np.random.default_rng(1)
        self.ids = random.permutation(rows) * 7919
        self.words = np.char.add("w", self.ids.astype(str))
        # Six decimals, as word2vec and GloVe write them.
        self.vectors = random.standard_normal((rows, WIDTH), np.float32).round(6)
        np.save("ids.npy", self.ids)
        np.save("words.npy", self.words.astype(bytes))
        np.save("vectors.npy", self.vectors)

    def columns(self) -> dict[str, pa.Array]:
        return {f"x{i}": pa.array(self.vectors[:, i]) for i in range(WIDTH)}

    def lists(self) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(self.vectors.ravel(), WIDTH)

    def write_safetensors(self, path: str) -> None:
        safetensors.numpy.save_file({"keys": self.ids, "values": self.vectors}, path)

    def write_npz(self, path: str) -> None:
        np.savez(path, ids=self.ids, vectors=self.vectors)

    def write_deflated_npz(self, path: str) -> None:
        np.savez_compressed(path, ids=self.ids, vectors=self.vectors)

    def write_parquet(self, path: str) -> None:
        lists = self.lists().cast(pa.list_(pa.float32()))
        pq.write_table(pa.table({"id": self.ids, "v": lists}), path)

    def write_csv(self, path: str) -> None:
        pyarrow.csv.write_csv(pa.table({"id": self.ids, **self.columns()}), path)

    def write_json_lines(self, path: str) -> None:
        texts = pc.binary_join(self.lists().cast(pa.list_(pa.string())), ",")
        with open(path, "w") as file:
            for key, text in zip(self.ids, texts, strict=True):
                file.write(f'{{"id":{key},"v":[{text}]}}\n')

    def write_word2vec_binary(self, path: str) -> None:
        vectors = KeyedVectors(WIDTH)
        vectors.add_vectors(self.words.tolist(), self.vectors)
        vectors.save_word2vec_format(path, binary=True)

    def write_word2vec_text(self, path: str) -> None:
        options = pyarrow.csv.WriteOptions(
            include_header=False, delimiter=" ", quoting_style="none"
        )
        with open(path, "wb") as file:
            file.write(b"%d %d\n" % self.vectors.shape)
            pyarrow.csv.write_csv(pa.table({"word": self.words, **self.columns()}), file, options)


# Each one's file, its keys, and what writes it.
FORMATS: dict[str, tuple[str, str, Callable[[Table, str], None]]] = {
    "safetensors": ("m.safetensors", "ids", Table.write_safetensors),
    "npz": ("m.npz", "ids", Table.write_npz),
    "npz, deflated": ("m.npz", "ids", Table.write_deflated_npz),
    "Parquet": ("m.parquet", "ids", Table.write_parquet),
    "word2vec, binary": ("m.bin", "words", Table.write_word2vec_binary),
    "word2vec, text": ("m.vec", "words", Table.write_word2vec_text),
    "CSV": ("m.csv", "ids", Table.write_csv),
    "JSON Lines": ("m.jsonl", "ids", Table.write_json_lines),
}


def load(address: str, rows: int, arguments: list[str]) -> Figures:
    command = [str(BUILD / "bin/tensorops"), "-a", address, "map"]
    # A child of this process would count its memory too.
    measure = ["/usr/bin/time", "--format", "%U %S %M", "--output", "usage"]
    start = time.perf_counter()
    result = subprocess.run(
        [*measure, *command, "load", "m", *arguments], capture_output=True, text=True, check=False
    )
    seconds = time.perf_counter() - start
    if not result.stdout.startswith(f"Loaded m: {rows} entries"):
        raise RuntimeError(result.stdout + result.stderr)
    subprocess.run([*command, "delete", "m"], check=True)
    user, system, kibibytes = map(float, Path("usage").read_text().split())
    return {"Seconds": seconds, "Client's CPU": user + system, "Client's MiB": kibibytes / 1024}


def report(address: str, rows: int) -> None:
    table = Table(rows)
    titles = "MB", "Seconds", "Client's CPU", "Client's MiB", ".npy, seconds", "Speed of .npy"
    print_header(f"{rows:,} rows", *titles)
    notes = ""
    for name in filter(is_wanted, FORMATS):
        path, keys, write = FORMATS[name]
        write(table, path)
        os.sync()
        sides = [partial(load, address, rows, each) for each in ([path], BASELINES[keys])]
        ours, baseline = map(medians, alternate(sides, 5))
        seconds, npy = ours["Seconds"], baseline["Seconds"]
        print_row(
            name, Path(path).stat().st_size / 1e6, *ours.values(), npy, f"{npy / seconds:.0%}"
        )
        if name == "word2vec, text":
            start = time.perf_counter()
            KeyedVectors.load_word2vec_format(path)
            theirs = time.perf_counter() - start
            notes += f"\ngensim reads the text in {theirs:.2f} s, {theirs / seconds:.1f} times ours"
        if name == "npz, deflated":
            start = time.perf_counter()
            with zipfile.ZipFile(path) as archive:
                archive.testzip()
            notes += f"\nzlib alone inflates the .npz in {time.perf_counter() - start:.2f} s"
        Path(path).unlink()
    print(notes)


@case("files", "time")
def files() -> None:
    """`tensorops map load` of each format, beside .npy and gensim. Needs 2 GB of disk."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory), tensorops_server() as server:
        for rows in size([100_000, 1_000_000], [100]):
            report(server.address, rows)
