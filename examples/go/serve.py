"""Publishes a tiny ranker on a throwaway server, and runs a program with that server's address."""

import subprocess
import sys

import numpy as np
import onnx.parser
import tensorops

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    rank (int64[N] user, float[N] price) => (float[N] score) <float[2] taste = {1, -1}> {
        weight = Gather(taste, user)
        logit = Mul(weight, price)
        score = Sigmoid(logit)
    }""")
items = {"item": np.array([101, 102, 103]), "price": np.array([2, 0.5, 1], np.float32)}

with tensorops.serve() as server, tensorops.Client(server.address) as client:
    client.load_table("items", items, key="item")
    bundle = tensorops.convert.from_onnx(
        model.SerializeToString(),
        {"user": np.array([0, 1, 1]), **items},
        context=["user"],
        stored={"items": ("item", ["price"])},
    )
    client.publish("rank", bundle)
    subprocess.run([sys.argv[1], server.address], check=True)
