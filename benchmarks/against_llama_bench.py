"""Times the CPU backend beside llama-bench, on the same model in the same type, and then a sweep.

llama-bench runs the file that `dtypesweep quantize` writes. The two take turns, since a machine's
speed drifts, and each figure is the median of the turns. llama-bench has the easier task: its
prefill gives logits for the last token alone, and it decodes from an empty context and warm caches.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dtypesweep.parallel import core_count

MODELS = {"mamba-130m": "q4_k", "HuggingFaceTB/SmolLM2-135M-Instruct": "q8_0"}
PROMPT = 512
NATIVE_BUILD = Path(__file__).parents[1] / ".toolchain-llama-current" / "bin"


def run(*command: object, **environment: str) -> str:
    words = [*map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | environment)
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def dtypesweep(*arguments: object, **environment: str) -> str:
    return run(sys.executable, "-m", "dtypesweep", *arguments, "--backend", "cpu", **environment)


def speeds(options: argparse.Namespace, folder: Path) -> None:
    print("| Tokens a second | llama.cpp | dtypesweep | Ratio |\n|---|---|---|---|")
    for model, dtype in MODELS.items():
        subject = "--model", model, "--dtype", dtype
        file = folder / f"{Path(model).name}-{dtype}.gguf"
        if not file.exists():
            dtypesweep("quantize", *subject, "--fit", "absmax", "--save", file)
        theirs, ours = [], []
        for _ in range(options.turns):
            how = "-t", core_count(), "-p", PROMPT, "-n", 128, "-r", 3, "-o", "json"
            rows = json.loads(run(options.llama / "llama-bench", "-m", file, *how))
            theirs.append([statistics.median(row["samples_ts"]) for row in rows])
            report = dtypesweep("bench", *subject, "--seq-len", PROMPT, "--format", "json")
            ours.append([row["tokens_per_second"] for row in json.loads(report)["results"]])
        for index, phase in enumerate((f"{PROMPT} tokens of prefill", "decoding")):
            peer, own = (statistics.median(turn[index] for turn in side) for side in (theirs, ours))
            work = f"{Path(model).name} in {dtype}, {phase}"
            print(f"| {work} | {peer:.0f} | {own:.0f} | {own / peer:.2f}× |", flush=True)


def sweeps() -> None:
    """Call this first, since the peak memory is that of any child so far."""
    print("| `--model mamba-130m` | Seconds | Peak GB so far |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as cache:
        runs = {"Empty cache": (), "Filled cache": (), "NumPy": ("--kernels", "portable")}
        for name, more in runs.items():
            start = time.perf_counter()
            dtypesweep("--model", "mamba-130m", *more, DTYPESWEEP_CACHE=cache)
            seconds = time.perf_counter() - start
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
            print(f"| {name} | {seconds:.0f} | {peak:.2f} |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--llama", type=Path, default=NATIVE_BUILD, help="the folder of llama-bench"
    )
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="a folder to leave the files in")
    parser.add_argument("--no-sweeps", action="store_true")
    options = parser.parse_args()
    if not (options.llama / "llama-bench").exists():
        sys.exit("llama-bench was not found: run scripts/get-current-llama, or see --llama")
    if not options.no_sweeps:
        sweeps()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        speeds(options, folder)


if __name__ == "__main__":
    main()
