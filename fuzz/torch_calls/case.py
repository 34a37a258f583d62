"""Runs a generated call in one of its forms, without the guard and with it."""

import warnings
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

import bigsafe
from bigsafe_shims.torch import op_classification
from bigsafe_shims.torch.rules import get_rule
from fuzz.runner import KnownRuntimeBugError
from fuzz.torch_calls import runtime_bugs
from fuzz.torch_calls.comparison import NanPolicy, Observation, assert_equivalent, get_nan_policy
from fuzz.torch_calls.op_call import OpCall, aten, find_overload, list_out_names
from fuzz.torch_calls.sampler import Sampler, TensorSpec, make_contiguous_spec

_FORM_WEIGHTS = {
    "functional": 3,
    "out": 3,
    "in_place": 3,
    "backward": 3,
    "double_backward": 1,
    "backward_op": 1.5,  # One op of the backward pass, called directly and often with `out=`.
}
# The limit is the largest tensor's element count times one of these, which bounds the chunk count.
_LIMIT_FACTORS = (0.12, 0.2, 0.3, 0.3, 0.45, 0.45, 0.6, 0.6, 0.8, 0.99, 0.99, 1, 4)
_MIN_LIMIT = 4


def _map_leaves(function: Any, kind: type, value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_map_leaves(function, kind, item) for item in value]
    if isinstance(value, dict):
        return {name: _map_leaves(function, kind, item) for name, item in value.items()}
    return function(value) if isinstance(value, kind) else value


def _list_leaves(kind: type, value: Any) -> list[Any]:
    leaves: list[Any] = []
    _map_leaves(leaves.append, kind, value)
    return leaves


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _widen_dtype(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.complex128
        if dtype.is_complex
        else torch.float64
        if dtype.is_floating_point
        else dtype
    )


class _BackwardOpRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[OpCall] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def make_spec(tensor: Tensor) -> TensorSpec:
            return TensorSpec(tensor.detach().clone(), tensor.stride())

        if "backward" in op.__name__ and get_rule(op_classification.get_family(op.__name__)):
            self.calls.append(OpCall(op, *_map_leaves(make_spec, Tensor, [args, kwargs or {}])))
        return op(*args, **kwargs or {})


