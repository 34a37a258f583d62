"""The guard's overhead on models within the limits, beside that of empty dispatcher kernels."""

import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import transformers
from rich.console import Console
from rich.table import Table
from torch import nn

import bigsafe
from benchmarks.timing import format_ratio, measure_medians, measure_times
from benchmarks.torch_hooks import (
    VARIANT_CONTEXTS,
    disable_guards,
    find_called_overloads,
    list_hooked_overloads,
)

DECODED_TOKENS = 4
CALLS_PER_ROUND = 2  # back to back
LLAMA_1B = {
    **{"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256},
}
Workload = Callable[[], object]


def build_on_cuda(
    build_model: Callable[[], nn.Module], dtype: torch.dtype = torch.bfloat16
) -> nn.Module:
    with torch.device("cuda"):
        return build_model().to(dtype).eval()


def build_gpt2() -> nn.Module:
    return transformers.GPT2LMHeadModel(transformers.GPT2Config())


def generate_tokens(*shape: int) -> torch.Tensor:
    return torch.randint(50_000, shape, device="cuda")


def build_inference(model: Callable[[torch.Tensor], object], x: torch.Tensor) -> Workload:
    return torch.inference_mode()(lambda: model(x))


def build_decode(model: nn.Module) -> Workload:
    def decode_tokens(token: torch.Tensor) -> None:
        cache = None
        for _ in range(DECODED_TOKENS):
            output = model(token, past_key_values=cache)
            token, cache = output.logits.argmax(-1), output.past_key_values

    return build_inference(decode_tokens, generate_tokens(1, 1))


def build_training_step() -> Workload:
    model, batch = build_on_cuda(build_gpt2, torch.float32).train(), generate_tokens(32, 1024)
    optimizer = torch.optim.AdamW(model.parameters())

    def run_step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def capture_graph(workload: Workload) -> Workload:
    workload()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        workload()
    return graph.replay


class Case(NamedTuple):
    name: str
    workload: Workload
    rounds: int
    variants: tuple[str, ...] = tuple(VARIANT_CONTEXTS)


def generate_cases() -> Iterator[Case]:
    models = {
        "GPT-2": build_on_cuda(build_gpt2),
        "Llama-1B": build_on_cuda(
            lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA_1B))
        ),
    }
    for name, model in models.items():
        yield Case(f"{name} decode, {DECODED_TOKENS} tokens", build_decode(model), 18)
        yield Case(f"{name} prefill, 1 x 512", build_inference(model, generate_tokens(1, 512)), 24)
        batch = 32 if name == "GPT-2" else 12  # The logits stay within the limit.
        prefill = build_inference(model, generate_tokens(batch, 1024))
        yield Case(f"{name} prefill, {batch} x 1,024", prefill, 12)
    resnet = build_on_cuda(lambda: transformers.ResNetModel(transformers.ResNetConfig()))
    for batch, rounds in ((1, 48), (64, 48), (512, 12)):
        images = torch.randn(batch, 3, 224, 224, dtype=torch.bfloat16, device="cuda")
        yield Case(f"ResNet-50, batch {batch}", build_inference(resnet, images), rounds)
    yield Case("GPT-2 training step, 32 x 1,024", build_training_step(), 6)

    layer = nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    encoder = build_on_cuda(lambda: nn.TransformerEncoder(layer, 4).cuda())
    x = torch.randn(1, 128, 768, dtype=torch.bfloat16, device="cuda")
    torch.backends.mha.set_fastpath_enabled(False)
    yield Case("4 encoder layers, compiled", build_inference(torch.compile(encoder), x), 200)
    yield Case("4 encoder layers, CUDA graph", capture_graph(build_inference(encoder, x)), 200)

    torch.layer_norm(torch.empty(2**22 + 1, 1024, dtype=torch.half, device="cuda"), [1024])
    assert bigsafe.events()
    variants = "unguarded", "control", "guarded"
    for name, model in models.items():
        yield Case(f"{name} decode, after a repair", build_decode(model), 18, variants)


def measure_case(workload: Workload, rounds: int, variants: tuple[str, ...]) -> list[str]:
    workload()
    overload_names = find_called_overloads(workload)
    times = measure_times(
        dict.fromkeys(variants, workload),
        rounds,
        CALLS_PER_ROUND,
        synchronize=torch.cuda.synchronize,
        get_context=lambda name: VARIANT_CONTEXTS[name](overload_names),
    )
    milliseconds = f"{1000 * statistics.median(times['unguarded']):.2f}"
    return [milliseconds, *(format_ratio(times, name) for name in variants[1:])]


def time_unguarded_decode() -> float:
    with disable_guards(list_hooked_overloads()):
        decode = build_decode(build_on_cuda(build_gpt2))
        return measure_medians({"decode": decode}, rounds=3, synchronize=torch.cuda.synchronize)[
            "decode"
        ]


def measure_sanitizer_overhead() -> str:
    if not shutil.which("compute-sanitizer"):
        return "is not installed"
    command = ["compute-sanitizer", sys.executable, "-m", __spec__.name, "unguarded"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    output_lines = [line for line in result.stdout.splitlines() if not line.startswith("=")]
    if result.returncode or not output_lines:
        return f"did not run: {result.stdout[:200]!r}"
    slowdown = float(output_lines[-1]) / time_unguarded_decode()
    return f"makes GPT-2's decode {slowdown:.1f} times as long"


def main() -> None:
    columns = (
        "Workload",
        "Unguarded ms",
        *(name.capitalize() for name in list(VARIANT_CONTEXTS)[1:]),
    )
    table = Table(*columns, title=f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name, *case in generate_cases():
        table.add_row(name, *measure_case(*case))
    Console(width=140).print(table)
    print(f"compute-sanitizer's memcheck {measure_sanitizer_overhead()}.")


if __name__ == "__main__":
    print(time_unguarded_decode()) if sys.argv[1:] == ["unguarded"] else main()
