"""Compares `dtypesweep quantize` with llama-quantize at its own sizes, as llama-perplexity judges.

llama-quantize is given an importance matrix from the calibration text. Our file is no larger than
its file, and calibrates on text that the model writes, unless --same-calibration is given.
"Reported" is the KL that our own report gives for our file, on the same windows. The speeds are
llama-bench's tokens a second in decoding: medians of turns, since a machine's speed drifts.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dtypesweep.parallel import core_count

WINDOW = 128
# Build 8646 gives larger batches to MKL in float32, which would hide its rounding of activations.
BATCH = 16
# A short run can lose its last lines as it exits.
ATTEMPTS = 20
TURNS = 5
TYPES = "Q4_K_M,IQ4_XS,IQ3_M,IQ3_XXS,IQ2_M,IQ2_XXS"


def run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-3000:]}")
    return done.stdout + done.stderr


def compare(options: argparse.Namespace, folder: Path) -> None:
    def llama(tool: str, *arguments: object) -> str:
        program = shutil.which(f"llama-{tool}", path=options.llama)
        return run(program or sys.exit(f"llama-{tool} was not found: see --llama"), *arguments)

    def ours(path: Path, *goal: object) -> tuple[float, float]:
        """Gives the seconds that it took, and the KL that it reported."""
        start, report = time.perf_counter(), folder / "report.json"
        command = sys.executable, "-m", "dtypesweep", "quantize", "--model", options.model
        scoring = "--text", options.text, "--max-tokens", options.chunks * WINDOW
        run(*command, *scoring, "--save", path, "--output", report, *goal)
        return time.perf_counter() - start, json.loads(report.read_text())["results"][0]["kl"]

    windows = "-c", WINDOW, "-b", WINDOW
    scored = (
        *windows,
        "-ub",
        BATCH,
        "--chunks",
        options.chunks,
        "--kl-divergence-base",
        folder / "logits",
    )

    def kl(path: Path) -> float:
        for _ in range(ATTEMPTS):
            output = llama("perplexity", "-m", path, *scored, "--kl-divergence")
            if found := re.search(r"Mean +KLD: +(\S+)", output):
                return float(found[1])
        sys.exit(f"llama-perplexity gave no KL for {path.name}")

    def speed(path: Path) -> float:
        threads = "-t", core_count()
        output = llama("bench", "-m", path, *threads, "-p", 0, "-n", 128, "-r", 3, "-o", "jsonl")
        row = next(json.loads(line) for line in output.splitlines() if line.startswith("{"))
        return float(statistics.median(row["samples_ts"]))

    master, importance = folder / "float32.gguf", folder / "imatrix.gguf"
    ours(master, "--dtype", "float32")
    llama("perplexity", "-m", master, "-f", options.text, *scored)
    calibrating = "-f", options.calibration, *windows, "--chunks", 128, "--process-output"
    start = time.perf_counter()
    llama("imatrix", "-m", master, *calibrating, "-o", importance)
    calibrating_seconds = time.perf_counter() - start
    calibration = ("--calibration", options.calibration) if options.same_calibration else ()

    theirs_and_ours = "Its bytes | Its KL | Its time | Our bytes | Our KL | Ratio | Our time"
    print(f"| llama-quantize | {theirs_and_ours} | Reported | Its speed | Ours |\n{'|---' * 11}|")
    for kind in options.types.split(","):
        theirs, mixed = folder / f"{kind}.gguf", folder / f"ours-{kind}.gguf"
        start = time.perf_counter()
        llama("quantize", "--imatrix", importance, master, theirs, kind)
        their_seconds = calibrating_seconds + time.perf_counter() - start
        seconds, reported = ours(mixed, "--max-size", theirs.stat().st_size, *calibration)
        their_kl, our_kl = kl(theirs), kl(mixed)
        cells = [f"{theirs.stat().st_size:,}", f"{their_kl:.3g}", f"{their_seconds:.0f} s"]
        cells += [f"{mixed.stat().st_size:,}", f"{our_kl:.3g}", f"{our_kl / their_kl:.2f}×"]
        cells += [f"{seconds:.0f} s", f"{reported:.3g}"]
        turns = [(speed(theirs), speed(mixed)) for _ in range(TURNS)]
        cells += [f"{statistics.median(side):.0f}" for side in zip(*turns, strict=True)]
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint's path, or a hub id")
    parser.add_argument("text", help="the text to judge on")
    parser.add_argument("calibration", help="another text, for the importance matrix")
    parser.add_argument("--types", default=TYPES)
    parser.add_argument(
        "--chunks", type=int, default=32, help=f"windows of {WINDOW} tokens to judge on"
    )
    parser.add_argument("--same-calibration", action="store_true")
    parser.add_argument("--llama", help="the folder of llama.cpp's programs, if not on PATH")
    parser.add_argument("--keep", type=Path, help="a folder to leave the files in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        compare(options, folder)


if __name__ == "__main__":
    main()