class TorchCase:
    def __init__(self, call: OpCall, sampler: Sampler) -> None:
        self.call, self.name, self._sampler = call, call.name, sampler
        self._limit_factor = sampler.choice(_LIMIT_FACTORS)
        self.limit = _MIN_LIMIT
        # Drawn by the first run, which shows their shapes, and reused by the later ones.
        self._out_specs: dict[str, TensorSpec] = {}
        self._gradient_specs: dict[int, list[TensorSpec]] = {}
        specs = _list_leaves(TensorSpec, [call.args, call.kwargs])
        self._requires_grad = [
            spec.is_differentiable and _is_inexact(spec.values) and sampler.draw_bool(0.85)
            for spec in specs
        ]
        forms = ["functional"]
        forms += ["out"] * bool(find_overload(call.op, False))
        forms += ["in_place"] * bool(find_overload(call.op, True))
        if call.is_differentiable and any(self._requires_grad):
            forms += ["backward", "double_backward", "backward_op"]
        (self.form,) = sampler.choices(forms, [_FORM_WEIGHTS[form] for form in forms])

    def __str__(self) -> str:
        call = self.call
        details = {"out": self._out_specs, "output gradients": self._gradient_specs}
        text = "".join(f", {name} {value}" for name, value in details.items() if value)
        return f"{call.name} {call.args} {call.kwargs}, form {self.form}, limit {self.limit}{text}"

    def run_unguarded(self) -> list[Observation]:
        with warnings.catch_warnings(action="ignore"):
            if self.form == "backward_op":
                self._select_backward_op()
            runtime_bugs.check_call(self.call, self.form)
            if self.form == "out":
                self._draw_out_specs()
                runtime_bugs.check_out(self.call, list(self._out_specs.values()))
            expected = self._run_unless_layout_bug()
        largest = max(observation.tensor.numel() for observation in expected)
        self.limit = max(int(largest * self._limit_factor), _MIN_LIMIT)
        return expected

    def check_guarded(self, expected: Any) -> None:
        def compute_reference() -> list[Observation]:
            with bigsafe.override(mode="off"):
                return self._run_call(in_double_precision=True)

        with warnings.catch_warnings(action="ignore"):
            with bigsafe.override(limit=self.limit):
                actual = self._run_call()
            assert_equivalent(
                actual,
                expected,
                compute_reference,
                self._get_nan_policy(),
                tolerance_factor=self._get_tolerance_factor(),
            )

    def _get_tolerance_factor(self) -> float:
        """On a constant row, a norm multiplies the rounding error of the mean by `eps ** -0.5`."""
        x = self.call.args[0]
        is_expanded_norm = "_norm" in self.name and 0 in x.strides
        return 32 if is_expanded_norm and x.values.dtype == torch.float32 else 1

    def _get_nan_policy(self) -> NanPolicy:
        specs = _list_leaves(TensorSpec, [self.call.args, self.call.kwargs, self._gradient_specs])
        is_finite = all(spec.values.isfinite().all() for spec in specs if spec.is_differentiable)
        return (
            NanPolicy.EXACT
            if is_finite
            else get_nan_policy(self.name, self.call.kwargs.get("alpha", 1))
        )

    def _run_unless_layout_bug(self) -> list[Observation]:
        """Run unguarded. For an op with a known layout bug, check that it does not occur."""
        bug = runtime_bugs.find_layout_bug(self.name, self.form)
        if bug is None:
            return self._run_call()
        on_contiguous = self._run_call(all_contiguous=True)
        # Misplaced or unwritten elements can stand where NaN belongs, which only EXACT detects.
        is_exact = self.form == "out" or "attention" in self.name
        nan_policy = NanPolicy.EXACT if is_exact else self._get_nan_policy()
        try:
            expected = self._run_call()
            assert_equivalent(
                expected,
                on_contiguous,
                lambda: on_contiguous,
                nan_policy,
                compare_metadata=False,
            )
        except AssertionError:
            raise KnownRuntimeBugError(bug) from None
        return expected

    def _select_backward_op(self) -> None:
        self.form = "backward"
        runtime_bugs.check_call(self.call, self.form)
        with _BackwardOpRecorder() as recorder:
            self._run_call()
        if recorder.calls:
            self.call = self._sampler.choice(recorder.calls)
            self.name, self._gradient_specs = self.call.name, {}
            has_out = find_overload(self.call.op, False) and self._sampler.draw_bool(0.7)
            self.form = "out" if has_out else "functional"

    def _draw_out_specs(self) -> None:
        call, sampler = self.call, self._sampler
        args, kwargs = _map_leaves(TensorSpec.build_tensor, TensorSpec, [call.args, call.kwargs])
        outputs = _list_leaves(Tensor, call.op(*args, **kwargs))
        names = list_out_names(find_overload(call.op, False))
        is_masked = call.op is aten.convolution_backward.default and not all(args[-1])
        if len(names) != len(outputs) or is_masked:  # An output is undefined, or is a list.
            self.form = "functional"
            return
        is_empty = sampler.draw_bool(0.4)
        for name, output in zip(names, outputs, strict=True):
            is_resized = is_empty or sampler.draw_bool(0.05)
            values = torch.full([0] if is_resized else output.shape, 7).to(output.dtype)
            spec = TensorSpec(values, (1,)) if is_resized else sampler.draw_layout(values)
            self._out_specs[name] = replace(spec, is_neg=False)

    def _run_call(
        self, in_double_precision: bool = False, all_contiguous: bool = False
    ) -> list[Observation]:
        call, built = self.call, list[tuple[TensorSpec, Tensor]]()

        def build_tensor(spec: TensorSpec) -> Tensor:
            if all_contiguous:
                spec = make_contiguous_spec(spec.build_tensor().clone())
            dtype = _widen_dtype(spec.values.dtype) if in_double_precision else None
            dtype = None if spec.has_fixed_dtype else dtype
            built.append((spec, spec.build_tensor(dtype)))
            return built[-1][1]

        parameters = [call.args, call.kwargs]
        if in_double_precision:
            parameters = _map_leaves(_widen_dtype, torch.dtype, parameters)
        args, kwargs = _map_leaves(build_tensor, TensorSpec, parameters)
        inputs = [tensor for _, tensor in built]
        outs = _map_leaves(build_tensor, TensorSpec, self._out_specs)
        order = {"backward": 1, "double_backward": 2}.get(self.form, 0)
        pairs = zip(inputs, self._requires_grad, strict=True) if order else ()
        leaves = [tensor.requires_grad_() for tensor, requires_grad in pairs if requires_grad]
        has_overload = self.form in ("out", "in_place")
        op = find_overload(call.op, self.form == "in_place") if has_overload else call.op
        results = op(*args, **kwargs, **outs)
        if call.op is aten.convolution_backward.default:  # An unrequested gradient is unspecified.
            results = list(compress(results, args[-1]))
        outputs = _list_leaves(Tensor, results)
        for output, destination in zip(outputs, outs.values(), strict=False):
            assert output.data_ptr() == destination.data_ptr(), (
                "the result is not the out= argument"
            )
        with bigsafe.override(mode="off"), torch.no_grad():
            values = call.canonicalize(args, outputs) if call.canonicalize else outputs
        observations = [
            Observation(f"output {index}", output, value, call.is_exact)
            for index, (output, value) in enumerate(zip(outputs, values, strict=True))
        ]
        for level in range(1, order + 1):
            outputs = [output for output in outputs if output.requires_grad]
            if not outputs:
                break
            if level not in self._gradient_specs:
                self._gradient_specs[level] = [
                    self._sampler.draw_tensor(output.shape, output.dtype) for output in outputs
                ]
            seeds = [build_tensor(spec) for spec in self._gradient_specs[level]]
            if level < order:
                leaves = leaves + [seed.requires_grad_() for seed in seeds]
            gradients = torch.autograd.grad(
                outputs, leaves, seeds, create_graph=level < order, allow_unused=True
            )
            outputs = _list_leaves(Tensor, gradients)
            observations += [
                Observation(f"order-{level} gradient {index}", gradient, gradient, False)
                for index, gradient in enumerate(gradients)
                if gradient is not None
            ]
        for spec, tensor in built:
            spec.assert_layout_unchanged(tensor)
        return observations + [
            Observation(f"argument {index}", tensor, tensor, call.is_exact)
            for index, tensor in enumerate(inputs)
            if index or self.form != "in_place"
        ]
