"""The guard's overhead on an ONNX Runtime run within the limits."""

from collections.abc import Callable
from functools import partial
from itertools import cycle, product
from types import SimpleNamespace

import numpy as np
import onnx.parser
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import InferenceSession, IOBinding, OrtValue
from rich.console import Console
from rich.table import Table

import bigsafe  # noqa: F401
from benchmarks.timing import CALL_COLUMNS, build_variants, format_call_cells, measure_times
from bigsafe_shims.onnxruntime import hooks

TINY_MODEL = """<ir_version: 8, opset_import: ["": 17]>
    tiny (int64[B, N] a, int64[B, N] b) => (y) {{ {} y = {} }}"""
# More shapes than the guard caches, so that every run is a cache miss.
SHAPES = list(product(range(1, 9), range(1, 257)))
METHODS = "run", "run_with_iobinding"
GUARDED = SimpleNamespace(**{name: getattr(InferenceSession, name) for name in METHODS})
UNGUARDED = SimpleNamespace(**{name: f.__wrapped__ for name, f in vars(GUARDED).items()})
CallBuilder = Callable[[SimpleNamespace], Callable[[], object]]


def do_nothing(*arguments: object) -> None:
    pass


# Timing the guard around a no-op isolates an overhead that is below the noise of a long run.
NO_OP = SimpleNamespace(**dict.fromkeys(METHODS, do_nothing))
GUARDED_NO_OP = SimpleNamespace(**{name: hooks._wrap_run(name, do_nothing) for name in METHODS})


def build_feeds(session: InferenceSession, shapes: list[tuple[int, int]]) -> list[dict]:
    names = [argument.name for argument in session.get_inputs()]
    return [dict.fromkeys(names, np.ones(shape, np.int64)) for shape in shapes]


def build_run(session: InferenceSession, feeds: list[dict], methods: SimpleNamespace) -> Callable:
    feed_cycle, run = cycle(feeds), methods.run
    return lambda: run(session, None, next(feed_cycle))


def build_iobinding_run(
    session: InferenceSession, feeds: list[dict], methods: SimpleNamespace
) -> Callable:
    binding, feed_cycle, output = session.io_binding(), cycle(feeds), session.get_outputs()[0].name
    for name, feed in feeds[0].items():
        binding.bind_cpu_input(name, feed)
    binding.bind_output(output)

    def rebind_and_run() -> None:
        for name, feed in next(feed_cycle).items():
            binding.bind_cpu_input(name, feed)
        binding.bind_output(output)
        methods.run_with_iobinding(session, binding)

    return rebind_and_run if feeds[1:] else partial(methods.run_with_iobinding, session, binding)


def measure_runs(build_call: CallBuilder, call_count: int) -> list[str]:
    def compare_methods(
        unguarded: SimpleNamespace, guarded: SimpleNamespace, call_count: int
    ) -> list[str]:
        methods = {"unguarded": unguarded, "control": unguarded, "guarded": guarded}
        return format_call_cells(
            measure_times({name: build_call(m) for name, m in methods.items()}, 60, call_count)
        )

    return [
        *compare_methods(UNGUARDED, GUARDED, call_count),
        compare_methods(NO_OP, GUARDED_NO_OP, 200)[-1],
    ]


def create_tiny_session(node: str, preceding_nodes: str = "") -> InferenceSession:
    model = onnx.parser.parse_model(TINY_MODEL.format(preceding_nodes, node)).SerializeToString()
    return InferenceSession(model, providers=["CPUExecutionProvider"])


def main() -> None:
    providers = [p for p in onnxruntime.get_available_providers() if p.startswith(("CUDA", "CPU"))]
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    sessions = {
        "One Add": create_tiny_session("Add(a, b)"),
        "MiniLM": InferenceSession(path, providers=providers),
    }
    title = f"onnxruntime {onnxruntime.__version__}; MiniLM on {providers[0]}"
    table = Table(*CALL_COLUMNS, "Guard alone µs", title=title)
    run_builders = {"run": build_run, "IOBinding": build_iobinding_run}
    shape_sets = {"cached shape": [(2, 8)], "new shapes": SHAPES}
    for (model, session), method, shape_set in product(sessions.items(), run_builders, shape_sets):
        build_call = partial(
            run_builders[method], session, build_feeds(session, shape_sets[shape_set])
        )
        table.add_row(
            f"{model}, {method}, {shape_set}",
            *measure_runs(build_call, 8 if model == "MiniLM" else 200),
        )
    bind = IOBinding.bind_cpu_input
    bind_args = sessions["One Add"].io_binding(), "a", np.ones((2, 8), np.int64)
    variants = build_variants(partial(bind.__wrapped__, *bind_args), partial(bind, *bind_args))
    table.add_row("Binding one input", *format_call_cells(measure_times(variants, 60, 200)))
    (arrays,) = build_feeds(sessions["One Add"], [(2, 8)])
    for feed_type, convert in (
        ("lists", np.ndarray.tolist),
        ("OrtValues", OrtValue.ortvalue_from_numpy),
    ):
        feeds = {name: convert(array) for name, array in arrays.items()}
        table.add_row(
            f"One Add, run, {feed_type}",
            *measure_runs(partial(build_run, sessions["One Add"], [feeds]), 200),
        )
    data_dependent_sessions = {
        "NonZero, with a bound": create_tiny_session("NonZero(a)"),
        "Range, read back": create_tiny_session(
            "Range(n, m, n)", "n = ReduceMax<keepdims = 0>(a) m = Add(n, n)"
        ),
    }
    for (name, session), method in product(data_dependent_sessions.items(), run_builders):
        # Rebinds the same shape, because a bound output keeps the size of its last run.
        build_call = partial(run_builders[method], session, build_feeds(session, [(2, 8)] * 2))
        table.add_row(f"{name}, {method}", *measure_runs(build_call, 50)[:-1])
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
