"""Writes docs/results.md and its chart from the shipped evidence."""

from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt

from bigsafe.evidence.records import (
    FAILURE_VERDICTS,
    SHIPPED_DIRECTORY,
    VERDICTS,
    Record,
    read_records,
)
from bigsafe.planning.calls import Target

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
VERDICT_COLOURS = {"silent": "#b2182b", "crash": "#ef8a62", "loud": "#fddbc7", "right": "#92c5de"}
LEGEND = {
    "silent": "wrong result, no error",
    "crash": "crash",
    "loud": "error",
    "right": "right in every case run",
}
# The ops whose bugs were known before the probe ran.
KNOWN_BUGGY_OPS = {
    "aten": "grid_sampler_2d "
    "native_layer_norm native_layer_norm_backward _fused_rms_norm arange cummax sort mm "
    "_softmax _softmax_backward_data _scaled_dot_product_efficient_attention _adaptive_avg_pool2d "
    "nll_loss2d_backward adaptive_max_pool2d upsample_bilinear2d reflection_pad1d "
    "reflection_pad2d reflection_pad3d replication_pad2d replication_pad3d",
    "onnx": "Softmax Clip Pad Slice Gather LayerNormalization Transpose Concat Resize ReduceMax "
    "InstanceNormalization SkipLayerNormalization Add Mul Div Hardmax",
    "cupy": "matmul cumsum",
    "cublas": "gemmEx sgemv",
}
INTRO = """# Probe results

`python tools/results_page.py` writes this page from the evidence in `bigsafe/evidence/data`.
[probe.md](probe.md) gives the method and the commands. CUDA results are from an NVIDIA H200.
CPU results are from a two-core x86-64 machine: they are the cases past 2^31 and 2^32 that fit in
16 GB, mostly in one- or two-byte types, and those with huge strides. The time cap was 120 s, or
400 s for an op that would otherwise have no verdict. ONNX `Hardmax` and `LayerNormalization` had up
to 23 GB. On onnxruntime 1.23.2, only `Gather` was run.

![Ops by their worst verdict, for each library](results.svg)

Each op counts once, under its worst verdict. An op that is right here was right at the few shapes
that were run, which proves little about others.
"""
GRID_ROUNDING_SECTION = """## Wrong results from 2^24 elements

Several CUDA kernels of ONNX Runtime work out their grid size as `ceil(float(n) / 256)`. Past 2^24,
float32 can round `n` down to a whole number of blocks, and the last few elements are then never
written. `Clip` on 16,777,217 elements is the smallest example. On 1.32.0 the probe finds it in:
"""


def get_worst_verdicts(entries: list[Record]) -> dict[str, str]:
    verdicts = defaultdict(set)
    for entry in entries:
        verdicts[entry.call.op].add(entry.verdict)
    ranked = {
        op: [v for v in VERDICT_COLOURS if v in op_verdicts]
        for op, op_verdicts in sorted(verdicts.items())
    }
    return {op: op_verdicts[0] for op, op_verdicts in ranked.items() if op_verdicts}


def draw_chart(groups: dict[Target, list[Record]]) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "bigsafe", "font.size": 11}
    figure, axes = plt.subplots(figsize=(9.5, 3.9), layout="constrained")
    counts = [Counter(get_worst_verdicts(entries).values()) for entries in groups.values()]
    names, left = list(map(str, groups)), [0] * len(groups)
    for verdict, colour in VERDICT_COLOURS.items():
        widths = [count[verdict] for count in counts]
        bars = axes.barh(names, widths, left=left, color=colour, label=LEGEND[verdict])
        labels = [width if width > 2 else "" for width in widths]
        axes.bar_label(bars, labels, label_type="center", color="w" if verdict == "silent" else "k")
        left = [a + b for a, b in zip(left, widths, strict=True)]
    axes.invert_yaxis()
    axes.set_xlabel("Ops")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("What ops do on very large tensors, without bigsafe", weight="bold")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(DOCS_DIRECTORY / "results.svg", metadata={"Date": None, "Creator": None})


def format_totals_table(groups: dict[Target, list[Record]]) -> list[str]:
    verdicts = [verdict for verdict in VERDICTS if verdict != "refused"]
    lines = [f"| Library | Ops tested | {' | '.join(verdicts)} | Median seconds |"]
    lines.append("|---" * (len(verdicts) + 3) + "|")
    for target, entries in groups.items():
        counts = Counter(entry.verdict for entry in entries)
        seconds = median(entry.seconds for entry in entries if entry.verdict != "skipped")
        cells = [
            target,
            len(get_worst_verdicts(entries)),
            *(counts[v] for v in verdicts),
            f"{seconds:.2f}",
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return lines


def format_bug_table(groups: dict[Target, list[Record]]) -> list[str]:
    def format_op(op: str) -> str:
        library, _, name = op.partition(".")
        return f"`{name}`" if name in KNOWN_BUGGY_OPS[library].split() else f"**`{name}`**"

    lines = ["| Library | Worst verdict | Ops |", "|---|---|---|"]
    for target, entries in groups.items():
        worst = get_worst_verdicts(entries)
        for verdict in FAILURE_VERDICTS:
            if ops := [format_op(op) for op in worst if worst[op] == verdict]:
                lines.append(f"| {target} | {verdict} | {', '.join(ops)} |")
    return lines


def main() -> None:
    entries = [
        e for name in ("cuda", "cpu") for e in read_records(SHIPPED_DIRECTORY / f"{name}.jsonl")
    ]
    groups = defaultdict(list)
    for entry in sorted(entries, key=lambda e: (e.call.target.device == "cpu", e.call.target)):
        groups[entry.call.target].append(entry)
    draw_chart(groups)
    grid_rounding_ops = {
        e.call.op for e in entries if "whole blocks" in e.case and e.verdict == "silent"
    }
    page = [
        INTRO,
        "## Cases by verdict\n",
        *format_totals_table(groups),
        "\n## Bugs\n",
        "Ops in bold are the probe's own findings, as is `upsample_bilinear2d` on the CPU.",
        "It was written to reproduce the others.\n",
        *format_bug_table(groups),
        "",
        GRID_ROUNDING_SECTION,
        ", ".join(f"`{op.removeprefix('onnx.')}`" for op in sorted(grid_rounding_ops)) + ".\n",
    ]
    (DOCS_DIRECTORY / "results.md").write_text("\n".join(page), "utf-8")


if __name__ == "__main__":
    main()
