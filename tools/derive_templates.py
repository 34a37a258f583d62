"""Derives the probe's templates from torch's OpInfo samples and ONNX's node tests.

A sample is a small call. It becomes a template if, on the CPU, some choice of its axes can grow
while the op stays independent along them. Run it from the repository's root.
"""

import json
import multiprocessing
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from math import prod
from typing import Any

import torch

import bigsafe
import op_samples
from bigsafe.probe.cases import TEMPLATE_DIRECTORY, Template
from bigsafe.probe.differential_test import DifferentialTest, Runner, run_torch
from bigsafe.probe.run_onnx import run_onnx
from bigsafe_shims.onnxruntime.split_rules.rules import SAFE_BY_CONSTRUCTION
from op_samples import Sample

FORMS_PER_OP = 3
SAMPLES_PER_OP = 24
ROW_LENGTH = 48
# They touch no elements, or their output's size depends on data.
EXCLUDED_OPS = (
    *SAFE_BY_CONSTRUCTION,
    "Compress",
    "Unique",
    "OptionalGetElement",
    "TfIdfVectorizer",
)
MAX_SECONDS_PER_ELEMENT = 3e-7


def label_batch_axes(sample: Sample) -> Iterator[tuple[list[list[int | str]], bool]]:
    """Yield each way to label the leading axes N, with and without the size arguments."""
    shapes = [spec["shape"] for spec in sample.inputs]
    same_batch = [i for i, shape in enumerate(shapes) if i and shape[:1] == shapes[0][:1]][:4]
    for count in range(len(same_batch), -1, -1):
        for indices in combinations(same_batch, count):
            labeled = [["N", *s[1:]] if i in (0, *indices) else s for i, s in enumerate(shapes)]
            for in_arguments in (False, True):
                yield labeled, in_arguments


def label_row_axes(shapes: list[list[int | str]]) -> Iterator[tuple[list[list[int | str]], bool]]:
    row = shapes[0][-1]
    if row != "N":
        for count in (len(shapes), 2, 1):
            labeled = [
                [*s[:-1], "R"] if i < count and s[-1:] == [row] else s for i, s in enumerate(shapes)
            ]
            for in_arguments in (False, True):
                yield labeled, in_arguments


def run_small_test(
    template: Template, run: Runner, split_dim: str = "N", unit: int = 24
) -> DifferentialTest | None:
    spec = {"cut": split_dim, "unit": unit, "sizes": {"N": 2, "R": ROW_LENGTH}, "device": "cpu"}
    test = DifferentialTest(template | spec | {"dtype": "float32"}, run)
    try:
        if test.run_small():
            return None
    except Exception:
        return None
    # An output of all NaN or all zeros would hide wrong indexing.
    return test if test.prototypes and test.prototypes[0].nan_to_num().ne(0).any() else None


def derive_template(sample: Sample, run: Runner) -> Template | None:
    def build_template(shapes: list[list[int | str]], names: dict[str, int]) -> Template:
        inputs = [spec | {"shape": s} for spec, s in zip(sample.inputs, shapes, strict=True)]
        return {"op": sample.op, "call": sample.render(names), "inputs": inputs}

    first = sample.inputs[0]["shape"]
    for shapes, batch_in_arguments in label_batch_axes(sample):
        names = {"N": first[0]} if batch_in_arguments else {}
        if run_small_test(build_template(shapes, names), run):
            for rows, row_in_arguments in label_row_axes(shapes):
                template = build_template(
                    rows, names | ({"R": first[-1]} if row_in_arguments else {})
                )
                if run_small_test(template, run):
                    return template
            return build_template(shapes, names)
    return None


def is_fast(template: Template, run: Runner) -> bool:
    row = prod(n for n in template["inputs"][0]["shape"] if isinstance(n, int))
    row *= ROW_LENGTH if "R" in template["inputs"][0]["shape"] else 1
    test = run_small_test(template, run)
    n = 2**16 // row + 1
    inputs, start = test.create_inputs(n), time.perf_counter()
    outputs = run(template["call"], inputs, test.get_sizes(n), [])
    elements = max(tensor.numel() for tensor in (*inputs, *outputs))
    return time.perf_counter() - start < MAX_SECONDS_PER_ELEMENT * elements


def run_isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a subprocess. Return None if it crashes on inconsistent sizes."""
    pipe, child_pipe = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=lambda: child_pipe.send(function(*arguments))
    )
    process.start()
    child_pipe.close()
    try:
        return pipe.recv()
    except EOFError:
        return None
    finally:
        process.join()


def select_templates(samples: list[Sample], run: Runner) -> list[Template]:
    """Return a few templates of one op that are likely to dispatch to different kernels."""
    by_kind: dict[object, Template] = {}
    ranked = sorted(samples, key=Sample.compute_sort_key)
    for sample in ranked[:: max(len(ranked) // SAMPLES_PER_OP, 1)]:
        if template := derive_template(sample, run):
            shapes = [spec["shape"] for spec in template["inputs"]]
            rowwise = "R" in shapes[0] and not run_small_test(template, run, "R", 192)
            kind = "R" not in shapes[0], not rowwise, str(["N" in s for s in shapes]), sample.modes
            by_kind.setdefault(kind, template)
    # The best of each kind of axis first, since those differ most.
    groups: dict[object, list[Template]] = defaultdict(list)
    for kind in sorted(by_kind, key=lambda kind: kind[:2]):
        groups[kind[:2]].append(by_kind[kind])
    ordered = [group[i] for i in range(FORMS_PER_OP) for group in groups.values() if i < len(group)]
    with_row = [t for t in ordered if "R" in t["inputs"][0]["shape"]]
    return [template for template in (with_row or ordered)[:FORMS_PER_OP] if is_fast(template, run)]


def write_templates(
    name: str, samples: Iterator[Sample], run: Runner, has_rule: Callable[[str], bool]
) -> None:
    by_op: dict[str, dict[str, Sample]] = defaultdict(dict)
    for sample in samples:
        if sample.inputs and sample.inputs[0]["shape"] and sample.op[5:] not in EXCLUDED_OPS:
            by_op[sample.op].setdefault(sample.render({}) + str(sample.inputs), sample)
    lines = [
        json.dumps(template | {"derived": True} | ({"ruled": True} if has_rule(op) else {})) + "\n"
        for op in sorted(by_op)
        for template in run_isolated(select_templates, list(by_op[op].values()), run) or ()
    ]
    (TEMPLATE_DIRECTORY / f"derived-{name}.jsonl").write_text("".join(lines), "utf-8")
    print(f"{name}: {len(lines)} templates")


def main() -> None:
    from bigsafe_shims.torch.rules import RULES

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # A thread pool does not survive a fork.
    bigsafe.configure(mode="off")
    run_on_cpu = partial(run_onnx, "CPUExecutionProvider")
    write_templates("onnx", op_samples.generate_onnx_samples(), run_on_cpu, lambda op: False)
    write_templates(
        "aten", op_samples.generate_aten_samples(), run_torch, lambda op: op[5:] in RULES
    )


if __name__ == "__main__":
    main()
