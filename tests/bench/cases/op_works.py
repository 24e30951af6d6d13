"""Each op, each kind of lookup, and whole models, on seeded inputs and with TensorFlow's peer."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import onnx
import tensorflow as tf
import tensorops
from measure import Array
from options import size

# The steps whose names start so are the work's kernel.
KERNEL = "kernel"
KEYS, WIDTH = size(100_000, 1_000), 64
WORDS = np.array([f"word-{i}" for i in range(KEYS)], object)
TABLE = np.random.default_rng(0).integers(-99, 99, (KEYS, WIDTH)).astype(np.float32)


@dataclass(frozen=True)
class Work:
    """One op."""

    name: str
    op: str
    # The op's fields that change with each call. A list is a repeated field.
    operands: dict[str, Array | list[Array]]
    # Takes the operands' tensors in order, and gives the first result or all of them.
    peer: Callable[..., Any]
    constants: dict[str, Any] = field(default_factory=dict)
    # The results that count, from the fields of a reply or of a step.
    results: Callable[[Any], list[Any]] = lambda fields: [fields["output"]]
    tolerance: ClassVar[float] = 1e-6

    @property
    def inputs(self) -> dict[str, Array]:
        lists = (each if isinstance(each, list) else [each] for each in self.operands.values())
        return {f"x{i}": array for i, array in enumerate(x for each in lists for x in each)}

    def _fields(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        given = iter(inputs.values())
        return self.constants | {
            name: [next(given) for _ in operand] if isinstance(operand, list) else next(given)
            for name, operand in self.operands.items()
        }

    def add_steps(self, pipeline: tensorops.Pipeline, inputs: Mapping[str, Any]) -> list[Any]:
        return self.results(pipeline.op(self.op, name=KERNEL, **self._fields(inputs)))

    def caller(self, pipeline_name: str, inputs: Mapping[str, Any]) -> Callable[[Any], Any]:
        """The call that a user of either Python client would make."""
        fields = self._fields(inputs)
        return lambda client: client.op(self.op, **fields)

    def first_result(self, reply: Any) -> Any:
        return self.results(reply)[0]


class Model:
    """An MLP on 13 dense columns and the mean of 8 rows, whose keys may be words."""

    tolerance = 1e-4

    def __init__(self, name: str, dense: Array, keys: Array, vocabulary: Any) -> None:
        self.name, self.inputs = name, {"dense": dense, "keys": keys}
        self._vocabulary = vocabulary if keys.dtype.hasobject else None
        self._table = tf.constant(TABLE)
        rng, shapes = np.random.default_rng(0), [(13 + WIDTH, 256), (256, 128), (128, 1)]
        self._weights = [rng.standard_normal(shape, np.float32) / 32 for shape in shapes]

    def peer(self, dense: Any, keys: Any) -> Any:
        ids = self._vocabulary.lookup(keys) if self._vocabulary else keys
        x = tf.concat([dense, tf.reduce_mean(tf.gather(self._table, ids), 1)], 1)
        for weights in self._weights[:-1]:
            x = tf.nn.relu(x @ weights)
        return tf.sigmoid(x @ self._weights[-1])

    def add_steps(self, pipeline: tensorops.Pipeline, inputs: Mapping[str, Any]) -> list[Any]:
        model = onnx.parser.parse_model(f"""
            <ir_version: 8, opset_import: ["": 17]>
            mlp (float[N, 13] dense, float[N, {WIDTH}] mean) => (float[N, 1] y) {{
                x = Concat<axis = 1>(dense, mean)
                a = MatMul(x, w0)  b = Relu(a)
                c = MatMul(b, w1)  d = Relu(c)
                e = MatMul(d, w2)  y = Sigmoid(e)
            }}""")
        for i, weights in enumerate(self._weights):
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{i}"))
        ids = inputs["keys"]
        if self._vocabulary:
            ids = pipeline.open_map("vocabulary").batch_lookup(ids, name=f"{KERNEL}_ids").values
        mean = pipeline.open_map("rows").batch_lookup(ids, combiner="mean", name=f"{KERNEL}_rows")
        given = {"dense": inputs["dense"], "mean": mean.values}
        outputs = pipeline.onnx(
            model.SerializeToString(), given, independent_rows=True, name=KERNEL
        )
        return [outputs["y"]]

    def caller(self, pipeline_name: str, inputs: Mapping[str, Any]) -> Callable[[Any], Any]:
        return lambda client: client.run_pipeline(pipeline_name, inputs)

    def first_result(self, reply: Any) -> Any:
        return reply.outputs["y"]


def load_maps(client: tensorops.Client) -> None:
    client.load_map("vocabulary", WORDS, np.arange(KEYS))
    client.load_map("rows", np.arange(KEYS), TABLE)


def works(rows: int, rng: np.random.Generator) -> Iterator[Work | Model]:
    ids, bags = rng.integers(KEYS, size=rows), rng.integers(KEYS, size=(rows, 8))
    words, small = WORDS[rng.integers(KEYS, size=rows)], rng.integers(100, size=rows)
    dense, wide = (rng.standard_normal((rows, width), np.float32) for width in (13, WIDTH))
    cuts = np.linspace(-2, 2, 100, dtype=np.float32).tolist()
    mean, variance = np.arange(13, dtype=np.float32), np.full(13, 4, np.float32)
    bins, seed = {"num_bins": 1000}, {"seed": [1, 2]}
    table = tf.constant(TABLE)
    entries = tf.lookup.KeyValueTensorInitializer(tf.constant(WORDS), np.arange(KEYS))
    vocabulary = tf.lookup.StaticHashTable(entries, -1)

    def shuffle(x: Any) -> Any:
        return tf.random.experimental.stateless_shuffle(x, [1, 2], alg="philox")

    def hashed(x: Any) -> Any:
        return tf.strings.to_hash_bucket_fast(x if x.dtype == tf.string else tf.as_string(x), 1000)

    def looked_up(fields: Any) -> list[Any]:
        return [fields["values"]]

    def crossed(*columns: Any) -> Any:
        return tf.sparse.cross_hashed([x[:, None] for x in columns], 1000).values

    yield Work(
        "Bucketize, 13 columns",
        "bucketize",
        {"input": dense},
        lambda x: tf.raw_ops.Bucketize(input=x, boundaries=cuts),
        {"boundaries": cuts},
    )
    yield Work("Shuffle, 64 floats", "stateless_shuffle", {"value": wide}, shuffle, seed)
    yield Work("Shuffle, ids", "stateless_shuffle", {"value": ids}, shuffle, seed)
    yield Work("Hash, strings", "hash", {"input": words}, hashed, bins)
    yield Work("Hash, ids", "hash", {"input": ids}, hashed, bins)
    yield Work("Cross, strings and ids", "cross", {"input": [words, ids]}, crossed, bins)
    yield Work(
        "Normalize, 13 columns",
        "normalize",
        {"input": dense},
        lambda x: (x - mean) / tf.sqrt(variance),
        {"mean": mean, "variance": variance},
    )
    yield Work(
        "Rescale, 13 columns",
        "rescale",
        {"input": dense},
        lambda x: x * 2 + 1,
        {"scale": 2.0, "offset": 1.0},
    )
    yield Work(
        "One-hot of 100",
        "encode",
        {"input": small},
        lambda x: tf.one_hot(x, 100),
        {"num_tokens": 100, "mode": "one_hot"},
    )
    yield Work(
        "Tokenize, 2 words",
        "tokenize",
        {"input": words + " AND"},
        lambda x: tf.strings.split(tf.strings.lower(x)).to_tensor(),
        {"lower": True, "split": "whitespace"},
    )
    yield Work("Concat, 2 of 13", "concat", {"input": [dense, dense]}, lambda *x: tf.concat(x, 1))
    yield Work(
        "Cast, 13 columns",
        "cast",
        {"input": dense},
        lambda x: tf.cast(x, tf.float64),
        {"dtype": np.float64},
    )
    yield Work(
        "Vocabulary",
        "batch_lookup",
        {"keys": words},
        vocabulary.lookup,
        {"map_name": "vocabulary"},
        looked_up,
    )
    yield Work(
        "Lookup, 64 floats",
        "batch_lookup",
        {"keys": ids},
        lambda x: tf.gather(table, x),
        {"map_name": "rows"},
        looked_up,
    )
    yield Work(
        "Sums of 8 rows",
        "batch_lookup",
        {"keys": bags},
        lambda x: tf.reduce_sum(tf.gather(table, x), 1),
        {"map_name": "rows", "combiner": "sum"},
        looked_up,
    )
    # TensorFlow has these two only for TPUs, so the peer cuts and joins with its plain ops.
    integers, floats = np.repeat(ids, 4), wide.ravel()
    mask = {"tuple_mask": np.array([[1, floats.size // 4], [0, rows]] * 4, np.int32)}
    yield Work(
        "MergeDedupData, 8 spans",
        "merge_dedup_data",
        {"integer_tensor": integers, "float_tensor": floats},
        lambda i, f: [*tf.split(f, 4), *tf.split(i, 4)],
        mask,
        lambda fields: [fields["output"][i] for i in range(8)],
    )
    pairs = zip(np.split(floats, 4), np.split(integers, 4), strict=True)
    yield Work(
        "SplitDedupData, 8 spans",
        "split_dedup_data",
        {"input": [span for pair in pairs for span in pair]},
        lambda *x: [tf.concat(x[::2], 0), tf.concat(x[1::2], 0)],
        mask,
        lambda fields: [fields["float_tensor"], fields["integer_tensor"]],
    )
    yield Model("An MLP on ids", dense, bags, vocabulary)
    yield Model("An MLP on words", dense, WORDS[bags], vocabulary)
