"""Starts the installed wheel's server, publishes a model, checks its scores, and uses Parquet."""

import numpy as np
import onnx.parser
import tensorops

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    rank (int64[N] item) => (float[N] score) <float[3] table = {-1, 0, 1}> {
        logit = Gather(table, item)
        score = Sigmoid(logit)
    }""")
bundle = tensorops.convert.from_onnx(model.SerializeToString(), {"item": np.arange(3)})
with tensorops.serve() as server, tensorops.Client(server.address) as client:
    client.publish("rank", bundle)
    scores = client.run_pipeline("rank", {"item": [2, 1]}).outputs["score"]
    client.load_map("m", [7], [0.5])
    client.export_parquet("m", "m.parquet")
    assert client.load_file("n", "m.parquet").size == 1
np.testing.assert_allclose(scores, [1 / (1 + np.exp(-1)), 0.5], rtol=1e-5)
print("Scores from", tensorops.__file__, scores)
