"""Small ONNX models, and pipelines that run them."""

import numpy as np
import onnx
import onnx.parser
import tensorops
from onnx import helper, numpy_helper

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "local": 1, "com.microsoft": 1]>'


def parse(text, **weights):
    model = onnx.parser.parse_model(f"{HEADER}\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def pipeline_of(model, *, file=None, **options):
    """Has the model's own inputs and outputs. With `file`, it sends those bytes in its place."""
    pipeline = tensorops.Pipeline()
    inputs = {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        shape = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in kind.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        inputs[value.name] = pipeline.input(value.name, dtype, shape)
    outputs = pipeline.onnx(model.SerializeToString(), inputs, name="model", **options)
    for name, value in outputs.items():
        pipeline.output(name, value)
    if file is not None:
        pipeline._models["model.onnx"] = file
    return pipeline


def scaler(factor):
    return parse("g (float[N] x) => (float[N] y) { y = Mul(x, k) }", k=np.float32(factor))


def dense(seed=0, width=8, hidden=16):
    """A two-layer head, and the same in NumPy."""
    random = np.random.default_rng(seed)
    first = random.normal(0, width**-0.5, (width, hidden)).astype(np.float32)
    bias = random.normal(0, 1, hidden).astype(np.float32)
    second = random.normal(0, hidden**-0.5, (hidden, 1)).astype(np.float32)
    model = parse(
        f"""g (float[N, {width}] x) => (float[N, 1] score) {{
            a = Gemm(x, first, bias)
            b = Relu(a)
            c = MatMul(b, second)
            score = Sigmoid(c)
        }}""",
        first=first,
        bias=bias,
        second=second,
    )
    return model, lambda x: 1 / (1 + np.exp(-(np.maximum(x @ first + bias, 0) @ second)))


def dlrm():
    """Embeddings, their pairwise products, and a normalised head."""
    random = np.random.default_rng(1)
    return parse(
        """g (int64[N, 3] ids, float[N, 4] x) => (float[N, 1] score) {
            one = Constant<value = int64[1] {1}>()
            rows = Gather(table, ids)
            bottom = Unsqueeze(x, one)
            all = Concat<axis = 1>(rows, bottom)
            turned = Transpose<perm = [0, 2, 1]>(all)
            products = MatMul(all, turned)
            flat = Flatten(products)
            picked = Gather<axis = 1>(flat, pairs)
            normal = LayerNormalization(picked, scale)
            logit = Gemm<transB = 1>(normal, top)
            score = Sigmoid(logit)
        }""",
        table=random.normal(size=(5, 4)).astype(np.float32),
        pairs=np.array([4, 8, 9, 12, 13, 14]),
        scale=np.ones(6, np.float32),
        top=random.normal(size=(1, 6)).astype(np.float32),
    )


def trees():
    """Two stumps, in the form that LightGBM's converter writes."""
    return parse("""g (float[N, 2] x) => (float[N, 1] score) {
        score = ai.onnx.ml.TreeEnsembleRegressor<
            n_targets = 1, nodes_treeids = [0, 0, 0, 1, 1, 1], nodes_nodeids = [0, 1, 2, 0, 1, 2],
            nodes_featureids = [0, 0, 0, 1, 0, 0], nodes_values = [0.5, 0.0, 0.0, 2.0, 0.0, 0.0],
            nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF", "BRANCH_LEQ", "LEAF", "LEAF"],
            nodes_truenodeids = [1, 0, 0, 1, 0, 0], nodes_falsenodeids = [2, 0, 0, 2, 0, 0],
            target_treeids = [0, 0, 1, 1], target_nodeids = [1, 2, 1, 2], target_ids = [0, 0, 0, 0],
            target_weights = [1.0, 2.0, 10.0, 20.0]>(x)
    }""")


def counter():
    """Adds 1 to each element of x, n times."""
    return parse("""g (int64 n, float[N] x) => (float[N] y) {
        y = Loop<body = body (int64 i, bool go, float[N] sum) => (bool again, float[N] next) {
            one = Constant<value = float {1}>()
            again = Identity(go)
            next = Add(sum, one)
        }>(n, "", x)
    }""")
