"""Runs each benchmark in its own process and prints its tables."""

import argparse
import subprocess
import sys

import torch

CPU_BENCHMARKS = "torch_calls", "onnx_runs", "startup", "analysis"
CUDA_BENCHMARKS = (
    *("torch_models", "cupy_calls", "launches"),
    *("kernel_library", "chunks", "gemm", "cupy_repairs", "long_attention"),
)


def main() -> int:
    all_names = CPU_BENCHMARKS + CUDA_BENCHMARKS
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(all_names)}; default: all")
    names, failed_names = parser.parse_args().names or all_names, []
    if unknown_names := set(names) - set(all_names):
        parser.error(f"unknown benchmark: {', '.join(sorted(unknown_names))}")
    for name in names:
        print(f"\n== {name}", flush=True)
        if name in CUDA_BENCHMARKS and not torch.cuda.is_available():
            print("Skipped: requires a CUDA device.")
        elif subprocess.call([sys.executable, "-m", f"benchmarks.{name}"]):
            failed_names.append(name)
    if failed_names:
        print(f"Failed: {', '.join(failed_names)}")
    return bool(failed_names)


if __name__ == "__main__":
    sys.exit(main())
