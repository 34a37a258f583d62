"""The time and memory that model analysis adds to session creation. It loads no weights."""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import onnx
import onnx.parser
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.table import Table

from bigsafe_shims.onnxruntime.loaded_model import LoadedModel, get_provider_target

LAYER = """a{0} = MatMul(x{0}, w{2})  b{0} = Relu(a{0})  s{0} = Shape(b{0})
    c{0} = Reshape(b{0}, s{0})  x{1} = Add(c{0}, x{0})\n"""


def save_layer_stack(path: Path, layer_count: int, width: int, weight_count: int) -> None:
    body = "".join(LAYER.format(i, i + 1, i % weight_count) for i in range(layer_count))
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 18]>
        stack (float[B, S, {width}] x0) => (x{layer_count}) {{ {body} }}"""
    )
    for i in range(weight_count):
        raw_data = bytes(4 * width**2)
        model.graph.initializer.add(name=f"w{i}", data_type=1, dims=[width] * 2, raw_data=raw_data)
    onnx.save(model, path)


def measure_analysis(path: str) -> tuple[int, float, float]:
    """Return the node count, the CPU seconds and the increase in peak memory, in MB."""

    def read_peak_megabytes() -> float:
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000

    initial_peak, start = read_peak_megabytes(), time.process_time()
    model = LoadedModel(path, get_provider_target("CUDA"))
    return len(model.graph.nodes), time.process_time() - start, read_peak_megabytes() - initial_peak


def main() -> None:
    table = Table("Model", "Nodes", "Seconds", "µs per node", "Added MB")
    executor = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as directory, executor:
        model_paths = {"MiniLM": hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")}
        stack_sizes = {"2 GB of weights": (30, 4096, 30)}
        stack_sizes |= {f"{layers:,} layers": (layers, 8, 8) for layers in (1000, 3000, 10_000)}
        for name, sizes in stack_sizes.items():
            save_layer_stack(path := Path(directory, f"{name}.onnx"), *sizes)
            model_paths[name] = str(path)
        for name, (node_count, seconds, megabytes) in zip(
            model_paths, executor.map(measure_analysis, model_paths.values()), strict=True
        ):
            time_cells = f"{seconds:.2f}", f"{1e6 * seconds / node_count:.0f}"
            table.add_row(name, f"{node_count:,}", *time_cells, f"{megabytes:.0f}")
    Console().print(table)


if __name__ == "__main__":
    main()
