"""A runtime for MLServer, which runs an ONNX model on one thread for each call.

With an items.npz beside the model, a call is one user and the items' row numbers, named "id".
"""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Model(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        path = self.settings.parameters.uri
        self._session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        self._threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        items = Path(path).with_name("items.npz")
        self._items = dict(np.load(items)) if items.exists() else {}
        return True

    async def predict(self, payload: Any) -> Any:
        inputs = {each.name: NumpyCodec.decode_input(each) for each in payload.inputs}
        if self._items:
            ids = inputs.pop("id")
            inputs = {name: row.repeat(len(ids), 0) for name, row in inputs.items()}
            inputs |= {name: rows[ids] for name, rows in self._items.items()}
        (scores,) = await asyncio.wrap_future(self._threads.submit(self._session.run, None, inputs))
        output = NumpyCodec.encode_output("output", scores)
        return InferenceResponse(model_name=self.name, outputs=[output])
