"""The notation that says how an op may be split, shared by every runtime.

A signature has one term for each tensor, as in einsum: ``"m k, k n -> m n"``. The last term
of either side stands for any further tensors. A term is made of:

``m``    an axis that may be split, at the same indices in every tensor that has it
``?m``   the same, but the tensor may lack it or broadcast along it
``...``  any number of such axes, aligned at the right and broadcast
``_``    an axis that stays unsplit
``*``    any number of axes that stay unsplit
``M``    an axis that stays unsplit, of one length in every tensor that has it
``0``    an axis of length zero
``=``    first in an output's term: every chunk gives this same output

A label that some output lacks is a reduction. It is split only if the rule is `summed`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from bigsafe.planning.calls import Axes, Operand, Shape

Shapes = Sequence[Shape | None]  # None: an optional tensor that is left out
Params = Mapping[str, Any]


class MismatchError(ValueError):
    """The shapes do not fit the signature, so the call is not a valid one."""


class Rule(NamedTuple):
    signature: str | Callable[[Shapes, Params], str]
    # Axes of the first input that stay unsplit, where that depends on the arguments.
    unsplit_axes: Callable[[Shapes, Params], Iterable[int]] | None = None
    # The output shapes, where the signature does not give them.
    shape_function: Callable[[Shapes, Params], Sequence[Shape]] | None = None
    # Whether the results of chunks along a reduced axis add up to the result.
    summed: bool = False
    # The argument that scales an addend; it is zero in all but the first chunk of a sum.
    addend_scale_name: str | None = None
    # The arguments that differ for a chunk, given its slices and its output shapes.
    chunk_arguments: Callable[[Params, dict[str, slice], Sequence[Shape]], Params] | None = None
    # For a mean: what the first output's sum is divided by.
    mean_divisor: Callable[[Params], int] | None = None
    # Buffers or products of sizes inside an accelerator's kernel, given the inputs and outputs.
    intermediate_shapes: (
        Callable[[Sequence[Operand], Params], Sequence[tuple[Shape, Axes]]] | None
    ) = None
    # The kernel's workspace, in multiples of a chunk's bytes.
    workspace_factor: int = 0
    # Whether these arguments lead to a kernel that is safe by construction.
    is_exempt: Callable[[Params], bool] | None = None
    # Names in `limits.LIMITS` that apply on an accelerator, and on the CPU.
    limits: tuple[str, ...] = ()
    host_limits: tuple[str, ...] = ()
    # Those that apply only for some arguments, on an accelerator. Chunks always stay within them.
    conditional_limits: Callable[[Params], tuple[str, ...]] = lambda params: ()

    def parse_terms(
        self, inputs: Shapes, params: Params
    ) -> tuple[list[list[str]], list[list[str]]]:
        text = self.signature if isinstance(self.signature, str) else self.signature(inputs, params)
        return _parse_signature(text)

    def compute_output_shapes(self, inputs: Shapes, params: Params) -> Sequence[Shape]:
        if self.shape_function:
            return self.shape_function(inputs, params)
        input_terms, output_terms = self.parse_terms(inputs, params)
        extents = _collect_extents(inputs, _expand_terms(input_terms, inputs), set()) | {"0": 0}
        expansions = {
            "=": [],
            "...": sorted((label for label in extents if label[0] == "-"), key=int),
        }
        return [
            tuple(extents[a] for token in term for a in expansions.get(token, [token]))
            for term in output_terms
        ]

    def expand_terms(self, inputs: Shapes, outputs: Shapes, params: Params) -> list[list[str]]:
        """Return one token for each axis of each tensor. The axes of ``...`` end with "-1"."""
        input_terms, output_terms = self.parse_terms(inputs, params)
        return _expand_terms(input_terms, inputs) + _expand_terms(output_terms, outputs)

    def label_axes(self, inputs: Shapes, outputs: Shapes, params: Params) -> list[Axes]:
        """Return the splittable axes of each input and then of each output."""
        shapes = [*inputs, *outputs]
        labels = self.expand_terms(inputs, outputs, params)
        unsplit = {"_", "0"} | {token for tokens in labels for token in tokens if token.isupper()}
        if self.unsplit_axes:
            try:
                unsplit |= {
                    _strip_broadcast_marker(labels[0][axis])
                    for axis in self.unsplit_axes(inputs, params)
                }
            except IndexError:
                raise MismatchError("an axis is out of range") from None
        extents = _collect_extents(shapes, labels, unsplit)
        terms = self.parse_terms(inputs, params)[1]
        results = [
            labels[len(inputs) + i]
            for i, shape in enumerate(outputs)
            if shape is not None and "=" not in _get_term(terms, i)
        ]
        if not self.summed:
            unsplit |= {label for label in extents if any(label not in axes for axes in results)}
        return [
            tuple(
                None if label in unsplit or n != extents[label] else label
                for label, n in zip(map(_strip_broadcast_marker, axes), shape or (), strict=True)
            )
            for axes, shape in zip(labels, shapes, strict=True)
        ]


GEMM = Rule(
    "m k, k n -> m n", summed=True, limits=("leading dimension", "leading dimension in bytes")
)


def along(*names: str) -> Callable[[Shapes, Params], list[int]]:
    """Return an `unsplit_axes` function for the axes that the arguments in `names` give."""
    return lambda inputs, params: [params[name] for name in names] if inputs[0] else []


@cache
def _parse_signature(signature: str) -> tuple[list[list[str]], list[list[str]]]:
    inputs, outputs = signature.split("->")
    return [t.split() for t in inputs.split(",")], [t.split() for t in outputs.split(",")]


def _strip_broadcast_marker(token: str) -> str:
    return token.removeprefix("?")


def _get_term(terms: list[list[str]], index: int) -> list[str]:
    return terms[min(index, len(terms) - 1)]


def _expand_terms(terms: list[list[str]], shapes: Shapes) -> list[list[str]]:
    return [
        [] if shape is None else _expand_term(_get_term(terms, i), len(shape))
        for i, shape in enumerate(shapes)
    ]


def _expand_term(term: list[str], rank: int) -> list[str]:
    variadic_count = rank - sum(token not in ("...", "*", "=") for token in term)
    expansions = {
        "...": [str(axis) for axis in range(-variadic_count, 0)],
        "*": ["_"] * variadic_count,
        "=": [],
    }
    labels = [label for token in term for label in expansions.get(token, [token])]
    while len(labels) > rank and labels[0][0] == "?":
        del labels[0]
    if len(labels) != rank:
        raise MismatchError(f"{' '.join(term)} does not fit {rank} axes")
    return labels


def _collect_extents(shapes: Shapes, labels: list[list[str]], unsplit: set[str]) -> dict[str, int]:
    extents: dict[str, int] = {}
    broadcast: dict[str, int] = {}
    for shape, tokens in zip(shapes, labels, strict=True):
        for token, n in zip(tokens, shape or (), strict=True):
            label = _strip_broadcast_marker(token)
            if label in unsplit or label == "_":
                continue
            if n == 1 and token[0] in "?-":
                broadcast[label] = 1
            elif extents.setdefault(label, n) != n:
                raise MismatchError(f"axis {label} is both {extents[label]} and {n}")
    return broadcast | extents
