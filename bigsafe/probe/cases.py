"""Turns templates, which say how to call an op, into cases at sizes that overflow.

A template is one JSON line: `op`, `call`, and `inputs` whose shapes may hold "N", the axis to
grow, and "R", the row length. docs/probe.md lists the optional fields.
"""

import json
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bigsafe.planning.limits import GRID_MAX

Template = dict[str, Any]
Spec = dict[str, Any]  # the first argument of `DifferentialTest`
TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
RUNTIMES = {"aten": "torch", "onnx": "onnxruntime", "cupy": "cupy", "cublas": "cupy"}
_SIZE_FACTOR = 1.04
_ROW_LENGTH = 1024
# On the CPU the narrowest types come first, because little else fits in memory.
_DTYPES = {"cuda": ["float16", "float32"], "cpu": ["uint8", "float16", "float32"]}


class Case(NamedTuple):
    op: str
    name: str
    priority: int  # 0 and 1 are in the default run
    spec: Spec  # without "dtype"
    dtypes: list[str]  # the first that the op accepts is used
    n: int = 0  # the size of the split axis, or 0 to derive it from `element_count`
    element_count: int = 0  # of the largest tensor

    @property
    def runtime(self) -> str:
        return RUNTIMES[self.op.partition(".")[0]]

    @property
    def id(self) -> str:
        return f"{self.op} {self.name}"


def read_templates(paths: Iterable[Path]) -> list[Template]:
    templates = []
    for path in paths:
        for line_number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
            if not line.strip():
                continue
            try:
                template = json.loads(line)
                RUNTIMES[template["op"].partition(".")[0]], template["call"], template["inputs"]
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                message = f"{str(path)!r}, line {line_number}, is not a template: {error!r}"
                raise ValueError(message) from None
            templates.append(template)
    return templates


def generate_cases(templates: Iterable[Template], device: str, limit: int) -> list[Case]:
    """Return the cases in order of priority. A lowered `limit` scales their sizes down."""
    form_counts: Counter[tuple[str, bool]] = Counter()
    cases: list[Case] = []
    for template in templates:
        group = template["op"], template.get("derived", False)
        form_counts[group] += 1
        cases += _expand_template(template, form_counts[group], device, limit + 1)
    return sorted(cases, key=lambda case: case.priority)


def randomize_case(case: Case, seed: int) -> Case:
    """Return `case` with a random size and row length, so that no evidence has its shapes."""
    rng = random.Random(f"{seed} {case.id}")
    scale, sizes = rng.uniform(1.0, 1.25), case.spec["sizes"]
    row_length = 2 * round(sizes["R"] * 2 ** rng.uniform(-4, 1))
    spec = case.spec | {"sizes": sizes | {"R": max(row_length, 2)}}
    name = f"{case.name}, seed {seed}"
    return case._replace(name=name, spec=spec, element_count=int(case.element_count * scale))


def _expand_template(template: Template, form: int, device: str, boundary: int) -> Iterator[Case]:
    op, inputs = template["op"], template["inputs"]
    origin = "sample" if template.get("derived") else "call"
    dtypes = template.get("dtypes", _DTYPES[device])
    if device == "cpu" and op.startswith("onnx."):
        dtypes = [dtype for dtype in dtypes if dtype != "float16"]  # It would run as float32.
    base_spec: Spec = {k: template[k] for k in ("call", "inputs", "reference") if k in template}

    def build_case(name: str, priority: int, n: int = 0, power: int = 0, **changes: Any) -> Case:
        sizes = {"N": changes.pop("N", 1), "R": changes.pop("R", min(_ROW_LENGTH, boundary // 64))}
        # The size of a small run is a multiple of common strides and block lengths.
        unit = 6 if changes.setdefault("cut", "N") == "N" else 192
        case_dtypes = changes.pop("dtypes", dtypes)
        element_count = int(_SIZE_FACTOR * boundary * 2.0 ** (power - 31)) if power else 0
        spec = {**base_spec, "sizes": sizes, "unit": unit, "device": device, **changes}
        return Case(op, f"{origin} {form}: {name}", priority, spec, case_dtypes, n, element_count)

    if "only" in template:
        for name, overrides in template["only"].items():
            yield build_case(name, 0, **overrides)
        return
    first_shape = inputs[0]["shape"] if inputs else []
    row_axis_count = max((operand["shape"].count("R") for operand in inputs), default=0)
    has_rule, has_strides = template.get("ruled"), not op.startswith("onnx.") and "N" in first_shape
    high = 2 if form > 1 and template.get("derived") else 0
    medium, low = (3, 5) if has_rule else (4, 6)  # priorities

    yield build_case("2^32", high, power=32)
    yield build_case("2^31", high + 1, power=31)
    yield build_case("2^30", 5, power=30)
    if op.startswith("onnx.") and device == "cuda":
        yield build_case("2^29, just past whole blocks", high + 1, power=29, R=1021, rounded=True)
    # The widest type first: a float16 sum of this length has a large rounding error.
    yield build_case("batch of 65,536", medium, n=GRID_MAX + 1, R=16, dtypes=dtypes[::-1])
    if has_strides:
        yield build_case("stride 2^30", medium, n=5, stride=boundary // 2 + 64)
    if row_axis_count:
        yield build_case("one long row", medium, power=31, cut="R")
        if has_strides and "R" in first_shape:
            yield build_case("row stride 2^32", 4, n=2, cut="R", stride=2 * boundary)
        for row_length in (16, 4096, 262_144):
            if row_length < boundary // 64 and row_axis_count == 1:
                yield build_case(f"2^32, rows of {row_length}", low, power=32, R=row_length)
    if len(dtypes) > 1:
        yield build_case("2^32, float32", 3 if has_rule else 6, power=32, dtypes=["float32"])
    if has_strides and len(first_shape) in (2, 4, 5):
        yield build_case("2^32, permuted", low, power=32, permuted=True)
