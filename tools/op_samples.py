"""Small calls of each op, taken from torch's OpInfo database and ONNX's node tests."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count, islice
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Ops that are random, have no data, depend on ties or values, take minutes at these sizes, or
# accept inconsistent sizes.
_EXCLUDED_OPS = re.compile(
    r"empty|_like$|^new_|_copy$|linalg|cholesky|lu_|geqrf|ormqr|triangular|_fft|unique|nonzero"
    r"|fractional_max_pool.d_backward|grid_sampler_3d_backward"
    r"|masked_select|for_cpu|mkldnn|^_?slow_|median|^mode$|kthvalue|sparse|^_unsafe_view|^lift"
)
_SIZE_ARGUMENT = re.compile(r"size|shape|^N$")
# Pointwise ops share one indexing path, so a few represent them all.
_POINTWISE = {"add", "mul", "erf", "gelu", "where", "clamp", "clone", "silu", "gelu_backward"}
_OPSET = 18


class Sample(NamedTuple):
    op: str
    # Formats the call. A size argument that equals a value in the mapping is written as its key.
    render: Callable[[dict[str, int]], str]
    inputs: list[dict[str, Any]]
    modes: str = ""

    def compute_sort_key(self) -> tuple[object, ...]:
        """Sort first the most realistic inputs: floats with 3 or 4 axes, none of length 1."""
        shape = self.inputs[0]["shape"]
        return (
            "dtype" in self.inputs[0],
            abs(len(shape) - 3.4) > 1,
            1 in shape[1:],
            -len(self.inputs),
            prod(shape),
        )


def _build_input_spec(array: Any) -> dict[str, Any]:
    spec: dict[str, Any] = {"shape": list(array.shape)}
    dtype = str(array.dtype).removeprefix("torch.")
    if dtype != "float32":
        spec["dtype"] = dtype
    if dtype == "bool" or "int" in dtype:
        spec["high"] = 2 if dtype == "bool" else max(int(array.max()), 0) + 1
    return spec


def _render_aten(op: Any, args: Any, kwargs: Any, names: dict[str, int]) -> str:
    tensor_indices = count()

    def format_value(value: Any, argument: str, symbols: str = "N") -> str:
        if isinstance(value, torch.Tensor):
            return f"x{next(tensor_indices)}"
        if isinstance(value, list | tuple):
            item_symbols = ["N" * (i == 0) + "R" * (i == len(value) - 1) for i in range(len(value))]
            item_symbols[:1] = [
                "R" if argument == "normalized_shape" and len(value) == 1 else e
                for e in item_symbols[:1]
            ]
            return f"[{', '.join(map(format_value, value, [argument] * len(value), item_symbols))}]"
        if type(value) is int and _SIZE_ARGUMENT.search(argument) and "kernel" not in argument:
            return next((s for s in symbols if names.get(s) == value), str(value))
        return "T" if value is torch.float32 else repr(value)

    positional = [format_value(v, a.name) for v, a in zip(args, op._schema.arguments, strict=False)]
    keywords = [f"{name}={format_value(value, name)}" for name, value in kwargs.items()]
    return f"{op}({', '.join(positional + keywords)})"


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.samples: list[Sample] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        name = op.overloadpacket.__name__
        leaves = torch.utils._pytree.tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        is_supported = all(
            t.numel() and t.layout == torch.strided and not t.is_complex() for t in tensors
        )
        if (
            is_supported
            and op.namespace == "aten"
            and not (op.is_view or op._schema.is_mutable or _EXCLUDED_OPS.search(name))
            and torch.Tag.nondeterministic_seeded not in op.tags
            and (torch.Tag.pointwise not in op.tags or name in _POINTWISE)
            and "device" not in kwargs
        ):
            modes = str([leaf for leaf in leaves if isinstance(leaf, str)])
            render = partial(_render_aten, op, args, kwargs)
            self.samples.append(
                Sample(f"aten.{name}", render, list(map(_build_input_spec, tensors)), modes)
            )
        return result


def generate_aten_samples() -> Iterator[Sample]:
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        if not info.supports_dtype(torch.float32, "cpu") or _EXCLUDED_OPS.search(info.name):
            continue
        torch.manual_seed(0)
        samples = info.sample_inputs("cpu", torch.float32, requires_grad=info.supports_autograd)
        for sample in list(islice(samples, 60)):
            with suppress(Exception), _Recorder() as recorder:
                result = info(sample.input, *sample.args, **sample.kwargs)
                result = result[0] if isinstance(result, tuple | list) else result
                result.backward(torch.ones_like(result))
            yield from recorder.samples


def _build_onnx_sample(
    node: onnx.NodeProto, arrays: list[Any], schema: onnx.defs.OpSchema
) -> Sample:
    lines, names, inputs = [], [], []
    remaining_arrays = iter(arrays)
    for index, name in enumerate(node.input):
        if not name:
            names.append('""')
            continue
        array = np.asarray(next(remaining_arrays))
        formal = schema.inputs[min(index, len(schema.inputs) - 1)]
        has_input_type = formal.type_str == schema.inputs[0].type_str
        is_data = has_input_type or array.ndim > 1 or "ind" in formal.name.lower()
        if index == 0 or (is_data and array.ndim):
            names.append(f"x{len(inputs)}")
            inputs.append(_build_input_spec(array))
            continue
        tensor = onnx.numpy_helper.from_array(array)
        constant = onnx.helper.make_node("Constant", [], [f"c{index}"], value=tensor)
        lines.append(onnx.printer.to_text(constant))
        if has_input_type and array.dtype == np.float32:
            lines.append(f"k{index} = Cast<to = $T>(c{index})")
        names.append(lines[-1].split()[0])
    call = onnx.helper.make_node(node.op_type, [], [f"y{i}" for i in range(len(node.output))])
    call.attribute.extend(node.attribute)
    lines.append(onnx.printer.to_text(call).strip().removesuffix("()") + f"({', '.join(names)})")
    opset = max(schema.since_version, _OPSET)
    code = " ".join(f"{opset}: {' '.join(lines)}".split())
    modes = str([attribute.s for attribute in node.attribute if "mode" in attribute.name][:1])
    return Sample(f"onnx.{node.op_type}", lambda names: code, inputs, modes)


def generate_onnx_samples() -> Iterator[Sample]:
    from onnx.backend.test.case.node import collect_testcases

    for test in collect_testcases(None):
        nodes, arrays = test.model.graph.node, test.data_sets[0][0]
        is_numeric = all(isinstance(a, np.ndarray | np.generic) and a.size for a in arrays)
        if len(nodes) != 1 or nodes[0].domain or not is_numeric or not arrays:
            continue
        if not all(a.dtype.name in ("float32", "int64", "int32", "bool", "uint8") for a in arrays):
            continue
        for opset in range(_OPSET, onnx.defs.onnx_opset_version() + 1):
            with suppress(onnx.defs.SchemaError):
                yield _build_onnx_sample(
                    nodes[0], arrays, onnx.defs.get_schema(nodes[0].op_type, opset)
                )
                break
