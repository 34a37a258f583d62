"""Runs the body of an ONNX graph on torch's memory."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import onnx.parser
import onnxruntime
import torch
from onnx import TensorProto
from torch import Tensor


def get_type_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return {"float32": "float", "float64": "double"}.get(name, name)


def get_type_code(dtype: torch.dtype) -> int:
    return int(TensorProto.DataType.Value(get_type_name(dtype).upper()))


def build_model(code: str, inputs: Sequence[Tensor], dtype: torch.dtype) -> bytes:
    """`code` is "OPSET: BODY". The body reads x0, x1, ... and writes y0, y1, ..."""
    opset, body = code.replace("$T", str(get_type_code(dtype))).split(":", 1)
    feeds = (
        f"{get_type_name(x.dtype)}[{', '.join(f'x{i}_{axis}' for axis in range(x.dim()))}] x{i}"
        for i, x in enumerate(inputs)
    )
    outputs = (f"y{i}" for i in range(4) if f"y{i}" in body)
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    text = f"{header} probe ({', '.join(feeds)}) => ({', '.join(outputs)}) {{ {body} }}"
    return bytes(onnx.parser.parse_model(text.replace("[]", "")).SerializeToString())


@cache
def create_session(model: bytes, provider: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    settings = {}
    if provider != "CPUExecutionProvider":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if provider == "CUDAExecutionProvider":
        settings["arena_extend_strategy"] = "kSameAsRequested"
        settings["cudnn_conv_algo_search"] = "HEURISTIC"
    return onnxruntime.InferenceSession(model, options, [(provider, settings)], enable_fallback=0)


def run_onnx(
    provider: str, code: str, inputs: list[Tensor], sizes: dict[str, Any], poisoned: list[Tensor]
) -> list[Tensor]:
    session = create_session(build_model(code, inputs, sizes["T"]), provider)
    device = inputs[0].device
    if not poisoned:
        results = session.run(None, {f"x{i}": x.cpu().numpy() for i, x in enumerate(inputs)})
        return [torch.tensor(result, device=device) for result in results]
    binding = session.io_binding()
    for bind, name, xs in (binding.bind_input, "x", inputs), (binding.bind_output, "y", poisoned):
        for i, x in enumerate(xs):
            bind(f"{name}{i}", device.type, 0, get_type_code(x.dtype), x.shape, x.data_ptr())
    if device.type == "cuda":
        torch.cuda.synchronize()
    session.run_with_iobinding(binding)
    return poisoned
