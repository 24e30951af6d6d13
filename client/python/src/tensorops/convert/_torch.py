"""Converts a PyTorch model: captures it, splits it, and makes a head or ONNX of what stayed."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .._dtypes import STRING
from .._pipelines._bundle import Bundle
from ._options import Options
from ._plan import Plan
from ._torch_capture import capture
from ._torch_head import split_bundle
from ._torch_inputs import Caller, Program
from ._torch_resize import find_resize
from ._torch_split import Splitter


def convert(module: Any, examples: Mapping[str, Any], options: Options) -> Bundle:
    is_program = isinstance(module, torch.export.ExportedProgram)
    if options.keys and (is_program or isinstance(module, nn.Module)):
        forward = (module.module() if is_program else module).forward
        examples = options.without_unused_keys(examples, inspect.signature(forward).parameters)
        # PyTorch has no strings.
        texts = {name for name, keys in options.keys.items() if keys.dtype == STRING}
        examples = {name: x for name, x in examples.items() if name not in texts}
    if is_program:
        module = Program(module, examples)
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            f"module is {type(module).__name__}, but needs to be a plain nn.Module or an "
            "ExportedProgram"
        )
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        if tensor.device.type != "cpu":
            raise ValueError(f"{name} is on {tensor.device}, but the server matches only the CPU")
    caller = Caller(module, examples)
    with _evaluating(module):
        # A lazy module has no weights to export until it has been called.
        caller.results(caller.examples)
        resize = find_resize(caller)
        captured = capture(caller, resize, options.whole)
        splitter = Splitter(captured, Plan(options), caller.examples, options.whole)
        splitter.split()
        if options.whole:
            from ._torch_onnx import onnx_bundle

            bundle = onnx_bundle(splitter, caller, resize)
        else:
            bundle = split_bundle(splitter, caller, resize)
    if resize is None:
        bundle._summary += (
            "\nChecked at one batch size: the model took no other made of the examples"
        )
    return bundle


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        # Tensors from inference mode do not count their changes.
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for each, training in modes.items():
            each.training = training
