"""Runs dtypesweep and its peers on one GPU, and prints the tables of docs/performance.md.

Usage: python benchmarks/side_by_side.py FOLDER. Needs PyTorch and the `plot` extra.
The JSON reports and the plot are left in FOLDER.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import peers

ROWS, COLUMNS = 16384, 4096
# mamba_ssm 2.3.2 needs a build for each PyTorch. These were recorded on another H100 80GB HBM3.
RECORDED_MAMBA_SSM = {"scan": 388e-6, "decode": 4.47e-3, "prefill": 264.5e-3}

Rows = list[dict[str, Any]]


def dtypesweep(report: Path, *arguments: object) -> Rows:
    command = [sys.executable, "-m", "dtypesweep", *map(str, arguments), "--output", str(report)]
    subprocess.run(command, check=True)
    rows: Rows = json.loads(report.read_text())["results"]
    return rows


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def table(header: str, lines: list[list[str]]) -> None:
    print(f"\n| {header} |\n|{'---|' * len(lines[0])}")
    print("\n".join(f"| {' | '.join(cells)} |" for cells in lines), flush=True)


def against(what: str, ours: float, peer: str, theirs: float) -> list[str]:
    return [what, duration(ours), peer, duration(theirs), f"{theirs / ours:.2f}×"]


def linears(folder: Path) -> list[list[str]]:
    shape = "--shape", f"{ROWS}x{COLUMNS}", "--tokens", "1,16,2048", "--dtype", "all,extended"
    options = "--require-gpu", "--op", "linear", *shape, "--plot", folder / "linear.png"
    rows = dtypesweep(folder / "linear.json", "bench", *options)
    at = {(row["dtype"], row["tokens"]): row for row in rows}
    float32 = peers.float32_linear(2048, ROWS, COLUMNS)
    lines = []
    for name in dict.fromkeys(row["dtype"] for row in sorted(rows, key=lambda row: row["bits"])):
        one, few, many = (at[name, tokens] for tokens in (1, 16, 2048))
        label = name + " (extended)" * one["extended"]
        reading = [duration(one["seconds"]), f"{one['gb_per_second']:.0f}"]
        ratio = f"{float32 / many['seconds']:.2f}×"
        lines.append([label, *reading, duration(few["seconds"]), duration(many["seconds"]), ratio])
    table("dtype | 1 token | GB/s | 16 tokens | 2048 tokens | Against PyTorch float32", lines)

    theirs = {tokens: peers.int4_linear(tokens, ROWS, COLUMNS) for tokens in (1, 16)}
    names = {1: "`_weight_int4pack_mm`", 16: "`_weight_int4pack_mm`", 2048: "PyTorch float32"}
    return [
        against(f"int4 linear, tokens = {n}", at["int4", n]["seconds"], names[n], seconds)
        for n, seconds in (theirs | {2048: float32}).items()
    ]


def models(folder: Path) -> list[list[str]]:
    (scan,) = dtypesweep(folder / "scan.json", "bench", "--require-gpu", "--op", "scan")
    lines, times = [], {"scan": scan["seconds"]}
    for model in "mamba2-2.7b", "mamba-2.8b":
        options = "--model", model, "--seq-len", 2048, "--dtype", "int4,fp8e4m3,bfloat16"
        rows = dtypesweep(folder / f"{model}.json", "bench", "--require-gpu", *options)
        for prefill, decode in zip(rows[::2], rows[1::2], strict=True):
            pair = [duration(row["seconds"]) for row in (prefill, decode)]
            lines.append([model, prefill["dtype"], *pair])
        times |= {row["phase"]: row["seconds"] for row in rows if row["dtype"] == "int4"}
    table("Model | dtype | Prefill, 2048 tokens | Decode, 1 token", lines)
    subjects = {
        "scan": ("Scan at 1 × 2048 × 5120", "float32"),
        "decode": ("mamba-2.8b, int4, 1 token", "bfloat16"),
        "prefill": ("mamba-2.8b, int4, 2048 tokens", "float32"),
    }
    return [
        against(what, times[key], f"mamba_ssm {dtype} (recorded)", RECORDED_MAMBA_SSM[key])
        for key, (what, dtype) in subjects.items()
    ]


def whole_command(folder: Path) -> None:
    for cache in "as found", "warm":
        start = time.perf_counter()
        dtypesweep(
            folder / "sweep.json", "--require-gpu", "--model", "mamba-2.8b", "--seq-len", 2048
        )
        print(f"mamba-2.8b, 34 dtypes, code cache {cache}: {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    destination = Path(sys.argv[1])
    destination.mkdir(parents=True, exist_ok=True)
    table("Work | Ours | Peer | Its time | Speed-up", linears(destination) + models(destination))
    whole_command(destination)
