"""Ops that generate ranges or random numbers."""

import math

from bigsafe.planning.calls import Shape
from bigsafe.planning.planner import Chunk
from bigsafe.planning.split_rules import MismatchError, Params, Rule, Shapes

from .shape_functions import copy_shapes


def _is_integral(params: Params) -> bool:
    return all(isinstance(params[name], int) for name in ("start", "end", "step"))


def _format_arange(inputs: Shapes, params: Params) -> str:
    # For an integer output, torch truncates a fractional start and step.
    return "-> n" if _is_integral(params) or params["out"].is_floating_point() else "-> _"


def _infer_arange(inputs: Shapes, params: Params) -> list[Shape]:
    distance, step = params["end"] - params["start"], params["step"]
    try:
        length = -(-distance // step) if _is_integral(params) else math.ceil(distance / step)
    except (ArithmeticError, TypeError, ValueError):
        raise MismatchError(f"a range of {distance} with step {step} has no length") from None
    return [(max(length, 0),)]


def _slice_arange(params: Params, chunk: Chunk, outputs: Shapes) -> Params:
    indices, start, step = chunk["n"], params["start"], params["step"]
    # With `end` half a step early, floating-point rounding cannot change the element count.
    stop = indices.stop if _is_integral(params) else indices.stop - 0.5
    return {"start": start + indices.start * step, "end": start + stop * step}


def _slice_linspace(params: Params, chunk: Chunk, outputs: Shapes) -> Params:
    first, last = chunk["n"].start, chunk["n"].stop - 1
    fractions = (index / max(params["steps"] - 1, 1) for index in (first, last))
    start, end = (params["start"] * (1 - f) + params["end"] * f for f in fractions)
    return {"start": start, "end": end, "steps": last - first + 1}


_LINSPACE = Rule(
    lambda _, p: "-> n" if p["out"].is_floating_point() or p["out"].is_complex() else "-> _",
    shape_function=lambda inputs, params: [(params["steps"],)],
    chunk_arguments=_slice_linspace,
)
RULES = {
    **dict.fromkeys(("native_dropout", "_fused_dropout"), Rule("... -> ..., ...")),
    **dict.fromkeys(("poisson", "_standard_gamma"), Rule("... -> ...")),
    # Some CPU builds pass each thread's range to MKL, which takes a 32-bit count.
    **dict.fromkeys(
        ("bernoulli", "exponential"), Rule("... -> ...", is_exempt=lambda p: not p["self"].is_cpu)
    ),
    "_sample_dirichlet": Rule("... _ -> ... _", shape_function=copy_shapes(0), workspace_factor=2),
    # The factory forms cannot be hooked, but they all call these ``out=`` forms.
    "arange": Rule(_format_arange, shape_function=_infer_arange, chunk_arguments=_slice_arange),
    "range": Rule(
        "-> _", shape_function=lambda _, p: _infer_arange((), {**p, "end": p["end"] + p["step"]})
    ),
    **dict.fromkeys(("linspace", "logspace"), _LINSPACE),
}
