"""The ONNX step that turns the lengths of bags into their row_splits."""

from collections.abc import Mapping

from ._onnx_graph import OPSET, onnx
from ._plan import ANY, Served, onnx_step


def row_splits_step(lengths: Mapping[str, Served]) -> dict[str, Served]:
    """One step that computes row_splits for each vector of lengths."""
    make = onnx.helper
    nodes = [
        make.make_node("Constant", [], ["axis"], value_int=0),
        make.make_node("Constant", [], ["pads"], value_ints=[1, 0]),
    ]
    inputs, outputs = [], []
    for name, x in lengths.items():
        nodes += [
            make.make_node("Pad", [name, "pads"], [f"{name}.padded"]),
            make.make_node("CumSum", [f"{name}.padded", "axis"], [f"{name}.splits"]),
        ]
        kind = make.np_dtype_to_tensor_dtype(x.dtype)
        inputs.append(make.make_tensor_value_info(name, kind, [None]))
        outputs.append(make.make_tensor_value_info(f"{name}.splits", kind, [None]))
    model = make.make_model_gen_version(
        make.make_graph(nodes, "row_splits", inputs, outputs),
        opset_imports=[make.make_opsetid("", OPSET)],
    )
    specs = {f"{name}.splits": (x.dtype, (ANY,)) for name, x in lengths.items()}
    results = onnx_step(model.SerializeToString(), dict(lengths), specs)
    return {name: results[f"{name}.splits"] for name in lengths}
