"""Compares `dtypesweep quantize --runtime vllm` with llm-compressor's GPTQ, as transformers judges.

Both calibrate on as many tokens: llm-compressor on the calibration text, and dtypesweep on text
that the model writes, unless --same-calibration is given. The last column is the KL that dtypesweep
reports for the same folder. Needs llmcompressor.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

import dtypesweep
from dtypesweep.checkpoints.load import load_master
from dtypesweep.inputs.calibration import WINDOW, windows_wanted

MIX = "5bpw"


def windows_of(model: str, text: Path, count: int) -> torch.Tensor:
    ids = AutoTokenizer.from_pretrained(model).encode(text.read_text(), add_special_tokens=False)
    count = min(count, len(ids) // WINDOW)
    return torch.tensor(ids[: count * WINDOW]).view(count, WINDOW)


def log_probabilities(folder: str | Path, windows: torch.Tensor) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = [model(window[None], use_cache=False).logits[0, :-1] for window in windows]
    return torch.cat(logits).log_softmax(-1)


def with_llm_compressor(options: argparse.Namespace, bits: int, folder: Path) -> None:
    """It runs in float32, since bfloat16 is many times slower on most processors."""
    architecture = load_master(options.model, headers_only=True).architecture
    count = windows_wanted(architecture, carries_errors=True)
    windows = windows_of(options.model, options.calibration, count)
    samples = Dataset.from_dict({"input_ids": windows, "attention_mask": torch.ones_like(windows)})
    weights = {"num_bits": bits, "strategy": "group", "group_size": options.group}
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(options.model),
        dataset=samples,
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        max_seq_length=WINDOW,
        num_calibration_samples=len(samples),
        batch_size=8,
    )
    model.to(torch.bfloat16).save_pretrained(folder, save_compressed=True)


def with_dtypesweep(options: argparse.Namespace, folder: Path, *goal: str) -> None:
    command = [sys.executable, "-m", "dtypesweep", "quantize", "--runtime", "vllm", *goal]
    command += ["--model", options.model, "--save", str(folder), "--text", str(options.text)]
    command += ["--max-tokens", str(options.windows * WINDOW)]
    command += ["--calibration", str(options.calibration)] * options.same_calibration
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def compare(options: argparse.Namespace, scratch: Path) -> list[str]:
    windows = windows_of(options.model, options.text, options.windows)
    master, scale = log_probabilities(options.model, windows), f"group:{options.group}"
    runs = {
        "llm-compressor, int4": lambda folder: with_llm_compressor(options, 4, folder),
        "llm-compressor, int8": lambda folder: with_llm_compressor(options, 8, folder),
        "Ours, int4": lambda to: with_dtypesweep(options, to, "--dtype", "int4", "--scale", scale),
        f"Ours, {MIX}": lambda folder: with_dtypesweep(options, folder, "--max-size", MIX),
    }
    lines, points = ["| Folder | Weights' bytes | KL | Time | Reported |", "|---" * 5 + "|"], []
    for number, (name, run) in enumerate(runs.items()):
        start, folder = time.perf_counter(), scratch / str(number)
        run(folder)
        seconds = time.perf_counter() - start
        kl = float((master.exp() * (master - log_probabilities(folder, windows))).sum(-1).mean())
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        scored = {"text": options.text, "max_tokens": windows.numel(), "quantized": folder}
        (row,) = dtypesweep.sweep(model=options.model, **scored).results
        lines.append(f"| {name} | {size:,} | {kl:.3g} | {seconds:.0f} s | {row.kl:.3g} |")
        points.append((size, kl))
    (small, high), (large, low), (_, int4), (size, mix) = points
    line = high + (low - high) * (size - small) / (large - small)
    return [*lines, f"int4: {int4 / high:.2f}× its KL. The mix: {mix / line:.2f}× its line."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint's path, or a hub id")
    parser.add_argument("text", type=Path, help="the text to judge on")
    parser.add_argument("calibration", type=Path, help="another text")
    parser.add_argument("--group", type=int, default=128, help="must divide every linear's inputs")
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens, to judge on")
    parser.add_argument("--same-calibration", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        print("\n".join(compare(parser.parse_args(), Path(scratch))))


if __name__ == "__main__":
    main()
