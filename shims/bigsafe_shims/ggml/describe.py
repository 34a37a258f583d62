"""Builds a `Call` from a ggml node. Shapes are outermost first, the reverse of ggml's ``ne``."""

from types import ModuleType

from bigsafe import guard_status
from bigsafe.planning.calls import Call, Operand, Target
from bigsafe.planning.split_rules import Rule
from bigsafe.settings import INT32_MAX

from .bindings import Tensor

# These share one kernel. A source that is smaller than the result is tiled over it.
BINARY_OPS = ("ggml.ADD", "ggml.SUB", "ggml.MUL", "ggml.DIV", "ggml.REPEAT")
_BINARY_RULE = Rule("* -> ...", summed=True)
_VIEW_OPS = ("ggml.NONE", "ggml.VIEW", "ggml.RESHAPE", "ggml.PERMUTE", "ggml.TRANSPOSE")
_BLOCK_SIZE = 128


def describe_loop_index(row_length: int, target: Target) -> tuple[Operand, ...]:
    """The binary kernel's index after its last step along a row, if it exceeds int32.

    A GPU processes the row in two steps, so the index overflows from about 1.43e9 elements.
    """
    index = row_length - 1 + -(-max(row_length // 2, 1) // _BLOCK_SIZE) * _BLOCK_SIZE
    overflows = index > INT32_MAX and target.device != "cpu"
    return (Operand.create("loop index", (index,), 4),) if overflows else ()


def get_sources(node: Tensor) -> list[Tensor]:
    return [source.contents for source in node.src if source]


def describe_node(ggml: ModuleType, node: Tensor, target: Target) -> Call | None:
    """Return None if `node` launches no kernel."""
    op = f"ggml.{ggml.ggml_op_desc(node).decode()}"
    compute_flag = getattr(ggml, "GGML_TENSOR_FLAG_COMPUTE", 0)
    if op in _VIEW_OPS or node.flags & compute_flag != compute_flag:
        return None
    inputs = tuple(_build_operand(ggml, f"src{i}", src) for i, src in enumerate(get_sources(node)))
    result = _build_operand(ggml, "dst", node)
    internal: tuple[Operand, ...] = ()
    if op in BINARY_OPS:
        result = result._replace(axes=_BINARY_RULE.label_axes([], [result.shape], {})[0])
        internal = describe_loop_index(_merge_inner_axes(inputs, result), target)
    return Call(op, target, inputs, (result, *internal), node=node.name.decode(errors="replace"))


def _build_operand(ggml: ModuleType, name: str, tensor: Tensor) -> Operand:
    """A quantised tensor is counted in blocks, which is how the kernels address it."""
    itemsize, block = ggml.ggml_type_size(tensor.type), ggml.ggml_blck_size(tensor.type)
    rank = ggml.ggml_n_dims(tensor)
    shape = (tensor.ne[0] // block, *tensor.ne[1:rank])[::-1]
    strides = tuple(stride // itemsize for stride in tensor.nb[:rank])[::-1]
    operand = Operand.create(name, shape, itemsize, strides)
    if operand.element_count <= INT32_MAX < operand.element_count * block:
        guard_status.record_unchecked(
            "ggml", "the values inside a quantised tensor that has over 2^31 of them"
        )
    return operand


def _merge_inner_axes(inputs: tuple[Operand, ...], result: Operand) -> int:
    """The kernel merges the inner axes of contiguous sources, up to the first tiled axis."""
    row_length, *outer = result.shape[::-1]
    tile = inputs[-1].shape[::-1]
    if tile[0] == row_length and all(operand.is_contiguous for operand in inputs):
        for extent, tiled in zip(outer, tile[1:], strict=False):
            if extent != tiled:
                break
            row_length *= extent
    return row_length
