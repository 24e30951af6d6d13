"""A model for Triton's Python backend, which runs the model.onnx in its folder on one thread.

Triton's wheel has no other backend.
"""

from pathlib import Path
from typing import Any

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        path = Path(arguments["model_repository"], "model.onnx")
        self._session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._respond(request) for request in requests]

    def _respond(self, request: Any) -> Any:
        (scores,) = self._session.run(None, {x.name(): x.as_numpy() for x in request.inputs()})
        return triton.InferenceResponse([triton.Tensor("output", scores)])
